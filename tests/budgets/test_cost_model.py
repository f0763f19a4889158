"""The axes of a cost, how budgets are set, and how spend is observed."""

from dataclasses import replace
from decimal import Decimal

import pytest
from support.provider import Provider, Turn
from support.single_agent import (
    Latch,
    has_no_holds,
    make_clerk,
    make_per_task_model,
    make_refund_action,
    make_usd,
    sqlite_only,
)

from delta_agents import (
    Agent,
    Budget,
    ContentCost,
    Context,
    Cost,
    InvalidArgumentError,
    Money,
    action,
)
from delta_agents.models import Price
from delta_agents.testing import ScriptedModel, call


def create_spending_action(cost, **options):
    @action(**options)
    async def work(ctx: Context) -> None:
        ctx.report(cost)

    return work


def test_money_is_an_exact_value_and_a_currency():
    assert Money(0.1, "ngn") == Money(Decimal("0.1"), "NGN") != Money("0.1", "USD")
    with pytest.raises(InvalidArgumentError, match="ISO 4217"):
        Money(1, "dollars")
    with pytest.raises(InvalidArgumentError, match="needs a currency"):
        Budget(money=5)


async def test_every_axis_is_tracked_and_one_that_is_not_declared_is_unlimited(engine):
    pages = ContentCost(10**6, 10**9, "pages", 1000)
    huge = Cost(latency_ms=10**9, memory=10**9, money=make_usd(10**9), content=pages)
    async with engine(
        make_clerk(create_spending_action(huge)), make_per_task_model(call("work"), "Done")
    ) as delta:
        result = await delta.send("Go", budget=Budget(5000, 60_000))
    assert result.output == "Done"
    assert (result.spent.memory, result.spent.money) == (10**9, make_usd(10**9))
    assert result.spent.latency_ms >= 10**9
    assert result.spent.content == pages
    assert 0 < result.spent.tokens < 5000


@sqlite_only
@pytest.mark.parametrize("axis", ["tokens", "duration_ms", "latency_ms", "memory", "money"])
async def test_each_axis_is_enforced_alone_before_the_action_runs(engine, axis):
    amount = make_usd if axis == "money" else int
    refund, paid = make_refund_action(estimated_cost=Cost(**{axis: amount(90_001)}))
    model = make_per_task_model(call("refund", amount=1), "Done", price=Price(input=1, output=1))
    async with engine(make_clerk(refund), model) as delta:
        short = await delta.send("Go", budget=Budget(**{axis: amount(90_000)}))
        assert (short.status, short.code, paid) == ("failed", "budget_exhausted", [])
        assert f"{axis} axis" in short.reason
        assert (await delta.send("Go", budget=Budget(**{axis: amount(200_000)}))).output == "Done"


@sqlite_only
@pytest.mark.parametrize("axis", ["tokens", "duration_ms", "latency_ms", "money"])
async def test_zero_means_zero(engine, axis):
    model = ScriptedModel([], price=Price(input=1, output=1))
    async with engine(make_clerk(), model) as delta:
        result = await delta.send(
            "Go", budget=Budget(**{axis: make_usd(0) if axis == "money" else 0})
        )
    assert (result.code, model.request_count) == ("budget_exhausted", 0)
    assert axis in result.reason


@sqlite_only
async def test_the_default_budget_is_10_000_tokens_and_five_minutes_and_a_failure_says_so(engine):
    with Provider(lambda seen: Turn("x", output_tokens=10**5)) as provider:
        async with engine(make_clerk(), provider.create_model(max_output_tokens=16_000)) as delta:
            result = await delta.send("Go")
            assert (await delta.inspect(result.task_id)).budget == Budget(10_000, 300_000)
            chosen = await delta.send("Go", budget=Budget(tokens=10_000))
    assert "default" in result.reason
    assert "default" not in chosen.reason


