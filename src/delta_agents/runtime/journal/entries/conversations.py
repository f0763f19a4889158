"""Entries for state that persists across the turns of a conversation."""

from typing import Any

from delta_agents.governance.amount import ZERO, Amount
from delta_agents.runtime.journal.entries.calls import CallEntry
from delta_agents.runtime.journal.entries.codec import Entry, define_record, stored_as


@define_record
class HandedOff(Entry):
    """Another agent took over the task and its conversation."""

    kind = "handed_off"
    from_agent: str = stored_as("from")
    to_agent: str = stored_as("to")


@define_record
class StateChanged(Entry):
    """The call, whose result is in the same commit, wrote these fields of the state."""

    kind = "state_changed"
    call_index: int = stored_as("call")
    changes: dict[str, Any] = stored_as("changes")


@define_record
class CallDeferred(CallEntry):
    """The call moved to a task of its own, with `budget`, to wait there for approval."""

    kind = "call_deferred"
    task_id: str = stored_as("task_id")
    budget: Amount = stored_as("budget", default=ZERO, codec=Amount)
    text: str = stored_as("text")


@define_record
class StateLoaded(Entry):
    """The state of the key when the task first ran an agent that has a `state_type`."""

    kind = "state_loaded"
    fields: dict[str, Any] = stored_as("fields", private=True)
