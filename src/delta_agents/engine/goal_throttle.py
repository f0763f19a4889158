"""Admitting a burst of goals in slices, at the rate at which the engine can run their tasks."""

import asyncio
from collections import deque

from delta_agents.store.driver import Driver

SLICE_SIZE = 16


class GoalThrottle:
    """Admits `SLICE_SIZE` goals, in order of arrival, each time the driver clears its backlog.

    Starting more tasks than the CPU can serve finishes none of them sooner. It delays timers and
    aborts, and gives each full garbage collection more objects to traverse.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._admitted_count = 0
        self._waiters: deque[asyncio.Future[None]] = deque()

    async def wait_for_admission(self) -> None:
        """Return without yielding to the event loop, unless the current slice is full."""
        if self._admitted_count < SLICE_SIZE:
            self._count_admission()
            return
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        await waiter

    def _count_admission(self) -> None:
        self._admitted_count += 1
        if self._admitted_count == 1:
            self._driver.call_after_backlog(self._admit_slice)

    def _admit_slice(self) -> None:
        self._admitted_count = 0
        while self._waiters and self._admitted_count < SLICE_SIZE:
            if not (waiter := self._waiters.popleft()).cancelled():
                waiter.set_result(None)
                self._count_admission()
