"""The SQLite driver: concurrent tasks share commits, and no wait stalls the event loop."""

import asyncio
import os
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from delta_agents.errors import StoreError
from delta_agents.store.driver import BACKLOG_SIZE, Driver, Listener, Tx
from delta_agents.store.sqlite.checkpoints import Checkpointer
from delta_agents.store.sqlite.database_file import (
    MEMORY,
    SqliteTx,
    build_store_error,
    get_error_code,
    open_connection,
    open_read_only,
    open_writer,
)
from delta_agents.store.sqlite.file_locks import LOCK_WAIT_SECONDS, StoreLocks, create_busy_error
from delta_agents.store.sqlite.owner_locks import OwnerLocks
from delta_agents.store.sqlite.vacuum import vacuum_file
from delta_agents.text import dump_json

_BATCH_SIZE = (24, 256)
"""The range of writes per commit. It bounds task latency and the time that the loop is blocked."""
_BATCH_SECONDS = 0.015
"""The time after which a batch of the minimum size takes no more writes."""
_WRITE_SECONDS = 0.00004
_QUICK_SYNC_SECONDS = 0.0005
_POLL_SECONDS = 0.02
_LOCK_RETRY_SECONDS = 0.001


class _Write:
    __slots__ = ("committed", "future", "result", "work")

    def __init__(
        self,
        work: Callable[[Tx], Any],
        committed: Callable[[Any], None],
        future: asyncio.Future[Any],
    ) -> None:
        self.work = work
        self.committed = committed
        self.future = future
        self.result: Any = None


