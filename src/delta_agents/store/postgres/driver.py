"""The PostgreSQL driver. Transactions run on threads, so no wait stalls the event loop."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import AsyncExitStack, ExitStack, closing, suppress

import psycopg

from delta_agents.errors import StoreError
from delta_agents.store.driver import Driver, Listener, Tx
from delta_agents.store.postgres.address import Address, is_outage
from delta_agents.store.postgres.database import Database, DedicatedConnection
from delta_agents.store.postgres.jobs import Jobs, delete_stale_rows
from delta_agents.store.postgres.lease import Lease, filter_unexpired
from delta_agents.store.postgres.migration import has_store, migrate_schema
from delta_agents.store.postgres.notifications import NotificationListener
from delta_agents.store.postgres.transaction import READ, WRITE, PostgresTx
from delta_agents.store.postgres.writer import Writer
from delta_agents.store.teams import registry

# A transaction takes this lock before it allocates an id, and holds it until it commits.
_JOURNAL_WRITERS = (
    "ARRAY(SELECT virtualtransaction FROM pg_locks WHERE relation = 'journal'::regclass"
    " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    " AND mode = 'RowExclusiveLock')"
)
_POOLER_HINT = " A pooler must use session or transaction pooling, not statement pooling."


class PostgresDriver(Driver):
    has_scheduled_jobs = True

    def __init__(self, url: str) -> None:
        self.address = Address(url)
        self.location = self.address.location
        self._lease: Lease | None = None

    async def open(self, listener: Listener) -> None:
        line = await asyncio.to_thread(self._migrate_schema)
        self._listener = listener
        self._lease = None
        self._database = Database(self.address)
        self._writer = Writer(self._database, line)
        self._notifications = NotificationListener(self.address, self._writer.id)
        self._notifications.add_callback(self.address.channel, listener.notify_store_changed)
        self._exit_stack = AsyncExitStack()
        self._exit_stack.push_async_callback(asyncio.to_thread, self._database.close_pool)
        self._exit_stack.push_async_callback(asyncio.to_thread, self._notifications.stop_listening)
        self._exit_stack.push_async_callback(self._deregister_engine)
        self._exit_stack.push_async_callback(self._writer.close_channels)

    async def close(self) -> None:
        self._database.closing.set()
        await self._exit_stack.aclose()

    async def run_transaction[T](
        self, key: str, work: Callable[[Tx], T], committed: Callable[[T], None]
    ) -> T:
        return await self._writer.submit_write(key, work, committed, urgent=True, at_once=False)

    def write_step[T](
        self, key: str, work: Callable[[Tx], T], committed: Callable[[T], None], urgent: bool
    ) -> Awaitable[T]:
        at_once = not self._listener.is_busy()
        return self._writer.submit_write(key, work, committed, urgent, at_once)

    def has_backlog(self) -> bool:
        return self._writer.has_backlog()

    async def run_query[T](self, work: Callable[[Tx], T], *, slow: bool = False) -> T:
        def run_work(tx: PostgresTx) -> T:
            if slow:
                tx.set_parameter("idle_in_transaction_session_timeout", "10min")
                tx.set_parameter("enable_seqscan", "on")
            return work(tx)

        return await self._database.run_in_thread(self._database.readers, READ, run_work)

    async def register_engine(self, engine_id: str, agents: Collection[str]) -> None:
        self._lease = Lease(self.address, self._writer, engine_id, agents)
        await self._lease.acquire_lease()
        self._exit_stack.push_async_callback(
            Jobs(self._database, self._notifications, self._listener, agents).stop_workers
        )

    async def store_exists(self) -> bool:
        def check_schema() -> bool:
            try:
                with (
                    closing(DedicatedConnection(self.address)) as line,
                    line.begin_transaction() as tx,
                ):
                    return has_store(tx)
            except psycopg.Error as error:
                raise self.address.build_error(error) from None

        return await asyncio.to_thread(check_schema)

    def filter_live_engines(self, tx: Tx, engine_ids: Collection[str]) -> set[str]:
        if not engine_ids:
            return set()
        lease = self._lease
        live_ids = filter_unexpired(
            tx, self.address, engine_ids, lease is not None and lease.is_unstable()
        )
        return live_ids | {lease.engine_id} if lease and lease.engine_id in engine_ids else live_ids

    def holds_lease(self) -> bool:
        return self._lease is None or self._lease.is_held()

    async def get_journal_horizon(self) -> int:
        """Ids commit out of order, so this waits for the writers that may hold a lower one."""

        def read_horizon(tx: Tx) -> int:
            [(highest, writers)] = tx.fetch_all(f"SELECT max(id), {_JOURNAL_WRITERS} FROM journal")
            started = time.monotonic()
            while writers:
                time.sleep(min(0.001 + (time.monotonic() - started) / 4, 0.1))
                writers = set(writers) & set(tx.fetch_all(f"SELECT {_JOURNAL_WRITERS}")[0][0])
            return highest or 0

        return await self.run_query(read_horizon)

    def _migrate_schema(self) -> DedicatedConnection:
        """Migrate the schema, and return the connection for reuse by the writer."""
        line = DedicatedConnection(self.address)
        with ExitStack() as failing:
            failing.callback(line.close)
            pooled = False
            try:
                with line.begin_transaction() as tx:
                    pooled = tx.connection.pooled
                    migrate_schema(tx, self.address)
                    tx.commit()
            except psycopg.Error as error:
                # A pooler that refuses transactions may disconnect before sending the reason.
                hint = _POOLER_HINT if pooled and is_outage(error) else ""
                raise StoreError(f"{self.address.build_error(error)}{hint}") from None
            failing.pop_all()
        return line

    async def _deregister_engine(self) -> None:
        lease = self._lease

        def delete_engine(tx: PostgresTx) -> None:
            if lease and not self.outlived_by:
                registry.delete_engine(tx, lease.engine_id)
                delete_stale_rows(tx)
            tx.execute("DELETE FROM receipts WHERE writer = ANY (?)", [self._writer.channel_names])
            tx.commit()

        if lease and self.outlived_by:
            lease.end_after(self.outlived_by)
        elif lease:
            await asyncio.to_thread(lease.stop_renewal)
        elif not self._writer.has_receipts():
            return
        with suppress(StoreError):  # The lease expires without renewal.
            await self._database.run_in_thread(
                self._database.background_threads, WRITE, delete_engine
            )
