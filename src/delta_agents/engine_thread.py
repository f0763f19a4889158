"""An engine on an event loop and a thread of its own."""

import asyncio
import os
import sys
import threading
from collections.abc import Coroutine
from typing import Any

from delta_agents.engine import Delta
from delta_agents.engine.interrupts import is_interrupting
from delta_agents.errors import DeltaError

_open_engines: set[EngineThread] = set()


def _close_open_engines() -> None:
    for engine in list(_open_engines):
        engine.close_engine(getattr(sys, "last_exc", None))


# The hook that `concurrent.futures` uses. Importing `Delta` has registered that one, so this runs
# before it, while threads can still start. `atexit` would be too late to settle calls in flight.
threading._register_atexit(_close_open_engines)  # type: ignore[attr-defined]


class EngineThread:
    def __init__(self, delta: Delta) -> None:
        self._delta = delta
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closed = False

    def open_engine(self) -> None:
        with self._lock:
            if self._loop is None:
                self._start_thread()

    def run_coroutine[T](
        self, loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]
    ) -> T:
        future = asyncio.run_coroutine_threadsafe(coroutine, loop)
        try:
            return future.result()
        except KeyboardInterrupt:
            self._mark_interrupted(loop)
            raise
        finally:
            future.cancel()  # After Ctrl-C this stops the wait. The task runs until `close`.

    def close_engine(self, cause: BaseException | None = None) -> None:
        """`cause` is the exception that ends the program, if it is no longer being handled."""
        with self._lock:
            loop = self._loop
            if loop is None or self._pid != os.getpid():
                return
            _open_engines.discard(self)
            try:
                if is_interrupting(cause or sys.exception()):
                    self._mark_interrupted(loop)
                self.run_coroutine(loop, self._delta.close())
            finally:
                self._loop, self._closed = None, True
                self._stop_loop(loop)

    def request_close(self) -> None:
        """For a finalizer, which may run on any thread and so must not wait."""
        if self in _open_engines:
            threading.Thread(target=self.close_engine, name="delta-close").start()

    def get_running_loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None and not self._closed:
            self.open_engine()
        if self._loop is None:
            raise DeltaError("the engine is closed; call open(), or stay inside its `with` block")
        if self._pid != os.getpid():
            raise DeltaError(
                "this engine was opened before a fork; open it in each process instead"
            )
        if threading.current_thread() is self._thread:
            raise DeltaError("an async action cannot block on its own engine; use its ctx instead")
        return self._loop

    def _mark_interrupted(self, loop: asyncio.AbstractEventLoop) -> None:
        marking = self._delta._pending_sends.mark_interrupted()
        asyncio.run_coroutine_threadsafe(marking, loop).result()

    def _start_thread(self) -> None:
        loop, self._pid = asyncio.new_event_loop(), os.getpid()
        self._stopping = loop.create_future()
        self._thread = threading.Thread(
            target=self._run_loop, args=(loop,), name="delta", daemon=True
        )
        self._thread.start()
        try:
            self.run_coroutine(loop, self._delta.open())
        except BaseException:
            self._stop_loop(loop)
            raise
        self._loop = loop
        _open_engines.add(self)

    def _run_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(asyncio.wait([self._stopping]))

    def _stop_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        loop.call_soon_threadsafe(self._stopping.set_result, None)
        self._thread.join()
