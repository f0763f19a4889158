"""Effects happen at most once, through crashes, timeouts and retries."""

import asyncio
import threading
from contextlib import asynccontextmanager

import pytest
from support.provider import Provider, Turn, call
from support.running import start_python_process, wait_until
from support.single_agent import (
    Latch,
    get_last_results,
    has_no_holds,
    make_clerk,
    make_refund_action,
    sqlite_only,
)
from support.team import LARGE_BUDGET

from delta_agents import Budget, ConflictError, Context, Cost, NotFoundError, action
from delta_agents.models import ToolCall
from delta_agents.testing import ScriptedModel

PAYER = """
    import os, sys, time
    from support.provider import create_model_at
    from support.single_agent import make_clerk
    from support.team import LARGE_BUDGET
    from delta_agents import Context, SyncDelta, action

    store, url, idempotent, go_on = sys.argv[1:]

    @action(idempotent=idempotent == "True")
    def pay(ctx: Context) -> str:
        print(ctx.task_id, ctx.idempotency_key, flush=True)
        while not os.path.exists(go_on):
            time.sleep(0.01)
        return "paid there"

    with SyncDelta(make_clerk(pay), create_model_at(url), store) as delta:
        delta.send("Pay", budget=LARGE_BUDGET)
"""


@asynccontextmanager
async def paying_elsewhere(store, provider, go_on, idempotent=False):
    with start_python_process(PAYER, store, provider.url, idempotent, go_on) as child:
        yield (await asyncio.to_thread(child.stdout.readline)).split()


def create_payment_action(**options):
    keys = []

    @action(**options)
    async def pay(ctx: Context) -> str:
        keys.append(ctx.idempotency_key)
        return "paid here"

    return pay, keys


@pytest.mark.parametrize("happened", [True, False])
async def test_a_payment_cut_off_by_kill_9_waits_for_resolve(engine, store, tmp_path, happened):
    pay, keys = create_payment_action()
    with Provider([call("pay"), "Done"]) as provider:
        async with paying_elsewhere(store, provider, tmp_path / "never") as (task_id, key):
            pass
        async with engine(make_clerk(pay), provider.create_model()) as delta:
            result = await delta.wait(task_id)
            assert (result.status, result.code, keys) == ("blocked", "outcome_unknown", [])
            [unknown] = await delta.unresolved()
            assert (unknown.action, unknown.idempotency_key) == ("pay", key)
            assert await delta.approvals() == []
            with pytest.raises(NotFoundError):
                await delta.approve(unknown.id)
            await delta.resolve(unknown.id, happened=happened, result="receipt 7", by="ops")
            result = await delta.wait(task_id)
            with pytest.raises(ConflictError, match="already"):
                await delta.resolve(unknown.id, happened=False)
    assert (result.output, result.spent.tokens) == ("Done", provider.billed)
    assert keys == ([] if happened else [key])
    assert provider.requests[-1].results == ["receipt 7" if happened else "paid here"]


async def test_an_idempotent_call_cut_off_by_kill_9_runs_again_with_its_key(
    engine, store, tmp_path
):
    pay, keys = create_payment_action(idempotent=True)
    with Provider([call("pay"), "Done"]) as provider:
        async with paying_elsewhere(store, provider, tmp_path / "never", True) as (task_id, key):
            pass
        async with engine(make_clerk(pay), provider.create_model()) as delta:
            assert (await delta.wait(task_id)).output == "Done"
    assert (keys, len(provider.requests)) == ([key], 2)


async def test_a_second_process_leaves_a_live_one_its_task(engine, store, tmp_path):
    pay, keys = create_payment_action(idempotent=True)
    with Provider([call("pay"), "Done"]) as provider:
        async with (
            paying_elsewhere(store, provider, tmp_path / "go", True) as (task_id, _),
            engine(make_clerk(pay), provider.create_model()) as delta,
        ):
            assert (await delta.wait(task_id, timeout_ms=700)).status == "running"
            (tmp_path / "go").touch()
            result = await delta.wait(task_id)
    assert (result.output, result.spent.tokens, keys) == ("Done", provider.billed, [])
    assert provider.requests[-1].results == ["paid there"]


