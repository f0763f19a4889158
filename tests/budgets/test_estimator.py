"""The estimator starts from the declared cost and learns what calls really take."""

import random
from datetime import timedelta
from statistics import mean

import pytest
from support.single_agent import (
    make_clerk,
    make_per_task_model,
    make_usd,
    read_journal,
    sqlite_only,
)
from support.team import LARGE_BUDGET

from delta_agents import Budget, Context, Cost, Delta, Price, action
from delta_agents.testing import ScriptedModel, call


def create_costing_action(costs, declared):
    """An action that reports each of the costs in turn."""
    upcoming = iter(costs)

    @action(estimated_cost=declared)
    async def work(ctx: Context, n: int = 0) -> None:
        ctx.report(next(upcoming))

    return work


def get_learned_tokens(*amounts):
    return [Cost(tokens=amount) for amount in amounts]


async def test_an_action_that_declares_500_and_takes_2000_is_gated_near_2000(engine):
    work = create_costing_action(get_learned_tokens(1950, 2050, 2000, 2000, 2000), Cost(tokens=500))
    model = make_per_task_model(call("work"), "Done")
    async with engine(make_clerk(work), model) as delta:
        fresh = await delta.estimate(work)
        assert (fresh.learned.tokens, fresh.observations) == (500, 0)
        for _ in range(3):
            await delta.send("Go")
    async with engine(make_clerk(work), model) as delta:
        estimate = await delta.estimate("work")
        enough = await delta.send("Go", budget=Budget(tokens=2700))
        short = await delta.send("Go", budget=Budget(tokens=1800))
    assert (estimate.declared.tokens, estimate.observations) == (500, 3)
    assert 2000 <= estimate.learned.tokens <= 2400
    assert (enough.output, short.code, short.effects) == ("Done", "budget_exhausted", ())


SHAPES = {
    "steady": lambda chance, n: chance.gauss(1000, 100),
    "drifting": lambda chance, n: chance.gauss(1, 0.1) * (500 + 5 * n),
    "two-peaked": lambda chance, n: chance.gauss(1, 0.1) * chance.choice([400, 400, 400, 2800]),
    "heavy-tailed": lambda chance, n: 350 * chance.paretovariate(1.5),
}


async def holds_and_costs(shape, declared, seed):
    """What was held for, and what was spent by, each call after the first twenty."""
    chance = random.Random(seed)
    costs = [round(SHAPES[shape](chance, n)) for n in range(200)]
    work = create_costing_action(get_learned_tokens(*costs), Cost(tokens=declared))
    model = make_per_task_model(
        [call("work", n=n) for n in range(200)], "Done", max_output_tokens=10**5
    )
    async with Delta(make_clerk(work), model, ":memory:") as delta:
        result = await delta.send("Go", budget=Budget(tokens=10**9))
        events = await read_journal(delta, result.task_id)
    holds = [event.data["hold"]["tokens"] for event in events if event.kind == "call_started"]
    return list(zip(holds, costs, strict=True))[20:]


@pytest.mark.parametrize("declared", [250, 4000])
@pytest.mark.parametrize("shape", SHAPES)
async def test_the_hold_covers_nine_calls_in_ten_after_twenty_observations(shape, declared):
    pairs = [pair for seed in range(3) for pair in await holds_and_costs(shape, declared, seed)]
    assert mean(hold >= cost for hold, cost in pairs) >= 0.9
    if shape == "steady":
        assert max(hold for hold, _ in pairs) <= 1.5 * mean(cost for _, cost in pairs)


@sqlite_only
@pytest.mark.parametrize("declared", [0, 1000])
@pytest.mark.parametrize("normal_calls", [0, 1, 5, 25])
async def test_one_hundredfold_outlier_locks_nothing_out(engine, normal_calls, declared):
    work = create_costing_action(
        get_learned_tokens(*[1000] * normal_calls, 100_000, 1000), Cost(tokens=declared)
    )
    async with engine(make_clerk(work), make_per_task_model(call("work"), "Done")) as delta:
        for _ in range(normal_calls + 1):
            await delta.send("Go", budget=LARGE_BUDGET)
        refusals = 0
        while (await delta.send("Go")).status != "completed" and refusals < 20:
            refusals += 1
    # With nothing else to go by, a first call is believed until refusals have worn it down.
    assert refusals <= (0 if normal_calls else 8)


