"""Event loops on one virtual clock. Each is a process that can be frozen or killed."""

import asyncio
import heapq
import itertools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_MAX_CALLBACKS = 1_000_000


class LivelockError(Exception):
    pass


class Scheduler:
    def __init__(self) -> None:
        self.now = 0.0
        self.ready: deque[tuple[Loop, asyncio.Handle]] = deque()
        self.loops: list[Loop] = []
        self._timers: list[tuple[float, int, Loop, asyncio.Handle]] = []
        self._order = itertools.count()

    def schedule_at(self, when: float, loop: Loop, handle: asyncio.Handle) -> None:
        heapq.heappush(self._timers, (when, next(self._order), loop, handle))

    def run(self, main: asyncio.Future[Any]) -> None:
        outer = asyncio._get_running_loop()
        try:
            for _ in range(_MAX_CALLBACKS):
                if main.done():
                    return
                self._run_next()
            raise LivelockError(f"{_MAX_CALLBACKS:,} callbacks ran by {self.now:.3f} s")
        finally:
            for loop in self.loops:
                loop.discard_tasks()
            asyncio._set_running_loop(outer)

    def _run_next(self) -> None:
        if not self.ready:
            self.now = max(self.now, self._timers[0][0])
            while self._timers and self._timers[0][0] <= self.now:
                self.ready.append(heapq.heappop(self._timers)[2:])
        loop, handle = self.ready.popleft()
        if loop.dead or handle.cancelled():
            return
        if loop.frozen_until > self.now:
            self.schedule_at(loop.frozen_until, loop, handle)
            return
        asyncio._set_running_loop(loop)
        handle._run()


class Loop(asyncio.AbstractEventLoop):
    def __init__(
        self,
        scheduler: Scheduler,
        thread_delay: Callable[[], float],
        on_error: Callable[[BaseException], None],
    ) -> None:
        self.dead = False
        self.frozen_until = 0.0
        self.tasks: list[asyncio.Task[Any]] = []
        """Kept so that the garbage collector never runs a dead process's `finally` blocks."""
        self._scheduler = scheduler
        self._thread_delay = thread_delay
        self._on_error = on_error
        scheduler.loops.append(self)

    def time(self) -> float:
        return self._scheduler.now

    def call_soon(self, callback, *args, context=None):
        handle = asyncio.Handle(callback, args, self, context)
        self._scheduler.ready.append((self, handle))
        return handle

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        self._scheduler.schedule_at(when, self, handle)
        return handle

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        task = asyncio.Task(coro, loop=self, **options)
        self.tasks.append(task)
        return task

    def run_in_executor(self, executor, func, *args):
        """Like a thread, it takes a while and runs even if its future is cancelled."""
        future = self.create_future()

        def complete_future() -> None:
            result = func(*args)
            if not future.done():
                future.set_result(result)

        self.call_later(self._thread_delay(), complete_future)
        return future

    def call_exception_handler(self, context):
        if not self.dead:
            self._on_error(context.get("exception") or RuntimeError(context["message"]))

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    def discard_tasks(self) -> None:
        """Unwind what was left suspended, where nothing that it does can matter."""
        self.dead = True
        asyncio._set_running_loop(self)
        while self.tasks:
            coroutine = self.tasks.pop().get_coro()
            while coroutine.cr_frame:  # Its clean-up may wait for something too.
                with suppress(Exception, asyncio.CancelledError):
                    coroutine.throw(asyncio.CancelledError)

    def _timer_handle_cancelled(self, handle) -> None:
        pass
