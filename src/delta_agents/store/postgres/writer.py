"""Group commit: writes that wait together share a transaction, whatever their keys."""

import asyncio
import math
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, NamedTuple

import psycopg
from psycopg.errors import RaiseException

from delta_agents.errors import StoreError
from delta_agents.store.driver import BACKLOG_SIZE, Query, Tx
from delta_agents.store.postgres.address import is_outage
from delta_agents.store.postgres.database import Database, DedicatedConnection, build_closed_error
from delta_agents.store.postgres.transaction import PostgresTx
from delta_agents.store.postgres.write_queue import WriteQueue

_CHANNEL_COUNT = 3
_RECEIPT = (
    "INSERT INTO receipts (writer, number) VALUES (?, ?)"
    " ON CONFLICT (writer) DO UPDATE SET number = excluded.number, at = excluded.at"
)


class _LastStep(NamedTuple):
    """A key's last write, if its task is still running. The next write is likely to be similar."""

    task_n: int
    shared_queries: set[Query]


@dataclass(slots=True, eq=False)
class _Write:
    key: str
    work: Callable[[Tx], Any]
    committed: Callable[[Any], None]
    future: asyncio.Future[Any]
    since: float
    result: Any = None
    error: BaseException | None = None
    last_step: _LastStep | None = None
    """The key's last step: before this write, and then after it."""


@dataclass(slots=True, eq=False)
class _CommitChannel:
    """Commits one batch at a time, and numbers its commits."""

    name: str
    connection: DedicatedConnection
    number: int = 0
    shared_locks: set[int] = field(default_factory=set)
    """The locks that an earlier attempt at this batch required."""
    batches: SimpleQueue[list[_Write] | None] = field(default_factory=SimpleQueue)
    """Its thread's input, which None ends. An executor would add a tenth to a commit's CPU time."""
    thread: threading.Thread | None = None