async def test_a_retry_does_not_repeat_a_finished_payment(engine):
    refund, paid = make_refund_action()
    with Provider([call("refund", amount=5), Turn(status=400), "Done"]) as provider:
        async with engine(make_clerk(refund), provider.create_model()) as delta:
            failed = await delta.send("Refund")
            assert [(e.action, e.outcome) for e in failed.effects] == [("refund", "finished")]
            result = await delta.wait(await delta.retry(failed.task_id))
    assert (failed.code, result.output, paid) == ("model_error", "Done", [5])
    assert provider.requests[-1].results == ["refunded 5"]
    assert failed.spent.tokens + result.spent.tokens == provider.billed


async def test_the_intent_is_stored_before_the_action_starts(engine):
    seen = []

    @action
    async def pay(ctx: Context) -> None:
        async with engine() as other:
            seen.extend((await other.inspect(ctx.task_id)).executions)

    async with engine(make_clerk(pay), ScriptedModel([call("pay"), "Done"])) as delta:
        await delta.send("Pay")
    assert [(each.action, each.status) for each in seen] == [("pay", "running")]


async def test_an_action_that_times_out_has_an_unknown_outcome(engine):
    latch = Latch()
    async with engine(
        make_clerk(latch.make_action(timeout_ms=20)), ScriptedModel([call("slow")])
    ) as delta:
        result = await delta.send("Go")
        assert has_no_holds(await delta.inspect(result.task_id))
    assert (result.code, len(result.unresolved), latch.arrivals) == ("outcome_unknown", 1, 1)


@sqlite_only
async def test_an_idempotent_call_that_timed_out_keeps_its_key_when_asked_for_again(engine):
    keys = []

    @action(idempotent=True, timeout_ms=200)
    async def pay(ctx: Context, amount: int, order: str) -> None:
        keys.append(ctx.idempotency_key)
        await asyncio.sleep(60 if len(keys) == 1 else 0)

    first = ToolCall("pay", '{"amount":5,"order":"A1"}')
    respelt = ToolCall("pay", '{"order": "A1", "amount": 5}')
    model = ScriptedModel([first, respelt, first, "Done"])
    async with engine(make_clerk(pay), model) as delta:
        assert (await delta.send("Pay")).output == "Done"
    assert "timed out" in get_last_results(model)[0]
    assert keys[0] == keys[1] != keys[2]


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


def stuck_payment(release, **options):
    runs = []

    @action(**options)
    def pay(ctx: Context) -> str:
        runs.append(ctx.task_id)
        release.wait()
        ctx.report(Cost(tokens=700))
        return "paid late"

    return pay, runs


async def status_is(delta, task_id, status):
    async def reached():
        return (await delta.inspect(task_id)).status == status

    await wait_until(reached)


async def nothing_unresolved(delta):
    async def settled():
        return not await delta.unresolved()

    await wait_until(settled)


async def test_the_late_outcome_of_a_thread_unblocks_its_task(engine, release):
    pay, runs = stuck_payment(release, timeout_ms=20, estimated_cost=Cost(tokens=100))
    model = ScriptedModel([call("pay"), "Done"])
    async with engine(make_clerk(pay), model) as delta:
        result = await delta.send("Pay")
        with pytest.raises(ConflictError, match="still running"):
            await delta.resolve(result.unresolved[0].id, happened=False)
        release.set()
        await status_is(delta, result.task_id, "completed")
        state = await delta.inspect(result.task_id)
    assert (len(runs), get_last_results(model)) == (1, ["paid late"])
    assert state.spent.tokens == 700 + sum(turn.cost.tokens for turn in state.turns)


@pytest.mark.parametrize("ending", ["deadline", "abort"])
async def test_the_late_outcome_is_recorded_after_its_task_has_ended(engine, release, ending):
    pay, runs = stuck_payment(release)
    budget = Budget(duration_ms=700 if ending == "deadline" else 60_000)
    async with engine(make_clerk(pay), ScriptedModel([call("pay")])) as delta:
        result = await delta.submit("Pay", budget=budget)
        await wait_until(lambda: runs)
        ended = await (delta.abort(result) if ending == "abort" else delta.wait(result))
        assert [each.outcome for each in ended.effects] == ["unknown"]
        release.set()
        await nothing_unresolved(delta)
        state, later = await delta.inspect(result.task_id), await delta.wait(result)
    assert (state.status, state.executions[0].result) == (ended.status, "paid late")
    assert state.spent.tokens == ended.spent.tokens + 700
    assert [each.outcome for each in later.effects] == ["finished"]


