"""An action holds its estimate, and settles at what it reports."""

import asyncio
import threading
from decimal import Decimal

import pytest
from support.provider import Provider, Turn, call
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
    BudgetError,
    ConfigurationError,
    ConflictError,
    Context,
    Cost,
    InvalidArgumentError,
    Money,
    action,
)
from delta_agents.models import Price
from delta_agents.testing import ScriptedModel

FREE = Price(input=0, output=0)


@pytest.mark.parametrize("slow_part", ["async action", "sync action", "model"])
async def test_the_deadline_ends_a_task_while_its_call_is_still_going(engine, slow_part):
    never = threading.Event()

    def in_thread() -> None:
        never.wait()

    slow = action(name="slow")(in_thread) if slow_part == "sync action" else Latch().make_action()
    with Provider([Turn(calls=[call("slow")], wait=never if slow_part == "model" else None)]) as p:
        async with engine(make_clerk(slow), p.create_model()) as delta:
            result = await delta.send("Go", budget=Budget(duration_ms=100))
            assert has_no_holds(await delta.inspect(result.task_id))
            never.set()
    assert (result.status, result.code) == ("failed", "budget_exhausted")
    assert "duration_ms" in result.reason
    assert result.spent.duration_ms >= 99


@pytest.mark.parametrize("in_one_reply", [True, False])
async def test_of_twenty_calls_that_each_declare_4_dollars_one_runs_on_5(engine, in_one_reply):
    refund, paid = make_refund_action(estimated_cost=Cost(money=make_usd(4)))
    calls = [call("refund", amount=n) for n in range(20)]
    with Provider([calls] if in_one_reply else calls) as provider:
        async with engine(make_clerk(refund), provider.create_model(price=FREE)) as delta:
            result = await delta.send("Go", budget=Budget(money=make_usd(5)))
    assert (paid, result.code, result.spent.money) == ([0], "budget_exhausted", make_usd(4))
    for part in ("refund needs 4.00 USD", "money axis", "limit is 5.00 USD", "4.00 USD spent"):
        assert part in result.reason


@pytest.mark.parametrize(
    ("estimate", "price", "named"),
    [
        (Money(1, "EUR"), FREE, "USD.*refund.*EUR"),
        (None, Price(input=1, output=1, currency="EUR"), "USD.*loopback.*EUR"),
        (None, None, "loopback.*no known price.*price="),
    ],
)
async def test_money_that_cannot_be_counted_is_refused_before_any_spend(
    engine, estimate, price, named
):
    refund, _ = make_refund_action(estimated_cost=Cost(money=estimate))
    with Provider([]) as provider:
        async with engine(make_clerk(refund), provider.create_model(price=price)) as delta:
            with pytest.raises(ConfigurationError, match=named):
                await delta.send("Go", budget=Budget(money=make_usd(5)))
            assert (await delta.tasks(), provider.requests) == ([], [])


@pytest.mark.parametrize("amount", [float("nan"), float("inf"), -1, -0.001, True, "many"])
def test_an_amount_that_is_not_one_is_refused_by_name(amount):
    for kind in (Budget, Cost):
        for axis in ("tokens", "duration_ms", "latency_ms", "memory"):
            with pytest.raises(InvalidArgumentError, match=axis):
                kind(**{axis: amount})
    with pytest.raises(InvalidArgumentError, match="money"):
        make_usd(amount)


def create_reporting_action(*costs, **options):
    @action(**options)
    async def work(ctx: Context) -> None:
        for cost in costs:
            ctx.report(cost)

    return work


@sqlite_only
@pytest.mark.parametrize(
    ("reports", "tokens", "money"),
    [
        ([], 500, "2"),
        (
            [Cost(tokens=30), Cost(tokens=12, money=make_usd("0.1")), Cost(money=make_usd("0.2"))],
            42,
            "0.3",
        ),
        ([Cost(tokens=30)], 30, "2"),
        ([Cost(money=make_usd(0))], 0, "0"),
    ],
)
async def test_a_call_costs_what_it_reports_or_else_what_it_declared(
    engine, reports, tokens, money
):
    work = create_reporting_action(*reports, estimated_cost=Cost(tokens=500, money=make_usd(2)))
    async with engine(make_clerk(work), make_per_task_model(call("work"), "Done")) as delta:
        state = await delta.inspect((await delta.send("Go")).task_id)
    assert (state.executions[0].cost.tokens, state.spent.money.value) == (tokens, Decimal(money))


@sqlite_only
async def test_an_action_that_needs_more_time_than_is_left_does_not_start(engine):
    refund, paid = make_refund_action(estimated_cost=Cost(duration_ms=90_000))
    async with engine(make_clerk(refund), make_per_task_model(call("refund", amount=1))) as delta:
        result = await delta.send("Go", budget=Budget(duration_ms=60_000))
    assert (result.code, paid) == ("budget_exhausted", [])
    assert "90,000 on the duration_ms axis" in result.reason


