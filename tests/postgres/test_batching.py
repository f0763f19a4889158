"""How the PostgreSQL driver orders the writes of many keys, and merges their statements."""

import asyncio
import threading
from functools import partial
from unittest.mock import Mock

import pytest
from support.postgres import run_query

from delta_agents import Agent, Delta, StoreError
from delta_agents.store.driver import BACKLOG_SIZE
from delta_agents.store.postgres import PostgresDriver, step_merging
from delta_agents.store.postgres.pipeline import PipelinedConnection
from delta_agents.store.postgres.write_queue import WriteQueue
from delta_agents.store.tasks import journal, task_rows
from delta_agents.testing import ScriptedModel

TASK_COUNT = 8
TEXTS = ['a "quoted" \\ value', "NULL", "", "{a,b}", " \0\x01 ", "\U0001f600", "\\", '","']


@pytest.fixture
async def driver(postgres_store):
    async with Delta([Agent("clerk")], ScriptedModel([]), postgres_store, work=False) as delta:
        await asyncio.gather(*(delta.submit("Go", key=str(n)) for n in range(TASK_COUNT)))
    driver = PostgresDriver(postgres_store)
    await driver.open(Mock())
    yield driver
    await driver.close()


def write_step(task_n, version, text, tx):
    tx.change_one(task_rows.UPDATE_LEDGER, (text, task_n, version))
    tx.execute_many(journal.INSERT, [(task_n, 100 + version, 0, "note", text)])


async def run_steps(driver, versions):
    """Write one step for each task in one batch. Returns the errors and the stored steps."""
    tasks = await driver.run_query(lambda tx: tx.fetch_all("SELECT n FROM tasks ORDER BY n"))

    def write_steps(task_n, task_versions, text, tx):
        for version in task_versions:
            write_step(task_n, version, text, tx)

    writes = (
        driver.run_transaction(str(n), partial(write_steps, n, each, text), Mock())
        for (n,), each, text in zip(tasks, versions, TEXTS, strict=True)
    )
    errors = await asyncio.gather(*writes, return_exceptions=True)
    sql = (
        "SELECT version, ledger, data FROM tasks JOIN journal ON task = n AND seq = 100 ORDER BY n"
    )
    return errors, await driver.run_query(lambda tx: tx.fetch_all(sql))


async def test_merged_steps_store_each_value_unchanged(driver, monkeypatch):
    statements, run_pipeline = [], PipelinedConnection.run_pipeline

    def record_statements(connection, pipeline, result_count):
        statements.extend(sql for sql, _ in pipeline)
        return run_pipeline(connection, pipeline, result_count)

    monkeypatch.setattr(PipelinedConnection, "run_pipeline", record_statements)
    errors, rows = await run_steps(driver, [[0]] * TASK_COUNT)
    assert (errors, rows) == ([None] * TASK_COUNT, [(1, text, text) for text in TEXTS])
    assert sum("UPDATE tasks" in sql or "INTO journal" in sql for sql in statements) == 2


async def test_a_stale_version_fails_only_its_own_step_of_a_batch(driver):
    [error, *others], rows = await run_steps(driver, [[7]] + [[0]] * (TASK_COUNT - 1))
    assert (type(error), set(others)) == (StoreError, {None})
    assert rows == [(1, text, text) for text in TEXTS[1:]]


async def test_two_updates_of_one_task_in_a_batch_both_apply(driver):
    errors, rows = await run_steps(driver, [[0, 1]] + [[0]] * (TASK_COUNT - 1))
    assert (set(errors), [row[0] for row in rows]) == ({None}, [2] + [1] * (TASK_COUNT - 1))


@pytest.mark.parametrize("maintenance", [None, "ANALYZE tasks", "VACUUM ANALYZE tasks"])
async def test_the_merged_update_finds_its_rows_by_index_on_a_small_table(
    driver, postgres_store, maintenance
):
    def explain_update(tx):
        tx.set_parameter("plan_cache_mode", "force_generic_plan")
        tx.send_statements()
        tx.connection.execute(f"PREPARE merged AS {step_merging._UPDATE_LEDGERS}")
        return tx.connection.execute("EXPLAIN EXECUTE merged('{}', '{}', '{}')").fetchall()

    if maintenance:
        run_query(postgres_store, maintenance)
    plan = str(await driver.run_query(explain_update))
    # On an empty table, every index that has `n` costs about the same.
    assert "Index Cond: (n = ANY" in plan


def test_urgent_keys_go_first_and_every_third_key_is_routine():
    queue = WriteQueue()
    for key in "abcWXYZ":
        queue.add_write(key, key, urgent=key.isupper())
    assert "".join(queue.take_batch()) == "WXaYZbc"


def test_a_key_is_withheld_until_its_batch_is_released():
    queue = WriteQueue()
    queue.add_write("key", "first", urgent=False)
    assert queue.take_batch() == ["first"]
    queue.add_write("key", "second", urgent=False)
    queue.add_write("key", "third", urgent=True)
    assert queue.take_batch() == []
    queue.release_keys(["key"])
    assert queue.take_batch() == ["second", "third"]


async def test_call_after_backlog_waits_until_the_queued_steps_have_started(driver):
    may_run, called = threading.Event(), asyncio.Event()
    steps = [
        driver.write_step(str(n), lambda _: may_run.wait(), Mock(), False)
        for n in range(3 * BACKLOG_SIZE)
    ]
    try:
        driver.call_after_backlog(called.set)
        for _ in range(3):
            await asyncio.sleep(0)
        assert not called.is_set()
    finally:
        may_run.set()
    await asyncio.gather(called.wait(), *steps)