class Writer:
    def __init__(self, database: Database, first_line: DedicatedConnection) -> None:
        self.id = uuid.uuid4().hex
        self._database = database
        self._address = database.address
        self._loop = asyncio.get_running_loop()
        self.channel_names = [f"{self.id} {n}" for n in range(_CHANNEL_COUNT)]
        connections = [
            *(DedicatedConnection(self._address) for _ in range(_CHANNEL_COUNT - 1)),
            first_line,
        ]
        self._idle_channels = list(
            map(_CommitChannel, self.channel_names, connections, strict=False)
        )
        self._in_progress: dict[_CommitChannel, asyncio.Future[None]] = {}
        self._queue = WriteQueue[_Write]()
        self._last_steps: dict[str, _LastStep] = {}
        self._scheduled = False
        self._closed = False

    def submit_write[T](
        self,
        key: str,
        work: Callable[[Tx], T],
        committed: Callable[[T], None],
        urgent: bool,
        at_once: bool,
    ) -> asyncio.Future[T]:
        if self._closed:
            raise build_closed_error(self._address)
        write = _Write(key, work, committed, self._loop.create_future(), time.monotonic())
        self._queue.add_write(key, write, urgent)
        if at_once:
            self._start_batches()
        else:
            self._schedule_batches()
        return write.future

    def has_backlog(self) -> bool:
        return self._queue.count_ready_keys() >= BACKLOG_SIZE and not self._closed

    def has_receipts(self) -> bool:
        """Whether it has sent a commit. Call it after `close_channels`."""
        return any(channel.number for channel in self._idle_channels)

    async def wait_for_batches(self) -> None:
        """Wait until the callers of the batches in progress have received their results."""
        if self._in_progress:
            await asyncio.wait(self._in_progress.values())
        await asyncio.sleep(0)

    async def close_channels(self) -> None:
        self._closed = True
        while self._in_progress or self._queue.write_count:
            await self.wait_for_batches()
        for channel in self._idle_channels:
            channel.batches.put(None)
            channel.connection.close()

    def _schedule_batches(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self._start_batches)

    def _start_batches(self) -> None:
        self._scheduled = False
        while self._idle_channels and (batch := self._queue.take_batch()):
            for write in batch:
                write.last_step = self._last_steps.pop(write.key, None)
            channel = self._idle_channels.pop()
            self._in_progress[channel] = self._loop.create_future()
            channel.batches.put(batch)
            if channel.thread is None:
                channel.thread = threading.Thread(
                    target=self._run_batches, args=(channel,), name="delta-write", daemon=True
                )
                channel.thread.start()

    def _complete_batch(self, channel: _CommitChannel, batch: list[_Write]) -> None:
        self._queue.release_keys(dict.fromkeys(write.key for write in batch))
        self._idle_channels.append(channel)
        self._in_progress.pop(channel).set_result(None)
        if self._queue.write_count:
            self._schedule_batches()
        for write in batch:
            self._last_steps.pop(write.key, None)
            if write.error is None:
                if write.last_step:
                    self._last_steps[write.key] = write.last_step
                try:
                    write.committed(write.result)
                except Exception as error:
                    write.error = error
            if write.future.done():
                continue
            if write.error is None:
                write.future.set_result(write.result)
            else:
                write.future.set_exception(write.error)

    # The methods below run on a commit channel's thread.

    def _run_batches(self, channel: _CommitChannel) -> None:
        with suppress(RuntimeError):  # The loop was closed with the engine still open.
            while batch := channel.batches.get():
                self._commit_batch(channel, batch)
                self._loop.call_soon_threadsafe(self._complete_batch, channel, batch)
                del batch  # An idle thread must not keep the tasks alive.

    def _commit_batch(self, channel: _CommitChannel, batch: list[_Write]) -> None:
        """Set the result or the error of every write."""
        channel.shared_locks = set()
        pending = batch[:]
        try:
            while not self._database.retry_during_outage(
                lambda: self._attempt_batch(channel, pending), batch[0].since
            ):
                pass
        except BaseException as error:
            if not isinstance(error, psycopg.Error):
                failure = error
            elif len(pending) > 1 and not is_outage(error):
                for write in pending:  # The failed statement may belong to any write in the batch.
                    self._commit_batch(channel, [write])
                return
            else:
                failure = self._address.build_error(error)
            for write in pending:
                write.error = failure

    def _attempt_batch(self, channel: _CommitChannel, batch: list[_Write]) -> bool:
        """Returns False if the batch, or its remaining writes, must run again."""
        keys = list({write.key for write in batch})
        locks = sorted(self._address.compute_lock_id("key", key) for key in keys)
        last_steps = [write.last_step for write in batch if write.last_step]
        # A stale expected version reruns the whole batch, and a batch shares one read anyway.
        expected_task_n = last_steps[0].task_n if last_steps and len(batch) == 1 else None
        with channel.connection.begin_transaction() as tx:
            tx.shared_locks = channel.shared_locks
            tx.shared_reads.expected_queries.update(*(step.shared_queries for step in last_steps))
            tx.take_locks([*locks, *sorted(channel.shared_locks)])
            versions = tx.read_versions(keys) if len(batch) > 1 else {}
            committing = False
            try:
                for write in batch:
                    if not _run_write(write, tx, versions.pop(write.key, {}), expected_task_n):
                        batch.remove(write)
                        return not batch
                if tx.wrote or tx.announced:
                    committing = True
                    self._send_commit(channel, tx)
                elif tx.presumed:
                    tx.send_statements()
                return True
            except psycopg.Error as error:
                batch[0].last_step = None
                if isinstance(error, RaiseException) and tx.presumed:
                    return False
                if not (committing and is_outage(error)):
                    raise
                lost = error
        if not self._did_commit(channel, locks):
            raise lost
        return True

    def _send_commit(self, channel: _CommitChannel, tx: PostgresTx) -> None:
        channel.number += 1
        tx.execute(_RECEIPT, (channel.name, channel.number))
        if tx.announced:
            tx.execute("SELECT pg_notify(?, ?)", (self._address.channel, self.id))
        tx.commit()

    def _did_commit(self, channel: _CommitChannel, locks: list[int]) -> bool:
        """Determine the outcome of a COMMIT whose response was lost, with no timeout.

        It reads the receipt, since pg_xact_status() is unreliable here: after a crash or a
        failover, the server reuses the ids of lost transactions.
        """

        def read_receipt() -> bool:
            with channel.connection.begin_transaction() as tx:
                tx.take_locks(locks)  # Once these are free, the lost transaction has ended.
                receipt = tx.fetch_one(
                    "SELECT number FROM receipts WHERE writer = ?", (channel.name,)
                )
                return receipt == (channel.number,)

        while True:
            try:
                return self._database.retry_during_outage(read_receipt, math.inf)
            except psycopg.Error:
                if self._database.closing.wait(0.1):
                    raise StoreError(
                        f"the store at {self._address.location} was lost during a commit, which "
                        "may or may not have happened. Look before you repeat the request."
                    ) from None


def _run_write(
    write: _Write, tx: PostgresTx, versions: dict[str, int], expected_task_n: int | None
) -> bool:
    """False if the write failed and only a rollback can undo it."""
    announced, tx.announced = tx.announced, False
    tx.start_work(versions, expected_task_n)
    try:
        write.result, write.error = write.work(tx), None
    except BaseException as error:
        tx.raise_pending_error()
        if tx.presumed:
            tx.send_statements()  # The error is valid only if the work read the current task.
        write.error, tx.announced = error, announced
        return tx.drop_work()
    tx.raise_pending_error()
    # A task that ends or is released is announced, so its version is not cached.
    task_n = None if tx.announced else tx.current
    write.last_step = _LastStep(task_n, tx.shared_reads.used_queries) if task_n else None
    tx.announced |= announced
    return True
