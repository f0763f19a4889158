"""Funding each call: waits for held funds, their order, and ceilings across engines."""

import asyncio
import threading

import pytest
from support.running import wait_until
from support.single_agent import make_clerk, make_usd
from support.team import Gate, SteppedClock, make_delegate_call, make_team_model

from delta_agents import Account, Agent, Budget, BudgetError, Context, Cost, Money, Price, action
from delta_agents.audit import check_store
from delta_agents.models import Reply, Usage
from delta_agents.runtime.transaction.account_session import AccountSession
from delta_agents.testing import ScriptedModel, call

PRICE = Price(input=0, output=0)


def make_shop(limit, **terms):
    return [Account("shop", Budget(money=make_usd(limit)), **terms)]


def make_buyer(gate, **prices):
    """An agent with one action per price. A goal starts with the name of the action to call."""

    def make_action(name, price):
        async def buy(ctx: Context) -> str:
            await gate.wait_until_open(ctx.key)
            return "bought"

        return action(name=name, description="Buy.", estimated_cost=Cost(money=make_usd(price)))(
            buy
        )

    def build_reply(request):
        return "Done" if request.messages[-1].role == "tool" else call(request.messages[0].text)

    actions = [make_action(name, price) for name, price in prices.items()]
    return [Agent("buyer", actions=actions)], ScriptedModel(build_reply, price=PRICE)


async def wait_for_code(delta, result, code="funds"):
    async def has_code():
        return (await delta.inspect(result.task_id)).code == code

    await wait_until(has_code)


async def test_a_burst_completes_when_its_budgets_exceed_the_account(engine, store):
    async def reply(request):
        await asyncio.sleep(0.01)
        return Reply("Done", usage=Usage(6, 4))

    accounts = [Account("shop", Budget(tokens=20_000))]
    async with engine(make_clerk(), ScriptedModel(reply), accounts=accounts) as delta:
        results = await asyncio.gather(
            *(delta.send("Go", key=f"k{index}", account="shop") for index in range(80))
        )
        state = await delta.get_account("shop")
    assert {result.status for result in results} == {"completed"}
    assert (state.spent.tokens, state.held.tokens) == (800, 0)
    assert await check_store(store) == []


async def test_a_task_that_awaits_approval_holds_nothing(engine):
    @action(approval=True, estimated_cost=Cost(money=make_usd(1)))
    async def ship() -> None: ...

    model = make_team_model(clerk=[call("ship"), "Done"], options={"price": PRICE})
    async with engine([Agent("clerk", actions=[ship])], model, accounts=make_shop(5)) as delta:
        assert (await delta.send("Go", account="shop")).status == "blocked"
        assert (await delta.get_account("shop")).held.money == make_usd(0)


async def test_a_small_call_does_not_overtake_a_large_one_that_waits(engine, store):
    gate = Gate()
    agents, model = make_buyer(gate, large=6, small=1)
    async with engine(agents, model, accounts=make_shop(10)) as delta:
        first = await delta.submit("large", key="first", account="shop")
        await gate.wait_for_arrivals()
        waiters = []
        for key, goal in (("second", "large"), ("third", "small")):
            waiters.append(await delta.submit(goal, key=key, account="shop"))
            await wait_for_code(delta, waiters[-1])
        assert gate.goals == ["first"]
        assert await check_store(store) == []

        await delta.top_up_account("shop", Budget(money=make_usd(2)))
        await gate.wait_for_arrivals(2)
        assert gate.goals == ["first", "second"]
        gate.open_gate()
        results = [await delta.wait(each) for each in (first, *waiters)]
    assert [result.code for result in results] == [None, None, "budget_exhausted"]
    assert await check_store(store) == []


@pytest.mark.parametrize("operation", ["abort", "pause"])
async def test_the_next_waiter_runs_when_the_first_is_stopped(engine, store, operation):
    gate = Gate()
    agents, model = make_buyer(gate, large=6, small=1)
    async with engine(agents, model, accounts=make_shop(10)) as delta:
        await delta.submit("large", key="first", account="shop")
        await gate.wait_for_arrivals()
        second = await delta.submit("large", key="second", account="shop")
        await wait_for_code(delta, second)
        await wait_for_code(delta, await delta.submit("small", key="third", account="shop"))
        await getattr(delta, operation)(second.task_id)
        await gate.wait_for_arrivals(2)
        assert gate.goals == ["first", "third"]
        assert await check_store(store) == []
        gate.open_gate()


