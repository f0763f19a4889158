"""An engine's lease, on the database's clock. A thread renews it, so a busy loop cannot lose it."""

import asyncio
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import closing, suppress

import psycopg

from delta_agents.store.driver import Tx
from delta_agents.store.postgres.address import APPLICATION, Address
from delta_agents.store.postgres.database import DedicatedConnection
from delta_agents.store.postgres.job_migrations import list_migrations
from delta_agents.store.postgres.writer import Writer
from delta_agents.text import dump_json

_NOW = "(extract(epoch FROM clock_timestamp()) * 1000)::bigint"
_HEARTBEATS_PER_LEASE = 5
_TRUSTED_FRACTION = 0.9
"""The fraction of a lease that its holder relies on, to allow for clock drift."""
# The idle timeout does not end a transaction whose client froze in the middle of a message.
_END_FROZEN = (
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = ?"
    " AND usename = current_user AND datname = current_database() AND state = 'active'"
    " AND wait_event_type = 'Client' AND query_start < clock_timestamp() - make_interval(secs => ?)"
    " AND cardinality(ARRAY(SELECT 1 FROM pg_locks l"
    " WHERE l.pid = pg_stat_activity.pid AND l.locktype = 'advisory')) > 0"
)
# If the server's clock is set back, a dead engine's lease would last as much longer.
_SHORTEN_OVERLONG = (
    f"UPDATE engines SET lease_until = {_NOW} + lease_ms WHERE id IN"
    f" (SELECT id FROM engines WHERE lease_until > {_NOW} + lease_ms FOR UPDATE SKIP LOCKED)"
)


def filter_unexpired(
    tx: Tx, address: Address, engine_ids: Collection[str], lenient: bool
) -> set[str]:
    """Return the unexpired engines. A server restart extends every lease, as none could renew."""
    rows = tx.fetch_all(
        f"SELECT id FROM engines WHERE id = ANY (?) AND (lease_until > {_NOW} OR ?"
        " OR clock_timestamp() - pg_postmaster_start_time()"
        " BETWEEN '0' AND make_interval(secs => ?))",
        (list(engine_ids), lenient, address.lease_seconds),
    )
    return {engine_id for (engine_id,) in rows}


class Lease:
    def __init__(
        self, address: Address, writer: Writer, engine_id: str, agents: Collection[str]
    ) -> None:
        self.engine_id = engine_id
        self._address = address
        self._writer = writer
        self._agents = dump_json(list(agents))
        self._seconds = address.lease_seconds
        self._loop = asyncio.get_running_loop()
        self._connection = DedicatedConnection(address)
        self._valid_until = (0.0, 0.0)
        """By the monotonic clock, and by the wall clock, which includes system suspend."""
        self._term = self._confirmed_term = 0
        self._unstable_until = 0.0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._renew_forever, name="delta-lease", daemon=True)

    async def acquire_lease(self) -> None:
        try:
            await asyncio.to_thread(self._renew_lease)
        except psycopg.Error as error:
            raise self._address.build_error(error) from None
        self._confirmed_term = self._term
        self._thread.start()

    def stop_renewal(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()
        self._connection.close()

    def end_after(self, wait: Callable[[], object]) -> None:
        """Keep the lease, but serve no agent, until `wait` returns."""

        def renew_until_done() -> None:
            wait()
            self.stop_renewal()
            with (
                suppress(psycopg.Error),
                closing(self._connection),
            ):  # The lease expires without renewal.
                self._commit_statement("DELETE FROM engines WHERE id = ?", (self.engine_id,))

        self._agents = "[]"
        threading.Thread(target=renew_until_done, name="delta-linger", daemon=True).start()

    def is_held(self) -> bool:
        return self._is_fresh() and self._confirmed_term == self._term

    def is_unstable(self) -> bool:
        """Whether a renewal failed recently, so other engines' renewals may have failed too."""
        return not self._is_fresh() or time.monotonic() < self._unstable_until

    def _is_fresh(self) -> bool:
        monotonic_deadline, wall = self._valid_until
        return time.monotonic() < monotonic_deadline and time.time() < wall

    def _renew_forever(self) -> None:
        heartbeat_seconds = pause = self._seconds / _HEARTBEATS_PER_LEASE
        while not self._stopping.wait(pause):
            term, pause = self._term, heartbeat_seconds
            try:
                self._renew_lease()
            except psycopg.Error:
                self._unstable_until = time.monotonic() + self._seconds
                pause = min(heartbeat_seconds, 0.2)
                continue
            if term != self._term or self._confirmed_term != term:
                with suppress(RuntimeError):  # The loop was closed with the engine still open.
                    asyncio.run_coroutine_threadsafe(self._confirm_term(self._term), self._loop)
            with suppress(psycopg.Error):
                self._commit_statement(_END_FROZEN, (APPLICATION, self._seconds))
                self._commit_statement(_SHORTEN_OVERLONG, ())

    async def _confirm_term(self, term: int) -> None:
        """Invalidate earlier steps, since tasks may have moved while the lease was expired."""
        await self._writer.wait_for_batches()
        self._confirmed_term = max(self._confirmed_term, term)

    def _renew_lease(self) -> None:
        trusted, length = self._seconds * _TRUSTED_FRACTION, round(self._seconds * 1000)
        until = (time.monotonic() + trusted, time.time() + trusted)
        extend = (
            f"UPDATE engines SET lease_until = {_NOW} + ? WHERE id = ? AND lease_until > {_NOW}"
            " RETURNING id"
        )
        if not (
            self._term
            and self._commit_statement(extend, (length, self.engine_id))
            and self._is_fresh()
        ):
            if self._term:
                self._unstable_until = time.monotonic() + self._seconds
            self._valid_until = (0.0, 0.0)
            self._term += 1
            self._commit_statement(
                "INSERT INTO engines (id, agents, procrastinate, lease_ms, lease_until)"
                f" VALUES (?, ?, ?, ?, {_NOW} + ?)"
                " ON CONFLICT (id) DO UPDATE SET lease_until = excluded.lease_until",
                (self.engine_id, self._agents, list_migrations()[-1].name, length, length),
                # Dead engines' rows are deleted under this lock, by one that saw this engine dead.
                [self._address.compute_lock_id("key", "")],
            )
        self._valid_until = until

    def _commit_statement(
        self, sql: str, parameters: tuple[object, ...], locks: Sequence[int] = ()
    ) -> bool:
        """Whether the statement returned a row."""
        with self._connection.begin_transaction() as tx:
            tx.take_locks(locks)
            row = tx.fetch_one(sql, parameters)
            tx.commit()
            return row is not None
