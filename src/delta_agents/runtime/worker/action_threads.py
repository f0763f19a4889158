"""The threads that run `def` actions."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any

type _Job = tuple[Future[Any], Callable[[], Any]]


class DaemonThreadPool(Executor):
    """Starts threads on demand, so that a blocked action does not delay another.

    `ThreadPoolExecutor` joins its threads when the interpreter exits, so one action that hangs
    would keep the process alive. Closing an engine has already waited `drain_ms` for it, and
    recorded its outcome as unknown.
    """

    def __init__(self, max_threads: int, thread_name: str) -> None:
        self._max_threads = max_threads
        self._thread_name = thread_name
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle_threads = threading.Semaphore(0)
        self._is_shut_down = False

    def submit[**P, T](self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if self._is_shut_down:
            raise RuntimeError("cannot start an action after its engine has closed")
        if (
            not self._idle_threads.acquire(blocking=False)
            and len(self._threads) < self._max_threads
        ):
            name = f"{self._thread_name}_{len(self._threads)}"
            thread = threading.Thread(
                target=self._run_jobs, name=name, daemon=True, context=contextvars.Context()
            )
            thread.start()
            self._threads.append(thread)
        future: Future[T] = Future()
        self._jobs.put((future, partial(fn, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_shut_down = True
        self._jobs.put(None)
        for thread in self._threads if wait else ():
            thread.join()

    def _run_jobs(self) -> None:
        while job := self._jobs.get():
            _run_job(*job)
            del job  # An idle thread must not keep the last arguments and result alive.
            self._idle_threads.release()
        self._jobs.put(None)


def _run_job(future: Future[Any], function: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            result = function()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)
