"""Detecting `async def` actions that block the event loop, so that other tasks are not charged."""

import logging
import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any

from delta_agents.runtime.settings import Clock
from delta_agents.runtime.transaction.commands import InvokeAction

log = logging.getLogger("delta_agents")
_MIN_STALL_SECONDS = 0.02
_MIN_LOGGED_SECONDS = 0.25
_LOG_INTERVAL_SECONDS = 60


class StallMonitor:
    """A monotonic clock that stops while an action blocks the event loop."""

    def __init__(self, clock: Clock) -> None:
        self._read_monotonic = clock.monotonic
        # The total stall time, and when the currently running action was resumed. They are one
        # tuple because transactions read both from other threads.
        self._state: tuple[float, float | None] = (0.0, None)
        self._next_log_times: dict[str, float] = {}

    @property
    def total_seconds(self) -> float:
        return self._state[0]

    def read_clock(self) -> float:
        """Return monotonic seconds, minus the total stall time."""
        total_seconds, resumed_at = self._state
        return (self._read_monotonic() if resumed_at is None else resumed_at) - total_seconds

    @types.coroutine
    def measure_action[T](
        self, command: InvokeAction, awaitable: Awaitable[T], on_stall: Callable[[float], None]
    ) -> Generator[Any, Any, T]:
        """Await `awaitable`, and report each step that blocked to `command` and `on_stall`."""
        steps = awaitable.__await__()
        resume: Callable[[Any], Any] = steps.send
        value: Any = None
        while True:
            resumed_at = self._read_monotonic()
            self._state = (self._state[0], resumed_at)
            try:
                yielded = resume(value)
            except StopIteration as stop:
                result: T = stop.value
                return result
            finally:
                now = self._read_monotonic()
                if (seconds := now - resumed_at) < _MIN_STALL_SECONDS:
                    self._state = (self._state[0], None)
                else:
                    self._state = (self.total_seconds + seconds, None)
                    command.stall_seconds += seconds
                    on_stall(seconds)
                    self._log_stall(command.action.name, seconds, now)
            try:
                resume, value = steps.send, (yield yielded)
            except BaseException as error:
                resume, value = steps.throw, error

    def _log_stall(self, name: str, seconds: float, now: float) -> None:
        if seconds >= _MIN_LOGGED_SECONDS and now >= self._next_log_times.get(name, now):
            self._next_log_times[name] = now + _LOG_INTERVAL_SECONDS
            log.warning(
                "action %s blocked the event loop for %d ms, which delayed every other task; "
                "declare it with `def` so that it runs in a thread, or await an async client",
                name,
                seconds * 1000,
            )
