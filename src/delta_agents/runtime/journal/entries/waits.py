"""Entries for calls that wait for a time, a signal or the user."""

from delta_agents.runtime.journal.entries.codec import Entry, define_record, stored_as


@define_record
class WaitStarted(Entry):
    """A `Sleep` or `WaitForSignal` step started. `due_at` is in epoch milliseconds."""

    kind = "wait_started"
    call_index: int = stored_as("call")
    signal: str | None = stored_as("signal", default=None)
    due_at: int | None = stored_as("until", default=None)


@define_record
class SignalDiscarded(Entry):
    """A stored signal failed a validator that its sender could not run."""

    kind = "signal_discarded"
    signal: str = stored_as("signal")
    reason: str = stored_as("reason")
