"""Checkpoints SQLite's write-ahead log while holding the write lock.

Before 3.51.3, a checkpoint that races with another connection's write can lose commits: SQLite's
"WAL-reset bug". Its automatic checkpoints take no write lock, so they are off, and these replace
them.
"""

import sqlite3
from contextlib import suppress

from delta_agents.store.sqlite.database_file import make_durable, open_connection
from delta_agents.store.sqlite.file_locks import StoreLocks

_PAGES = 1000
"""The WAL size in pages that triggers a checkpoint. It is SQLite's default."""
_MAX_COMMITS = 250


class Checkpointer:
    def __init__(self, writer: sqlite3.Connection, locks: StoreLocks, location: str) -> None:
        self._locks = locks
        self._writer = writer
        # A connection cannot checkpoint inside the transaction that holds the lock.
        self._checkpoint_connection = open_connection(location, timeout=0)
        self._interval = self._due_in = 1

    def after_commit(self) -> None:
        """The caller still holds the write lock of `locks`."""
        self._due_in -= 1
        if self._due_in > 0:
            return
        with suppress(sqlite3.Error):  # The WAL keeps all commits, and the next commit retries.
            self._writer.execute("BEGIN IMMEDIATE")
            try:
                self._locks.exclude_snapshots()
                make_durable(self._checkpoint_connection)
                [(_, pages, _)] = self._checkpoint_connection.execute(
                    "PRAGMA wal_checkpoint(PASSIVE)"
                ).fetchall()
            finally:
                self._locks.unlock_snapshot()
                self._writer.rollback()
            target_interval = self._interval * _PAGES // max(pages, 1)
            self._interval = self._due_in = max(1, min(target_interval, _MAX_COMMITS))

    def close_connection(self) -> None:
        self._checkpoint_connection.close()
