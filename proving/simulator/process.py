"""A simulated process: its clock, and a driver that fails in every way that a real one can."""

import asyncio
import random
import sqlite3
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache

from delta_agents import Clock, StoreError
from delta_agents.store.driver import Driver, Listener, Tx
from delta_agents.store.sqlite.database_file import MEMORY, SqliteTx, open_connection, open_writer
from delta_agents.text import dump_json
from proving.simulator.loops import Loop, Scheduler

LEASE_SECONDS = 1.0
_EPOCH_MS = 1_800_057_598_000
"""Two seconds before a UTC midnight, so that a run spans two of an account's periods."""
_NOTICE_SECONDS = 0.02


@dataclass(frozen=True)
class Faults:
    """The chance of each, per write."""

    crash: float = 0.0
    failed_write: float = 0.0
    lost_answer: float = 0.0
    """The write commits, but its driver takes a while to find that out."""
    rerun: float = 0.0
    delay: float = 0.0
    freeze: float = 0.0


@cache
def _empty_store() -> bytes:
    return open_writer(MEMORY)[0].serialize()


class Database:
    """What all of a run's processes share."""

    def __init__(self, scheduler: Scheduler, rng: random.Random) -> None:
        self.scheduler = scheduler
        self.random = rng
        self.connection: sqlite3.Connection = open_connection(MEMORY)
        self.connection.deserialize(_empty_store())
        self.tx = SqliteTx(self.connection)
        self.drivers: list[SimulatedDriver] = []
        self.wall_offset_ms = 0
        self.injected = Counter[str]()
        self.writes = 0
        self.crash_points: list[tuple[int, str]] = []
        """Each one that a faulty process has reached."""
        self.crash_at: tuple[int, str] | None = None
        """The number of one faulty process's write, and `before` or `after`."""

    def run_transaction[T](self, work: Callable[[Tx], T], commit: bool) -> T:
        self.tx.execute("BEGIN")
        try:
            result = work(self.tx)
            if commit:
                self.connection.commit()
            return result
        finally:
            self.connection.rollback()


class SimulatedClock(Clock):
    def __init__(self, database: Database) -> None:
        self.random = database.random
        self._database = database

    def now(self) -> int:
        return _EPOCH_MS + self._database.wall_offset_ms + int(1000 * self.monotonic())

    def monotonic(self) -> float:
        return self._database.scheduler.now


