"""Accounts that live engines declare differently, on both stores."""

import pytest
from support.running import start_python_process, wait_until
from support.single_agent import make_clerk, make_usd

from delta_agents import Account, Budget, ConfigurationError, Money
from delta_agents.audit import check_store
from delta_agents.governance.accounts import AccountTerms
from delta_agents.store.billing import accounts
from delta_agents.testing import ScriptedModel


def declare_account(period="day", **axes):
    return [Account("shop", Budget(**axes), period)]


async def get_ceiling(delta):
    return (await delta.accounts())[0].budget


@pytest.mark.parametrize("token_limits", [(100, 50_000), (50_000, 100)])
async def test_the_lowest_ceiling_holds_whichever_engine_opens_first(engine, token_limits):
    first, second = (
        engine(make_clerk(), ScriptedModel(["Done"]), accounts=declare_account(tokens=tokens))
        for tokens in token_limits
    )
    async with first, second:
        for delta in (first, second):
            result = await delta.send("Go", account="shop", budget=Budget(tokens=2000))
            assert result.code == "budget_exhausted"


async def test_each_axis_is_lowest_until_the_engine_that_declared_it_closes(engine):
    async with engine(accounts=declare_account(tokens=9000, money=make_usd(1))) as delta:
        async with engine(accounts=declare_account(tokens=1000)):
            assert await get_ceiling(delta) == Budget(tokens=1000, money=make_usd(1))
        assert await get_ceiling(delta) == Budget(tokens=9000, money=make_usd(1))


async def test_store_check_finds_a_ceiling_above_a_declared_one(engine, store, monkeypatch):
    monkeypatch.setattr("delta_agents.runtime.sweep.sweeper.TICK_SECONDS", 1000)
    async with engine(accounts=declare_account(tokens=1000)) as delta:
        assert await check_store(store) == []
        await delta._runtime.run_transaction(
            "",
            lambda change: accounts.define_account(
                change.tx, "shop", AccountTerms("day", Budget(tokens=9000))
            ),
        )
        [problem] = await check_store(store)
    assert (problem.check, problem.subject) == ("account", "shop")


async def test_a_ceiling_rises_after_the_engine_with_the_lower_one_is_killed(engine, store):
    script = """
        import sys, threading
        from delta_agents import Account, Budget, SyncDelta
        delta = SyncDelta([], store=sys.argv[1], accounts=[Account("shop", Budget(tokens=1000))])
        delta.open()
        print("open", flush=True)
        threading.Event().wait()
    """
    with start_python_process(script, store) as child:
        assert child.stdout.readline() == "open\n"
        async with engine(accounts=declare_account(tokens=9000)) as delta:

            async def has_risen():
                return (await get_ceiling(delta)).tokens == 9000

            assert not await has_risen()
            child.kill()
            await wait_until(has_risen)


@pytest.mark.parametrize(
    "other", [declare_account("month", money=make_usd(1)), declare_account(money=Money(1, "EUR"))]
)
async def test_open_raises_when_a_live_engine_has_another_period_or_currency(engine, other):
    async with engine(accounts=declare_account(money=make_usd(5))) as delta:
        with pytest.raises(ConfigurationError, match="Stop that engine first"):
            await engine(accounts=other).open()
        assert await get_ceiling(delta) == Budget(money=make_usd(5))
    async with engine(accounts=other) as delta:
        assert await get_ceiling(delta) == other[0].budget
