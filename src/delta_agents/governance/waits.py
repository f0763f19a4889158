"""Every reason that a task is not running, and the one table of what each reason implies."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from delta_agents.governance.status import Status


class WaitReason(StrEnum):
    """Each value is stored, and is the `code` of a task that is blocked, paused or waiting."""

    APPROVAL_NEEDED = "approval_needed"
    OUTCOME_UNKNOWN = "outcome_unknown"
    CODE_CHANGED = "code_changed"
    NO_WORKER = "no_worker"
    STORE_ROLLED_BACK = "store_rolled_back"
    COMPENSATION_FAILED = "compensation_failed"
    PAUSED = "paused"
    BUSY_AGENT = "busy_agent"
    SUBTASKS = "subtasks"
    ACTION_SUBTASKS = "action_subtasks"
    MODEL_PERMIT = "model_permit"
    BACKOFF = "backoff"
    TOKEN_COUNT = "token_count"
    CALLBACK = "callback"
    FUNDS = "funds"
    PROVIDER_OUTAGE = "provider_outage"
    RATE_LIMIT = "rate_limit"
    TIMER = "timer"
    SIGNAL = "signal"
    USER_INPUT = "user_input"

    @property
    def policy(self) -> WaitPolicy:
        return WAIT_POLICIES[self]


class WaitPolicy(NamedTuple):
    status: Status
    clock_runs: bool = False
    """Whether the wait counts against `duration_ms`. It requires `keeps_runner`."""
    keeps_runner: bool = False
    """Whether a coroutine stays with the task. Such a wait is in memory only."""
    returns_to_caller: bool = False
    """Whether `send`, `stream` and `wait` return, instead of waiting with the task."""
    ended_by_resume: bool = False
    ended_only_by_resume: bool = False


_NEEDS_OPERATOR = WaitPolicy(Status.BLOCKED, returns_to_caller=True)
WAIT_POLICIES: dict[WaitReason, WaitPolicy] = {
    WaitReason.APPROVAL_NEEDED: _NEEDS_OPERATOR,
    WaitReason.OUTCOME_UNKNOWN: _NEEDS_OPERATOR,
    WaitReason.CODE_CHANGED: _NEEDS_OPERATOR._replace(ended_by_resume=True),
    WaitReason.NO_WORKER: _NEEDS_OPERATOR,
    WaitReason.STORE_ROLLED_BACK: _NEEDS_OPERATOR._replace(
        ended_by_resume=True, ended_only_by_resume=True
    ),
    WaitReason.COMPENSATION_FAILED: _NEEDS_OPERATOR._replace(
        ended_by_resume=True, ended_only_by_resume=True
    ),
    WaitReason.PAUSED: WaitPolicy(Status.PAUSED),
    WaitReason.BUSY_AGENT: WaitPolicy(Status.QUEUED),
    WaitReason.SUBTASKS: WaitPolicy(Status.RUNNING),
    WaitReason.ACTION_SUBTASKS: WaitPolicy(Status.RUNNING, keeps_runner=True),
    WaitReason.MODEL_PERMIT: WaitPolicy(Status.RUNNING, keeps_runner=True),
    WaitReason.BACKOFF: WaitPolicy(Status.RUNNING, clock_runs=True, keeps_runner=True),
    WaitReason.TOKEN_COUNT: WaitPolicy(Status.RUNNING, clock_runs=True, keeps_runner=True),
    WaitReason.CALLBACK: WaitPolicy(Status.RUNNING, clock_runs=True, keeps_runner=True),
    WaitReason.FUNDS: WaitPolicy(Status.WAITING),
    WaitReason.PROVIDER_OUTAGE: WaitPolicy(Status.WAITING),
    WaitReason.RATE_LIMIT: WaitPolicy(Status.WAITING),
    WaitReason.TIMER: WaitPolicy(Status.WAITING, returns_to_caller=True),
    WaitReason.SIGNAL: WaitPolicy(Status.WAITING, returns_to_caller=True),
    WaitReason.USER_INPUT: WaitPolicy(Status.WAITING, returns_to_caller=True),
}


@dataclass(frozen=True, slots=True)
class Wait:
    """A stored wait. It may end early, so the code that starts it must check its condition again.

    Attributes:
        reason: Selects the row of `WAIT_POLICIES`.
        message: The task's `reason` while it waits.
        topic: `UnitOfWork.notify_topic` with this name ends it, under any key.
        due_at: When it ends, in epoch milliseconds.
        rank: Waits on one topic end by ascending `rank`, then in the order that they started.
        subject: What it is for, such as a signal's name.
    """

    reason: WaitReason
    message: str
    topic: str | None = None
    due_at: int | None = None
    rank: int = 0
    subject: str | None = None

    def to_stored(self) -> list[Any]:
        optional = [self.topic, self.due_at, self.rank, self.subject]
        return [self.reason.value, self.message, *(optional if any(optional) else ())]

    @staticmethod
    def from_stored(data: list[Any]) -> Wait:
        return Wait(WaitReason(data[0]), *data[1:])


PAUSE = Wait(WaitReason.PAUSED, "Paused until it is resumed.")


def should_return(status: Status, code: str | None) -> bool:
    """Whether `send`, `stream` and `wait` return for a task with this `status` and `code`."""
    if status is Status.WAITING:
        return WaitReason(code or "").policy.returns_to_caller
    return status.ended or status is Status.BLOCKED
