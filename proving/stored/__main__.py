"""Keep a store of each kind in today's format: `python -m proving.stored`.

Run it when a new format is released. The files of earlier formats never change.
"""

import asyncio
import gzip
import multiprocessing
import os
import signal
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

from delta_agents.store.schema import FORMAT
from proving.stored import get_fixture_path, shop
from tests.support import postgres


def main() -> None:
    for kind, make in (("sqlite", _sqlite_file), ("postgres", _postgres_dump)):
        path = get_fixture_path(kind, FORMAT)
        path.write_bytes(gzip.compress(make(), mtime=0))
        print(f"{path.name}: {path.stat().st_size:,} bytes")


def _sqlite_file() -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "delta.db")
        _work_until_killed(str(path))
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return path.read_bytes()


def _postgres_dump() -> bytes:
    with postgres.Cluster() as cluster:
        _work_until_killed(cluster.url)
        # So that it has expired whatever the date is on the machine that loads the dump.
        postgres.run_query(cluster.url, "UPDATE engines SET lease_until = 0")
        command = [postgres.find_binaries() / "pg_dump", "--inserts", "--no-owner", cluster.url]
        lines = subprocess.check_output(command).splitlines(keepends=True)
    # Without comments and psql's own commands, any client can run it.
    return b"".join(line for line in lines if not line.startswith((b"--", b"\\")))


def _work_until_killed(store: str) -> None:
    async def work() -> None:
        world = shop.World(hangs=True)
        async with shop.create_engine(store, world) as delta, asyncio.timeout(60):
            await shop.start_work(delta, world)
            os.kill(os.getpid(), signal.SIGKILL)

    worker = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(work()))
    worker.start()
    worker.join()
    if worker.exitcode != -signal.SIGKILL:
        raise SystemExit("the worker failed before its work was in place")


if __name__ == "__main__":
    main()
