"""`attach`: print the stream of a task that any process runs."""

import sys
from contextlib import aclosing, redirect_stdout
from typing import Annotated

from pydantic_core import to_jsonable_python

from delta_agents import Delta, Event, PartialOutput, Result, Status, TextDelta
from delta_agents.cli import options
from delta_agents.cli.exit_codes import ExitCode
from delta_agents.cli.options import flag_option, text_option
from delta_agents.cli.outcomes import print_outcome, suggest_next_commands
from delta_agents.cli.rendering.chat_printer import TurnPrinter
from delta_agents.cli.rendering.output import create_console, format_value, print_json, print_notice
from delta_agents.cli.stores import open_client
from delta_agents.cli.targets import resolve_task_or_goal_id
from delta_agents.cli.worker_warnings import warn_if_unserved

_ITEM_TYPES = {TextDelta: "text", PartialOutput: "partial_output", Event: "event", Result: "result"}


async def attach_to_task(
    task: options.Task,
    after: Annotated[
        str | None, text_option("--after", "CURSOR", "Resume after this item.")
    ] = None,
    until_ended: Annotated[
        bool, flag_option("--until-ended", help="Go on while it is blocked or waiting.")
    ] = False,
    store: options.Store = None,
    as_json: Annotated[bool, flag_option("--json", help="Print one JSON object a line.")] = False,
) -> ExitCode:
    """Print a task's text and activity live, until it ends, is blocked or needs input."""
    async with open_client(store) as delta:
        current = await delta.wait(await resolve_task_or_goal_id(delta, task), timeout_ms=0)
        await warn_if_unserved(delta, current.task_id)
        if as_json:
            result = await _print_json_items(delta, current, after, until_ended)
        else:
            result = await _print_text(delta, current, after, until_ended)
        if result.status is Status.COMPLETED:
            return ExitCode.OK
        with redirect_stdout(sys.stderr):
            return print_outcome(result, await suggest_next_commands(delta, result), False)


async def _print_json_items(
    delta: Delta, target: Result, after: str | None, until_ended: bool
) -> Result:
    async with aclosing(delta.attach_stream(target, after=after, until_ended=until_ended)) as items:
        while True:
            item = await anext(items)
            print_json({"type": _ITEM_TYPES[type(item)], **to_jsonable_python(item)})
            if isinstance(item, Result):
                return item


async def _print_text(delta: Delta, target: Result, after: str | None, until_ended: bool) -> Result:
    # A queued goal's `task_id` is that of the task ahead of it.
    is_started = after is not None or not target.message_id
    printer = TurnPrinter(
        sys.stdout,
        create_console(stderr=True, pipe_width=100),
        streams_text=True,
        task_id=target.task_id if is_started else None,
    )
    printer.cursor, result = after, None
    items = delta.attach_stream(target, after=after, until_ended=until_ended)
    try:
        result = await printer.print_stream(items)
    finally:
        printer.end_line()
        if printer.cursor and not (result and result.status.ended):
            print_notice(f"To resume, add --after {printer.cursor}")
    # After a cursor, the start of a text answer has already been printed.
    if result.status is Status.COMPLETED and not (after and isinstance(result.output, str)):
        printer.print_answer(format_value(to_jsonable_python(result.output), indent=2))
    return result
