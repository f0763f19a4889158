"""Killed and frozen workers, and a restarted server: work ends, once, and within its budget."""

import asyncio
import signal

import pytest
from support.postgres import run_query, with_options
from support.provider import Provider, call
from support.relay import Relay
from support.running import wait_until
from support.team import Gate, make_pay_action
from support.workers import Workers, encode_plan, read_line

from delta_agents import Agent, Budget, Delta, StoreError, testing
from delta_agents.audit import check_store
from delta_agents.testing import ScriptedModel

BUDGET = Budget(tokens=30_000)
TASKS = 12


def create_shop(seen):
    """Each task looks, pays, looks and answers. Half wait in a look, and half in a payment."""
    goal = seen.messages[0].text.split()[0]
    turn = sum(bool(message.calls) for message in seen.messages)
    in_payment = int(goal) % 2
    return [
        call("look", until="" if in_payment else "go"),
        call("pay", order=goal, until="go"),
        call("look"),
        "Done",
    ][turn]


async def start_shopping(delta, workers):
    sent = [
        await delta.submit(str(n), agent="clerk", key=str(n), budget=BUDGET) for n in range(TASKS)
    ]
    await workers.wait_for_calls("look", TASKS)
    await workers.wait_for_calls("pay", TASKS // 2)
    return sent


async def finish_and_check(delta, workers, provider, sent):
    """Returns how many payments a person had to confirm."""
    confirmed = spent = 0
    for each in sent:
        while (result := await delta.wait(each)).status == "blocked":
            for unknown in result.unresolved:
                await delta.resolve(unknown.id, happened=True)
                confirmed += 1
        state = await delta.inspect(each.task_id)
        assert (state.status, state.held.tokens) == ("completed", 0)
        assert state.spent.tokens <= BUDGET.tokens
        spent += state.spent.tokens
    assert sorted(int(order) for order, _ in workers.get_logged_calls("pay")) == list(range(TASKS))
    assert 0 < provider.billed <= spent
    assert await check_store(workers.store) == []
    return confirmed


async def test_a_killed_workers_tasks_move_and_nothing_is_paid_twice(engine, workers):
    with Provider(create_shop) as provider:
        [doomed] = await workers.start_workers({"provider": provider.url})
        async with engine() as delta:
            sent = await start_shopping(delta, workers)
            await workers.start_workers({"provider": provider.url})
            doomed.kill()
            await asyncio.to_thread(doomed.wait)
            workers.open_gate("go")
            assert await finish_and_check(delta, workers, provider, sent) == TASKS // 2


async def test_a_worker_frozen_past_its_lease_only_reports_what_it_had_started(
    postgres_store, tmp_path
):
    with Provider(create_shop) as provider, Workers(postgres_store, tmp_path) as workers:
        [frozen] = await workers.start_workers({"provider": provider.url})
        async with Delta([], store=postgres_store) as delta:
            sent = await start_shopping(delta, workers)
            [other] = await workers.start_workers({"provider": provider.url})
            frozen.send_signal(signal.SIGSTOP)
            await workers.wait_for_calls("look", TASKS + TASKS // 2)
            for each in sent[1::2]:
                assert (await delta.wait(each)).unresolved
            workers.open_gate("go")
            for each in sent[::2]:
                assert (await delta.wait(each)).status == "completed"
            assert {pid for _, pid in workers.get_logged_calls("pay")[TASKS // 2 :]} == {other.pid}

            frozen.send_signal(signal.SIGCONT)

            async def all_reported():
                return not await delta.unresolved()

            await wait_until(all_reported)
            assert await finish_and_check(delta, workers, provider, sent) == 0
            assert len(provider.requests) == 4 * TASKS

            other.kill()
            await asyncio.to_thread(other.wait)
            assert (await delta.send("100", agent="clerk", budget=BUDGET)).output == "Done"
            assert workers.get_logged_calls("pay")[-1] == ("100", frozen.pid)


@pytest.mark.parametrize("mode", ["fast", "immediate"])
async def test_a_restart_longer_than_the_lease_stalls_work_and_loses_none(
    cluster, own_store, tmp_path, mode
):
    with Provider(create_shop) as provider, Workers(own_store, tmp_path) as workers:
        await workers.start_workers(*[{"provider": provider.url, "concurrency": TASKS // 2}] * 2)
        async with Delta([], store=own_store) as delta:
            sent = await start_shopping(delta, workers)
            await asyncio.to_thread(cluster.stop_server, mode)
            workers.open_gate("go")
            listing = asyncio.create_task(delta.tasks())
            await asyncio.sleep(2.1)  # The outage outlasts the lease.
            assert len(workers.get_logged_calls("pay")) == TASKS // 2
            await asyncio.to_thread(cluster.start_server)
            assert len(await listing) == TASKS
            assert await finish_and_check(delta, workers, provider, sent) == 0
            assert "recovered" not in [event.kind async for event in delta.events(follow=False)]


async def test_a_worker_that_was_cut_off_starts_nothing_when_it_comes_back(own_store):
    pay, paid = make_pay_action()
    gate = Gate(testing.call("pay", amount=1))
    agents = [Agent("clerk", actions=[pay])]
    async with (
        Relay(own_store) as relay,
        Delta(agents, ScriptedModel(gate), relay.url) as cut_off,
    ):
        sent = await cut_off.submit("Pay", budget=BUDGET)
        await gate.wait_for_arrivals()
        relay.stall()
        gate.open_gate()
        async with Delta(
            agents, ScriptedModel([testing.call("pay", amount=2), "Done"]), own_store
        ) as other:
            assert (await other.wait(sent)).output == "Done"
        relay.resume()
        await wait_until(lambda: has_no_work(cut_off))
    assert paid == [2]
    assert await check_store(own_store) == []


async def has_no_work(delta):
    return not (await delta.health()).running_here


async def test_connections_dropped_again_and_again_lose_and_repeat_nothing(own_store):
    (pay, paid), dropped = make_pay_action(), []
    drop = (
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'doomed'"
    )

    async def script(request):
        goal, turn = int(request.messages[0].text), len(request.messages) // 2
        if goal == turn:
            dropped.extend(await asyncio.to_thread(run_query, own_store, drop))
        return testing.call("pay", amount=goal * 10 + turn) if turn < 6 else "Done"

    url = with_options(own_store, application_name="doomed", lease_seconds=30)
    async with Delta([Agent("clerk", actions=[pay])], ScriptedModel(script), url) as delta:
        sent = (delta.send(str(n), key=str(n), budget=BUDGET) for n in range(10))
        assert [each.output for each in await asyncio.gather(*sent)] == ["Done"] * 10
    assert dropped
    assert sorted(paid) == [goal * 10 + turn for goal in range(10) for turn in range(6)]
    assert await check_store(own_store) == []


async def test_a_long_outage_is_an_error_and_the_engine_outlives_it(cluster, own_store):
    url = with_options(own_store, outage_seconds=0.5)
    async with Delta([Agent("clerk")], ScriptedModel(lambda _: "ok"), url) as delta:
        await asyncio.to_thread(cluster.stop_server)
        with pytest.raises(StoreError, match="that the server is running"):
            await delta.submit("lost")
        await asyncio.to_thread(cluster.start_server)

        async def reachable():
            [health] = await asyncio.gather(delta.health(), return_exceptions=True)
            return getattr(health, "ok", False)

        await wait_until(reachable)
        assert (await delta.send("kept")).output == "ok"
        assert [task.goal for task in await delta.tasks()] == ["kept"]


async def test_an_engine_closes_while_the_server_is_down(cluster, own_store):
    url = with_options(own_store, outage_seconds=0.5)
    async with Delta([Agent("clerk")], ScriptedModel(lambda _: "ok"), url) as delta:
        await delta.send("one")
        await asyncio.to_thread(cluster.stop_server)
    await asyncio.to_thread(cluster.start_server)
    assert run_query(own_store, "SELECT status FROM tasks") == [("completed",)]


FREEZES_IN_A_TRANSACTION = """
    import asyncio, signal, sys
    from unittest.mock import Mock
    from delta_agents.store.postgres import PostgresDriver

    def freeze(tx):
        tx.fetch_one("INSERT INTO cursors (name, position) VALUES ('frozen', 1) RETURNING 1")
        if sys.argv[2] == "mid-message":
            pgconn = tx.connection.pgconn
            pgconn.enter_pipeline_mode()
            pgconn.send_query_params(b"SELECT 1", [])
            pgconn.flush()
        print("freezing", flush=True)
        signal.raise_signal(signal.SIGSTOP)

    async def main():
        driver = PostgresDriver(sys.argv[1])
        await driver.open(Mock())
        await driver.run_transaction("shared", freeze, print)

    asyncio.run(main())
"""


@pytest.mark.parametrize("when", ["between statements", "mid-message"])
async def test_a_process_frozen_in_a_transaction_gives_up_its_locks(postgres_store, tmp_path, when):
    with Workers(postgres_store, tmp_path) as workers:
        async with Delta([Agent("clerk")], ScriptedModel(["ok"]), postgres_store) as delta:
            assert (
                await read_line(workers.spawn_process(FREEZES_IN_A_TRANSACTION, when)) == "freezing"
            )
            assert (await delta.send(encode_plan(), key="shared")).output == "ok"
    assert run_query(postgres_store, "SELECT * FROM cursors") == []
