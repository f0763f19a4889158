"""Moving a SQLite store to PostgreSQL."""

import asyncio
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack

from delta_agents.errors import ConflictError, InvalidArgumentError, NotFoundError, StoreError
from delta_agents.store.driver import Row
from delta_agents.store.opening import create_driver
from delta_agents.store.sqlite.database_file import SqliteTx, build_store_error, open_writer
from delta_agents.store.sqlite.driver import SqliteDriver
from delta_agents.store.sqlite.file_locks import LOCK_WAIT_SECONDS
from delta_agents.store.sqlite.owner_locks import OwnerLocks
from delta_agents.store.teams import registry
lazy from delta_agents.store.postgres.bulk_load import Table, load_tables

_TABLES = (
    "SELECT name FROM sqlite_master WHERE type = 'table' AND name <> 'engines'"
    " AND name <> 'account_declarations'"
    " AND name NOT LIKE 'sqlite%' AND name NOT LIKE 'memory_index%'"
    " AND name NOT LIKE 'task_text_index%' ORDER BY name"
)
_SEALED_TABLES = ("engines", "journal", "messages")
"""Running a task, or accepting a goal, decision or message, inserts a row in one of these."""
_COPIED_REASON = "it was copied to PostgreSQL, where its work goes on. Point store= at the copy"


async def copy_store(src: str | os.PathLike[str], dst: str) -> dict[str, int]:
    """Copy a SQLite store into an empty PostgreSQL store, atomically.

    No engine may be running on the source. Unfinished tasks continue once a worker opens the copy.
    The source becomes read-only, so that they do not run twice.

    Args:
        src: The path of the SQLite file.
        dst: The `postgresql://` URL of the destination.

    Returns:
        The number of copied rows by table.

    Raises:
        InvalidArgumentError: `src` is not a SQLite path, or `dst` is not a PostgreSQL URL.
        NotFoundError: `src` does not exist.
    """
    source, target = create_driver(src), create_driver(dst)
    if not isinstance(source, SqliteDriver) or isinstance(target, SqliteDriver):
        raise InvalidArgumentError(
            "a store is copied from the path of a SQLite file to a postgresql:// URL"
        )
    if not os.path.isfile(source.location) or not os.path.getsize(source.location):
        raise NotFoundError(f"there is no store at {source.location}")
    cancelled = threading.Event()
    try:
        return await asyncio.to_thread(_copy_tables, source.location, dst, cancelled)
    finally:
        cancelled.set()


def _copy_tables(path: str, url: str, cancelled: threading.Event) -> dict[str, int]:
    def iter_rows(table: str) -> Iterator[Row]:
        for row in connection.execute(f"SELECT * FROM {table}"):
            if cancelled.is_set():
                raise StoreError("the copy was cancelled")
            yield row

    try:
        with ExitStack() as stack:
            connection, locks = open_writer(path)
            stack.callback(locks.close_writer, connection)
            locks.lock_write(LOCK_WAIT_SECONDS)
            tx = SqliteTx(connection)
            tx.execute(f"PRAGMA busy_timeout = {LOCK_WAIT_SECONDS * 1000:.0f}")
            tx.execute("BEGIN IMMEDIATE")  # Blocks writes and engine registration during the copy.
            if tx.fetch_one("SELECT 1 FROM sqlite_master WHERE name = 'moved_journal'"):
                raise ConflictError(f"cannot copy the store at {path}: {_COPIED_REASON}.")
            if any(map(OwnerLocks(path).is_held, registry.read_engines(tx))):
                raise ConflictError(
                    f"an engine is running on the store at {path}; stop it before copying, or its "
                    "tasks would run in both stores"
                )
            highest: dict[str, int] = dict(tx.fetch_all("SELECT name, seq FROM sqlite_sequence"))
            tables = [
                Table(
                    name,
                    tx.list_columns(name),
                    iter_rows(name),
                    highest.get(name),
                )
                for (name,) in tx.fetch_all(_TABLES)
            ]
            for name in _SEALED_TABLES:
                tx.execute(
                    f"CREATE TRIGGER moved_{name} BEFORE INSERT ON {name}"
                    f" BEGIN SELECT RAISE(ABORT, '{_COPIED_REASON}'); END"
                )
            counts = load_tables(url, tables)
            tx.execute("COMMIT")
            return counts
    except sqlite3.Error as error:
        raise build_store_error(error, path) from None