class SqliteDriver(Driver):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._in_memory = path == MEMORY
        # Links are resolved so that every process uses the same path for engines' locks.
        self.location = MEMORY if self._in_memory else os.path.realpath(os.path.expanduser(path))
        self._locks = OwnerLocks(self.location)
        self._engine_id: str | None = None
        self._urgent: deque[_Write] = deque()
        self._routine: deque[_Write] = deque()
        self._flushing = False
        self._closed = False
        self._locked_since: float | None = None
        self._sync_seconds = 0.0 if self._in_memory else 2 * _QUICK_SYNC_SECONDS
        self._poll_timer: asyncio.TimerHandle | None = None
        self._poll_due = False

    async def open(self, listener: Listener) -> None:
        self._loop = asyncio.get_running_loop()
        self._listener = listener
        self._reader_locks = StoreLocks()
        if self._in_memory:
            connection, self._writer_locks = open_writer(MEMORY)
            self._writer = self._reader = SqliteTx(connection)
            return
        connection, self._writer_locks = await asyncio.to_thread(open_writer, self.location)
        self._writer = SqliteTx(connection)
        self._reader_locks.open(self.location, writable=False)
        self._reader = SqliteTx(open_connection(self.location, timeout=1))
        self._checkpoints = Checkpointer(connection, self._writer_locks, self.location)
        self._syncer = ThreadPoolExecutor(1, "delta-sync")
        self._data_version = self._writer.fetch_one("PRAGMA data_version")
        self._poll_store()

    async def close(self) -> None:
        self._closed = True
        while self._flushing:
            await asyncio.sleep(_LOCK_RETRY_SECONDS)
        if self._poll_timer:
            self._poll_timer.cancel()
        if self.outlived_by:
            threading.Thread(
                target=self._wait_for_threads, args=(self.outlived_by,), daemon=True
            ).start()
        else:
            self._locks.release_lock()
        self._reader.connection.close()
        if not self._in_memory:
            self._checkpoints.close_connection()
            self._reader_locks.close()
            await self._loop.run_in_executor(
                self._syncer, self._writer_locks.close_writer, self._writer.connection
            )
            self._syncer.shutdown()

    async def run_transaction[T](
        self, key: str, work: Callable[[Tx], T], committed: Callable[[T], None]
    ) -> T:
        return await self._enqueue_write(self._urgent, work, committed, False)

    def write_step[T](
        self, key: str, work: Callable[[Tx], T], committed: Callable[[T], None], urgent: bool
    ) -> Awaitable[T]:
        # With no concurrent task to share an fsync with, delaying the commit gains nothing.
        at_once = self._in_memory or not self._listener.is_busy()
        return self._enqueue_write(
            self._urgent if urgent else self._routine, work, committed, at_once
        )

    def has_backlog(self) -> bool:
        queued_count = len(self._urgent) + len(self._routine)
        return queued_count >= BACKLOG_SIZE and not (self._locked_since or self._closed)

    async def run_query[T](self, work: Callable[[Tx], T], *, slow: bool = False) -> T:
        self._check_open()
        try:
            if slow and not self._in_memory:
                return await asyncio.to_thread(self._read_on_new_connection, work)
            if not self._reader_locks.try_lock_snapshot():
                await self._wait_for_checkpoint()
            try:
                return _run_in_snapshot(self._reader, work)
            finally:
                self._reader_locks.unlock_snapshot()
        except sqlite3.Error as error:
            raise build_store_error(error, self.location) from None

    async def register_engine(self, engine_id: str, agents: Collection[str]) -> None:
        self._engine_id = engine_id
        if not self._in_memory:
            try:
                self._locks.acquire_lock(engine_id)
            except (OSError, sqlite3.Error) as error:
                raise StoreError(
                    f"cannot create a lock beside the store at {self.location} ({error}). "
                    "Make its folder writable."
                ) from None
        row = (engine_id, dump_json(list(agents)))
        sql = "INSERT INTO engines (id, agents) VALUES (?, ?)"
        await self.run_transaction("", lambda tx: tx.execute(sql, row), lambda _: None)

    async def store_exists(self) -> bool:
        return os.path.isfile(self.location) and os.path.getsize(self.location) > 0

    async def vacuum_store(self) -> None:
        if not self._in_memory:
            await asyncio.to_thread(vacuum_file, self.location)

    def filter_live_engines(self, tx: Tx, engine_ids: Collection[str]) -> set[str]:
        return {
            engine_id
            for engine_id in engine_ids
            if engine_id == self._engine_id or self._locks.is_held(engine_id)
        }

    def _wait_for_threads(self, wait: Callable[[], object]) -> None:
        wait()
        self._locks.release_lock()

    def _enqueue_write[T](
        self,
        queue: deque[_Write],
        work: Callable[[Tx], T],
        committed: Callable[[T], None],
        at_once: bool,
    ) -> asyncio.Future[T]:
        self._check_open()
        future: asyncio.Future[T] = self._loop.create_future()
        queue.append(_Write(work, committed, future))
        if not self._flushing:
            self._flushing = True
            if at_once:
                self._flush_writes()
            else:
                self._loop.call_soon(self._flush_writes)
        return future

    def _check_open(self) -> None:
        if self._closed:
            raise StoreError(f"the store at {self.location} is closed")

    async def _wait_for_checkpoint(self) -> None:
        deadline = self._loop.time() + LOCK_WAIT_SECONDS
        while not self._reader_locks.try_lock_snapshot():
            if self._loop.time() > deadline:
                raise create_busy_error()
            await asyncio.sleep(_LOCK_RETRY_SECONDS)
            self._check_open()

    def _read_on_new_connection[T](self, work: Callable[[Tx], T]) -> T:
        with open_read_only(self.location) as connection:
            return _run_in_snapshot(SqliteTx(connection), work)

    def _flush_writes(self) -> None:
        try:
            if not self._in_memory:
                self._writer_locks.lock_write(0)
            self._writer.execute("BEGIN IMMEDIATE")
        except sqlite3.Error as error:
            self._writer_locks.unlock_write()
            self._wait_for_lock(error)
            return
        self._locked_since = None
        if self._poll_due:
            self._detect_external_commits()
        batch = self._run_batch()
        if batch is None:
            self._finish_batch([], None)
        elif self._in_memory or (
            # Moving a commit to a thread costs more than a fast fsync that blocks no other task.
            self._sync_seconds < _QUICK_SYNC_SECONDS and not self._listener.is_busy()
        ):
            self._finish_batch(batch, self._commit_batch())
        else:
            try:
                self._syncer.submit(
                    lambda: self._loop.call_soon_threadsafe(
                        self._finish_batch, batch, self._commit_batch()
                    )
                )
            except RuntimeError:  # No thread can start, as when the interpreter is exiting.
                self._finish_batch(batch, self._commit_batch())

    def _wait_for_lock(self, error: sqlite3.Error) -> None:
        now = self._loop.time()
        self._locked_since = self._locked_since or now
        waited = now - self._locked_since
        if get_error_code(error) == sqlite3.SQLITE_BUSY and waited < LOCK_WAIT_SECONDS:
            self._loop.call_later(_LOCK_RETRY_SECONDS + waited / 100, self._flush_writes)
            return
        self._locked_since = None
        waiting = [*self._urgent, *self._routine]
        self._urgent.clear()
        self._routine.clear()
        self._finish_batch(waiting, error)

    def _run_batch(self) -> list[_Write] | None:
        """Run queued writes in the open transaction. None if it had to be rolled back."""
        connection, urgent, routine = self._writer.connection, self._urgent, self._routine
        batch: list[_Write] = []
        started_at = self._loop.time()
        while (urgent or routine) and (
            len(batch) < _BATCH_SIZE[0] or self._can_extend_batch(len(batch), started_at)
        ):
            # Every third slot is reserved for routine writes, so that none starves.
            write = (
                urgent if urgent and (len(batch) % 3 < 2 or not routine) else routine
            ).popleft()
            changes = connection.total_changes
            try:
                write.result = write.work(self._writer)
            except BaseException as error:
                self._fail_write(write, error)
                # Running the others again is cheaper than a savepoint around every write.
                if connection.total_changes != changes or isinstance(error, sqlite3.Error):
                    self._roll_back()
                    urgent.extendleft(reversed(batch))
                    return None
            else:
                batch.append(write)
        return batch

    def _can_extend_batch(self, size: int, started_at: float) -> bool:
        """Use larger batches, up to a maximum, for a slow disk or a long queue.

        The allocations of a large batch live long enough to trigger full garbage collections.
        """
        waiting = size + len(self._urgent) + len(self._routine)
        max_size = min(max(self._sync_seconds / _WRITE_SECONDS, waiting / 128), _BATCH_SIZE[1])
        return size < max_size and self._loop.time() < started_at + _BATCH_SECONDS

    def _commit_batch(self) -> sqlite3.Error | None:
        started = time.perf_counter()
        try:
            self._writer.execute("COMMIT")
        except sqlite3.Error as error:
            self._roll_back()
            return error
        if not self._in_memory:
            self._sync_seconds += (time.perf_counter() - started - self._sync_seconds) / 16
            self._checkpoints.after_commit()
            self._writer_locks.unlock_write()
        return None

    def _roll_back(self) -> None:
        with suppress(sqlite3.Error):
            self._writer.connection.rollback()
        self._writer_locks.unlock_write()

    def _finish_batch(self, batch: list[_Write], error: sqlite3.Error | None) -> None:
        if self._urgent or self._routine:
            self._loop.call_soon(self._flush_writes)
        else:
            self._flushing = False
        for write in batch:
            if error:
                self._fail_write(write, error)
                continue
            write.committed(write.result)
            if not write.future.done():
                write.future.set_result(write.result)

    def _fail_write(self, write: _Write, error: BaseException) -> None:
        if isinstance(error, sqlite3.Error):
            error = build_store_error(error, self.location)
        if not write.future.done():
            write.future.set_exception(error)

    def _poll_store(self) -> None:
        self._poll_timer = self._loop.call_later(_POLL_SECONDS, self._poll_store)
        # Only the writer's own connection can distinguish its commits from other processes'.
        self._poll_due = True
        if not self._flushing:
            self._detect_external_commits()

    def _detect_external_commits(self) -> None:
        self._poll_due = False
        with suppress(sqlite3.Error):  # The next poll tries again.
            version = self._writer.fetch_one("PRAGMA data_version")
            if version != self._data_version:
                self._data_version = version
                self._listener.notify_store_changed()


def _run_in_snapshot[T](tx: SqliteTx, work: Callable[[Tx], T]) -> T:
    tx.execute("BEGIN")
    try:
        return work(tx)
    finally:
        tx.connection.rollback()
