"""Entries for delegation. `ref` identifies a delegation within its parent task."""

from delta_agents.governance.amount import Amount
from delta_agents.runtime.journal.entries.codec import (
    Entry,
    define_record,
    stored_as,
    stored_inline,
)
from delta_agents.runtime.journal.entries.outcomes import TaskOutcome


@define_record
class Delegated(Entry):
    """A delegation was accepted."""

    kind = "delegated"
    ref: str = stored_as("ref")
    call_index: int = stored_as("call")
    agent: str = stored_as("agent")


@define_record
class SubtaskQueued(Entry):
    """The delegation is funded, and its agent is busy."""

    kind = "subtask_queued"
    ref: str = stored_as("ref")
    message_id: str = stored_as("message_id")


@define_record
class SubtaskStarted(Entry):
    """The delegation's task was created."""

    kind = "subtask_started"
    ref: str = stored_as("ref")
    task_id: str = stored_as("task_id")


@define_record
class SubtaskFinished(Entry):
    """The delegation's task ended, or the delegation was refused or unsent."""

    kind = "subtask_finished"
    ref: str = stored_as("ref")
    task_id: str | None = stored_as("task_id", default=None)
    status: str = stored_as("status")
    duration_ms: int | None = stored_as("duration_ms", default=None)
    outcome: TaskOutcome = stored_inline(TaskOutcome)
    call_index: int | None = stored_as("call", default=None)
    """Set if the delegation was refused before it was accepted."""
    error_class: str | None = stored_as("refused", default=None)
    """The name of the exception that refused the delegation."""
    cost: Amount = stored_as("cost", codec=Amount)
