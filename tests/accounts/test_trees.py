"""Families, parents, periods, thresholds and run-time changes, on both stores."""

from datetime import UTC, datetime, timedelta

import pytest
from support.single_agent import make_clerk, make_usd
from support.team import SteppedClock, make_team_model

from delta_agents import (
    Account,
    Budget,
    ConfigurationError,
    ConflictError,
    InvalidArgumentError,
    Money,
    NotFoundError,
)
from delta_agents.audit import check_store
from delta_agents.models import Reply, Usage

COMPANY = Account("company", Budget(tokens=100_000), "month")
CUSTOMERS = Account("customer:*", Budget(tokens=1100), None, parent="company", thresholds=[80])


@pytest.fixture
def reseller(engine):
    """Each goal spends 900 tokens, so a customer can afford one."""

    def create_engine(accounts=(COMPANY, CUSTOMERS), **options):
        model = make_team_model(clerk=[Reply("Done", usage=Usage(50, 850))])
        return engine(make_clerk(), model, accounts=accounts, **options)

    return create_engine


async def send_goal(delta, account="customer:42"):
    result = await delta.send("Go", account=account)
    return result.code or result.status


async def list_thresholds(delta):
    events = delta.events(after=0, follow=False)
    return [event.data async for event in events if event.kind == "account_threshold"]


@pytest.mark.parametrize("name", ["customer:42", "customer:a/b %_'\x01 é😀", "customer:x*"])
async def test_a_member_is_created_on_first_use_and_counts_in_its_parent(reseller, store, name):
    async with reseller() as delta:
        assert [await send_goal(delta, name) for _ in range(2)] == ["completed", "budget_exhausted"]
        assert await send_goal(delta, "customer:other") == "completed"
        spent = {state.name: state.spent.tokens for state in await delta.accounts()}
        assert [each.name for each in await delta.accounts(include_members=False)] == ["company"]
    assert spent == {"company": 1800, name: 900, "customer:other": 900}
    assert await check_store(store) == []


async def test_an_exhausted_ancestor_fails_the_goal_without_showing_its_totals(reseller):
    async with reseller([Account("company", Budget(tokens=1000)), CUSTOMERS]) as delta:
        await send_goal(delta)
        result = await delta.send("Go", account="customer:43")
    assert result.code == "budget_exhausted"
    assert "'company'" in result.reason
    assert "900" not in result.reason


async def test_the_family_with_the_longest_prefix_applies(reseller):
    premium = Account("customer:premium:*", Budget(tokens=5000))
    async with reseller([COMPANY, CUSTOMERS, premium]) as delta:
        assert (await delta.get_account("customer:premium:1")).family == premium.name
        with pytest.raises(InvalidArgumentError, match="name a member"):
            await send_goal(delta, "customer:*")
        with pytest.raises(NotFoundError, match="no account named 'client:1'"):
            await send_goal(delta, "client:1")


async def test_a_top_up_adds_credit_once_and_rearms_the_threshold(reseller):
    async with reseller() as delta:
        await send_goal(delta)
        for _ in range(2):
            state = await delta.top_up_account(
                "customer:42", Budget(tokens=1000), by="ann", idempotency_key="payment-1"
            )
        assert (state.period, state.budget.tokens, state.remaining.tokens) == (None, 2100, 1200)
        with pytest.raises(ConflictError, match="another amount"):
            await delta.top_up_account("customer:42", Budget(tokens=5), idempotency_key="payment-1")
        with pytest.raises(InvalidArgumentError, match="no limit on money"):
            await delta.top_up_account("customer:42", Budget(money=make_usd(1)))
        assert await send_goal(delta) == "completed"
        assert await list_thresholds(delta) == [{"account": "customer:42", "percent": 80}] * 2


async def test_a_threshold_fires_once_and_a_top_up_lasts_for_one_period(reseller):
    clock = SteppedClock()
    async with reseller([Account("shop", Budget(tokens=5000), thresholds=[10])], clock=clock) as d:
        await d.top_up_account("shop", Budget(tokens=1000))
        for _ in range(2):
            await send_goal(d, "shop")
        clock.advance_time(86_400_000)
        await send_goal(d, "shop")
        first, second = await list_thresholds(d)
        assert first["period"] < second["period"]
        assert (await d.get_account("shop")).budget.tokens == 5000


