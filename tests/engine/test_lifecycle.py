"""Submitting, waiting, aborting, pausing, retrying, listing and closing."""

import asyncio

import pytest
from support.running import wait_until
from support.single_agent import (
    Latch,
    has_no_holds,
    make_clerk,
    make_per_task_model,
    make_refund_action,
    read_journal,
    sqlite_only,
)
from support.team import LARGE_BUDGET

from delta_agents import Agent, Budget, ConflictError, Cost, DeltaError, TaskNotCompletedError
from delta_agents.testing import ScriptedModel, call


@pytest.fixture
def desk():
    """An agent whose one reply asks for a slow action and then a refund."""

    class Desk:
        latch = Latch()
        refund, paid = make_refund_action()
        agents = make_clerk(latch.make_action(), refund)
        model = make_per_task_model([call("slow"), call("refund", amount=5)], "Done")

        async def start(self, delta, **options):
            result = await delta.submit("Go", **options)
            await self.latch.reached.wait()
            return result

    return Desk()


async def first_call_settles(delta, task_id):
    async def settled():
        return (await delta.inspect(task_id)).executions[0].status == "succeeded"

    await wait_until(settled)


async def test_submit_returns_at_once_and_another_engine_can_wait(engine, desk):
    async with engine(desk.agents, desk.model) as delta, engine() as other:
        result = await desk.start(delta)
        assert (result.status, result.output) == ("running", None)
        assert (await other.wait(result, timeout_ms=0)).status == "running"
        with pytest.raises(TaskNotCompletedError, match="running"):
            result.raise_for_status()
        waiting = asyncio.gather(other.wait(result.task_id), delta.wait(result))
        desk.latch.opened.set()
        there, here = await waiting
    assert there == here
    assert here.raise_for_status().output == "Done"


async def test_cancelling_the_caller_does_not_abort_the_task(engine, desk):
    async with engine(desk.agents, desk.model) as delta:
        caller = asyncio.create_task(delta.send("Go"))
        await desk.latch.reached.wait()
        caller.cancel()
        await asyncio.wait([caller])
        desk.latch.opened.set()
        assert (await delta.wait((await delta.tasks())[0].id)).output == "Done"


async def test_abort_ends_a_task_and_starts_nothing_more(engine, desk):
    async with engine(desk.agents, desk.model) as delta:
        result = await desk.start(delta)
        aborted = await delta.abort(result.task_id, reason="Changed my mind")
        desk.latch.opened.set()
        assert (aborted.status, aborted.reason) == ("aborted", "Changed my mind")
        assert (await delta.abort(result)).reason == "Changed my mind"
        assert has_no_holds(await delta.inspect(result.task_id))
        for verb in (delta.pause, delta.resume, delta.retry):
            with pytest.raises(ConflictError, match="aborted"):
                await verb(result.task_id)
    assert (desk.paid, desk.model.request_count) == ([], 1)


async def test_pause_lets_a_call_settle_keeps_the_slot_and_survives_a_restart(engine, desk):
    async with engine(desk.agents, desk.model) as delta:
        result = await desk.start(delta)
        assert (await delta.pause(result.task_id)).status == "paused"
        desk.latch.opened.set()
        await first_call_settles(delta, result.task_id)
    async with engine(desk.agents, desk.model) as delta:
        behind = await delta.submit("Next")
        assert behind.task_id == result.task_id
        await delta.abort(behind)
        assert (await delta.wait(result, timeout_ms=50)).status == "paused"
        assert desk.paid == []
        await delta.resume(result.task_id)
        assert (await delta.wait(result)).output == "Done"
    assert (desk.paid, desk.latch.arrivals) == ([5], 1)


async def test_a_paused_task_does_not_run_a_call_that_is_approved_meanwhile(engine):
    refund, paid = make_refund_action(approval=True)
    async with engine(
        make_clerk(refund), make_per_task_model(call("refund", amount=5), "Done")
    ) as delta:
        result = await delta.send("Go")
        await delta.pause(result.task_id)
        await delta.approve(result.pending_approvals[0].id)
        assert ((await delta.wait(result, timeout_ms=50)).status, paid) == ("paused", [])
        await delta.resume(result.task_id)
        assert (await delta.wait(result)).output == "Done"


async def test_pausing_and_resuming_within_one_call_changes_nothing(engine, desk):
    async with engine(desk.agents, desk.model) as delta:
        result = await desk.start(delta)
        for _ in range(3):
            await delta.pause(result.task_id)
            await delta.resume(result.task_id)
        desk.latch.opened.set()
        assert (await delta.wait(result)).output == "Done"
    assert (desk.paid, desk.latch.arrivals) == ([5], 1)


async def test_a_retry_is_a_new_linked_task_that_goes_on_from_the_failure_once(engine):
    refund, paid = make_refund_action(estimated_cost=Cost(tokens=20_000))
    model = make_per_task_model(call("refund", amount=5), "Done")
    async with engine(make_clerk(refund), model) as delta:
        failed = await delta.send("Go", budget=Budget(duration_ms=77_000))
        result = await delta.wait(await delta.retry(failed.task_id, budget=LARGE_BUDGET))
        state = await delta.inspect(result.task_id)
        assert (await delta.inspect(failed.task_id)).status == "failed"
        with pytest.raises(ConflictError, match=f"already retried, as {result.task_id}"):
            await delta.retry(failed.task_id)
    assert (state.retry_of, state.budget) == (failed.task_id, Budget(LARGE_BUDGET.tokens, 77_000))
    assert (result.output, paid, model.request_count) == ("Done", [5], 2)


