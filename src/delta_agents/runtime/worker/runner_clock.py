"""A runner's measure of its task's duration, and the timer that ends it."""

import asyncio
from collections.abc import Callable

from delta_agents.runtime.transaction.task_clock import TaskClock
from delta_agents.runtime.worker.stalls import StallMonitor

_NORMAL_COMMIT_SECONDS = 0.1


class RunnerClock:
    """A monotonic clock that stops once a store wait has lasted longer than a normal commit.

    It also stops while an action of another tree blocks the event loop.
    """

    def __init__(self, stalls: StallMonitor, task_clock: TaskClock) -> None:
        self.task_clock = task_clock
        self.timer: asyncio.TimerHandle | None = None
        """Set while the task's clock runs."""
        self.stall_seconds = 0.0
        """How long the actions of its own tree have blocked the event loop."""
        self._stalls = stalls
        # The excluded seconds and the stop time. One tuple, since transactions read it on threads.
        self._state: tuple[float, float | None] = (0.0, None)

    def read_monotonic(self) -> float:
        (excluded_seconds, stop_time), now = self._state, self._stalls.read_clock()
        if stop_time is not None and now > stop_time:
            now = stop_time
        return now - excluded_seconds + self.stall_seconds

    def read_task_time(self) -> int:
        return self.task_clock.read_time(self.read_monotonic())

    def start_wait(self) -> None:
        self._state = (self._state[0], self._stalls.read_clock() + _NORMAL_COMMIT_SECONDS)

    def end_wait(self) -> None:
        excluded_seconds, stop_time = self._state
        if stop_time is not None and (now := self._stalls.read_clock()) > stop_time:
            excluded_seconds += now - stop_time
        self._state = (excluded_seconds, None)

    def start_timer(self, on_deadline: Callable[[], None]) -> None:
        """Call `on_deadline` when the task time reaches the deadline of `task_clock`."""
        seconds = self._read_remaining_ms() / 1000
        self._schedule_check(seconds, on_deadline, self._stalls.total_seconds)

    def cancel_timer(self) -> None:
        if self.timer:
            self.timer.cancel()
        self.timer = None

    def _read_remaining_ms(self) -> int:
        return self.task_clock.deadline - self.read_task_time()

    def _schedule_check(
        self, seconds: float, on_deadline: Callable[[], None], stall_seconds: float
    ) -> None:
        self.timer = asyncio.get_running_loop().call_later(
            seconds, self._check_deadline, on_deadline, stall_seconds
        )

    def _check_deadline(self, on_deadline: Callable[[], None], stall_seconds: float) -> None:
        """`stall_seconds` is the engine's total stall time when the timer started."""
        if self._state[1] is not None:
            self._schedule_check(_NORMAL_COMMIT_SECONDS, on_deadline, stall_seconds)
        elif self._read_remaining_ms() > 1 or self._stalls.total_seconds != stall_seconds:
            self.start_timer(on_deadline)
        else:
            on_deadline()