class SimulatedDriver(Driver):
    """A dead engine is seen at once, as on SQLite. A frozen one can lose its lease."""

    location = "the simulator"

    def __init__(self, database: Database, loop: Loop, faults: Faults | None) -> None:
        self.loop = loop
        self.faults = faults
        """None for a client whose writes are instant and never fail."""
        self.lease_lost_at = self.lease_back_at = -1.0
        self._database = database
        self._engine: tuple[str, str] | None = None
        self._listener: Listener | None = None
        self._locks: dict[str, asyncio.Lock] = {}
        self._writes: dict[asyncio.Task[object], None] = {}
        self._closed = self._poll_timer = False

    async def open(self, listener: Listener) -> None:
        self._listener = listener
        self._database.drivers.append(self)

    async def close(self) -> None:
        self._closed = True
        await asyncio.gather(*self._writes, return_exceptions=True)
        self._engine = None

    async def run_transaction[T](
        self, key: str, work: Callable[[Tx], T], committed: Callable[[T], None]
    ) -> T:
        if self._closed:
            raise StoreError("the store is closed")
        if self.faults is None:
            result = self._commit_write(work)
            committed(result)
            return result
        job = self.loop.create_task(self._run_write(key, work, committed))
        self._writes[job] = None
        job.add_done_callback(self._remove_job)
        return await asyncio.shield(job)

    async def run_query[T](self, work: Callable[[Tx], T], *, slow: bool = False) -> T:
        result = self._database.run_transaction(work, False)
        if self.faults and self._database.random.random() < self.faults.delay / 4:
            await asyncio.sleep(0.01)  # What it read is stale by the time that it is used.
        return result

    async def register_engine(self, engine_id: str, agents: Collection[str]) -> None:
        self._engine = (engine_id, dump_json(list(agents)))
        self._insert_engine_row()

    def filter_live_engines(self, tx: Tx, engine_ids: Collection[str]) -> set[str]:
        return {
            each._engine[0]
            for each in self._database.drivers
            if each._engine and not each.loop.dead and each.holds_lease()
        } & set(engine_ids)

    def holds_lease(self) -> bool:
        return not self.lease_lost_at <= self.loop.time() < self.lease_back_at

    def freeze_process(self) -> None:
        """Stop the whole process, as a long pause or a suspended machine does."""
        rng, now = self._database.random, self.loop.time()
        if now < max(self.lease_back_at, self.loop.frozen_until):
            return
        self.loop.frozen_until = now + rng.choice((0.3, 2.0, 2.0))
        if self.loop.frozen_until > now + LEASE_SECONDS:
            self._database.injected["lost lease"] += 1
            self.lease_lost_at = now + LEASE_SECONDS
            self.lease_back_at = self.loop.frozen_until + rng.choice((0, 0.2))
            self.loop.call_at(self.lease_back_at, self._insert_engine_row)

    async def _run_write[T](
        self, key: str, work: Callable[[Tx], T], committed: Callable[[T], None]
    ) -> T:
        database, faults = self._database, self.faults
        if self._inject_fault("delayed commit", faults.delay):
            await asyncio.sleep(database.random.choice((0.001, 0.01, 0.1)))
        # One process hears of its commits to a key in their order.
        async with self._locks.setdefault(key, asyncio.Lock()):
            database.writes += 1
            number = database.writes
            await self._maybe_crash(number, "before")
            if self._inject_fault("failed write", faults.failed_write):
                if database.random.random() < 0.5:
                    database.run_transaction(work, False)
                raise StoreError("the write failed")
            if self._inject_fault("rerun transaction", faults.rerun):
                database.run_transaction(work, False)
                await asyncio.sleep(database.random.choice((0, 0.01)))
            result = self._commit_write(work)
            await self._maybe_crash(number, "after")
            if self._inject_fault("lost answer", faults.lost_answer):
                await asyncio.sleep(database.random.choice((0.3, 1.2)))
            if database.random.random() < faults.freeze:
                self.freeze_process()
                await asyncio.sleep(0)
            if self._inject_fault("delayed commit", faults.delay):
                await asyncio.sleep(database.random.choice((0.001, 0.01, 0.1)))
            committed(result)
            return result

    def _commit_write[T](self, work: Callable[[Tx], T]) -> T:
        result = self._database.run_transaction(work, True)
        for other in self._database.drivers:
            if other is not self and not other._poll_timer and not other.loop.dead:
                other._poll_timer = True
                other.loop.call_later(_NOTICE_SECONDS, other._poll_changes)
        return result

    async def _maybe_crash(self, number: int, when: str) -> None:
        self._database.crash_points.append((number, when))
        planned = self._database.crash_at == (number, when)
        self._database.injected["planned crash"] += planned
        if self._inject_fault(f"crash {when} a commit", 1 if planned else self.faults.crash):
            self.loop.dead = True
            await self.loop.create_future()

    def _inject_fault(self, fault: str, probability: float) -> bool:
        if strikes := self._database.random.random() < probability:
            self._database.injected[fault] += 1
        return strikes

    def _insert_engine_row(self) -> None:
        if self._engine:
            sql = "INSERT OR IGNORE INTO engines (id, agents) VALUES (?, ?)"
            self._commit_write(lambda tx: tx.execute(sql, self._engine))

    def _poll_changes(self) -> None:
        self._poll_timer = False
        self._listener.notify_store_changed()

    def _remove_job(self, job: asyncio.Task[object]) -> None:
        del self._writes[job]
        job.exception()  # Its caller may have been cancelled.
