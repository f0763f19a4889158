"""Printing of a goal's outcome and the suggested next commands."""

from dataclasses import replace

from pydantic_core import to_jsonable_python

from delta_agents import Delta, Result, Status
from delta_agents.cli.exit_codes import ExitCode, get_result_exit_code
from delta_agents.cli.rendering.formats import format_reason, format_short_id
from delta_agents.cli.rendering.output import (
    format_one_line,
    format_value,
    print_json,
    print_notice,
    print_result,
)
from delta_agents.cli.stores import format_store_option, is_shared
from delta_agents.cli.targets import is_queued

_STATUS_PHRASES = {
    Status.COMPLETED: "completed",
    Status.FAILED: "failed",
    Status.ABORTED: "was aborted",
}


def format_outcome(result: Result) -> str:
    subject = f"Task {format_short_id(result.task_id)}"
    if result.code == "unsent" or is_queued(result) or result.task_id == result.message_id:
        subject = f"Goal {format_short_id(result.message_id or '')}"
    verb = _STATUS_PHRASES.get(result.status, f"is {result.status}")
    reason = format_reason(result.reason, result.waiting_until)
    return format_one_line(f"{subject} {verb}. {reason}").strip()


async def suggest_next_commands(delta: Delta, result: Result, app: str | None = None) -> list[str]:
    """The commands that move a goal on. With `app`, also the one that runs it again."""
    if result.status in (Status.COMPLETED, Status.ABORTED):
        return []
    if not await is_shared(delta):
        return ["The store is :memory:, so it ends here. To keep it, give a path with --store."]
    steps = []
    if result.status is Status.FAILED:
        command = f"retry {format_short_id(result.task_id)}"
        steps.append(("To continue it with a fresh budget", command))
    elif result.task_id != result.message_id:  # A scheduled goal has no task.
        # For a queued goal, these are the pending decisions of the preceding task.
        for approval in await delta.approvals(task_id=result.task_id):
            steps.append(("To approve (or reject)", f"approve {format_short_id(approval.id)}"))
        for call in await delta.unresolved(task_id=result.task_id):
            command = f"resolve {format_short_id(call.id)} --happened"
            steps.append(("If it happened (or --not-happened)", command))
    for question in result.questions:
        steps.append(("To answer", f"answer {format_short_id(question.task_id)} TEXT"))
    if result.code == "signal":
        steps.append(("To send it", f"signal {format_short_id(result.task_id)} NAME JSON"))
    if app:
        steps.append(("It then goes on in any live engine", f"worker {app}"))
    where = await format_store_option(delta)
    return [f"{purpose}: delta-agents {command}{where}" for purpose, command in steps]


def print_outcome(result: Result, steps: list[str], as_json: bool, drawn: bool = False) -> ExitCode:
    """The answer goes to stdout, and the rest to stderr. A `drawn` tree has said why it ended."""
    output = to_jsonable_python(result.output)
    if as_json:
        print_json(replace(result, output=output))
    elif result.status is Status.COMPLETED:
        print_result(format_value(output, indent=2))
        for call in result.unresolved:
            print_notice(
                f"A call of {call.action} may have happened. To record its outcome: "
                f"delta-agents resolve {format_short_id(call.id)} --happened (or --not-happened)",
                "yellow",
            )
    else:
        if result.partial_output:
            print_notice(
                f"Partial answer, not complete: {format_one_line(result.partial_output)}", ""
            )
        for effect in result.effects:
            effect_line = f"Already run ({effect.outcome}): {effect.action} {effect.arguments}"
            print_notice(format_one_line(effect_line, 200))
        if not (drawn and result.status.ended):
            print_notice(format_outcome(result), "red" if result.status.ended else "yellow")
        for step in steps:
            print_notice(format_one_line(step))
    return get_result_exit_code(result.status)