@pytest.mark.parametrize("in_thread", [False, True])
async def test_an_action_can_reserve_more_but_never_more_than_is_left(engine, in_thread):
    held = []

    async def on_the_loop(ctx: Context) -> None:
        await ctx.reserve(Cost(tokens=6000))
        with pytest.raises(BudgetError, match="6,000 on the tokens axis"):
            await ctx.reserve(Cost(tokens=6000))
        held.append((await delta.inspect(ctx.task_id)).held.tokens)
        ctx.report(Cost(tokens=5000))

    def in_a_thread(ctx: Context) -> None:
        ctx.reserve(Cost(tokens=6000))
        with pytest.raises(BudgetError):
            ctx.reserve(Cost(tokens=6000))
        inspecting = asyncio.run_coroutine_threadsafe(delta.inspect(ctx.task_id), loop)
        held.append(inspecting.result().held.tokens)
        ctx.report(Cost(tokens=5000))

    loop = asyncio.get_running_loop()
    work = action(name="work")(in_a_thread if in_thread else on_the_loop)
    async with engine(make_clerk(work), make_per_task_model(call("work"), "Done")) as delta:
        state = await delta.inspect((await delta.send("Go")).task_id)
    assert (state.output, held, state.executions[0].cost.tokens) == ("Done", [6000], 5000)
    assert has_no_holds(state)


@sqlite_only
async def test_a_context_cannot_reserve_once_its_call_is_over(engine):
    kept = []

    @action
    async def work(ctx: Context) -> None:
        kept.append(ctx)

    async with engine(make_clerk(work), make_per_task_model(call("work"), "Done")) as delta:
        await delta.send("Go")
        with pytest.raises(ConflictError, match="over"):
            await kept[0].reserve(Cost(tokens=1))


async def test_an_overrun_that_the_task_can_afford_is_recorded_and_the_task_goes_on(engine):
    work = create_reporting_action(Cost(tokens=3000), estimated_cost=Cost(tokens=10))
    async with engine(make_clerk(work), make_per_task_model(call("work"), "Done")) as delta:
        result = await delta.send("Go")
    assert result.output == "Done"
    assert result.spent.tokens > 3000


async def test_an_overrun_is_recorded_up_the_tree_and_fails_whoever_cannot_afford_it(engine):
    model = make_per_task_model(call("delegate", agent="clerk", goal="Work"), "Done")
    worker = make_clerk(
        create_reporting_action(Cost(tokens=50_000)),
        model=make_per_task_model(call("work"), "Done"),
    )
    async with engine([Agent("boss"), *worker], model) as delta:
        state = await delta.inspect((await delta.send("Go", agent="boss")).task_id)
    [child] = state.children
    assert state.code == child.code == "budget_exhausted"
    assert "more than was held" in state.reason
    assert state.spent.tokens > child.spent.tokens > 50_000
    assert has_no_holds(state)


@sqlite_only
async def test_a_report_in_another_currency_is_kept_apart_and_fails_the_task(engine):
    work = create_reporting_action(Cost(money=Money(3, "EUR")))
    async with engine(
        make_clerk(work), make_per_task_model(call("work"), "Done", price=FREE)
    ) as delta:
        result = await delta.send("Go", budget=Budget(money=make_usd(5)))
    assert (result.code, result.spent.money) == ("currency_mismatch", make_usd(0))
    assert result.spent.other_money == (Money(3, "EUR"),)


@sqlite_only
async def test_a_call_that_reports_nothing_is_never_charged_past_the_budget(engine):
    @action(estimated_cost=Cost(tokens=5000))
    async def work(ctx: Context, report: bool) -> None:
        if report:
            ctx.report(Cost(tokens=10))

    model = ScriptedModel([call("work", report=True), "Done", call("work", report=False), "Done"])
    async with engine(make_clerk(work), model) as delta:
        await delta.send("Cheap this time")
        result = await delta.send("Go", budget=Budget(tokens=2000))
    assert result.spent.tokens <= 2000


@sqlite_only
@pytest.mark.parametrize("then_raises", [False, True])
async def test_a_reservation_that_is_never_reported_on_is_not_free(engine, then_raises):
    fees = []

    @action
    async def book(ctx: Context, n: int) -> None:
        await ctx.reserve(Cost(money=make_usd(4)))
        fees.append(4)
        if then_raises:
            raise ConnectionError

    model = make_per_task_model([call("book", n=n) for n in range(3)], "Done", price=FREE)
    async with engine(make_clerk(book), model) as delta:
        result = await delta.send("Go", budget=Budget(money=make_usd(5)))
    assert (fees, result.spent.money) == ([4], make_usd(4))


async def test_a_call_that_is_cut_short_is_charged_its_hold_or_what_it_had_reported(engine):
    latch = Latch()

    @action(estimated_cost=Cost(tokens=500, money=make_usd(1)))
    async def work(ctx: Context) -> None:
        await ctx.reserve(Cost(tokens=200))
        ctx.report(Cost(money=make_usd(3)))
        await latch.wait_until_open()

    async with engine(make_clerk(work), make_per_task_model(call("work"))) as delta:
        result = await delta.submit("Go")
        await latch.reached.wait()
        await delta.abort(result)
    async with engine() as delta:
        state = await delta.inspect(result.task_id)
    assert (state.spent.tokens - state.turns[0].cost.tokens, state.spent.money) == (
        700,
        make_usd(3),
    )


async def test_an_ancestors_deadline_cancels_a_subtasks_call(engine):
    wish = call("delegate", agent="clerk", goal="Go", budget={"duration_ms": 60_000})
    team = [Agent("boss", model=make_per_task_model(wish)), *make_clerk(Latch().make_action())]
    async with engine(team, make_per_task_model(call("slow"))) as delta:
        result = await delta.send("Go", agent="boss", budget=Budget(duration_ms=700))
        state = await delta.inspect(result.task_id)
    assert (state.code, state.children[0].status) == ("budget_exhausted", "aborted")
    assert has_no_holds(state)