async def test_a_waiter_continues_in_the_next_period(engine):
    gate, clock = Gate(), SteppedClock()
    agents, model = make_buyer(gate, large=6)
    options = {"account": "shop", "budget": Budget(duration_ms=10**10)}
    async with engine(agents, model, accounts=make_shop(10), clock=clock) as delta:
        await delta.submit("large", key="first", **options)
        await gate.wait_for_arrivals()
        second = await delta.submit("large", key="second", **options)
        await wait_for_code(delta, second)
        clock.advance_time(86_400_000)
        gate.open_gate("second")
        assert (await delta.wait(second)).status == "completed"
        gate.open_gate()


async def test_a_customer_that_waits_on_its_own_account_delays_no_other(engine):
    gate = Gate()
    agents, model = make_buyer(gate, large=6)
    accounts = [*make_shop(13), Account("customer:*", Budget(money=make_usd(10)), parent="shop")]
    async with engine(agents, model, accounts=accounts) as delta:
        await delta.submit("large", key="first", account="customer:1")
        await gate.wait_for_arrivals()
        await wait_for_code(delta, await delta.submit("large", key="second", account="customer:1"))
        gate.open_gate("other")
        assert (await delta.send("large", key="other", account="customer:2")).status == "completed"
        gate.open_gate()


async def test_one_task_fails_when_all_that_is_held_belongs_to_waiting_tasks(engine, store):
    gate = Gate()

    @action(idempotent=True, estimated_cost=Cost(money=make_usd(4)))
    async def outsource(ctx: Context) -> str:
        await gate.wait_until_open()
        status = (await ctx.delegate("Help", agent="helper")).status
        ctx.report(Cost(money=make_usd(0)))
        return status

    @action(estimated_cost=Cost(money=make_usd(3)))
    async def buy() -> None: ...

    agents = [Agent("boss", actions=[outsource]), Agent("helper", actions=[buy])]
    model = make_team_model(
        boss=[call("outsource"), "Done"], helper=[call("buy"), "Done"], options={"price": PRICE}
    )
    async with engine(agents, model, accounts=make_shop(10)) as delta:
        sent = [await delta.submit("Go", agent="boss", key=key, account="shop") for key in "ab"]
        await gate.wait_for_arrivals(2)
        gate.open_gate()
        await asyncio.gather(*map(delta.wait, sent))
        helpers = [(await delta.inspect(each.task_id)).children[0] for each in sent]
    assert sorted(helper.status for helper in helpers) == ["completed", "failed"]
    assert await check_store(store) == []


async def test_a_subtask_is_funded_by_the_account_of_its_root(engine, store):
    model = make_team_model(boss=[make_delegate_call("clerk"), "Done"], clerk=["Done"])
    accounts = [Account("shop", Budget(tokens=50_000))]
    async with engine([Agent("boss"), Agent("clerk")], model, accounts=accounts) as delta:
        result = await delta.send("Go", agent="boss", account="shop")
        assert (await delta.get_account("shop")).spent.tokens == result.spent.tokens
    assert await check_store(store) == []


async def test_the_output_cap_shrinks_to_what_the_account_has_left(engine):
    model = ScriptedModel(["Done"])
    accounts = [Account("shop", Budget(tokens=900))]
    async with engine(make_clerk(), model, accounts=accounts) as delta:
        assert (await delta.send("Go", account="shop")).status == "completed"
    assert 256 <= model.requests[0].max_output_tokens < 900


