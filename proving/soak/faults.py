"""The real faults. Each returns once it is over."""

import asyncio
import errno
import os
import random
import resource
import shutil
import signal
import sqlite3
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from proving.environment import JUMP_MS
from proving.soak.server import LEASE_SECONDS, Server
from proving.soak.worker_pool import WorkerPool

SMALL_DISK_BYTES = 1 << 30
_FAULT_SECONDS = 30


def is_small_disk(folder: Path) -> bool:
    """Whether the directory is a small file system of its own, which is safe to fill."""
    return folder.is_mount() and shutil.disk_usage(folder).total <= SMALL_DISK_BYTES


class FaultInjector:
    def __init__(
        self,
        pool: WorkerPool,
        store: str,
        rng: random.Random,
        server: Server | None,
        small_disk: Path | None,
    ) -> None:
        """`small_disk` is the file system that holds the store, if it may be filled."""
        self.done = Counter[str]()
        self._pool, self._store, self._random = pool, store, rng
        self._server, self._small_disk = server, small_disk
        self.others = [self.jump_clock, self.freeze_worker]
        """Those but `kill` that suit the store."""
        self.others += [self.restart_server] if server else [self.limit_files, self.lock_file]
        self.others += [self.fill_disk] if small_disk else []

    def kill_worker(self) -> None:
        self._pool.kill_worker(self._random.choice(self._pool.workers))
        self.done["kill -9"] += 1

    async def jump_clock(self) -> None:
        direction = self._random.choice((-1, 1))
        self._pool.offset_ms.value += direction * JUMP_MS
        if self._server:
            self._server.set_clock(self._pool.offset_ms.value)
        self.done["clock jump"] += 1

    async def freeze_worker(self) -> None:
        """For long enough to lose a lease."""
        pid, seconds = self._random.choice(self._pool.workers).pid, 2 * LEASE_SECONDS
        os.kill(pid, signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds)
        finally:
            os.kill(pid, signal.SIGCONT)
        self.done["frozen process"] += 1

    async def limit_files(self) -> None:
        """Needs no disk of its own, but SQLite sees an I/O error rather than a full disk."""
        self._pool.limit_files(self._random.choice((0, 100_000)))
        await self._wait_for_refusals("file size limit")
        self._pool.limit_files(resource.RLIM_INFINITY)

    async def fill_disk(self) -> None:
        if not self._server:  # Or SQLite would go on reusing the space of its log.
            await asyncio.to_thread(self._execute_sql, "PRAGMA wal_checkpoint(TRUNCATE)")
        with tempfile.TemporaryFile(buffering=0, dir=self._small_disk) as ballast:
            await asyncio.to_thread(_fill_file, ballast)
            await self._wait_for_refusals("full disk")
        if self._server:
            await asyncio.to_thread(self._server.ensure_running)

    async def lock_file(self) -> None:
        seconds = self._random.uniform(0.2, 1.5)
        await asyncio.to_thread(self._execute_sql, "BEGIN IMMEDIATE", seconds)
        self.done["locked file"] += 1

    async def restart_server(self) -> None:
        await asyncio.to_thread(self._server.restart_server)
        self.done["server restart"] += 1

    async def _wait_for_refusals(self, name: str) -> None:
        """The fault counts only if the store refused a worker something."""
        before, deadline = self._pool.refusals.value, time.monotonic() + _FAULT_SECONDS
        while self._pool.refusals.value == before and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        await asyncio.sleep(self._random.uniform(0, 0.8))
        self.done[name if self._pool.refusals.value != before else f"{name}, unnoticed"] += 1

    def _execute_sql(self, sql: str, then_stay_seconds: float = 0) -> None:
        with closing(sqlite3.connect(self._store, timeout=60, isolation_level=None)) as connection:
            connection.execute(sql)
            time.sleep(then_stay_seconds)


def _fill_file(ballast) -> None:
    try:
        while True:
            ballast.write(bytes(1 << 20))
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
