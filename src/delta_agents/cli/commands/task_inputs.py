"""`signal` and `answer`: input for tasks that wait."""

from typing import Annotated

from typer import Argument

from delta_agents.cli import options
from delta_agents.cli.options import parse_json, text_option
from delta_agents.cli.outcomes import format_outcome
from delta_agents.cli.rendering.output import print_record
from delta_agents.cli.stores import open_client
from delta_agents.cli.targets import resolve_task_or_goal_id
from delta_agents.cli.worker_warnings import warn_if_unserved


async def send_signal(
    task: options.Task,
    name: Annotated[str, Argument(metavar="NAME", help="The signal's name.")],
    payload: Annotated[str, Argument(metavar="JSON", help="The signal's payload.")] = "null",
    idempotency_key: Annotated[
        str | None, text_option("--idempotency-key", "KEY", "Sending it again has no effect.")
    ] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Send a signal to a workflow. It is kept until a step consumes it."""
    value = parse_json(payload, "the payload")
    async with open_client(store) as delta:
        target = await resolve_task_or_goal_id(delta, task)
        result = await delta.send_signal(target, name, value, idempotency_key=idempotency_key)
        print_record(result, as_json, f"Stored the signal. {format_outcome(result)}")
        await warn_if_unserved(delta, result.task_id)


async def answer_question(
    task: options.Task,
    text: Annotated[str, Argument(metavar="TEXT", help="The answer.")],
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Answer the question that a task or one of its subtasks has asked."""
    async with open_client(store) as delta:
        result = await delta.answer(await resolve_task_or_goal_id(delta, task), text)
        print_record(result, as_json, f"Stored the answer. {format_outcome(result)}")
        await warn_if_unserved(delta, result.task_id)
