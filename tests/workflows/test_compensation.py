"""`@action(compensate=)`: a workflow that stops undoes its finished steps."""

import asyncio
import subprocess
import sys
from contextlib import aclosing

import pytest

from delta_agents import (
    Account,
    ActionError,
    Agent,
    Budget,
    ConfigurationError,
    Context,
    Cost,
    Delegate,
    Hooks,
    Phase,
    Retry,
    Step,
    WaitForSignal,
    Workflow,
    action,
    cli,
)
from delta_agents.audit import check_store
from delta_agents.testing import ScriptedModel, call

ORDER = {"workflow": "order", "agent": "shop", "input": {"item": "jug"}}


class Shop:
    """`failures` has, by action name, the exceptions of its next calls. None hangs instead."""

    def __init__(self, *extra_steps, on_failure="fail", is_idempotent=False, **failures):
        self.calls, self.is_hanging = [], asyncio.Event()
        cost = Cost(tokens=100)

        async def record_call(name, *arguments):
            if failures.get(name):
                if error := failures[name].pop(0):
                    raise error
                self.is_hanging.set()
                await asyncio.Event().wait()
            self.calls.append((name, *arguments))
            return len(self.calls)

        @action(estimated_cost=cost)
        async def release(item: str, count: int, result: int):
            await record_call("release", item, count, result)

        @action(estimated_cost=cost)
        async def refund(reservation: int):
            await record_call("refund", reservation)

        @action(compensate=release, estimated_cost=cost)
        async def reserve(item: str, count: int = 1) -> int:
            return await record_call("reserve", item)

        @action(compensate=refund, estimated_cost=cost, idempotent=is_idempotent)
        async def charge(reservation: int):
            await record_call("charge", reservation)

        @action
        async def notify():
            await record_call("notify")

        @action(estimated_cost=cost)
        async def ship():
            await record_call("ship")

        phases = [
            Phase("prepare", [reserve, notify]),
            Phase(
                "pay",
                [Step(charge, lambda run: {"reservation": run["reserve"]})],
                on_failure=on_failure,
            ),
            Phase("deliver", [*extra_steps, ship]),
        ]
        self.agent = Agent(
            "shop", actions=[reserve, notify, charge, ship], workflows=[Workflow("order", phases)]
        )

    def list_names(self):
        return [name for name, *_ in self.calls]


@pytest.fixture(autouse=True)
async def require_consistent_store(store):
    yield
    assert await check_store(store) == []


def list_undone(result):
    return [effect.action for effect in result.undone]


async def test_failed_workflow_undoes_steps_in_reverse_and_retry_repeats_only_those(engine):
    shop = Shop(ship=[ActionError("no courier")])
    async with engine([shop.agent]) as delta:
        failed = await delta.send(**ORDER)
        assert (failed.status, failed.code) == ("failed", "workflow_failed")
        assert list_undone(failed) == ["charge", "reserve"]
        assert failed.reason.endswith("no courier Undone: charge, reserve.")
        assert shop.calls[3:] == [("refund", 1), ("release", "jug", 1, 1)]
        retried = await delta.wait(await delta.retry(failed))
    assert retried.status == "completed"
    assert shop.calls[5:] == [("reserve", "jug"), ("charge", 6), ("ship",)]
    assert retried.spent.tokens == 300


async def test_abort_from_client_without_agents_undoes_steps_of_waiting_task(engine):
    shop = Shop(WaitForSignal("paid"))
    async with engine([shop.agent]) as delta:
        order = await delta.send(**ORDER)
        assert (await delta.inspect(order)).held.tokens == 200
        await delta.pause(order)
    async with engine() as client:
        assert (await client.abort(order)).status == "running"
        assert (await client.abort(order)).status == "running"
    async with engine([shop.agent]) as delta:
        aborted = await delta.wait(order)
    assert (aborted.status, list_undone(aborted)) == ("aborted", ["charge", "reserve"])


async def test_abort_command_reports_that_steps_are_being_undone(engine, store, capsys):
    async with engine([Shop(WaitForSignal("paid")).agent]) as delta:
        order = await delta.send(**ORDER)
    with pytest.raises(SystemExit, match="0"):
        await asyncio.to_thread(cli.main, ["abort", order.task_id, "--store", store])
    assert "once its steps are undone" in capsys.readouterr().out


