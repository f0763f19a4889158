"""Entries for calls of actions and tools, and their approvals."""

from collections.abc import Sequence

from delta_agents.governance.amount import ZERO, Amount
from delta_agents.runtime.journal.entries.codec import (
    Entry,
    Record,
    define_record,
    stored_as,
    stored_inline,
)
from delta_agents.runtime.journal.entries.outcomes import CallResult, Resolution, ResultTrust


@define_record
class CallEntry(Entry):
    """An entry about one call."""

    call_index: int = stored_as("call")
    action: str = stored_as("action")


@define_record
class CallStarted(CallEntry):
    """The call was admitted and its cost is held."""

    kind = "call_started"
    aliases: Sequence[str] = stored_as("aliases", default=())
    read_only: bool = stored_as("tool", default=False)
    non_idempotent: bool = stored_as("once", default=False)
    reply_size: int = stored_as("reply_size", default=0)
    """The number of calls in the model's reply, if it has several."""
    idempotency_key: str | None = stored_as("idempotency_key", default=None)
    """Set if the key is inherited from an earlier call."""
    compensates: int | None = stored_as("compensates", default=None)
    """The call that this one undoes."""
    hold: Amount = stored_as("hold", default=ZERO, codec=Amount)


@define_record
class CallRefused(CallEntry):
    """A check refused the call."""

    kind = "call_refused"
    check: str = stored_as("check")
    text: str = stored_as("text")


@define_record
class CallUnaffordable(CallEntry):
    """The remaining budget does not cover the call."""

    kind = "call_unaffordable"
    axis: str = stored_as("axis")


@define_record
class CallFinished(CallEntry):
    """The call returned or raised."""

    kind = "call_finished"
    cost: Amount = stored_as("cost", default=ZERO, codec=Amount)
    duration_ms: int = stored_as("duration_ms", default=0)
    is_inconclusive: bool = stored_as("inconclusive", default=False)
    """An idempotent workflow step raised an exception that does not rule out its side effect."""
    result: CallResult = stored_inline(CallResult)
    trust: ResultTrust | None = stored_as("trust", default=None, codec=ResultTrust, private=True)


@define_record
class CallLost(CallEntry):
    """The call ended without a known outcome."""

    kind = "call_lost"
    reason: str = stored_as("why")
    timed_out: bool = stored_as("timed_out", default=False)
    duration_ms: int | None = stored_as("duration_ms", default=None)
    unknown_id: str | None = stored_as("unknown", default=None)
    """Set if the call must not run again until it is resolved."""
    exception: str | None = stored_as("exception", default=None)
    cost: Amount | None = stored_as("cost", default=None, codec=Amount)


@define_record
class CallResolved(Entry):
    """The outcome of a lost call became known."""

    kind = "call_resolved"
    call_index: int = stored_as("call")
    resolution: Resolution = stored_inline(Resolution)
    correction: Amount = stored_as("correction", codec=Amount)


@define_record
class CallRenamed(CallEntry):
    """The call was recorded under `alias`, and runs as `action`."""

    kind = "call_renamed"
    alias: str = stored_as("alias")


@define_record
class BudgetReserved(Entry):
    """A running action increased its hold."""

    kind = "reserved"
    call_index: int = stored_as("call")
    hold: Amount = stored_as("hold", codec=Amount)


@define_record
class MemoryReleased(Entry):
    """A running action released the memory part of its hold."""

    kind = "released"
    call_index: int = stored_as("call")
    memory: int = stored_as("memory")


@define_record
class ApprovalRequested(CallEntry):
    """The call needs approval."""

    kind = "approval_requested"
    approval_id: str = stored_as("id")
    reason: str = stored_as("why")


@define_record
class ApprovedArguments(Record):
    """The arguments that an approved call runs with."""

    schema_digest: str = stored_as("schema")
    arguments: str = stored_as("arguments")
    edited: bool = stored_as("edited")


@define_record
class Rejection(Record):
    """Why an approval was rejected or expired."""

    reason: str | None = stored_as("reason")


@define_record
class ApprovalDecided(CallEntry):
    """An approval was granted, was rejected or expired."""

    kind = "approval_decided"
    approval_id: str = stored_as("id")
    state: str = stored_as("state")
    decided_by: str | None = stored_as("by")
    approved: ApprovedArguments | None = stored_inline(ApprovedArguments, default=None)
    rejection: Rejection | None = stored_inline(Rejection, default=None)
