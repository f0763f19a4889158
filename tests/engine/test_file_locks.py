"""A SQLite store stays intact when its own process opens and closes the store's files."""

import asyncio
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support.running import start_python_process

from delta_agents import Agent, Delta, StoreError
from delta_agents.audit import check_store
from delta_agents.store.sqlite import database_file
from delta_agents.store.sqlite.owner_locks import OwnerLocks
from delta_agents.testing import ScriptedModel

COUNT_TASKS = """
    import sqlite3, sys
    connection = sqlite3.connect(sys.argv[1])
    print(connection.execute("SELECT count(*) FROM tasks").fetchone()[0])
    connection.close()
"""


def create_engine(path):
    return Delta([Agent("clerk")], ScriptedModel(lambda request: "Done"), path)


def read_all_files(directory):
    for path in Path(directory).rglob("*"):
        if path.is_file():
            path.read_bytes()


def run_process(source, *arguments):
    with start_python_process(source, *arguments) as child:
        return child.communicate()[0].strip()


@pytest.mark.parametrize("closed_engine_count", [0, 2])
async def test_commits_reach_other_processes_after_all_files_were_read(
    tmp_path, closed_engine_count
):
    path = tmp_path / "delta.db"
    async with create_engine(path) as delta:
        for _ in range(closed_engine_count):
            async with create_engine(path):
                assert await check_store(path) == []
        for expected_count in ("1", "2"):
            await delta.send("Go")
            read_all_files(tmp_path)
            assert run_process(COUNT_TASKS, path) == expected_count
            assert os.path.exists(f"{path}-wal")
    assert not os.path.exists(f"{path}-wal")
    assert await check_store(path) == []


async def test_other_processes_see_the_engine_and_its_shm_in_use_after_all_files_were_read(
    tmp_path,
):
    probe = """
        import fcntl, os, sys
        from delta_agents.store.sqlite.owner_locks import OwnerLocks
        path = sys.argv[1]
        print(*map(OwnerLocks(path).is_held, os.listdir(f"{path}-engines")))
        try:  # SQLite truncates the file if it gets this lock.
            fcntl.lockf(os.open(f"{path}-shm", os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 128)
        except OSError:
            print("in use")
    """
    path = tmp_path / "delta.db"
    async with create_engine(path), create_engine(path):
        read_all_files(tmp_path)
        assert run_process(probe, path) == "True True\nin use"


async def test_no_other_process_writes_when_files_are_read_during_a_transaction(tmp_path):
    open_store = """
        import sys
        from delta_agents import StoreError
        from delta_agents.store.sqlite import database_file
        database_file.LOCK_WAIT_SECONDS = 0
        try:
            database_file.open_writer(sys.argv[1])
        except StoreError as error:
            print(error)
    """
    path = tmp_path / "delta.db"

    def read_files_and_race(change):
        read_all_files(tmp_path)
        return run_process(open_store, path)

    async with create_engine(path) as delta:
        assert "kept it locked" in await delta._runtime.run_transaction("", read_files_and_race)


async def test_a_snapshot_is_stable_when_files_are_read_during_it(tmp_path):
    send_goals = """
        import sys
        from delta_agents import Agent, SyncDelta
        from delta_agents.testing import ScriptedModel
        with SyncDelta([Agent("other")], ScriptedModel(lambda _: "Done"), sys.argv[1]) as delta:
            for _ in range(3):
                delta.send("Go")
    """
    path = tmp_path / "delta.db"

    def count_tasks_during_writes(session):
        session.tx.fetch_one("SELECT count(*) FROM agents")
        read_all_files(tmp_path)
        run_process(send_goals, path)
        return session.tx.fetch_one("SELECT count(*) FROM tasks")[0]

    async with create_engine(path) as delta:
        assert await delta._runtime.run_query(count_tasks_during_writes, slow=True) == 0
        assert len(await delta.tasks()) == 3


async def test_many_engines_of_one_process_open_write_and_close_together(tmp_path):
    path = tmp_path / "delta.db"

    async def send_goal(index):
        async with create_engine(path) as delta:
            read_all_files(tmp_path)
            return (await delta.send("Go", key=str(index))).output

    async with create_engine(path):
        assert await asyncio.gather(*map(send_goal, range(8))) == ["Done"] * 8
    assert await check_store(path) == []


def test_a_forked_child_does_not_keep_its_dead_parent_alive(tmp_path):
    fork_and_exit = """
        import os, sys
        from delta_agents.store.sqlite.owner_locks import OwnerLocks
        locks = OwnerLocks(sys.argv[1])
        locks.acquire_lock("engine_1")
        if os.fork() == 0:
            print("forked", flush=True)
            with open(sys.argv[2]) as fifo:
                fifo.read()
        os._exit(0)
    """
    path, fifo = tmp_path / "delta.db", tmp_path / "fifo"
    os.mkfifo(fifo)
    with start_python_process(fork_and_exit, path, fifo) as parent:
        assert parent.stdout.readline() == "forked\n"
        parent.wait()
        with fifo.open("w"):
            assert not OwnerLocks(str(path)).is_held("engine_1")


async def test_a_store_works_on_a_platform_without_ofd_locks(tmp_path, monkeypatch):
    for module in ("file_locks", "owner_locks"):
        monkeypatch.setattr(f"delta_agents.store.sqlite.{module}.HAS_OFD_LOCKS", False)
    path = tmp_path / "delta.db"
    async with create_engine(path) as delta, Delta([], store=path) as client:
        assert (await client.health()).served_agents == ("clerk",)
        assert (await delta.send("Go")).output == "Done"
        assert await check_store(path) == []


async def test_open_raises_when_sqlite_is_too_old(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    with pytest.raises(StoreError, match=r"SQLite 3\.34\.1.*needs 3\.35 or later"):
        await create_engine(tmp_path / "delta.db").open()
    assert not list(tmp_path.iterdir())


async def test_open_raises_when_wal_mode_does_not_take_effect(tmp_path, monkeypatch):
    def connect_without_shared_memory(location):
        uri = f"file:{location}?vfs=unix-dotfile"
        return sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)

    monkeypatch.setattr(database_file, "open_connection", connect_without_shared_memory)
    with pytest.raises(StoreError, match="journal_mode=delete instead of WAL"):
        await create_engine(tmp_path / "delta.db").open()
    with closing(sqlite3.connect(tmp_path / "delta.db")) as connection:
        assert connection.execute("SELECT name FROM sqlite_master").fetchall() == []
