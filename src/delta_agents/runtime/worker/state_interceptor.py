"""Validates an action's changes to the conversation state, outside the transaction."""

from delta_agents.errors import InvalidArgumentError
from delta_agents.runtime.calls.pipeline import Handler
from delta_agents.runtime.transaction.commands import InvokeAction
from delta_agents.runtime.worker.worker_context import RunnerHandle


async def collect_state_changes(
    proceed: Handler[RunnerHandle, InvokeAction], runner: RunnerHandle, command: InvokeAction
) -> None:
    await proceed(runner, command)
    if command.state is None or command.outcome is None or command.outcome.is_error:
        return
    try:
        changes = command.state.collect_changes()
    except Exception as error:  # The type's own validators can raise anything.
        runner.worker.services.errors.report_error(error, f"the state of {command.action.name}")
        is_explained = isinstance(error, InvalidArgumentError)
        problem = str(error) if is_explained else f"a validator raised {type(error).__name__}"
    else:
        if not (changes and command.action.read_only):
            command.state.changes = changes
            return
        problem = "a tool only reads; make it an @action"
    reason = f"{command.action.name} ran, but its changes to the state were not saved: {problem}."
    command.failure = ("state_invalid", reason)
