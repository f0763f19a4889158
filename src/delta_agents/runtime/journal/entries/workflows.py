"""Entries for workflow runs."""

from collections.abc import Sequence

from delta_agents.governance.amount import Amount
from delta_agents.runtime.journal.entries.codec import (
    Entry,
    define_record,
    stored_as,
    stored_inline,
)
from delta_agents.runtime.journal.entries.outcomes import CallResult


@define_record
class WorkflowStarted(Entry):
    """A workflow started."""

    kind = "workflow_started"
    call_index: int | None = stored_as("call", default=None)
    """None if the task was sent with the workflow."""
    workflow: str = stored_as("workflow")
    phases: Sequence[str] = stored_as("phases")
    input: str = stored_as("input")
    spent: Amount = stored_as("spent", codec=Amount)
    elapsed_ms: int = stored_as("elapsed_ms")


@define_record
class PhaseStarted(Entry):
    """The workflow entered a phase."""

    kind = "phase_started"
    phase: str = stored_as("phase")


@define_record
class StepStarted(Entry):
    """A step created its call."""

    kind = "step_started"
    step: str = stored_as("step")
    action: str = stored_as("action")
    arguments: str = stored_as("arguments")
    escalation_reason: str | None = stored_as("escalated", default=None)
    repeats: int | None = stored_as("repeats", default=None)
    """The undone call that a retry of the task makes again."""


@define_record
class StepRenamed(Entry):
    """The finished step `alias` is now named `step`."""

    kind = "step_renamed"
    step: str = stored_as("step")
    alias: str = stored_as("alias")


@define_record
class BackoffStarted(Entry):
    """A failed step is retried at `retry_at`, in epoch milliseconds."""

    kind = "backoff_started"
    call_index: int = stored_as("call")
    retry_at: int = stored_as("until")


@define_record
class WorkflowFinished(Entry):
    """A workflow that the model called ended."""

    kind = "workflow_finished"
    workflow: str = stored_as("workflow")
    result: CallResult = stored_inline(CallResult)
