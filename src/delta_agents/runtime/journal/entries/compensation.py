"""Entries for undoing the finished steps of a workflow."""

from delta_agents.governance.amount import ZERO, Amount
from delta_agents.runtime.journal.entries.calls import CallEntry
from delta_agents.runtime.journal.entries.codec import (
    Entry,
    define_record,
    stored_as,
    stored_inline,
)
from delta_agents.runtime.journal.entries.outcomes import TaskOutcome


@define_record
class CompensationHeld(CallEntry):
    """The estimate of `action`, which undoes the step's call, is held."""

    kind = "compensation_held"
    hold: Amount = stored_as("hold", default=ZERO, codec=Amount)


@define_record
class CompensationReleased(Entry):
    """The hold for undoing the step's call was released unused."""

    kind = "compensation_released"
    call_index: int = stored_as("call")


@define_record
class CompensationStarted(Entry):
    """The workflow stopped. Once its steps are undone, the task ends with `status`."""

    kind = "compensation_started"
    status: str | None = stored_as("status", default=None)
    """None if only the workflow failed, and the model that called it continues."""
    outcome: TaskOutcome = stored_inline(TaskOutcome)


@define_record
class CompensationCalled(Entry):
    """A call of `action` was created to undo the call `compensates`."""

    kind = "compensation_called"
    compensates: int = stored_as("compensates")
    action: str = stored_as("action")
    arguments: str = stored_as("arguments")
