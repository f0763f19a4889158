"""Opening a SQLite store: connections, migration, and actionable errors."""

import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from decimal import Decimal
from pathlib import Path
from typing import Any, ClassVar

from delta_agents.errors import StoreError
from delta_agents.store import schema
from delta_agents.store.billing.balances import add_amounts
from delta_agents.store.driver import Increment, Row, RowId
from delta_agents.store.sqlite.file_locks import LOCK_WAIT_SECONDS, StoreLocks

MEMORY = ":memory:"
_MINIMUM_VERSION = (3, 35)
"""The first version with `RETURNING`."""
_PAGE_BYTES = 2048
"""For a new store. A step changes a few hundred bytes, and a commit syncs whole pages."""
_APPLICATION_ID = int.from_bytes(b"DLTA")
_TYPES = {
    "serial": "INTEGER PRIMARY KEY",
    "never_reused": " AUTOINCREMENT",
    "blob": "BLOB",
    "clustered": " WITHOUT ROWID",
}
_PERMANENT = (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_READONLY)
_REMEDIES = {
    sqlite3.SQLITE_NOTADB: "it is not a SQLite database. Point store= at another path.",
    sqlite3.SQLITE_CORRUPT: "it is damaged. Restore it from a back-up, or use another path.",
    sqlite3.SQLITE_READONLY: "it is read-only. Make it and its folder writable.",
    sqlite3.SQLITE_CANTOPEN: "it cannot be opened. It must be a file in a writable folder.",
    sqlite3.SQLITE_FULL: "the disk is full. Free some space; no work was lost.",
    sqlite3.SQLITE_BUSY: "another process has kept it locked. End that process's transaction.",
}


def get_error_code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def build_store_error(error: sqlite3.Error, location: str) -> StoreError:
    remedy = _REMEDIES.get(get_error_code(error), f"{error}.")
    failure = StoreError(f"cannot use the store at {location}: {remedy}")
    failure.permanent = get_error_code(error) in _PERMANENT
    return failure


class SqliteTx:
    """A connection as a `Tx`. SQLite has one writer at a time, so locks and hints do nothing."""

    is_postgres: ClassVar = False

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        cursor = connection.cursor()
        self.execute = self.execute_shared = cursor.execute
        self.execute_many = cursor.executemany

    def fetch_one(self, sql: str, parameters: Sequence[Any] = (), /) -> Row | None:
        rows = self.execute(sql, parameters).fetchall()
        return rows[0] if rows else None

    def fetch_all(self, sql: str, parameters: Sequence[Any] = (), /) -> list[Row]:
        return self.execute(sql, parameters).fetchall()

    fetch_shared = fetch_all

    def list_columns(self, table: str, /) -> list[str]:
        sql = "SELECT name FROM pragma_table_info(?) ORDER BY cid"
        return [name for (name,) in self.fetch_all(sql, (table,))]

    def change_one(self, sql: str, parameters: Sequence[Any], /) -> None:
        if self.execute(sql, parameters).rowcount != 1:
            raise StoreError("a row changed under its lock, so the write was dropped")

    def has_version(self, task_n: int, task_id: str, version: int, /) -> bool:
        sql = "SELECT 1 FROM tasks WHERE n = ? AND id = ? AND version = ?"
        return self.execute(sql, (task_n, task_id, version)).fetchone() is not None

    def apply_increment(self, increment: Increment, /) -> None:
        self.execute(*increment.build_query(increment.row_id, increment.value))

    def get_pending_increment(self, row_id: RowId, /) -> Increment | None:
        return None

    def acquire_lock(self, name: str, /) -> None:
        pass

    def hint_runnable(self, task_id: str, agent: str, /) -> None:
        pass

    def schedule_timer(self, delay_ms: int, /) -> None:
        pass

    def announce_commit(self) -> None:
        pass

    def search_memories(self, terms: Sequence[str], limit: int, /) -> list[int]:
        rows = self.fetch_all(
            "SELECT rowid FROM memory_index WHERE memory_index MATCH ?"
            " ORDER BY rank, rowid DESC LIMIT ?",
            (" OR ".join(f'"{term}"' for term in terms), limit),
        )
        return [n for (n,) in rows]


def open_connection(
    location: str, timeout: float = LOCK_WAIT_SECONDS, *, read_only: bool = False
) -> sqlite3.Connection:
    connection = sqlite3.connect(
        f"{Path(location).as_uri()}?mode=ro" if read_only else location,
        uri=read_only,
        timeout=timeout,
        isolation_level=None,
        check_same_thread=False,
        cached_statements=256,
    )
    connection.create_function(
        "add_money", 2, lambda a, b: f"{Decimal(a) + Decimal(b):f}", deterministic=True
    )
    connection.create_function("add_amounts", 2, add_amounts, deterministic=True)
    return connection


