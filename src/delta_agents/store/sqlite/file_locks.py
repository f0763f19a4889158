"""Locks on a SQLite store that survive `close()` of an unrelated descriptor.

SQLite takes POSIX record locks, and a process loses all of those on a file when it closes any
descriptor of it, as a tool that reads every file in a directory does. So each lock that SQLite
relies on is backed by an open-file-description (OFD) lock, which belongs to one descriptor.
Windows needs none of this, since its locks already belong to a handle.
"""

import os
import sqlite3
import struct
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Literal, NamedTuple

LOCK_WAIT_SECONDS = 30.0
HAS_OFD_LOCKS = sys.platform in ("linux", "darwin")
_RETRY_SECONDS = 0.002

type LockMode = Literal["shared", "exclusive", "unlocked"]
type _Inode = tuple[int, int]


class ByteRange(NamedTuple):
    start: int
    length: int


WHOLE_FILE = ByteRange(0, 0)
# SQLite's file format fixes these two. A connection holds both for as long as it is open. Without
# the first, another process deletes the `-wal` on closing; without the second, it truncates the
# `-shm` on opening.
_SQLITE_SHARED = ByteRange(0x40000002, 510)
_SQLITE_SHM_IN_USE = ByteRange(128, 1)
# SQLite locks nothing past `_SQLITE_SHARED`, so these conflict only with each other.
_OPEN_OR_CLOSE = ByteRange(0x40000200, 1)
_WRITE = ByteRange(0x40000202, 1)
_SNAPSHOT = ByteRange(0x40000204, 1)

_open_files: set[LockFile] = set()

if sys.platform == "linux" or sys.platform == "darwin":
    import fcntl

    _LOCK_TYPES = {"shared": fcntl.F_RDLCK, "exclusive": fcntl.F_WRLCK, "unlocked": fcntl.F_UNLCK}

    @cache
    def _encode_lock(byte_range: ByteRange, mode: LockMode) -> tuple[int, bytes]:
        if sys.platform == "darwin":  # Older SDKs do not export its F_OFD_SETLK, which is 90.
            return 90, struct.pack("qqihh", *byte_range, 0, _LOCK_TYPES[mode], 0)
        return fcntl.F_OFD_SETLK, struct.pack("hhqqi0q", _LOCK_TYPES[mode], 0, *byte_range, 0)

    def _set_lock(descriptor: int, byte_range: ByteRange, mode: LockMode) -> None:
        command, flock = _encode_lock(byte_range, mode)
        fcntl.fcntl(descriptor, command, flock)

    def _close_inherited_files() -> None:
        """A forked child shares the descriptions, and would keep a dead parent's locks."""
        for file in list(_open_files):
            file.close()
        global _shared_memory_files
        _shared_memory_files = _SharedMemoryFiles()

    os.register_at_fork(after_in_child=_close_inherited_files)
else:

    def _set_lock(descriptor: int, byte_range: ByteRange, mode: LockMode) -> None:
        raise NotImplementedError


class LockFile:
    """One descriptor and its OFD locks. Until it is opened, every lock is granted."""

    def __init__(self) -> None:
        self._descriptor: int | None = None

    def open(self, path: str | os.PathLike[str], flags: int) -> None:
        if HAS_OFD_LOCKS:
            self._descriptor = os.open(path, flags, 0o644)
            _open_files.add(self)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            _open_files.discard(self)
            os.close(descriptor)

    def try_lock(self, byte_range: ByteRange, mode: LockMode) -> bool:
        if self._descriptor is not None:
            try:
                _set_lock(self._descriptor, byte_range, mode)
            except BlockingIOError, PermissionError:
                return False
        return True

    def acquire_range(self, byte_range: ByteRange, mode: LockMode, timeout_seconds: float) -> None:
        """Raises SQLite's own `SQLITE_BUSY` error after `timeout_seconds`."""
        deadline = None
        while not self.try_lock(byte_range, mode):
            deadline = deadline or time.monotonic() + timeout_seconds
            if time.monotonic() >= deadline:
                raise create_busy_error()
            time.sleep(_RETRY_SECONDS)

    def release_range(self, byte_range: ByteRange) -> None:
        self.try_lock(byte_range, "unlocked")


