"""`WaitForSignal`, `Sleep` and `start_at`."""

import asyncio
from datetime import UTC, datetime, timedelta

import pydantic
import pytest

from delta_agents import (
    Agent,
    Budget,
    Clock,
    ConfigurationError,
    ConflictError,
    Delegate,
    InvalidArgumentError,
    NotFoundError,
    Phase,
    Sleep,
    WaitForSignal,
    Workflow,
)
from delta_agents.audit import check_store
from delta_agents.testing import ScriptedModel, call

DAY_MS = 86_400_000


class Payment(pydantic.BaseModel):
    amount: int

    @pydantic.field_validator("amount")
    @classmethod
    def reject_thirteen(cls, amount):
        if amount == 13:
            raise ValueError("not 13")
        return amount


class OffsetClock(Clock):
    offset_ms = 0

    def now(self):
        return super().now() + self.offset_ms


def create_shop(*steps, output=None, **phase_options):
    workflow = Workflow("order", [Phase("main", steps, **phase_options)], output=output)
    return [Agent("shop", workflows=[workflow])]


async def test_signal_from_engine_without_agents_continues_workflow_after_restart(engine, store):
    shop = create_shop(
        WaitForSignal("paid", DAY_MS, type=Payment), output=lambda run: run["paid"].amount
    )
    async with engine(shop) as delta:
        order = await delta.send(workflow="order")
        queued = await delta.send(workflow="order")
        [entry] = await delta.roster()
        state = await delta.inspect(order)
    assert (order.status, order.code) == ("waiting", "signal")
    assert order.waiting_until - datetime.now(UTC) > timedelta(hours=23)
    for view in (queued, entry, state):
        assert (view.status, view.waiting_until) == ("waiting", order.waiting_until)
        assert "'paid'" in view.reason
    async with engine() as client:
        with pytest.raises(InvalidArgumentError, match="amount"):
            await client.send_signal(order, "paid", {"amount": "many"})
        with pytest.raises(NotFoundError, match="'paid'"):
            await client.send_signal(order, "payed", {"amount": 1})
        await client.send_signal(order, "paid", {"amount": 13})
        await client.send_signal(order, "paid", {"amount": 5})
        await client.send_signal(queued, "paid", Payment(amount=6))
    async with engine(shop) as delta:
        assert [(await delta.wait(each, until_ended=True)).output for each in (order, queued)] == [
            5,
            6,
        ]
        assert "signal_discarded" in [event.kind async for event in delta.events(order)]
    assert await check_store(store) == []


async def test_early_signals_are_consumed_once_each_in_order(engine):
    steps = [WaitForSignal("go"), *(WaitForSignal("item", step_name=name) for name in "abc")]
    async with engine(
        create_shop(*steps, output=lambda run: [run[name] for name in "abc"])
    ) as delta:
        order = await delta.send(workflow="order")
        for value in (1, 1, 2):
            await delta.send_signal(order, "item", value, idempotency_key=f"item-{value}")
        with pytest.raises(ConflictError, match="another payload"):
            await delta.send_signal(order, "item", 9, idempotency_key="item-1")
        assert (await delta.wait(await delta.send_signal(order, "go"))).code == "signal"
        assert (await delta.wait(await delta.send_signal(order, "item", 3))).output == [1, 2, 3]
        repeat = await delta.send_signal(order, "item", 1, idempotency_key="item-1")
        assert repeat.status == "completed"
        with pytest.raises(ConflictError, match="completed"):
            await delta.send_signal(order, "item", 4)


async def test_signal_for_root_reaches_workflow_of_subtask(engine):
    lead = Agent("lead", workflows=[Workflow("run", [Phase("main", [Delegate("shop", "Sell")])])])
    model = ScriptedModel([call("order", input={}), "Sold."])
    async with engine([lead, *create_shop(WaitForSignal("paid"))], model) as delta:
        result = await delta.send(agent="lead", workflow="run")
        assert (result.status, result.code) == ("waiting", "signal")
        assert (await delta.wait(await delta.send_signal(result, "paid"))).output == "Sold."


