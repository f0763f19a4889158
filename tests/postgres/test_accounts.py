"""Accounts and spend reports, on both stores."""

from datetime import UTC, date, datetime

import pytest
from support.single_agent import make_clerk, make_usd
from support.team import Gate, SteppedClock, make_delegate_call, make_team, make_team_model

from delta_agents import (
    Account,
    Agent,
    Budget,
    Context,
    Cost,
    DeltaError,
    Money,
    NotFoundError,
    Price,
    action,
)
from delta_agents.audit import check_store
from delta_agents.models import Reply, Usage
from delta_agents.testing import ScriptedModel, call

PRICE = Price(input=10, output=10)
ANSWER = Reply("Done", usage=Usage(60, 40))
"""100 tokens, or $0.001."""


def clock_at(*moment):
    clock = SteppedClock()
    move(clock, *moment)
    return clock


def move(clock, *moment):
    clock.advance_time(round(datetime(*moment, tzinfo=UTC).timestamp() * 1000) - clock.now())


def spend_of(lines):
    return {line.name: (line.tokens, line.model_calls, line.money) for line in lines}


@pytest.mark.parametrize(
    ("period", "next_day", "next_month"),
    [("day", "completed", "completed"), ("month", "failed", "completed")],
)
async def test_an_account_is_full_again_in_its_next_period(engine, period, next_day, next_month):
    clock, statuses = clock_at(2031, 1, 30, 12), []
    accounts = [Account("shop", Budget(tokens=1100), period)]
    model = make_team_model(clerk=[Reply("Done", usage=Usage(60, 900))])
    async with engine(make_clerk(), model, accounts=accounts, clock=clock) as delta:
        for moment in ((1, 30, 12), (1, 30, 23), (1, 31, 0), (2, 1, 0)):
            move(clock, 2031, *moment)
            result = await delta.send("Go", account="shop", budget=Budget(tokens=2000))
            statuses.append(result.status)
            if result.status == "failed":
                assert (result.code, result.spent.tokens) == ("budget_exhausted", 0)
                assert "'shop'" in result.reason
    assert statuses == ["completed", "failed", next_day, next_month]


async def test_a_call_counts_in_the_day_in_which_it_was_held(engine, store):
    clock, gate = clock_at(2031, 1, 30, 23), Gate(ANSWER)
    terms = {"account": "shop", "budget": Budget(tokens=2000, duration_ms=10**9)}
    accounts = [Account("shop", Budget(tokens=2000))]
    async with engine(make_clerk(), ScriptedModel(gate), accounts=accounts, clock=clock) as delta:
        first, queued = [await delta.submit(goal, **terms) for goal in ("first", "queued")]
        await gate.wait_for_arrivals()
        [account] = await delta.accounts()
        assert account.period == "2031-01-30"
        assert 0 < account.held.tokens <= 2000

        move(clock, 2031, 1, 31, 1)
        gate.open_gate("first")
        assert (await delta.wait(first)).status == "completed"
        await gate.wait_for_arrivals(2)
        [account] = await delta.accounts()
        assert (account.period, account.spent.tokens) == ("2031-01-31", 0)
        gate.open_gate()
        assert (await delta.wait(queued)).status == "completed"
        [account] = await delta.accounts()
        assert (account.spent.tokens, account.held.tokens) == (100, 0)
    assert await check_store(store) == []


async def test_an_aborted_tree_costs_its_account_what_it_spent_and_holds_nothing(engine, store):
    gate = Gate()
    model = make_team_model(
        boss=[make_delegate_call("clerk")], clerk=[gate], options={"price": PRICE}
    )
    accounts = [Account("shop", Budget(money=make_usd(5)))]
    async with engine(make_team("boss", "clerk"), model, accounts=accounts) as delta:
        sent = await delta.submit(
            "Go", agent="boss", account="shop", budget=Budget(money=make_usd(1))
        )
        await gate.wait_for_arrivals()
        spent = (await delta.abort(sent)).spent.money
        [account] = await delta.accounts()
        assert (account.spent.money, account.held.money) == (spent, make_usd(0))
        assert account.remaining.money == make_usd(5 - spent.value)
        assert [(line.name, line.money) for line in await delta.spend("account")] == [
            ("shop", (spent,))
        ]
    assert await check_store(store) == []


async def test_an_unknown_account_or_another_currency_is_refused_before_any_spend(engine):
    model = ScriptedModel([], price=PRICE)
    async with engine(
        make_clerk(), model, accounts=[Account("shop", Budget(money=Money(5, "EUR")))]
    ) as delta:
        with pytest.raises(NotFoundError, match="did you mean 'shop'"):
            await delta.send("Go", account="shoop")
        with pytest.raises(DeltaError, match="EUR"):
            await delta.send("Go", account="shop", budget=Budget(money=make_usd(1)))
        assert (await delta.tasks(), model.request_count) == ([], 0)


async def test_spend_is_grouped_five_ways_and_counts_tasks_that_still_run(engine):
    @action
    async def post(ctx: Context) -> None:
        ctx.report(Cost(money=make_usd("0.25")))

    clock, gate = clock_at(2031, 1, 30, 12), Gate(ANSWER)
    posting = Reply("", [call("post")], Usage(60, 40))
    large = make_team_model(clerk=[posting, gate], options={"name": "large", "price": PRICE})
    small = make_team_model(greeter=[ANSWER], options={"name": "small", "price": PRICE})
    agents = [Agent("clerk", actions=[post], model=large), Agent("greeter", model=small)]
    accounts = [Account("shop", Budget(tokens=100_000))]
    async with engine(agents, accounts=accounts, clock=clock) as delta:
        await delta.send("Hi", agent="greeter", key="ann")
        await delta.send("Hi", agent="greeter")
        move(clock, 2031, 1, 31, 12)
        await delta.submit("Post it", agent="clerk", key="ann", account="shop")
        await gate.wait_for_arrivals()

        greetings, posted = (200, 2, (make_usd("0.002"),)), (100, 1, (make_usd("0.251"),))
        one_call = (100, 1, (make_usd("0.001"),))
        assert spend_of(await delta.spend("agent")) == {"greeter": greetings, "clerk": posted}
        assert spend_of(await delta.spend("account")) == {None: greetings, "shop": posted}
        assert spend_of(await delta.spend("day")) == {"2031-01-30": greetings, "2031-01-31": posted}
        assert spend_of(await delta.spend("key")) == {
            None: one_call,
            "ann": (200, 2, (make_usd("0.252"),)),
        }
        assert spend_of(await delta.spend("model")) == {
            None: (0, 0, (make_usd("0.25"),)),
            "large": one_call,
            "small": greetings,
        }
        assert spend_of(await delta.spend(since=date(2031, 1, 31))) == {"clerk": posted}
        assert spend_of(await delta.spend(key="ann", until=date(2031, 1, 30))) == {
            "greeter": one_call
        }