class _SharedMemoryFiles:
    """One descriptor for each `-shm` file in use in this process.

    Closing it sooner would drop SQLite's locks for this process's other connections, which are the
    only locks that a program such as the `sqlite3` shell checks.
    """

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._files: dict[_Inode, LockFile] = {}
        self._user_counts: Counter[_Inode] = Counter()

    def retain_file(self, path: str) -> _Inode:
        status = os.stat(path)
        inode = (status.st_dev, status.st_ino)
        with self._mutex:
            if inode not in self._files:
                file = LockFile()
                file.open(path, os.O_RDONLY)
                self._files[inode] = file
            self._files[inode].acquire_range(_SQLITE_SHM_IN_USE, "shared", LOCK_WAIT_SECONDS)
            self._user_counts[inode] += 1
        return inode

    def release_file(self, inode: _Inode) -> None:
        with self._mutex:
            self._user_counts[inode] -= 1
            if self._user_counts[inode] <= 0:
                del self._user_counts[inode]
                if file := self._files.pop(inode, None):
                    file.close()


_shared_memory_files = _SharedMemoryFiles()


class StoreLocks:
    """The locks of one connection. Locks of two instances conflict, even in one process."""

    def __init__(self) -> None:
        self._database = LockFile()
        self._shared_memory: _Inode | None = None

    def open(self, location: str, *, writable: bool) -> None:
        self._location = location
        self._strongest_mode: LockMode = "exclusive" if writable else "shared"
        try:
            self._database.open(location, os.O_RDWR if writable else os.O_RDONLY)
        except OSError as error:
            is_read_only = writable and os.path.isfile(location) and os.access(location, os.R_OK)
            code = sqlite3.SQLITE_READONLY if is_read_only else sqlite3.SQLITE_CANTOPEN
            raise _create_error(code, str(error)) from None

    def close(self) -> None:
        self._release_shared_memory()
        self._database.close()

    @contextmanager
    def attach_connection(self) -> Iterator[None]:
        """Wraps a connection's first read. Its `-wal` and `-shm` then stay until it is closed."""
        self._database.acquire_range(_OPEN_OR_CLOSE, self._strongest_mode, LOCK_WAIT_SECONDS)
        try:
            yield
            self._database.acquire_range(_SQLITE_SHARED, "shared", LOCK_WAIT_SECONDS)
            with suppress(FileNotFoundError):  # A back-up may not be in WAL mode.
                self._shared_memory = _shared_memory_files.retain_file(f"{self._location}-shm")
        finally:
            self._database.release_range(_OPEN_OR_CLOSE)

    def close_writer(self, connection: sqlite3.Connection) -> None:
        """Close both. The store's last connection also checkpoints and deletes the `-wal`."""
        try:
            # The `-wal` then remains for the next connection.
            with suppress(sqlite3.OperationalError):
                self._database.acquire_range(_OPEN_OR_CLOSE, "exclusive", LOCK_WAIT_SECONDS)
                self._database.release_range(_SQLITE_SHARED)
                self._release_shared_memory()
            connection.close()
        finally:
            self.close()

    def lock_write(self, timeout_seconds: float) -> None:
        """Hold this from before `BEGIN IMMEDIATE` until the transaction has ended."""
        self._database.acquire_range(_WRITE, "exclusive", timeout_seconds)

    def unlock_write(self) -> None:
        self._database.try_lock(_WRITE, "unlocked")

    def try_lock_snapshot(self) -> bool:
        """Hold this during a read transaction, so that no checkpoint overwrites its pages."""
        return self._database.try_lock(_SNAPSHOT, "shared")

    def lock_snapshot(self) -> None:
        self._database.acquire_range(_SNAPSHOT, "shared", LOCK_WAIT_SECONDS)

    def exclude_snapshots(self, timeout_seconds: float = 0) -> None:
        """Hold this during a checkpoint. Raises `SQLITE_BUSY` if a reader outlasts the timeout."""
        self._database.acquire_range(_SNAPSHOT, "exclusive", timeout_seconds)

    def unlock_snapshot(self) -> None:
        self._database.release_range(_SNAPSHOT)

    def _release_shared_memory(self) -> None:
        if inode := self._shared_memory:
            self._shared_memory = None
            _shared_memory_files.release_file(inode)


def create_busy_error() -> sqlite3.OperationalError:
    return _create_error(sqlite3.SQLITE_BUSY, "database is locked")


def _create_error(code: int, message: str) -> sqlite3.OperationalError:
    error = sqlite3.OperationalError(message)
    error.sqlite_errorcode = code
    return error
