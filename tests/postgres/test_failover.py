"""A store that loses its latest commits under a live worker, as a promoted standby does."""

import asyncio
from contextlib import contextmanager

import pytest
from support.postgres import run_query
from support.single_agent import make_clerk, make_refund_action
from support.team import Gate

from delta_agents import Delta, NotFoundError
from delta_agents.audit import check_store
from delta_agents.testing import ScriptedModel, call


@contextmanager
def create_standby(url):
    """Copies every table. Calling the result makes the store go back to that copy."""
    select_tables = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema"
    excluded = ("procrastinate", "engines", "receipts", "store_format")
    tables = [name for (name,) in run_query(url, select_tables) if not name.startswith(excluded)]
    run_query(url, ";".join(f"CREATE TABLE standby_{name} AS TABLE {name}" for name in tables))
    restore = (f"DELETE FROM {name}; INSERT INTO {name} TABLE standby_{name}" for name in tables)
    script = ";".join(restore)
    try:
        yield lambda: run_query(url, script)
    finally:
        run_query(url, ";".join(f"DROP TABLE standby_{name}" for name in tables))


def create_worker(url):
    """It pays once. Each of its two model calls waits at a gate."""
    refund, paid = make_refund_action()
    before, after = Gate(call("refund", amount=5)), Gate("Done")

    async def respond(request):
        return await (after if request.messages[-1].role == "tool" else before)(request)

    return Delta(make_clerk(refund), ScriptedModel(respond), url, drain_ms=200), before, after, paid


@pytest.mark.parametrize("has_ended", [False, True])
async def test_a_task_is_blocked_when_its_row_is_older_than_the_workers_copy(
    postgres_store, has_ended
):
    delta, before, after, paid = create_worker(postgres_store)
    async with delta:
        submitted = await delta.submit("Refund")
        await before.wait_for_arrivals()
        with create_standby(postgres_store) as promote:
            before.open_gate()
            await after.wait_for_arrivals()
            if has_ended:
                after.open_gate()
                await delta.wait(submitted)
            promote()
        after.open_gate()
        result = await delta.wait(submitted)
        assert (result.status, result.code) == ("blocked", "store_rolled_back")
        assert "asynchronous standby" in result.reason
        await delta._runtime.run_transaction(
            "", lambda change: change.schedule_task(change.get_task(result.task_id))
        )
        assert (await delta.wait(submitted)).code == "store_rolled_back"
        assert paid == [5]
        assert await check_store(postgres_store) == []

        await delta.resume(result)
        assert (await delta.wait(result)).output == "Done"
    assert await check_store(postgres_store) == []


async def test_a_lost_task_stops_and_leaves_the_task_that_reuses_its_number_alone(postgres_store):
    delta, before, _, paid = create_worker(postgres_store)
    async with delta:
        with create_standby(postgres_store) as promote:
            lost = await delta.submit("Lost")
            await before.wait_for_arrivals()
            promote()
        run_query(postgres_store, "ALTER TABLE tasks ALTER n RESTART")
        other = await delta.submit("Other", key="other")
        await before.wait_for_arrivals(2)
        waiting = asyncio.create_task(delta.wait(lost))
        before.open_gate("Lost")
        with pytest.raises(NotFoundError):
            await waiting
        assert (paid, (await delta.inspect(other)).status) == ([], "running")
        await delta.abort(other)
    assert await check_store(postgres_store) == []