@sqlite_only
async def test_declared_money_is_a_floor_and_dearer_calls_raise_it(engine):
    work = create_costing_action(
        [Cost(money=make_usd(value)) for value in (1, 1, 1, 9, 9, 9)], Cost(money=make_usd(4))
    )
    async with engine(make_clerk(work), make_per_task_model(call("work"), "Done")) as delta:
        for expected in (make_usd(4), make_usd(9)):
            for _ in range(3):
                await delta.send("Go")
            assert (await delta.estimate(work)).learned.money == expected


@sqlite_only
async def test_one_engine_learns_from_another_that_shares_its_store(engine):
    work = create_costing_action(get_learned_tokens(2000, 2000), Cost(tokens=500))
    async with engine(make_clerk(work), work=False) as watcher:
        async with engine(make_clerk(work), make_per_task_model(call("work"), "Done")) as worker:
            await worker.send("Go")
        assert (await watcher.estimate(work)).learned.tokens == 2000


async def test_what_one_call_reserves_is_not_held_for_the_next(engine):
    @action
    async def refund(ctx: Context, amount: int) -> str:
        await ctx.reserve(Cost(money=make_usd(amount)))
        ctx.report(Cost(money=make_usd(amount)))
        return "refunded"

    def script(request):
        goal, last = request.messages[0].text, request.messages[-1]
        return last.text if last.role == "tool" else call("refund", amount=int(goal))

    orders = [(500, 1000), *[(60, 100)] * 3, *[(60, 10)] * 6, (2, 10)]
    model = ScriptedModel(script, price=Price(input=1, output=1))
    async with engine(make_clerk(refund), model) as delta:
        results = [
            await delta.send(str(n), budget=Budget(money=make_usd(most))) for n, most in orders
        ]
    refused = ["Error: BudgetError"] * 6
    assert [each.output for each in results] == [*["refunded"] * 4, *refused, "refunded"]


def create_keyed_action():
    """An action that reports the number at the start of its key as its tokens."""

    @action(estimated_cost=Cost(tokens=500))
    async def work(ctx: Context) -> None:
        ctx.report(Cost(tokens=int(ctx.key.split("-")[0])))

    return work


@pytest.mark.parametrize("key_count", [0, 1, 2, 5])
@pytest.mark.parametrize("outlier", ["1", "900000"])
async def test_single_key_does_not_move_the_cross_key_estimate(engine, key_count, outlier):
    work = create_keyed_action()
    async with engine(make_clerk(work), make_per_task_model(call("work"), "Done")) as delta:
        for key in [*(f"2000-{n}" for n in range(key_count)), *[outlier] * 4]:
            await delta.send("Go", key=key, budget=Budget(tokens=10**7))
        assert (await delta.estimate(work, key="new")).learned.tokens == (
            2000 if key_count >= 2 else 500
        )
        own = await delta.estimate(work, key=outlier)
        assert (own.learned.tokens, own.observations) == (int(outlier), 4)
        assert (await delta.send("Go", key="2000-new")).output == "Done"


async def test_reason_omits_the_cross_key_estimate_and_refusals_decay_it(engine):
    work = create_keyed_action()
    async with engine(make_clerk(work), make_per_task_model(call("work"), "Done")) as delta:
        for n in range(3):
            await delta.send("Go", key=f"8431-{n}", budget=LARGE_BUDGET)
        results = [await delta.send("Go", key="10", budget=Budget(tokens=4000)) for _ in range(4)]
        assert (await delta.estimate(work, key="10")).learned.tokens == 10
    assert [each.code for each in results] == ["budget_exhausted"] * 3 + [None]
    assert not any(character.isdigit() for each in results[:3] for character in each.reason)


async def test_prune_removes_the_experience_of_inactive_keys(engine):
    work = create_keyed_action()
    async with engine(make_clerk(work), make_per_task_model(call("work"), "Done")) as delta:
        await delta.send("Go", key="2000")
        await delta.prune(timedelta(days=1))
        assert (await delta.estimate(work, key="2000")).observations == 1
        await delta.prune(timedelta(0))
        assert (await delta.estimate(work)).observations == 0
