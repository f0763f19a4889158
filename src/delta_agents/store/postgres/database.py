"""Pooled and dedicated connections, and transaction retries during an outage."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg_pool import ConnectionPool, PoolTimeout

from delta_agents.errors import StoreError
from delta_agents.store.postgres.address import Address, is_outage
from delta_agents.store.postgres.pipeline import PipelinedConnection
from delta_agents.store.postgres.transaction import WRITE, LockedOutOfOrderError, PostgresTx

_READER_THREADS = 3
_BACKGROUND_THREADS = 2
_CONNECT_WAIT_SECONDS = 1.0
_RECONNECT_SECONDS = 0.1
_RETRYABLE_ERRORS = (psycopg.errors.DeadlockDetected, LockedOutOfOrderError)


class UnreachableError(psycopg.OperationalError):
    """A new connection failed. A failed idle connection does not imply a server outage."""


class DedicatedConnection:
    """A connection reserved for one purpose, so it never waits for the pool. Connects lazily."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._connection: PipelinedConnection | None = None

    @contextmanager
    def begin_transaction(self) -> Iterator[PostgresTx]:
        """Begin a transaction, which is rolled back on exit unless it was committed."""
        if self._connection is None or self._connection.closed:
            try:
                self._connection = PipelinedConnection.connect_to(self._address)
            except psycopg.OperationalError as error:
                raise UnreachableError(str(error)) from None
        try:
            yield PostgresTx(self._connection, self._address, WRITE)
        finally:
            self._connection.abandon_transaction()

    def close(self) -> None:
        if self._connection:
            self._connection.close()


class Database:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.closing = threading.Event()
        """Once set, nothing waits for the server to recover."""
        self.readers = ThreadPoolExecutor(_READER_THREADS, "delta-read")
        self.background_threads = ThreadPoolExecutor(_BACKGROUND_THREADS, "delta-chore")
        self._pool = ConnectionPool(
            connection_class=PipelinedConnection,
            kwargs={**address.options, "autocommit": True, "prepare_threshold": None},
            configure=lambda connection: connection.configure_session(address),
            min_size=0,  # With 1, a query that arrives while it connects opens a second.
            max_size=_READER_THREADS + _BACKGROUND_THREADS,
            num_workers=1,
            # The pool's own backoff is unbounded, and would delay recovery after a long outage.
            reconnect_timeout=_CONNECT_WAIT_SECONDS,
            name="delta-agents",
            open=True,
        )

    def close_pool(self) -> None:
        self.closing.set()
        self.readers.shutdown()
        self.background_threads.shutdown()
        self._pool.close()

    @contextmanager
    def _begin_transaction(self, begin: str) -> Iterator[PostgresTx]:
        try:
            connection = self._pool.getconn(_CONNECT_WAIT_SECONDS)
        except PoolTimeout:
            raise UnreachableError("no connection to the server could be made") from None
        try:
            yield PostgresTx(connection, self.address, begin)
        finally:
            connection.abandon_transaction()
            self._pool.putconn(connection)

    def retry_during_outage[T](self, attempt: Callable[[], T], since: float) -> T:
        """Retry an idempotent attempt until the outage exceeds its timeout."""
        while True:
            try:
                return attempt()
            except _RETRYABLE_ERRORS:
                pass
            except psycopg.Error as error:
                if not is_outage(error) or time.monotonic() - since > self.address.outage_seconds:
                    raise
                if not isinstance(error, UnreachableError):
                    time.sleep(0.01)
                elif self.closing.wait(_RECONNECT_SECONDS):
                    raise

    def run_in_thread[T](
        self, threads: ThreadPoolExecutor, begin: str, work: Callable[[PostgresTx], T]
    ) -> asyncio.Future[T]:
        """Run idempotent work in the thread pool."""
        if self.closing.is_set() and threads is self.readers:
            raise build_closed_error(self.address)
        since = time.monotonic()

        def run_attempt() -> Any:
            with self._begin_transaction(begin) as tx:
                return work(tx)

        def run_with_retries() -> Any:
            try:
                return self.retry_during_outage(run_attempt, since)
            except psycopg.Error as error:
                raise self.address.build_error(error) from None

        return asyncio.get_running_loop().run_in_executor(threads, run_with_retries)


def build_closed_error(address: Address) -> StoreError:
    return StoreError(f"the store at {address.location} is closed")