async def test_timeout_fails_step_and_retry_receives_signal_sent_to_original_id(engine):
    clock = OffsetClock()
    async with engine(create_shop(WaitForSignal("paid", DAY_MS)), clock=clock) as delta:
        order = await delta.send(workflow="order")
        clock.offset_ms = 2 * DAY_MS
        failed = await delta.wait(order)
        assert (failed.code, "did not arrive" in failed.reason) == ("workflow_failed", True)
        retried = await delta.wait(await delta.retry(order))
        await delta.send_signal(order.task_id, "paid", "late")
        assert (await delta.wait(retried)).output == "late"


async def test_timeout_gives_none_when_on_timeout_is_continue(engine):
    step = WaitForSignal("paid", 10, type=Payment, on_timeout="continue")
    async with engine(create_shop(step, output=lambda run: run["paid"] is None)) as delta:
        order = await delta.submit(workflow="order")
        assert (await delta.wait(order, until_ended=True)).output is True


async def test_timeout_needs_approval_to_wait_again_when_phase_escalates(engine):
    clock = OffsetClock()
    shop = create_shop(WaitForSignal("paid", DAY_MS), on_failure="escalate")
    async with engine(shop, clock=clock) as delta:
        order = await delta.send(workflow="order")
        clock.offset_ms = 2 * DAY_MS
        await delta.approve((await delta.wait(order)).pending_approvals[0].id)
        assert (await delta.wait(order)).code == "signal"


async def test_sleep_keeps_due_time_across_restart_and_uses_no_duration(engine, store):
    clock, shop = OffsetClock(), create_shop(Sleep(timedelta(days=1)), Sleep(0))
    async with engine(shop, clock=clock, concurrency=1) as delta:
        first = await delta.send(workflow="order", key="a", budget=Budget(duration_ms=60_000))
        second = await delta.send(workflow="order", key="b")
        assert (await delta.pause(first)).status == "paused"
        assert (await delta.resume(first)).waiting_until == first.waiting_until
        assert (await delta.abort(second)).waiting_until is None
    clock.offset_ms = DAY_MS
    async with engine(shop, clock=clock) as delta:
        assert (await delta.wait(first)).status == "completed"
    assert await check_store(store) == []


async def test_workflow_fails_with_cause_when_sleep_function_returns_naive_time(engine):
    async with engine(
        create_shop(Sleep(until=lambda run: datetime.fromisoformat("2100-01-01")))
    ) as delta:
        assert "time zone" in (await delta.send(workflow="order")).reason


@pytest.mark.parametrize(
    "options", [{}, {"duration_ms": -1}, {"duration_ms": float("nan")}, {"until": "tomorrow"}]
)
def test_sleep_raises_when_arguments_are_invalid(options):
    with pytest.raises(ConfigurationError):
        Sleep(**options)


async def test_scheduled_goal_leaves_agent_free_until_its_start_time(engine, store):
    clock, start_at = OffsetClock(), datetime.now(UTC).replace(microsecond=0) + timedelta(days=1)
    model = ScriptedModel(lambda request: request.messages[0].text)
    async with engine([Agent("clerk")], model, clock=clock) as delta:
        later = await delta.submit("Later", start_at=start_at)
        withdrawn = await delta.send("Never", start_at=start_at)
        for view in (later, withdrawn, await delta.inspect(later)):
            assert (view.status, view.code, view.waiting_until) == ("waiting", "timer", start_at)
        assert [message.start_at for message in await delta.inbox("clerk")] == [start_at] * 2
        assert (await delta.send("Now")).output == "Now"
        assert (await delta.abort(withdrawn)).status == "aborted"
        assert await check_store(store) == []
        waiting = asyncio.create_task(delta.wait(later, until_ended=True))
        clock.offset_ms = 2 * DAY_MS
        assert (await waiting).output == "Later"
        assert len(await delta.tasks()) == 2
    assert await check_store(store) == []