@pytest.mark.parametrize("is_account", [False, True])
@pytest.mark.parametrize(
    ("tokens", "expected"), [(199, []), (399, ["reserve"]), (400, ["charge", "reserve"])]
)
async def test_exhausted_budget_cannot_prevent_compensation(engine, tokens, expected, is_account):
    shop, budget = Shop(), Budget(tokens=tokens)
    async with engine([shop.agent], accounts=[Account("main", budget)]) as delta:
        result = await delta.send(
            **ORDER, **{"account": "main"} if is_account else {"budget": budget}
        )
    assert (result.code, list_undone(result)) == ("budget_exhausted", expected)
    assert result.spent.tokens == 200 * len(expected)


async def test_expired_duration_blocks_on_unknown_step_then_undoes(engine):
    shop = Shop(ship=[None])
    async with engine([shop.agent]) as delta:
        blocked = await delta.send(**ORDER, budget=Budget(duration_ms=1500))
        assert (blocked.code, shop.list_names()[-1]) == ("outcome_unknown", "charge")
        await delta.resolve(blocked.unresolved[0].id, happened=False)
        result = await delta.wait(blocked)
    assert (result.code, list_undone(result)) == ("budget_exhausted", ["charge", "reserve"])


@pytest.mark.parametrize("is_idempotent", [False, True])
@pytest.mark.parametrize("happened", [False, True])
async def test_interrupted_step_is_undone_only_if_it_happened(engine, happened, is_idempotent):
    shop = Shop(charge=[None], is_idempotent=is_idempotent)
    async with engine([shop.agent]) as delta:
        order = await delta.submit(**ORDER)
        await shop.is_hanging.wait()
        blocked = await delta.wait(await delta.abort(order))
        assert (blocked.code, shop.list_names()) == ("outcome_unknown", ["reserve", "notify"])
        await delta.resolve(blocked.unresolved[0].id, happened=happened)
        result = await delta.wait(order)
    assert (result.status, list_undone(result)) == ("aborted", ["charge"] * happened + ["reserve"])


async def test_idempotent_step_that_timed_out_on_an_earlier_try_needs_resolution(engine):
    errors = [TimeoutError(), ActionError("declined")]
    policy = Retry(1, backoff_ms=0, then="escalate")
    shop = Shop(charge=errors, is_idempotent=True, on_failure=policy)
    async with engine([shop.agent]) as delta:
        blocked = await delta.wait(await delta.abort(await delta.send(**ORDER)))
        await delta.resolve(blocked.unresolved[0].id, happened=True)
        result = await delta.wait(blocked)
    assert list_undone(result) == ["charge", "reserve"]


@pytest.mark.parametrize("is_approved", [False, True])
async def test_failed_compensation_blocks_until_a_person_decides(engine, is_approved):
    shop = Shop(ship=[ActionError("no courier")], refund=[ActionError("bank closed")])
    async with engine([shop.agent]) as delta:
        blocked = await delta.send(**ORDER)
        [approval] = blocked.pending_approvals
        assert "refund could not undo charge: Error: bank closed" in approval.why
        assert "release" not in shop.list_names()
        await (delta.approve if is_approved else delta.reject)(approval.id)
        result = await delta.wait(blocked)
    assert (result.status, list_undone(result)) == (
        "failed",
        ["charge"] * is_approved + ["reserve"],
    )
    assert ("Not undone: charge." in result.reason) is not is_approved


async def test_aborted_parent_ends_after_its_subtask_has_undone_its_steps(engine):
    shop = Shop(WaitForSignal("paid"))
    front = Agent("front", workflows=[Workflow("buy", [Phase("main", [Delegate("shop", "Buy")])])])
    async with engine(
        [front, shop.agent], ScriptedModel([call("order", input={"item": "jug"})])
    ) as delta:
        order = await delta.send(agent="front", workflow="buy")
        result = await delta.wait(await delta.abort(order), until_ended=True)
        [child] = (await delta.inspect(order)).children
    assert (result.status, list_undone(result)) == ("aborted", ["charge", "reserve"])
    assert child.code == "parent_aborted"


@pytest.mark.parametrize("has_compensation", [False, True])
async def test_completed_subtask_is_undone_only_by_the_compensation_of_its_parents_step(
    engine, has_compensation
):
    shop, cancelled = Shop(), []

    @action
    def cancel_order(result: str) -> None:
        cancelled.append(result)

    @action(idempotent=True, compensate=cancel_order)
    async def buy_item(ctx: Context) -> str:
        return (await ctx.delegate("Buy", agent="shop")).output

    steps = [buy_item if has_compensation else Delegate("shop", "Buy"), WaitForSignal("paid")]
    front = Agent("front", actions=[buy_item], workflows=[Workflow("buy", [Phase("main", steps)])])
    model = ScriptedModel([call("order", input={"item": "jug"}), "Ordered."])
    async with engine([front, shop.agent], model) as delta:
        order = await delta.send(agent="front", workflow="buy")
        await delta.wait(await delta.abort(order), until_ended=True)
    assert shop.list_names() == ["reserve", "notify", "charge", "ship"]
    assert cancelled == ["Ordered."] * has_compensation


