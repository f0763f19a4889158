"""A connection that sends many statements in one round trip.

It drives libpq's pipeline directly: psycopg's cursors cost more than the statements that they run.
"""

import re
from collections.abc import Generator, Sequence
from functools import lru_cache
from itertools import compress, count
from typing import Any, Self

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer
from psycopg.errors import error_from_result
from psycopg.pq.abc import PGresult
from psycopg.waiting import Wait

from delta_agents.store.driver import Row
from delta_agents.store.postgres.address import Address

type Statement = tuple[str, list[bytes | None]]
_PREPARED_LIMIT = 300
_PREPARED_PARAMETERS = 20
"""Longer statements are mostly `IN` lists, whose text differs from call to call."""
_SYNC, _FAILED = pq.ExecStatus.PIPELINE_SYNC, pq.ExecStatus.FATAL_ERROR
_ESCAPE = "\x01"
"""PostgreSQL's text cannot hold NUL, so it is escaped. JSON holds neither it nor this."""
_SETTINGS = {
    # A plan made while a table was small is kept, and must not scan it once it is large.
    "enable_seqscan": "off",
    "jit": "off",
    "statement_timeout": "0",
    "lock_timeout": "0",
}


def escape_text(text: str) -> str:
    if "\0" in text or _ESCAPE in text:
        return text.replace(_ESCAPE, f"{_ESCAPE}1").replace("\0", f"{_ESCAPE}0")
    return text


def _unescape_value(value: Any) -> Any:
    if type(value) is str:
        return value.replace(f"{_ESCAPE}0", "\0").replace(f"{_ESCAPE}1", _ESCAPE)
    return value


def _encode_parameter(value: Any) -> bytes | None:
    if isinstance(value, str):
        return escape_text(value).encode()
    if isinstance(value, int):
        return b"%d" % value
    if value is None:
        return None
    if isinstance(value, float):
        return repr(value).encode()
    if isinstance(value, list):
        return encode_array([_encode_parameter(item) for item in value])
    return b"\\x" + value.hex().encode()  # type: ignore[no-any-return]


def encode_array(items: Sequence[Any]) -> bytes:
    """Build an array literal from encoded parameters, none of which is NULL or contains NUL."""
    text = b"\0".join(items).replace(b"\\", b"\\\\").replace(b'"', b'\\"')
    return b'{"%b"}' % text.replace(b"\0", b'","') if items else b"{}"


def build_statement(sql: str, parameters: Sequence[Any] = ()) -> Statement:
    return sql, [_encode_parameter(value) for value in parameters]


@lru_cache(maxsize=1024)
def _number_placeholders(sql: str) -> bytes:
    numbers = count(1)
    return re.sub(
        r"'[^']*'|\?", lambda match: f"${next(numbers)}" if match[0] == "?" else match[0], sql
    ).encode()


class PipelinedConnection(psycopg.Connection[Row]):
    pooled: bool
    """Whether the connection goes through a pooler, so no state may outlive a transaction."""
    preamble: list[Statement]
    """The statements that start each transaction."""

    @classmethod
    def connect_to(cls, address: Address, **overrides: Any) -> Self:
        connection = cls.connect(
            autocommit=True, prepare_threshold=None, **address.options | overrides
        )
        try:
            connection.configure_session(address)
        except BaseException:
            connection.close()
            raise
        return connection

    def configure_session(self, address: Address) -> None:
        self._names: dict[str, bytes] = {}
        self._next_name = count()
        self._loader = Transformer(self)
        self.pooled = True
        [(backend, durability)] = self.run_statements(
            build_statement("SELECT pg_backend_pid(), current_setting('synchronous_commit')")
        )
        # A pooler reports a synthetic process id to its clients.
        self.pooled = backend != self.info.backend_pid
        settings = {
            **_SETTINGS,
            "search_path": f'"{address.schema}"',
            "synchronous_commit": "on" if durability == "off" else durability,
            # A frozen process loses its locks before it loses its tasks.
            "idle_in_transaction_session_timeout": str(round(address.lease_seconds * 500)),
        }
        calls = ", ".join(f"set_config('{name}', ?, {self.pooled})" for name in settings)
        self.preamble = [build_statement(f"SELECT {calls}", list(settings.values()))]
        if not self.pooled:
            self.run_statements(self.preamble.pop())

    def run_statements(self, *statements: Statement) -> list[Row]:
        """Run the statements in order, up to the first that fails. Returns the last one's rows."""
        return self.run_pipeline(statements, 1)[0]

    def run_pipeline(self, statements: Sequence[Statement], result_count: int) -> list[list[Row]]:
        """Like `run_statements`, but returns the rows of the last `result_count` statements."""
        pgconn, names = self.pgconn, self._names
        newly_prepared: list[str] = []
        is_execution: list[bool] = []  # Preparing a statement has a result too.
        try:
            pgconn.enter_pipeline_mode()
            for sql, values in statements:
                name = names.get(sql)
                if name is None and self._should_prepare(sql, values):
                    name = names[sql] = b"delta%d" % next(self._next_name)
                    newly_prepared.append(sql)
                    pgconn.send_prepare(name, _number_placeholders(sql))
                    is_execution.append(False)
                is_execution.append(True)
                if name is None:
                    pgconn.send_query_params(_number_placeholders(sql), values)
                else:
                    pgconn.send_query_prepared(name, values)
            pgconn.pipeline_sync()
            results, failure = self.wait(self._exchange_messages())
            pgconn.exit_pipeline_mode()
        except BaseException:
            self.close()  # Results can no longer be matched to statements.
            raise
        if failure is not None:
            for sql in newly_prepared:
                del names[sql]
            raise error_from_result(failure)
        results = list(compress(results, is_execution))[-result_count:]
        return list(map(self._load_rows, results)) or [[]]

    def abandon_transaction(self) -> None:
        """End the transaction, if there is one, without committing."""
        if not self.closed and self.pgconn.transaction_status != pq.TransactionStatus.IDLE:
            try:
                self.run_statements(("ROLLBACK", []))
            except psycopg.Error:
                self.close()

    def _should_prepare(self, sql: str, values: list[bytes | None]) -> bool:
        return (
            not self.pooled
            and sql != "ROLLBACK"  # A failed transaction cannot bring a stale plan up to date.
            and len(values) <= _PREPARED_PARAMETERS
            and len(self._names) < _PREPARED_LIMIT
        )

    def _exchange_messages(self) -> Generator[Wait, Any, tuple[list[PGresult], PGresult | None]]:
        pgconn = self.pgconn
        results: list[PGresult] = []
        failure = None
        while pgconn.flush():
            yield Wait.RW
            pgconn.consume_input()
        while True:
            while pgconn.is_busy():
                yield Wait.R
                pgconn.consume_input()
            result = pgconn.get_result()
            if result is None:
                if pgconn.status == pq.ConnStatus.BAD:
                    raise psycopg.OperationalError("the connection was lost")
            elif result.status == _SYNC:
                return results, failure
            elif result.status == _FAILED:
                failure = failure or result
            else:
                results.append(result)

    def _load_rows(self, result: PGresult) -> list[Row]:
        if not result.ntuples:
            return []
        self._loader.set_pgresult(result)
        rows: list[Row] = self._loader.load_rows(0, result.ntuples, tuple)
        self._loader.set_pgresult(None)
        for row in rows:
            for value in row:
                if type(value) is str and _ESCAPE in value:
                    return [tuple(map(_unescape_value, row_index)) for row_index in rows]
        return rows
