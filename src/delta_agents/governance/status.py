"""A task's statuses, and the one table of which may follow which."""

from enum import StrEnum
from functools import cached_property


class Status(StrEnum):
    QUEUED = "queued"
    """A goal that waits for a busy agent. It is not a task yet."""
    RUNNING = "running"
    WAITING = "waiting"
    """It continues with no operator, at a time or on an event."""
    BLOCKED = "blocked"
    """It needs an operator."""
    PAUSED = "paused"
    COMPLETED = "completed"
    FAILED = "failed"
    ABORTED = "aborted"

    @cached_property
    def ended(self) -> bool:
        return not TRANSITIONS[self]


ACTIVE_STATUSES = (Status.RUNNING, Status.WAITING, Status.BLOCKED, Status.PAUSED)
_FROM_ACTIVE = frozenset({*ACTIVE_STATUSES, Status.FAILED, Status.ABORTED})
TRANSITIONS: dict[Status, frozenset[Status]] = {
    Status.QUEUED: frozenset({Status.RUNNING, Status.ABORTED}),
    Status.RUNNING: _FROM_ACTIVE - {Status.RUNNING} | {Status.COMPLETED},
    Status.WAITING: _FROM_ACTIVE | {Status.COMPLETED},
    Status.BLOCKED: _FROM_ACTIVE,
    Status.PAUSED: _FROM_ACTIVE - {Status.PAUSED},
    Status.COMPLETED: frozenset(),
    Status.FAILED: frozenset(),
    Status.ABORTED: frozenset(),
}
