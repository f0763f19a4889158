"""Worker processes, and the pipe on which they report what they really did."""

import asyncio
import fcntl
import json
import logging
import multiprocessing
import os
import random
import resource
import signal
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from delta_agents import Agent, Clock, Delta, StoreError
from proving import team
from proving.environment import Environment, Observation
from proving.provider import RandomModel
from proving.soak.probe import Probe, serve_probes

DELAY_SCALE = 0.25
_PIPE_BYTES = 1 << 20


def create_agents(seed: int) -> list[Agent]:
    return team.create_random_team(random.Random(seed), DELAY_SCALE, least=4)


class JumpingClock(Clock):
    """The wall clock as the workers see it."""

    def __init__(self, offset_ms: Any) -> None:
        super().__init__()
        self._offset_ms = offset_ms

    def now(self) -> int:
        return super().now() + self._offset_ms.value


class WorkerPool:
    def __init__(self, store: str, seed: int, size: int) -> None:
        # Forking from a process that has imported everything makes a restart cheap.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([__name__, "delta_agents.store.postgres.job_worker"])
        self.offset_ms = self._context.Value("q", 0, lock=False)
        self.refusals = self._context.Value("q", 0, lock=False)
        """Changes whenever a worker logs an error of the store's."""
        self.observations: list[Observation] = []
        self.happened: set[str] = set()
        self._probes: dict[BaseProcess, Probe] = {}
        self._reader, self._writer = self._context.Pipe(duplex=False)
        fcntl.fcntl(self._reader.fileno(), fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        os.set_blocking(self._reader.fileno(), False)
        self._partial = b""
        self._arguments = (store, seed, self._writer, self.offset_ms, self.refusals)
        self.workers = [self._start_worker() for _ in range(size)]

    def collect_observations(self) -> None:
        with suppress(BlockingIOError):
            while data := os.read(self._reader.fileno(), _PIPE_BYTES):
                *lines, self._partial = (self._partial + data).split(b"\n")
                for line in lines:
                    self.observations.append(observation := Observation(*json.loads(line)))
                    self.happened.add(observation.idempotency_key)

    async def may_be_running(self, task_id: str) -> bool:
        """False only if each worker that has not exited says that it does not run the task."""
        probes = list(self._probes.values())
        return any(await asyncio.gather(*(probe.may_be_running(task_id) for probe in probes)))

    def kill_worker(self, worker: BaseProcess) -> None:
        worker.kill()
        self._replace_worker(worker)

    def replace_exited(self) -> None:
        for worker in [each for each in self.workers if not each.is_alive()]:
            self.observations.append(
                Observation("fault", "", f"a worker exited with {worker.exitcode}")
            )
            self._replace_worker(worker)

    def limit_files(self, size: int) -> None:
        """Writes past this offset of any file fail in the workers."""
        for worker in self.workers:
            with suppress(ProcessLookupError):
                resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def stop_workers(self) -> None:
        for worker in self.workers:
            worker.terminate()
        for worker in self.workers:
            worker.join(10)
            if worker.is_alive():
                self.observations.append(
                    Observation("fault", "", "a worker did not close when asked to")
                )
                worker.kill()
                worker.join()
            self._probes.pop(worker).close()
        self.workers = []
        self.collect_observations()

    def _replace_worker(self, worker: BaseProcess) -> None:
        worker.join()
        self._probes.pop(worker).close()
        self.workers[self.workers.index(worker)] = self._start_worker()
        worker.close()

    def _start_worker(self) -> BaseProcess:
        probe = Probe()
        with probe.worker_end:
            arguments = (*self._arguments, probe.worker_end)
            worker = self._context.Process(target=_run_worker, args=arguments, daemon=True)
            worker.start()
        self._probes[worker] = probe
        return worker


def _run_worker(
    store: str, seed: int, pipe: Connection, offset_ms: Any, refusals: Any, probes: Connection
) -> None:
    def count_and_drop(record: logging.LogRecord) -> bool:
        refusals.value += any(isinstance(each, StoreError) for each in record.args or ())
        return False

    logging.lastResort.addFilter(count_and_drop)
    # For the whole process, since leases read the wall clock without the engine's `Clock`.
    true_ns = time.time_ns
    time.time_ns = lambda: true_ns() + offset_ms.value * 1_000_000
    time.time = lambda: time.time_ns() / 1e9

    def note(deed: Observation) -> None:
        # One write below PIPE_BUF is atomic, and outlives the process.
        os.write(pipe.fileno(), f"{json.dumps(deed)}\n".encode())

    environment = Environment(random.Random(), note, DELAY_SCALE)
    members = create_agents(seed)
    delta = Delta(
        members,
        RandomModel(environment, [agent.name for agent in members]),
        store,
        resources=environment,
        on_error=environment.on_error,
        backoff_ms=20,
        model_timeout_ms=500,
        drain_ms=2000,
    )
    asyncio.run(_serve_until_stopped(delta, probes))


async def _serve_until_stopped(delta: Delta, probes: Connection) -> None:
    serve_probes(probes)
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    while not stop.is_set():
        try:
            async with delta:
                await stop.wait()
        except StoreError:  # It started during a fault. A supervisor would start it again.
            await asyncio.sleep(0.1)