async def test_reserve_raises_when_the_account_cannot_fund_it(engine, store):
    @action
    async def rent(ctx: Context) -> str:
        await ctx.reserve(Cost(money=make_usd(4)))
        with pytest.raises(BudgetError, match="account 'shop'"):
            await ctx.reserve(Cost(money=make_usd(2)))
        return "rented"

    model = make_team_model(clerk=[call("rent"), "Done"], options={"price": PRICE})
    async with engine([Agent("clerk", actions=[rent])], model, accounts=make_shop(5)) as delta:
        assert (await delta.send("Go", account="shop")).status == "completed"
        assert (await delta.get_account("shop")).spent.money == make_usd(4)
    assert await check_store(store) == []


async def test_reserve_waits_for_funds_that_another_task_holds(engine):
    gate = Gate()

    @action
    async def rent(ctx: Context) -> None:
        gate.goals.append("started")
        await ctx.reserve(Cost(money=make_usd(4)))
        await gate.wait_until_open("reserved")
        ctx.report(Cost(money=make_usd(1)))

    model = make_team_model(clerk=[call("rent"), "Done"], options={"price": PRICE})
    async with engine([Agent("clerk", actions=[rent])], model, accounts=make_shop(5)) as delta:
        sent = [await delta.submit("Go", key=key, account="shop") for key in "ab"]
        await gate.wait_for_arrivals(3)
        gate.open_gate()
        await asyncio.gather(*map(delta.wait, sent))
        assert (await delta.get_account("shop")).spent.money == make_usd(2)


@pytest.mark.parametrize("store", ["postgres"], indirect=True)
@pytest.mark.parametrize(("limit", "code"), [(12, None), (11, "budget_exhausted")])
async def test_an_open_transaction_neither_locks_a_parent_nor_overspends_it(
    engine, store, monkeypatch, limit, code
):
    gate, is_stalled, may_commit = Gate(), threading.Event(), threading.Event()
    flush_changes = AccountSession.flush_changes

    def stall_after_first_hold(session):
        task_ids = flush_changes(session)
        increments = session._tx._increments.increments
        if any(each.value.held.money for each in increments) and not is_stalled.is_set():
            is_stalled.set()
            may_commit.wait()
        return task_ids

    monkeypatch.setattr(AccountSession, "flush_changes", stall_after_first_hold)
    gate.open_gate()
    accounts = [*make_shop(limit), Account("customer:*", Budget(money=make_usd(9)), parent="shop")]
    first, second = (engine(*make_buyer(gate, large=6), accounts=accounts) for _ in range(2))
    async with first, second:
        try:
            stalled = await first.submit("large", key="a", account="customer:a")
            await wait_until(is_stalled.is_set)
            assert (await second.send("large", key="b", account="customer:b")).code is None
        finally:
            may_commit.set()
        assert (await first.wait(stalled)).code == code
    assert await check_store(store) == []


async def test_a_task_fails_when_a_call_reports_another_currency(engine):
    @action
    async def rent(ctx: Context) -> None:
        ctx.report(Cost(money=Money(1, "EUR")))

    model = make_team_model(clerk=[call("rent"), "Done"], options={"price": PRICE})
    async with engine([Agent("clerk", actions=[rent])], model, accounts=make_shop(5)) as delta:
        assert (await delta.send("Go", account="shop")).code == "currency_mismatch"
        assert (await delta.get_account("shop")).remaining.money == make_usd(5)


async def test_a_parent_is_spent_exactly_and_notifies_once_across_engines(engine, store):
    gate = Gate()
    gate.open_gate()
    accounts = [
        *make_shop(25, period=None, thresholds=[50, 80]),
        Account("customer:*", Budget(money=make_usd(100)), parent="shop"),
    ]
    first, second = (engine(*make_buyer(gate, small=1), accounts=accounts) for _ in range(2))
    async with first, second:
        await asyncio.gather(
            *(
                (first, second)[index % 2].send(
                    "small", key=f"k{index}", account=f"customer:{index}"
                )
                for index in range(60)
            )
        )
        state = await first.get_account("shop")
        events = [event async for event in first.events(after=0, follow=False)]
    assert (len(gate.goals), state.spent.money, state.held.money) == (25, make_usd(25), make_usd(0))
    percents = [event.data["percent"] for event in events if event.kind == "account_threshold"]
    assert sorted(percents) == [50, 80]
    assert await check_store(store) == []
