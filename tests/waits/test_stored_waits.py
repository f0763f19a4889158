"""Waits on a time or a topic, started by a stand-in for the code that calls the model."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from delta_agents import Agent, Delta
from delta_agents.audit import check_store
from delta_agents.governance.waits import WAIT_POLICIES, Wait, WaitReason
from delta_agents.runtime.planner import turns
from delta_agents.runtime.sweep import wait_timer
from delta_agents.store import schema
from delta_agents.store.sqlite.database_file import open_writer
from delta_agents.store.tasks import wait_rows
from delta_agents.testing import ScriptedModel

TOPIC_WAIT = Wait(WaitReason.SIGNAL, "Waits for the topic.", topic="capacity")


@pytest.fixture
def next_waits(monkeypatch):
    """By key, a wait that the task starts in place of its next model call."""
    waits, take_turn = {}, turns.take_turn

    def wait_or_take_turn(step):
        if (wait := waits.get(step.task.key)) and step.task.claims == 1:
            step.unit_of_work.start_wait(step.task, wait)
        else:
            take_turn(step)

    monkeypatch.setattr(turns, "take_turn", wait_or_take_turn)
    return waits


def create_worker(engine):
    return engine([Agent("clerk")], ScriptedModel(lambda request: "Done."))


async def notify_topic(delta, limit=None):
    await delta._runtime.run_transaction("x", lambda unit: unit.notify_topic("capacity", limit))


def test_every_reason_has_a_policy():
    assert WAIT_POLICIES.keys() == set(WaitReason)


async def test_topic_ends_waits_in_order_when_another_engine_notifies_it(
    engine, store, next_waits, monkeypatch
):
    monkeypatch.setattr(wait_rows, "BATCH_SIZE", 2)
    next_waits.update(dict.fromkeys("abcdef", TOPIC_WAIT))
    async with create_worker(engine) as worker, engine() as client:
        results = [await worker.send("Go", key=key) for key in "abcdef"]
        assert {result.status for result in results} == {"waiting"}
        assert await check_store(store) == []
        await client.pause(results[0])
        assert (await worker.health()).running_here == 0
        await notify_topic(client, 1)
        await notify_topic(client, 1)
        for result in results[1:3]:
            await worker.wait(result, until_ended=True)
        assert len(await worker.tasks(status="waiting")) == 3
        await notify_topic(client)
        await client.resume(results[0])
        for result in results:
            assert (await client.wait(result, until_ended=True)).output == "Done."
    assert await check_store(store) == []


async def test_timer_ends_wait_when_the_engine_that_started_it_has_closed(
    engine, next_waits, monkeypatch
):
    monkeypatch.setattr(wait_timer, "_JOB_GRACE_MS", 10**9)  # The sweep may not repair it.
    async with create_worker(engine) as survivor:
        async with create_worker(engine) as first:
            due_at = first._runtime.clock.now() + 700
            next_waits["a"] = Wait(WaitReason.TIMER, "Sleeps.", due_at=due_at)
            result = await first.submit("Go", key="a")
            await first.wait(result)
        assert (await survivor.wait(result, until_ended=True)).output == "Done."
        assert survivor._runtime.clock.now() >= due_at


async def test_send_outlasts_a_wait_that_does_not_return_to_the_caller(
    engine, next_waits, monkeypatch
):
    policy = WaitReason.SIGNAL.policy._replace(returns_to_caller=False)
    monkeypatch.setitem(WAIT_POLICIES, WaitReason.SIGNAL, policy)
    next_waits["a"] = TOPIC_WAIT
    async with create_worker(engine) as delta:
        sending = asyncio.create_task(delta.send("Go", key="a"))
        while not await delta.tasks(status="waiting"):
            await asyncio.sleep(0.01)
        await notify_topic(delta)
        assert (await sending).output == "Done."


async def test_migration_keeps_indexes_and_sequence_of_tasks_on_sqlite(tmp_path, monkeypatch):
    path = str(tmp_path / "old.db")
    with monkeypatch.context() as patch:
        patch.setattr(schema, "FORMAT", 1)
        connection, locks = open_writer(path)
        connection.execute("INSERT INTO sqlite_sequence VALUES ('tasks', 41)")
        index_query = "SELECT name, sql FROM sqlite_master WHERE type = 'index' AND tbl_name = ?"
        indexes = set(connection.execute(index_query, ["tasks"]))
        locks.close_writer(connection)
    async with Delta([Agent("clerk")], ScriptedModel(["Done."]), path) as delta:
        await delta.send("Go")
    with closing(sqlite3.connect(path)) as connection:
        migrated = dict(connection.execute(index_query, ["tasks"]))
        assert "(key, agent, slot)" in migrated.pop("one_active_task")
        assert migrated.items() >= {row for row in indexes if row[0] != "one_active_task"}
        assert connection.execute("SELECT n FROM tasks").fetchall() == [(42,)]