async def test_a_retry_queues_behind_a_busy_agent(engine):
    latch = Latch()
    model = ScriptedModel([RuntimeError(), call("slow"), "Second", "First"])
    async with engine(make_clerk(latch.make_action()), model) as delta:
        failed = await delta.send("First")
        await delta.submit("Second")
        retried = await delta.retry(failed.task_id)
        assert retried.status == "queued"
        latch.opened.set()
        assert (await delta.wait(retried)).output == "First"


async def test_tasks_are_listed_newest_first_in_pages_and_by_filter(engine):
    async with engine(make_clerk(), make_per_task_model("Done")) as delta:
        ids = [(await delta.send("Go\0", key=key)).task_id for key in "abab"]
        failed = await delta.send("Go", budget=Budget(tokens=0))
        first = await delta.tasks(status="completed", limit=3)
        rest = await delta.tasks(status="completed", limit=3, after=first.next)
        assert ([task.id for task in first + rest], rest.next) == (ids[::-1], None)
        assert [task.id for task in await delta.tasks(key="a", agent="clerk")] == [ids[2], ids[0]]
        assert [task.id for task in await delta.tasks(status="failed")] == [failed.task_id]


async def test_events_are_stored_then_live_in_order_and_can_be_resumed(engine, desk):
    async with engine(desk.agents, desk.model) as delta:
        result, followed = await desk.start(delta), []
        async for event in delta.events(result.task_id):
            followed.append(event)
            if event.kind == "call_started":
                desk.latch.opened.set()
        assert followed == await read_journal(delta, result.task_id)
        assert [e async for e in delta.events(result.task_id, after=followed[3].id)] == followed[4:]
    turn, action = ["model_call", "model_reply"], ["call_started", "call_finished"]
    assert [e.kind for e in followed] == ["created", *turn, *action, *action, *turn, "completed"]
    assert [event.seq for event in followed] == list(range(1, 11))
    assert followed[0].data["budget"] == {"tokens": 10_000, "duration_ms": 300_000}


async def test_an_idempotency_key_returns_the_first_result_and_refuses_other_arguments(engine):
    model = make_per_task_model("Done")
    async with engine(make_clerk(), model) as delta:
        first, second = await asyncio.gather(*(delta.send("Go", idempotency_key="k") for _ in "12"))
        with pytest.raises(ConflictError, match="other arguments"):
            await delta.send("Stop", idempotency_key="k")
    assert (first.task_id, model.request_count) == (second.task_id, 1)


async def test_closing_lets_a_call_in_flight_settle_and_hands_the_rest_back(engine, desk):
    delta = await engine(desk.agents, desk.model, drain_ms=60_000).open()
    result = await desk.start(delta)
    closing = asyncio.create_task(delta.close())
    await asyncio.sleep(0.02)
    assert not closing.done()
    desk.latch.opened.set()
    await closing
    assert desk.paid == []
    async with engine(desk.agents, desk.model) as delta:
        assert (await delta.wait(result)).output == "Done"
    assert (desk.paid, desk.latch.arrivals, desk.model.request_count) == ([5], 1, 2)


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_call_that_outlasts_the_drain_runs_again_only_if_idempotent(engine, idempotent):
    latch, model = Latch(), make_per_task_model(call("slow"), "Done")
    agents = make_clerk(latch.make_action(idempotent=idempotent))
    async with engine(agents, model, drain_ms=0) as delta:
        result = await delta.submit("Go")
        await latch.reached.wait()
    latch.opened.set()
    async with engine(agents, model) as delta:
        result = await delta.wait(result)
    assert (result.code, latch.arrivals) == ((None, 2) if idempotent else ("outcome_unknown", 1))


@sqlite_only
async def test_callers_are_told_when_the_engine_closes_under_them(engine, desk):
    async def follow():
        return [event async for event in delta.events()]

    async with engine(desk.agents, desk.model, drain_ms=0) as delta:
        result = await desk.start(delta)
        await delta.pause(result.task_id)
        waiter, follower = asyncio.create_task(delta.wait(result)), asyncio.create_task(follow())
        desk.latch.opened.set()
        await first_call_settles(delta, result.task_id)
    with pytest.raises(DeltaError, match="closed"):
        await waiter
    assert await follower


@sqlite_only
async def test_a_closed_engine_leaves_no_coroutine_behind(engine, desk):
    before = asyncio.all_tasks()
    async with engine(desk.agents, desk.model, drain_ms=0) as delta:
        await desk.start(delta)
    assert asyncio.all_tasks() == before


@sqlite_only
async def test_an_engine_runs_no_more_tasks_at_once_than_its_concurrency(engine, desk):
    async with engine(desk.agents, desk.model, concurrency=2) as delta:
        sent = [await delta.submit("Go", key=str(n)) for n in range(5)]
        await wait_until(lambda: desk.latch.arrivals >= 2)
        await delta.wait(sent[-1], timeout_ms=50)
        assert desk.latch.arrivals == 2
        desk.latch.opened.set()
        assert [(await delta.wait(each)).output for each in sent] == ["Done"] * 5


async def test_a_pause_reaches_the_whole_subtree(engine, desk):
    boss = Agent(
        "boss", model=make_per_task_model(call("delegate", agent="clerk", goal="Go"), "All done")
    )
    async with engine([boss, *desk.agents], desk.model) as delta:
        result = await desk.start(delta, agent="boss")
        await delta.pause(result.task_id)
        desk.latch.opened.set()
        [child] = (await delta.inspect(result.task_id)).children
        await first_call_settles(delta, child.id)
        assert ((await delta.wait(child.id, timeout_ms=50)).status, desk.paid) == ("paused", [])
        await delta.resume(result.task_id)
        assert (await delta.wait(result)).output == "All done"
