"""Rewriting a SQLite store, so that no deleted byte stays in its files."""

import sqlite3

from delta_agents.store.sqlite.database_file import build_store_error, open_writer
from delta_agents.store.sqlite.file_locks import LOCK_WAIT_SECONDS, create_busy_error

_SEARCH_INDEXES = (
    "SELECT name FROM sqlite_master WHERE sql LIKE 'CREATE VIRTUAL TABLE % USING fts5%'"
)


def vacuum_file(location: str) -> None:
    """Block until the database and its WAL hold only live rows. Other writers wait meanwhile.

    `PRAGMA secure_delete` is not enough: it does not cover pages that were freed without it, or
    the copies of a row that balancing a b-tree leaves in a page's unused space.

    Raises:
        StoreError: The store stayed locked, or the disk is full.
    """
    connection, locks = open_writer(location)
    try:
        connection.execute(f"PRAGMA busy_timeout = {LOCK_WAIT_SECONDS * 1000:.0f}")
        locks.lock_write(LOCK_WAIT_SECONDS)
        for (index,) in connection.execute(_SEARCH_INDEXES).fetchall():
            connection.execute(f"INSERT INTO {index} ({index}) VALUES ('rebuild')")
        connection.execute("VACUUM")
        locks.exclude_snapshots(LOCK_WAIT_SECONDS)
        if connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]:
            raise create_busy_error()
    except sqlite3.Error as error:
        raise build_store_error(error, location) from None
    finally:
        locks.unlock_snapshot()
        locks.unlock_write()
        locks.close_writer(connection)
