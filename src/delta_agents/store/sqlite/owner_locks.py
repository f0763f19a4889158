"""Liveness detection of engines on a SQLite store."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

from delta_agents.store.sqlite.database_file import get_error_code
from delta_agents.store.sqlite.file_locks import (
    HAS_OFD_LOCKS,
    LOCK_WAIT_SECONDS,
    WHOLE_FILE,
    LockFile,
)


class OwnerLocks:
    """An engine is alive while it holds an OS lock on its own file beside the store.

    The files are empty SQLite databases, so one probe works on every platform, between threads as
    well as processes. The holder takes an OFD lock where supported: see `file_locks`.
    """

    def __init__(self, location: str) -> None:
        self._directory = Path(f"{location}-engines")
        self._held: tuple[Path, LockFile | sqlite3.Connection] | None = None

    def acquire_lock(self, engine_id: str) -> None:
        self._directory.mkdir(exist_ok=True)
        path = self._directory / engine_id
        if HAS_OFD_LOCKS:
            file = LockFile()
            file.open(path, os.O_RDWR | os.O_CREAT)
            self._held = (path, file)
            file.acquire_range(WHOLE_FILE, "exclusive", LOCK_WAIT_SECONDS)
            return
        connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        connection.execute("PRAGMA journal_mode = OFF")
        connection.execute("BEGIN EXCLUSIVE")
        self._held = (path, connection)

    def release_lock(self) -> None:
        if self._held:
            path, holder = self._held
            holder.close()
            path.unlink(missing_ok=True)
            self._held = None

    def is_held(self, engine_id: str) -> bool:
        path = self._directory / engine_id
        try:
            with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", timeout=0, uri=True)) as probe:
                probe.execute("PRAGMA schema_version")
        except sqlite3.Error as error:
            # An inconclusive check counts as live: a task must never be taken from a live process.
            return get_error_code(error) != sqlite3.SQLITE_CANTOPEN or path.exists()
        path.unlink(missing_ok=True)
        return False
