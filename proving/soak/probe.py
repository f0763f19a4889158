"""Asking a worker process whether it has a coroutine for a task, whatever its lease says."""

import asyncio
import multiprocessing
import time
from multiprocessing.connection import Connection

_TIMEOUT_SECONDS = 0.1


class Probe:
    """The parent's end. `worker_end` is for `serve_probes` in the worker."""

    def __init__(self) -> None:
        self._connection, self.worker_end = multiprocessing.Pipe()
        self._is_unanswered = False

    async def may_be_running(self, task_id: str) -> bool:
        """True as well if the worker does not answer, as when it is frozen or starting."""
        try:
            if self._is_unanswered:
                if not self._connection.poll():
                    return True
                self._connection.recv()  # The answer to an earlier request.
            self._connection.send(task_id)
            self._is_unanswered, deadline = True, time.monotonic() + _TIMEOUT_SECONDS
            while not self._connection.poll():
                if time.monotonic() > deadline:
                    return True
                await asyncio.sleep(0.002)
            self._is_unanswered = False
            return self._connection.recv()
        except EOFError, OSError:  # It was killed meanwhile, and the caller asks again.
            return True

    def close(self) -> None:
        self._connection.close()


def serve_probes(connection: Connection) -> None:
    """The engine names a coroutine after its task, and keeps it until a call's thread returns."""

    def answer_probe() -> None:
        try:
            task_id = connection.recv()
        except EOFError:
            raise SystemExit("the soak's own process has exited") from None
        connection.send(any(job.get_name() == task_id for job in asyncio.all_tasks()))

    asyncio.get_running_loop().add_reader(connection.fileno(), answer_probe)