async def test_a_limit_set_at_run_time_survives_a_restart_until_it_is_reset(reseller):
    async with reseller() as delta:
        await delta.set_account_limit("company", Budget(tokens=200_000), by="ann")
        await delta.set_account_limit("customer:*", Budget(tokens=7000))
        await delta.set_account_limit("customer:42", Budget(tokens=9000))
    async with reseller() as delta:
        names = ("company", "customer:1", "customer:42")
        limits = [(await delta.get_account(name)).budget.tokens for name in names]
        assert limits == [200_000, 7000, 9000]
        assert (await delta.set_account_limit("company", None, by="bo")).budget == COMPANY.budget
        changes = await delta.account_changes("company")
    assert [(each.kind, each.budget, each.changed_by) for each in changes] == [
        ("limit_changed", Budget(tokens=200_000), "ann"),
        ("limit_changed", None, "bo"),
    ]


async def test_closing_a_parent_refuses_new_goals_and_fails_queued_ones(reseller):
    async with reseller(work=False) as client:
        sent = await client.submit("Go", account="customer:42")
        assert (await client.close_account("company", by="ann")).closed_at
        with pytest.raises(ConflictError, match="'company' is closed"):
            await send_goal(client)
    async with reseller() as delta:
        assert (await delta.wait(sent)).code == "account_closed"
        await delta.reopen_account("company")
        assert (await delta.wait(await delta.retry(sent.task_id))).status == "completed"


async def test_create_account_is_idempotent_and_checks_the_tree(reseller):
    project = Account("project", Budget(money=make_usd(5)), None, parent="customer:7")
    async with reseller() as delta:
        for _ in range(2):
            await delta.create_account(project, by="ann")
        assert [each.kind for each in await delta.account_changes("project")] == ["created"]
        assert [each.name for each in await delta.accounts(parent="company")] == ["customer:7"]
        with pytest.raises(ConflictError, match="already exists"):
            await delta.create_account(Account("project", Budget(tokens=1)))
        for parent, cause in (("absent", "does not exist"), ("project", "EUR and USD")):
            with pytest.raises(InvalidArgumentError, match=cause):
                await delta.create_account(
                    Account("other", Budget(money=Money(1, "EUR")), parent=parent)
                )
        with pytest.raises(NotFoundError):
            await delta.get_account("other")


@pytest.mark.parametrize(
    ("parents", "cause"),
    [
        ({"a": "b", "b": "a"}, "cycle"),
        ({"a": "b"}, "does not exist"),
        ({"a": "b:*", "b:*": None}, "cannot be a parent"),
        ({str(index): str(index - 1) if index else None for index in range(9)}, "8 levels"),
    ],
)
async def test_open_raises_when_the_tree_is_invalid(reseller, parents, cause):
    accounts = [Account(name, Budget(tokens=1), parent=each) for name, each in parents.items()]
    with pytest.raises(ConfigurationError, match=cause):
        await reseller(accounts).open()


@pytest.mark.parametrize(
    "terms", [{"time_zone": "Mars/Base"}, {"thresholds": [0.8]}, {"period": "year"}, {"parent": ""}]
)
def test_account_raises_when_a_term_is_invalid(terms):
    with pytest.raises(ConfigurationError):
        Account("shop", Budget(tokens=1), **terms)


async def test_periods_start_in_the_time_zone_of_the_account(reseller):
    clock = SteppedClock()
    clock.advance_time(
        round(datetime(2031, 8, 31, 16, tzinfo=UTC).timestamp() * 1000) - clock.now()
    )
    accounts = [
        Account(f"{zone} {period}", Budget(tokens=1), period, time_zone=zone)
        for zone in ("Asia/Tokyo", "UTC")
        for period in ("day", "month", "week")
    ]
    async with reseller(accounts, clock=clock) as delta:
        first = await delta.accounts(limit=3)
        second = await delta.accounts(limit=3, after=first.next)
    assert [state.period for state in first] == ["2031-09-01", "2031-09", "2031-W36"]
    assert [state.period for state in second] == ["2031-08-31", "2031-08", "2031-W35"]
    assert second.next is None


async def test_erasing_an_account_keeps_the_totals_of_its_parent(reseller, store):
    async with reseller() as delta:
        await send_goal(delta)
        await delta.create_account(Account("project", Budget(tokens=1), parent="customer:42"))
        await delta.prune(timedelta(0))
        assert (await delta.erase(account="customer:42")).accounts == 2
        assert [(each.name, each.spent.tokens) for each in await delta.accounts()] == [
            ("company", 900)
        ]
        assert [(each.name, each.tokens) for each in await delta.spend("account")] == [
            ("company", 900)
        ]
    assert await check_store(store) == []