async def test_model_cannot_call_compensation_and_is_told_what_was_undone(engine):
    shop = Shop(ship=[ActionError("no courier")])
    replies = [call("refund", reservation=1), call("order", input={"item": "jug"})]
    async with engine([shop.agent], ScriptedModel([*replies, "Sorry."])) as delta:
        result = await delta.send("Order a jug")
        refused, order, *_ = (await delta.inspect(result)).executions
    assert (result.output, refused.verdict) == ("Sorry.", "scope")
    assert 'charge {"reservation":1} (undone)' in order.result
    assert shop.list_names()[3:] == ["refund", "release"]


async def test_expired_approval_of_failed_compensation_is_requested_again(engine):
    shop = Shop(ship=[ActionError("no courier")], refund=[ActionError("bank closed")])
    async with engine([shop.agent], approval_timeout_ms=1) as delta:
        order, request_count = await delta.submit(**ORDER), 0
        async with aclosing(delta.events(order)) as events:
            while request_count < 2:
                request_count += (await anext(events)).kind == "approval_requested"
    assert shop.list_names() == ["reserve", "notify", "charge"]


@pytest.mark.parametrize(("operation", "expected"), [("resume", ["charge"]), ("abort", [])])
async def test_error_during_compensation_blocks_until_resume_or_abort(engine, operation, expected):
    errors = [RuntimeError()]

    async def fail_once(ctx, call):
        if call.name == "refund" and errors:
            raise errors.pop()

    phases = [Phase("pay", [charge := Shop().agent.actions[2], WaitForSignal("paid", 1)])]
    workflows = [Workflow("order", phases)]
    agent = Agent(
        "shop", actions=[charge], workflows=workflows, hooks=[Hooks(before_call=fail_once)]
    )
    async with engine([agent]) as delta:
        order = await delta.submit(workflow="order", input={"reservation": 7})
        while (order := await delta.wait(order)).status == "waiting":
            await asyncio.sleep(0.01)
        assert order.code == "compensation_failed"
        result = await delta.wait(await getattr(delta, operation)(order))
    assert (result.status.ended, list_undone(result)) == (True, expected)


KILLED_WORKER = """
import os, sys
from delta_agents import *

@action
def refund(reservation: int):
    os._exit(9)

@action(compensate=refund)
def charge(reservation: int): ...

phases = [Phase("pay", [charge, WaitForSignal("paid", 1)])]
shop = Agent("shop", actions=[charge], workflows=[Workflow("order", phases)])
with SyncDelta([shop], store=sys.argv[1]) as delta:
    delta.wait(delta.submit(workflow="order", input={"reservation": 7}), until_ended=True)
"""


async def test_compensation_does_not_run_again_after_its_worker_is_killed(engine, store):
    arguments = [sys.executable, "-c", KILLED_WORKER, store]
    assert await asyncio.to_thread(subprocess.call, arguments) == 9
    shop = Shop()
    async with engine([shop.agent]) as delta:
        [task] = await delta.tasks()
        [unknown] = (await delta.wait(task.id)).unresolved
        await delta.resolve(unknown.id, happened=True)
        result = await delta.wait(task.id)
    assert (unknown.action, list_undone(result), shop.calls) == ("refund", ["charge"], [])


async def test_compensation_with_unmatched_parameter_is_refused_at_definition(engine):
    async with engine():
        with pytest.raises(ConfigurationError, match="no parameter 'count'"):
            action(lambda: None, name="open", compensate=Shop().agent.actions[0].compensate)
        with pytest.raises(ConfigurationError, match="declared with @action"):
            action(lambda: None, name="open", compensate=print)


async def test_free_compensation_runs_again_after_an_overrun_once_approved(engine):
    errors = [ActionError("the warehouse is closed")]

    @action
    async def release():
        if errors:
            raise errors.pop()

    @action(compensate=release)
    async def reserve(): ...

    @action
    async def ship(ctx: Context):
        ctx.report(Cost(tokens=5000))

    steps = [reserve, ship]
    agent = Agent("shop", actions=steps, workflows=[Workflow("order", [Phase("all", steps)])])
    async with engine([agent]) as delta:
        blocked = await delta.send("Go", workflow="order", budget=Budget(tokens=1000))
        [approval] = await delta.approvals()
        await delta.approve(approval.id, by="ops")
        failed = await delta.wait(blocked)
    assert (failed.code, list_undone(failed)) == ("budget_exhausted", ["reserve"])
