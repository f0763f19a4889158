"""A transaction that buffers statements until one of them needs a result."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import batched, starmap
from typing import Any, ClassVar

import psycopg

from delta_agents.store.driver import Increment, Query, Row, RowId
from delta_agents.store.postgres.address import Address
from delta_agents.store.postgres.pipeline import PipelinedConnection, Statement, build_statement
from delta_agents.store.postgres.shared_rows import PendingIncrements, SharedReads
from delta_agents.store.postgres.step_merging import add_row_count_check, merge_steps
from delta_agents.text import compute_digest, dump_json

JOB = "advance"
TIMER_JOB = "timer"
READ = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
WRITE = "BEGIN ISOLATION LEVEL READ COMMITTED"
_ROWS_PER_INSERT = 4
"""Few enough that an insert into the journal is a prepared statement."""
_PLAIN_INSERT = re.compile(r"INSERT INTO \w+ \([\w, ]+\) VALUES (\([?, ]+\))")
_VERSIONS = "SELECT key, id, version FROM tasks WHERE key = ANY (?) AND ended_at IS NULL"
_PRESUME = (
    "SELECT refuse_write('a task changed elsewhere, so its step is taken again')"
    " WHERE NOT EXISTS (SELECT FROM tasks WHERE id = ? AND version = ?)"
)
# Only the earliest wait has a job: Procrastinate scans past every future job on each fetch.
_SCHEDULE_TIMER = """
INSERT INTO procrastinate_jobs (queue_name, task_name, scheduled_at)
SELECT queue, name, at FROM (
    SELECT ?::text AS queue, ?::text AS name, clock_timestamp() + ?::bigint * interval '1 ms' AS at
) AS timer WHERE NOT EXISTS (
    SELECT FROM procrastinate_jobs WHERE queue_name = queue AND status = 'todo'
    AND scheduled_at <= at + interval '100 ms'
)
"""
_SEARCH = """
WITH hits AS (
    SELECT m.n, octet_length(m.terms) AS size, count(*) OVER (PARTITION BY term) AS spread
    FROM unnest(?::text[]) AS term JOIN memories m ON string_to_array(m.terms, ' ') @> ARRAY[term]
)
SELECT n FROM hits GROUP BY n, size
ORDER BY sum(ln(1 + (SELECT count(DISTINCT n) FROM hits)::numeric / spread)) DESC, size, n DESC
LIMIT ?
"""


def format_queue_name(address: Address, agent: str) -> str:
    """Short enough to name a channel, which every schema in the database shares."""
    return f"{agent.encode()[:19].decode(errors='ignore')}-{compute_digest(address.schema, agent)}"


def format_timer_queue_name(address: Address) -> str:
    return f"timers-{compute_digest(address.schema)}"


class LockedOutOfOrderError(psycopg.Error):
    """Waiting for this lock could deadlock, so the transaction must start again and take it."""


class PostgresTx:
    is_postgres: ClassVar = True

    def __init__(self, connection: PipelinedConnection, address: Address, begin: str) -> None:
        self.connection = connection
        self.shared_locks: set[int] = set()
        self.announced = False
        self.changes = 0
        """The number of write statements so far."""
        self.current: int | None = None
        """The task whose version check succeeded in the latest write."""
        self.presumed = False
        """Whether a version or balance check was deferred to the server, and so may fail."""
        self.shared_reads = SharedReads()
        self._address = address
        self._pending_statements: list[Statement] = [(begin, []), *connection.preamble]
        self._shared_statements: list[Statement] = []
        self._increments = PendingIncrements()
        self._saved_increment_count = 0
        self._expected_task_numbers: int | None = None
        self._versions: dict[str, int] = {}
        self._changes_sent = 0
        self._savepoint = (0, 0, 0)
        self._fault: psycopg.Error | None = None

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> None:
        self._pending_statements.append(build_statement(sql, parameters))
        self.changes += 1
        self.shared_reads.invalidate_tables(sql)

    def execute_many(self, sql: str, rows: Sequence[Sequence[Any]], /) -> None:
        for chunk in batched(rows, _ROWS_PER_INSERT, strict=False):
            if multirow_sql := _repeat_values(sql, len(chunk)):
                self.execute(multirow_sql, [value for row in chunk for value in row])
            else:
                for row in chunk:
                    self.execute(sql, row)

    def fetch_one(self, sql: str, parameters: Sequence[Any] = (), /) -> Row | None:
        rows = self.fetch_all(sql, parameters)
        return rows[0] if rows else None

    def fetch_all(self, sql: str, parameters: Sequence[Any] = (), /) -> list[Row]:
        if sql.startswith("SELECT"):
            self._pending_statements.append(build_statement(sql, parameters))
        else:
            self.execute(sql, parameters)
        return self.send_statements()

    def fetch_shared(self, sql: str, parameters: tuple[Any, ...], /) -> list[Row]:
        return self.shared_reads.fetch_rows((sql, parameters), self._fetch_results)

    def has_version(self, task_n: int, task_id: str, version: int, /) -> bool:
        if task_n == self._expected_task_numbers:
            self._pending_statements.append(build_statement(_PRESUME, (task_id, version)))
            self.presumed = is_current = True
        elif task_id in self._versions and self.changes == self._savepoint[0]:
            is_current = self._versions[task_id] == version
        else:
            is_current = self.fetch_one("SELECT version FROM tasks WHERE id = ?", (task_id,)) == (
                version,
            )
        self.current = task_n if is_current else None
        return is_current

    def change_one(self, sql: str, parameters: Sequence[Any], /) -> None:
        self.execute(add_row_count_check(sql), parameters)

    def execute_shared(self, sql: str, parameters: Sequence[Any], /) -> None:
        self._shared_statements.append(build_statement(sql, parameters))

    def apply_increment(self, increment: Increment, /) -> None:
        self._increments.add_increment(increment)

    def get_pending_increment(self, row_id: RowId, /) -> Increment | None:
        return self._increments.totals.get(row_id)

    def acquire_lock(self, name: str, /) -> None:
        lock = self._address.compute_lock_id("shared", name)
        if lock in self.shared_locks:
            return
        self.shared_reads.clear_cache()
        in_order = all(held < lock for held in self.shared_locks)
        self.shared_locks.add(lock)
        if in_order:
            self.take_locks([lock])
            self.send_statements()
        elif self.fetch_one("SELECT pg_try_advisory_xact_lock(?)", (lock,)) != (True,):
            self._fault = LockedOutOfOrderError()
            raise self._fault

    def list_columns(self, table: str, /) -> list[str]:
        sql = (
            "SELECT attname::text FROM pg_attribute WHERE attrelid = to_regclass(?) AND attnum > 0"
            " AND NOT attisdropped ORDER BY attnum"
        )
        return [name for (name,) in self.fetch_all(sql, (table,))]

    def hint_runnable(self, task_id: str, agent: str, /) -> None:
        # Procrastinate's functions are renamed from release to release; these columns are not.
        self.execute(
            "INSERT INTO procrastinate_jobs (queue_name, task_name, args) VALUES (?, ?, ?)",
            (format_queue_name(self._address, agent), JOB, dump_json({"task_id": task_id})),
        )

    def schedule_timer(self, delay_ms: int, /) -> None:
        self.execute(_SCHEDULE_TIMER, (format_timer_queue_name(self._address), TIMER_JOB, delay_ms))

    def announce_commit(self) -> None:
        self.announced = True

    def search_memories(self, terms: Sequence[str], limit: int, /) -> list[int]:
        return [n for (n,) in self.fetch_all(_SEARCH, (list(terms), limit))]

    def take_locks(self, locks: Sequence[int]) -> None:
        """Acquire the locks in the given order, with the next statement."""
        if len(locks) == 1:
            self._pending_statements.append(
                build_statement("SELECT pg_advisory_xact_lock(?)", locks)
            )
        elif locks:
            sql = "SELECT count(pg_advisory_xact_lock(id)) FROM unnest(?::bigint[]) AS id"
            self._pending_statements.append(build_statement(sql, [list(locks)]))

    def set_parameter(self, name: str, value: str) -> None:
        self._pending_statements.append(
            build_statement("SELECT set_config(?, ?, true)", (name, value))
        )

    def read_versions(self, keys: list[str]) -> dict[str, dict[str, int]]:
        """Prefetch task versions for a whole batch in one query, since each step checks its own."""
        versions: dict[str, dict[str, int]] = {}
        for key, task_id, version in self.fetch_all(_VERSIONS, [keys]):
            versions.setdefault(key, {})[task_id] = version
        return versions

    def start_work(self, versions: dict[str, int], expected_task_n: int | None) -> None:
        """Mark the start of one write of a batch.

        `versions` has the prefetched versions of its key's tasks. The task that `expected_task_n`
        identifies is presumed to be unchanged.
        """
        self._versions, self._expected_task_numbers, self.current = versions, expected_task_n, None
        self._saved_increment_count = len(self._increments.increments)
        self.shared_reads.used_queries = set()
        self._savepoint = (
            self.changes,
            len(self._shared_statements),
            len(self._pending_statements),
        )

    def drop_work(self) -> bool:
        """Discard the statements since the savepoint. False if some were already sent."""
        changes, saved_counters, held = self._savepoint
        if self._changes_sent > changes:
            return False
        self.changes = changes
        self._increments.truncate_increments(self._saved_increment_count)
        del self._shared_statements[saved_counters:], self._pending_statements[held:]
        return True

    def raise_pending_error(self) -> None:
        """Re-raise the database error, in case the operation caught it and continued."""
        if self._fault:
            raise self._fault

    def send_statements(self) -> list[Row]:
        return self._send_pending(1)[0]

    @property
    def wrote(self) -> bool:
        return bool(self.changes or self._shared_statements or self._increments.totals)

    def commit(self) -> None:
        # Shared rows are locked last and in one order, so briefly and without deadlock.
        self._shared_statements.sort(
            key=lambda statement: (statement[0], [value or b"" for value in statement[1]])
        )
        self._pending_statements += self._shared_statements
        for increment in self._increments.iter_merged():
            query = increment.build_query(increment.row_id, increment.value)
            self._pending_statements.append(build_statement(*query))
            if increment.check:
                self._pending_statements.append(build_statement(*increment.check))
                self.presumed = True
        self._pending_statements.append(("COMMIT", []))
        self.send_statements()

    def _fetch_results(self, queries: Sequence[Query]) -> list[list[Row]]:
        """Send the buffered statements and `queries`. Returns the rows of each query."""
        self._pending_statements += starmap(build_statement, queries)
        return self._send_pending(len(queries))

    def _send_pending(self, result_count: int) -> list[list[Row]]:
        self.raise_pending_error()
        held, self._pending_statements = self._pending_statements, []
        self._changes_sent, self._savepoint = self.changes, (*self._savepoint[:2], 0)
        try:
            return self.connection.run_pipeline(merge_steps(held), result_count)
        except psycopg.Error as error:
            self._fault = error
            raise


@lru_cache(maxsize=256)
def _repeat_values(sql: str, row_count: int) -> str | None:
    """`sql` for `row_count` rows at once, or None unless it is a plain INSERT."""
    match = _PLAIN_INSERT.fullmatch(sql)
    return sql + f", {match[1]}" * (row_count - 1) if match else None