def open_writer(location: str) -> tuple[sqlite3.Connection, StoreLocks]:
    """Connect and migrate. A foreign or unsupported file is not modified.

    Close the connection with `close_writer` of the locks that are returned with it.
    """
    _check_version()
    locks = StoreLocks()
    if location != MEMORY:
        _create_privately(Path(location))
    try:
        connection = open_connection(location)
        try:
            if location != MEMORY:
                locks.open(location, writable=True)
            _prepare_store(connection, locks, location)
        except BaseException:
            locks.close_writer(connection)
            raise
    except sqlite3.Error as error:
        raise build_store_error(error, location) from None
    return connection, locks


@contextmanager
def open_read_only(location: str) -> Iterator[sqlite3.Connection]:
    """A connection that changes nothing. No checkpoint runs until it is closed."""
    _check_version()
    with closing(StoreLocks()) as locks:
        locks.open(location, writable=False)
        locks.lock_snapshot()
        with closing(open_connection(location, read_only=True)) as connection:
            with locks.attach_connection():
                connection.execute("PRAGMA schema_version").fetchall()
            yield connection


def _check_version() -> None:
    if sqlite3.sqlite_version_info < _MINIMUM_VERSION:
        raise StoreError(
            f"this Python is linked to SQLite {sqlite3.sqlite_version}, and a store needs "
            f"{'.'.join(map(str, _MINIMUM_VERSION))} or later. Upgrade the system's SQLite "
            "library, use a Python that bundles a newer one, or use a postgresql:// store."
        )


def _create_privately(path: Path) -> None:
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # Not open() and close(): closing any descriptor drops the process's locks on a file,
            # and another engine in this process may have created it by now.
            with closing(sqlite3.connect(path)):
                os.chmod(path, 0o600)
    except (OSError, sqlite3.Error) as error:
        reason = getattr(error, "strerror", None) or error
        raise StoreError(
            f"cannot create the store at {path} ({reason}). Point store= at a writable folder."
        ) from None


def _prepare_store(connection: sqlite3.Connection, locks: StoreLocks, location: str) -> None:
    with locks.attach_connection() if location != MEMORY else nullcontext():
        outdated = _get_pending_migration(connection, location)
        connection.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
        if (journal_mode := _enter_wal(connection)) != "wal" and location != MEMORY:
            raise StoreError(
                f"cannot use the store at {location}: SQLite kept journal_mode={journal_mode} "
                "instead of WAL, which needs shared memory. Point store= at a local disk."
            )
        connection.execute("PRAGMA schema_version").fetchall()  # Creates the `-shm` file.
    make_durable(connection)
    connection.execute("PRAGMA wal_autocheckpoint = 0")  # See `Checkpointer`.
    # Also verifies that the file is writable, before any spend.
    locks.lock_write(LOCK_WAIT_SECONDS)
    connection.execute("BEGIN IMMEDIATE")
    if outdated and (script := _get_pending_migration(connection, location)):
        statement = ""
        for line in script.splitlines(keepends=True):  # executescript() would commit first.
            statement += line
            if sqlite3.complete_statement(statement):
                connection.execute(statement)
                statement = ""
        connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {schema.FORMAT}")
    connection.execute("DELETE FROM engines WHERE 0")
    connection.execute("COMMIT")
    locks.unlock_write()
    connection.execute("PRAGMA busy_timeout = 0")


def make_durable(connection: sqlite3.Connection) -> None:
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA fullfsync = ON")  # Without it, macOS does not flush the drive.


def _enter_wal(connection: sqlite3.Connection) -> str:
    """Returns the journal mode in effect: SQLite reports no error when it cannot change it."""
    # When processes create the store together, SQLite fails this at once instead of waiting.
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while True:
        try:
            return str(connection.execute("PRAGMA journal_mode = WAL").fetchall()[0][0])
        except sqlite3.OperationalError as error:
            if get_error_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.005)


def _get_pending_migration(connection: sqlite3.Connection, location: str) -> str:
    application, version, tables = connection.execute(
        "SELECT *, (SELECT group_concat(name) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != _APPLICATION_ID and (tables or application):
        raise StoreError(
            f"cannot use the store at {location}: it is another program's database. "
            "Point store= at another path."
        )
    script = schema.build_migration(version, location, "sqlite", **_TYPES)
    schema.require_tables(version, (tables or "").split(","), location)
    return script
