"""Fallback models, and the limit on a model's concurrent requests."""

import asyncio
import random
import threading
from contextlib import suppress
from decimal import Decimal

import pytest
from support.provider import Provider, Turn, call
from support.running import wait_until
from support.single_agent import (
    Latch,
    make_clerk,
    make_per_task_model,
    make_refund_action,
    make_usd,
    sqlite_only,
)
from support.team import LARGE_BUDGET

from delta_agents import Budget, ConfigurationError, ConflictError
from delta_agents.models import ModelError, Price
from delta_agents.testing import ScriptedModel

OVERLOADED = Turn(status=529)
pytestmark = sqlite_only


def price_of(provider, rate):
    return Decimal(provider.billed * rate) / 10**6


async def test_each_attempt_is_held_and_settled_at_its_own_models_price(engine):
    refund, _ = make_refund_action()
    with (
        Provider([call("refund", amount=1), OVERLOADED]) as cheap,
        Provider(lambda seen: Turn("Done", output_tokens=seen.cap - 1)) as dear,
    ):
        models = [
            cheap.create_model(name="cheap", price=Price(input=1, output=1)),
            dear.create_model("responses", name="dear", price=Price(input=50, output=50)),
        ]
        async with engine(make_clerk(refund), models) as delta:
            result = await delta.send("Go", budget=Budget(10**6, money=make_usd("0.15")))
            turns = (await delta.inspect(result.task_id)).turns
    assert (result.output, [turn.model for turn in turns]) == ("Done", ["cheap", "cheap", "dear"])
    assert result.spent.money.value == price_of(cheap, 1) + price_of(dear, 50) <= Decimal("0.15")


@pytest.mark.parametrize("name", ["another", "loopback"])
async def test_one_hosts_reported_usage_is_not_trusted_for_another(engine, name):
    refund, _ = make_refund_action()
    with (
        Provider([call("refund", amount=1), OVERLOADED]) as first,
        Provider(lambda seen: Turn("x", output_tokens=10**5), hidden_prompt_tokens=900) as second,
    ):
        async with engine(
            make_clerk(refund), [first.create_model(), second.create_model(name=name)]
        ) as delta:
            result = await delta.send("Go", budget=Budget(tokens=2400))
    assert second.billed
    assert first.billed + second.billed == result.spent.tokens <= 2400


async def test_the_task_fails_once_every_model_has_had_its_tries(engine):
    failure = Turn(status=500)
    with Provider(lambda seen: failure) as first, Provider(lambda seen: failure) as second:
        async with engine(
            make_clerk(), [first.create_model(), second.create_model()], model_retries=2
        ) as delta:
            result = await delta.send("Go")
    assert (result.code, result.spent.tokens) == ("model_error", 0)
    assert len(first.requests) == len(second.requests) == 3


async def test_a_models_retry_after_still_binds_when_its_fallback_fails_too(engine):
    first = ScriptedModel(
        [ModelError("busy", fault="overloaded", billed=False, retry_after=0.2), "Done"], name="a"
    )
    second = ScriptedModel([ModelError("busy", fault="overloaded", billed=False), "Done"], name="b")
    async with engine(make_clerk(), [first, second]) as delta:
        result = await delta.send("Go")
        turns = (await delta.inspect(result)).turns
    assert result.output == "Done"
    assert first.request_count == 1 or (turns[-1].at - turns[0].at).total_seconds() >= 0.199


async def test_a_wrong_key_fails_at_once_without_falling_back(engine):
    with Provider([], api_key="right") as first, Provider(["Done"]) as second:
        async with engine(make_clerk(), [first.create_model(), second.create_model()]) as delta:
            assert (await delta.send("Go")).code == "model_error"
    assert second.requests == []


async def test_a_money_budget_needs_the_fallbacks_price_too(engine):
    models = [
        make_per_task_model("Done", price=Price(input=1, output=1)),
        make_per_task_model("Done", name="spare"),
    ]
    async with engine(make_clerk(), models) as delta:
        with pytest.raises(ConfigurationError, match="spare"):
            await delta.send("Go", budget=Budget(money=make_usd(1)))


async def test_a_burst_of_tasks_queues_for_the_model_and_holds_nothing_meanwhile(engine):
    go = threading.Event()
    with Provider(lambda seen: Turn("Done", wait=go)) as provider:
        async with engine(make_clerk(), provider.create_model(max_concurrency=3)) as delta:
            sent = [await delta.submit("Go", key=str(n)) for n in range(12)]
            await wait_until(lambda: provider.in_flight == 3)
            held = [(await delta.inspect(each.task_id)).held.tokens for each in sent]
            go.set()
            assert [(await delta.wait(each)).output for each in sent] == ["Done"] * 12
    assert (provider.max_in_flight, held.count(0)) == (3, 9)


async def test_time_in_a_models_queue_is_not_charged(engine):
    latch = Latch()

    async def script(request):
        await latch.wait_until_open()
        return "Done"

    async with engine(make_clerk(), ScriptedModel(script, max_concurrency=1)) as delta:
        await delta.submit("Go", key="ahead")
        await latch.reached.wait()
        queued = await delta.submit("Go", key="behind", budget=Budget(duration_ms=700))
        assert (await delta.wait(queued, timeout_ms=800)).status == "running"
        latch.opened.set()
        assert (await delta.wait(queued)).output == "Done"


async def test_aborts_pauses_and_failures_neither_leak_nor_add_places(engine):
    chance, running, most = random.Random(1), 0, 0

    async def script(request):
        nonlocal running, most
        running += 1
        most = max(most, running)
        try:
            await asyncio.sleep(chance.random() / 200)
        finally:
            running -= 1
        failure = ModelError("busy", billed=False)
        return chance.choice([failure, call("refund", amount=chance.random()), "Done"])

    async def meddle(n):
        result = await delta.submit("Go", key=str(n), budget=LARGE_BUDGET)
        await asyncio.sleep(chance.random() / 20)
        with suppress(ConflictError):
            await [delta.abort, delta.pause, delta.inspect][n % 3](result.task_id)
            await delta.resume(result.task_id)
        await delta.wait(result)

    async with engine(
        make_clerk(make_refund_action()[0]), ScriptedModel(script, max_concurrency=2)
    ) as delta:
        await asyncio.gather(*map(meddle, range(60)))
        assert most == 2
        most = 0
        await asyncio.gather(*(delta.send("Go", key=str(n)) for n in range(10)))
    assert most == 2
