"""Copying moves a SQLite store to PostgreSQL whole, and its work goes on there only."""

import shutil
import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest
from support import postgres
from support.running import wait_until
from support.shop import Shop, read_all_events, read_totals
from support.workers import Workers, encode_plan, make_team

from delta_agents import (
    Attachment,
    ConflictError,
    Delta,
    InvalidArgumentError,
    NotFoundError,
    StoreError,
    copy_store,
)
from delta_agents.audit import check_store
from delta_agents.testing import ScriptedModel

ODD = "nul \0, \x01, tab \t, \\N and \U0001f600"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))


@pytest.fixture
def source(tmp_path):
    return str(tmp_path / "source.db")


async def read_all_rows(store):
    async with Delta([], store=store) as delta:
        tasks = await delta.tasks()
        return {
            "tasks": [await delta.inspect(task.id) for task in tasks],
            "events": await read_all_events(delta),
            "totals": await read_totals(delta),
            "questions": (await delta.approvals(), await delta.unresolved()),
            "inbox": await delta.inbox("clerk", key="queue"),
            "roster": await delta.roster(key="queue"),
            "memories": await delta.memories("clerk", key="done", query="tab"),
        }


async def test_a_copy_reads_the_same_and_its_unfinished_work_goes_on(source, postgres_server):
    shop = Shop()
    async with shop.create_engine(source) as delta:
        once = {"agent": "clerk", "key": "done", "idempotency_key": ODD[6:], "account": "shop"}
        done = await delta.send(f"note {ODD}", attachments=[Attachment(PNG)], **once)
        failed = await delta.send("break 5", agent="clerk", key="failed")
        blocked = await delta.send("pay 50", agent="boss", key="queue", account="shop")
        receipt = Attachment(b"two coffees", "receipt.txt")
        queued = await delta.submit("read", agent="clerk", key="queue", attachments=[receipt])
        await delta.message(ODD, to="clerk", key="queue")
        repeatable = await delta.submit("slow", agent="boss", key="slow")
        doubtful = await delta.submit("wire", agent="clerk", key="wire")
        await wait_until(lambda: shop.latch.arrivals == 2)
    before = await read_all_rows(source)
    assert all(before.values()) and all(before["questions"])

    with postgres.temporary_schema(postgres_server) as target:
        counts = await copy_store(source, target)
        assert (counts["tasks"], counts["journal"]) == (7, len(before["events"]))
        assert await read_all_rows(target) == before

        shop.is_broken = False
        shop.latch.opened.set()
        async with shop.create_engine(target) as delta:
            again = await delta.send(f"note {ODD}", attachments=[Attachment(PNG)], **once)
            assert again.task_id == done.task_id
            await delta.approve(blocked.pending_approvals[0].id)
            await delta.resolve((await delta.wait(doubtful)).unresolved[0].id, happened=True)
            for each in (blocked, repeatable, doubtful, await delta.retry(failed.task_id)):
                assert (await delta.wait(each)).status == "completed"
            assert "two coffees" in (await delta.wait(queued)).output
            assert (await delta.accounts())[0].held.tokens == 0
        assert (shop.paid, shop.latch.arrivals) == ([5, 50], 3)
        assert await check_store(target) == []


async def test_the_tasks_of_a_killed_engine_are_recovered_in_the_copy(
    source, postgres_store, tmp_path
):
    goal = encode_plan(clerk=[["pay", {"order": "A"}], ["look", {"until": "go"}]])
    with Workers(source, tmp_path) as workers:
        [worker] = await workers.start_workers()
        async with Delta([], store=source) as client:
            sent = await client.submit(goal, agent="clerk")
        await workers.wait_for_calls("look")
        with pytest.raises(ConflictError, match="an engine is running"):
            await copy_store(source, postgres_store)
        worker.kill()
        worker.wait()
        await copy_store(source, postgres_store)
        workers.open_gate("go")
        async with Delta(make_team(tmp_path), ScriptedModel(["Done"]), postgres_store) as delta:
            assert (await delta.wait(sent)).output == "Done"
        assert (len(workers.get_logged_calls("pay")), len(workers.get_logged_calls("look"))) == (
            1,
            2,
        )


async def test_the_source_can_only_be_read_afterwards(source, postgres_store, postgres_stores):
    shop = Shop()
    async with shop.create_engine(source) as delta:
        blocked = await delta.send("pay 50", agent="clerk")
    await copy_store(source, postgres_store)

    with pytest.raises(StoreError, match="copied to PostgreSQL"):
        await shop.create_engine(source).open()
    async with Delta([], store=source) as client:
        assert (await client.wait(blocked)).status == "blocked"
        for change in (
            lambda: client.approve(blocked.pending_approvals[0].id),
            lambda: client.submit("pay 1", agent="clerk"),
            lambda: client.submit("pay 1", agent="boss"),
            lambda: client.message("Hello", to="clerk"),
        ):
            with pytest.raises(StoreError, match="copied to PostgreSQL"):
                await change()
    with postgres_stores.borrow_store() as second, pytest.raises(ConflictError, match="was copied"):
        await copy_store(source, second)


async def test_event_ids_and_cursors_go_on_from_a_pruned_source(source, postgres_store):
    async with Shop().create_engine(source) as delta:
        await delta.send("pay 1", agent="clerk")
        seen = await delta.last_event_id()
        await delta.prune(timedelta(0))
    await copy_store(source, postgres_store)
    async with Shop().create_engine(postgres_store) as delta:
        await delta.send("pay 1", agent="clerk")
        assert min(event.id for event in await read_all_events(delta)) > seen


async def test_a_copy_that_fails_leaves_both_stores_as_they_were(source, postgres_store, tmp_path):
    async with Shop().create_engine(source) as delta:
        await delta.send("pay 1", agent="clerk")
    damaged = shutil.copy(source, tmp_path / "damaged.db")
    with closing(sqlite3.connect(damaged)) as connection:
        connection.executescript("UPDATE tasks SET version = 'not a number'")
    with pytest.raises(StoreError, match="bigint"):
        await copy_store(damaged, postgres_store)
    assert postgres.run_query(postgres_store, "SELECT * FROM journal") == []

    async with Shop().create_engine(postgres_store) as delta:
        await delta.send("pay 2", agent="clerk")
    with pytest.raises(ConflictError, match="not empty"):
        await copy_store(source, postgres_store)
    async with Shop().create_engine(source) as delta:
        assert (await delta.send("pay 3", agent="clerk")).output == "paid 3"


async def test_a_missing_source_or_the_wrong_direction_is_refused(source, postgres_store):
    with pytest.raises(NotFoundError, match="no store"):
        await copy_store(source, postgres_store)
    with pytest.raises(InvalidArgumentError, match="SQLite file to a postgresql://"):
        await copy_store(postgres_store, source)
