"""Entries for a task's creation, status and spend."""

from delta_agents.governance.amount import Amount
from delta_agents.governance.status import Status
from delta_agents.runtime.journal.entries.codec import (
    Entry,
    define_record,
    stored_as,
    stored_inline,
)
from delta_agents.runtime.journal.entries.outcomes import TaskOutcome
from delta_agents.runtime.journal.task_spec import TaskSpec


@define_record
class TaskCreated(Entry):
    """The first entry of every journal."""

    kind = "created"
    spec: TaskSpec = stored_inline(
        None,
        private_keys=(
            "deps",
            "deps_type",
            "guarded_for",
            "guardrail_requests",
            "has_explicit_scope",
            "refusal",
            "stream",
        ),
    )


@define_record
class StatusEntry(Entry):
    """A status change of an active task. The kind is the new status."""

    code: str | None = stored_as("code", default=None)
    reason: str | None = stored_as("reason", default=None)
    until: int | None = stored_as("until", default=None)


@define_record
class TaskRunning(StatusEntry):
    """The task is no longer waiting, blocked or paused."""

    kind = "running"


@define_record
class TaskWaiting(StatusEntry):
    """The task continues with no operator, at `until` or on the event that `code` names."""

    kind = "waiting"


@define_record
class TaskBlocked(StatusEntry):
    """The task cannot continue until the cause in `code` is removed."""

    kind = "blocked"


@define_record
class TaskPaused(StatusEntry):
    """The task or one of its ancestors was paused."""

    kind = "paused"


@define_record
class EndEntry(Entry):
    """The end of a task. The kind is the final status."""

    outcome: TaskOutcome = stored_inline(TaskOutcome)

    @property
    def status(self) -> Status:
        return Status(self.kind)


@define_record
class TaskCompleted(EndEntry):
    """The task produced its output."""

    kind = "completed"


@define_record
class TaskFailed(EndEntry):
    """The task failed, and may be retried."""

    kind = "failed"


@define_record
class TaskAborted(EndEntry):
    """The task was aborted, or an ancestor ended."""

    kind = "aborted"


@define_record
class TaskRecovered(Entry):
    """The task was released because its engine stopped."""

    kind = "recovered"
    recovery_count: int = stored_as("times")


@define_record
class MemoryUsed(Entry):
    """The task stored or recalled memories."""

    kind = "memory_used"
    cost: Amount = stored_as("cost", codec=Amount)


@define_record
class CostCorrected(Entry):
    """The cost of a settled call changed, in this task or a descendant."""

    kind = "cost_corrected"
    difference: Amount = stored_as("by", codec=Amount)
    task_id: str = stored_as("task_id")


@define_record
class AccountThreshold(Entry):
    """A call of this task took an account's spend to `percent` of its limit."""

    kind = "account_threshold"
    account: str = stored_as("account")
    period: str | None = stored_as("period", default=None)
    percent: int = stored_as("percent")


@define_record
class SpendReleased(Entry):
    """An operator released the subtree's unconfirmed spend. `CostCorrected` entries refund it."""

    kind = "spend_released"
    amount: Amount = stored_as("amount", codec=Amount)
    reason: str = stored_as("reason")
    operator: str | None = stored_as("by", default=None)


STATUS_ENTRIES: dict[Status, type[StatusEntry]] = {
    Status(entry_class.kind): entry_class
    for entry_class in (TaskRunning, TaskWaiting, TaskBlocked, TaskPaused)
}
END_ENTRIES: dict[Status, type[EndEntry]] = {
    Status(entry_class.kind): entry_class
    for entry_class in (TaskCompleted, TaskFailed, TaskAborted)
}
