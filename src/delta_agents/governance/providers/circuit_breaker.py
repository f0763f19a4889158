"""The circuit breaker of a model endpoint: closed, open with one probe, or resuming.

Times are epoch milliseconds.
"""

from dataclasses import dataclass, field

FAILURES_TO_OPEN = 3
MAX_COOLDOWN_MS = 10_000
MAX_RETRY_AFTER_MS = 3_600_000
"""Bounds the effect of one wrong header, which every worker would obey."""
_CONCURRENCY_TO_CLOSE = 64
_QUIET_MS = 60_000


@dataclass(slots=True)
class CircuitBreaker:
    failure_count: int = 0
    """Consecutive failed requests, of any task."""
    concurrency: int = 0
    """The requests allowed in flight: 1 while open, more while resuming, and 0 for any number."""
    in_flight: list[str] = field(default_factory=list)
    """The tasks that were admitted under `concurrency`."""
    opened_at: int = 0
    cooldown_ms: int = 0
    cooldown_until: int = 0
    retry_at: int = 0
    """The latest `Retry-After`."""
    failed_at: int = 0
    error: str = ""
    """The failure that opened it."""

    @property
    def is_open(self) -> bool:
        return self.concurrency == 1

    def compute_start_time(self, now: int) -> int | None:
        """The earliest time for another request, or None if one in flight must end first."""
        if self.concurrency and len(self.in_flight) >= self.concurrency:
            return None
        return max(now, self.cooldown_until, self.retry_at)

    def add_request(self, task_id: str) -> None:
        if self.concurrency:
            self.in_flight.append(task_id)

    def remove_request(self, task_id: str) -> bool:
        """Return whether the outcome of the task's request says anything of the current state."""
        if task_id in self.in_flight:
            self.in_flight.remove(task_id)
            return True
        return not self.concurrency

    def record_success(self, task_id: str) -> None:
        """Each success allows one more request in flight, which doubles them every round trip."""
        if self.remove_request(task_id):
            self.failure_count = 0
            self.concurrency += bool(self.concurrency)
            if self.concurrency > _CONCURRENCY_TO_CLOSE:
                self._close_circuit()

    def record_failure(
        self, task_id: str, error: str, retry_after_ms: int, backoff_ms: int, now: int
    ) -> None:
        """Count a failure. `backoff_ms` is the first cooldown, which each failed probe doubles."""
        self.failed_at = now
        if retry_after_ms:
            self.retry_at = max(self.retry_at, now + min(retry_after_ms, MAX_RETRY_AFTER_MS))
        if self.remove_request(task_id):
            self.failure_count += 1
        elif self.is_open or not retry_after_ms:
            return
        if self.is_open:
            self.cooldown_ms = min(max(2 * self.cooldown_ms, 1), MAX_COOLDOWN_MS)
        elif retry_after_ms or self.failure_count >= FAILURES_TO_OPEN:
            self.concurrency, self.in_flight, self.opened_at, self.error = 1, [], now, error
            self.cooldown_ms = min(backoff_ms, MAX_COOLDOWN_MS)
        else:
            return
        self.cooldown_until = now + self.cooldown_ms

    def expire_failures(self, now: int) -> None:
        """Close after a minute without failure. Only a successful probe ends the open state."""
        if not self.is_open and now - self.failed_at > _QUIET_MS:
            self._close_circuit()

    def shift_times(self, offset_ms: int) -> None:
        self.opened_at += offset_ms
        self.cooldown_until += offset_ms
        self.retry_at += offset_ms
        self.failed_at += offset_ms

    def _close_circuit(self) -> None:
        self.failure_count, self.concurrency, self.in_flight, self.error = 0, 0, [], ""
