"""Reading the conversation state when a call starts, and writing it with the call's result."""

from delta_agents.definitions.action import Action
from delta_agents.errors import InvalidArgumentError
from delta_agents.runtime.journal import entries
from delta_agents.runtime.transaction.commands import InvokeAction
from delta_agents.runtime.transaction.state_copy import StateCopy
from delta_agents.runtime.transaction.step import StepContext, build_failure
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.history import state_rows
from delta_agents.store.tasks.task import Task


def copy_state(step: StepContext, action: Action) -> StateCopy | None:
    """Raises `TaskEnded` if the stored state is invalid, so that the action does not start."""
    if not ((state_type := step.agent.agent.state) and action.context_parameter):
        return None
    stored = state_rows.read_fields(step.unit_of_work.tx, step.task.key)
    try:
        state_type.decode_fields(stored)
    except InvalidArgumentError as error:
        reason = f"{action.name} cannot start: {error}. Correct it with set_state, and retry."
        raise build_failure("state_invalid", reason) from None
    return StateCopy(state_type, stored)


def commit_state(unit_of_work: UnitOfWork, task: Task, command: InvokeAction) -> str | None:
    """Write the call's changes. On a conflict with another writer, write none and report why."""
    if not ((copy := command.state) and copy.changes):
        return None
    current = state_rows.read_fields(unit_of_work.tx, task.key)
    conflicts = [name for name in copy.changes if current.get(name) != copy.stored.get(name)]
    if conflicts:
        return (
            f"{command.action.name} ran, but its changes to the state were not saved, because "
            f"{', '.join(conflicts)} changed while it ran."
        )
    state_rows.write_fields(unit_of_work.tx, task.key, current | copy.changes, unit_of_work.now)
    entry = entries.StateChanged(call_index=command.call, changes=copy.changes)
    unit_of_work.append_entry(task, entry)
    return None