async def test_a_retry_waits_for_the_outcome_that_the_failed_task_left_unknown(engine, release):
    pay, runs = stuck_payment(release)
    model = ScriptedModel([call("pay"), "Done"])
    async with engine(make_clerk(pay), model) as delta:
        failed = await delta.send("Pay", budget=Budget(duration_ms=700))
        retried = await delta.wait(
            await delta.retry(failed.task_id, budget=Budget(duration_ms=60_000))
        )
        assert (retried.code, len(retried.unresolved)) == ("outcome_unknown", 1)
        release.set()
        await status_is(delta, retried.task_id, "completed")
    assert (len(runs), get_last_results(model)) == (1, ["paid late"])


async def test_a_thread_that_outlives_its_engine_is_still_known_to_be_running(engine, release):
    pay, runs = stuck_payment(release)
    model = ScriptedModel([call("pay"), "Done"])
    async with engine(make_clerk(pay), model, drain_ms=0) as delta:
        result = await delta.submit("Pay")
        await wait_until(lambda: runs)
    async with engine(make_clerk(pay), model) as delta:
        [unknown] = (await delta.wait(result)).unresolved
        with pytest.raises(ConflictError, match="still running"):
            await delta.resolve(unknown.id, happened=False)


async def test_an_abort_succeeds_whatever_number_the_running_call_was_given(engine):
    latch, number = Latch(), int("7" * 400)

    @action
    async def pay(account: int) -> None:
        await latch.wait_until_open()

    async with engine(make_clerk(pay), ScriptedModel([call("pay", account=number)])) as delta:
        result = await delta.submit("Pay", budget=LARGE_BUDGET)
        await latch.reached.wait()
        [unknown] = (await delta.abort(result)).unresolved
    assert int(unknown.arguments["account"]) == number


class Interrupt(BaseException):
    pass


@sqlite_only
@pytest.mark.parametrize("raised", [Interrupt, SystemExit, StopIteration, asyncio.CancelledError])
@pytest.mark.parametrize("in_thread", [False, True])
async def test_no_exception_from_an_action_leaves_its_task_hanging(engine, raised, in_thread):
    def in_a_thread() -> None:
        raise raised

    async def on_the_loop() -> None:
        raise raised

    pay = action(name="pay")(in_a_thread if in_thread else on_the_loop)
    async with engine(make_clerk(pay), ScriptedModel([call("pay"), "Done"])) as delta:
        result = await delta.send("Pay", budget=Budget(duration_ms=3000))
    assert (result.code or result.status) in ("completed", "outcome_unknown")


@sqlite_only
async def test_an_idempotent_action_that_keeps_cancelling_itself_is_not_run_for_ever(engine):
    runs = []

    @action(idempotent=True)
    async def fetch() -> None:
        runs.append(1)
        shared = asyncio.get_running_loop().create_future()
        shared.cancel()
        await shared

    async with engine(make_clerk(fetch), ScriptedModel([call("fetch"), "Done"])) as delta:
        await delta.send("Fetch", budget=Budget(duration_ms=2000))
    assert len(runs) <= 5


@sqlite_only
async def test_the_actions_of_one_reply_run_in_order(engine):
    log = []

    @action
    async def step(n: int) -> None:
        log.append(n)
        await asyncio.sleep(0.003 * (3 - n))
        log.append(n)

    model = ScriptedModel([[call("step", n=n) for n in range(3)], "Done"])
    async with engine(make_clerk(step), model) as delta:
        await delta.send("Go")
    assert log == [0, 0, 1, 1, 2, 2]


@sqlite_only
async def test_a_late_outcome_changes_nothing_that_a_person_has_already_confirmed(engine, release):
    pay, runs = stuck_payment(release, timeout_ms=20)
    model = ScriptedModel([call("pay"), "Done"])
    async with engine(make_clerk(pay), model, drain_ms=60_000) as delta:
        result = await delta.send("Pay")
        await delta.resolve(result.unresolved[0].id, happened=True, result="seen at the bank")
        done = await delta.wait(result)
        release.set()
    async with engine() as delta:
        state = await delta.inspect(result.task_id)
    assert (state.output, len(runs), get_last_results(model)) == ("Done", 1, ["seen at the bank"])
    assert state.spent.tokens == done.spent.tokens + 700