@sqlite_only
async def test_each_axis_comes_from_the_goal_or_else_the_agent_or_else_the_engine(engine):
    agents, default = (
        make_clerk(budget=Budget(7000, memory=7)),
        Budget(1, latency_ms=90_000, memory=1),
    )
    async with engine(agents, make_per_task_model("Done"), default_budget=default) as delta:
        result = await delta.send("Go", budget=Budget(tokens=5000))
        assert (await delta.inspect(result.task_id)).budget == Budget(5000, 300_000, 90_000, 7)


async def test_inspect_shows_what_is_spent_held_and_left_at_any_point(engine):
    latch = Latch()
    slow = latch.make_action(estimated_cost=Cost(tokens=500))
    async with engine(make_clerk(slow), make_per_task_model(call("slow"), "Done")) as delta:
        result = await delta.submit("Go", budget=Budget(5000, 60_000))
        await latch.reached.wait()
        state = await delta.inspect(result.task_id)
    assert (state.held.tokens, state.spent.tokens) == (500, state.turns[0].cost.tokens)
    assert state.remaining == Budget(4500 - state.spent.tokens, 60_000 - state.spent.duration_ms)


async def test_a_subtask_is_funded_from_its_parent_and_the_rest_is_refunded(engine):
    latch = Latch()
    boss = make_per_task_model(
        call("delegate", agent="clerk", goal="Go", budget={"tokens": 4000}), "Done"
    )
    team = [Agent("boss", model=boss), *make_clerk(latch.make_action())]
    async with engine(team, make_per_task_model(call("slow"), "Done")) as delta:
        result = await delta.submit("Go", agent="boss")
        await latch.reached.wait()
        during = await delta.inspect(result.task_id)
        latch.opened.set()
        await delta.wait(result)
        after = await delta.inspect(result.task_id)
    own, [child] = during.turns[0].cost.tokens, during.children
    assert (child.budget.tokens, during.remaining.tokens) == (4000, 6000 - own)
    assert during.spent.tokens == own + child.spent.tokens
    assert after.remaining.tokens == 10_000 - after.spent.tokens > 6000
    assert has_no_holds(after)


async def test_a_runaway_subtask_cannot_consume_its_parents_budget(engine):
    with Provider(lambda seen: Turn("x", output_tokens=10**5)) as provider:
        boss = make_per_task_model(call("delegate", agent="clerk", goal="Go"), "I gave up")
        async with engine(
            [Agent("boss", model=boss), *make_clerk()], provider.create_model()
        ) as delta:
            state = await delta.inspect((await delta.send("Go", agent="boss")).task_id)
    assert (state.output, state.children[0].status) == ("I gave up", "failed")
    assert 0 < provider.billed <= state.children[0].budget.tokens


@sqlite_only
async def test_memory_that_is_stored_or_recalled_counts_on_its_axis(engine):
    note = "refund " * 20
    model = make_per_task_model(call("remember", text=note), call("recall", query="refund"), "Done")
    async with engine(make_clerk(memory=True), model) as delta:
        assert (await delta.send("Go", key="a")).spent.memory == 2 * len(note)
        short = await delta.send("Go", key="b", budget=Budget(memory=10))
    assert (short.code, short.spent.memory) == ("budget_exhausted", 0)


@sqlite_only
async def test_attachments_fill_the_content_axis(engine):
    async with engine(make_clerk(), make_per_task_model("Done")) as delta:
        content = (await delta.send("Read", attachments=[b"hello", b"world!"])).spent.content
    assert replace(content, unit_type=None, item_size=None) == ContentCost(2, 11)


async def test_spend_reports_add_up_to_the_tasks(engine):
    model = make_per_task_model(call("work"), "Done", price=Price(input=3, output=15))
    async with engine(
        make_clerk(create_spending_action(Cost(tokens=7, money=make_usd(1)))), model
    ) as delta:
        spent = [(await delta.send("Go", key=key)).spent for key in "aab"]
        for by in ("agent", "model", "key", "account", "day"):
            lines = await delta.spend(by)
            assert sum(line.tokens for line in lines) == sum(each.tokens for each in spent)
            assert sum(line.model_calls for line in lines) == 6
            assert sum(line.money[0].value for line in lines) == sum(e.money.value for e in spent)
