"""The spend report: pages, filters, and its unconfirmed and unpriced parts."""

import asyncio
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta

import pytest
from support.provider import Provider, Turn
from support.running import wait_until
from support.single_agent import make_clerk

from delta_agents import Account, Budget, InvalidArgumentError, Price
from delta_agents.testing import ScriptedModel

PRICE = Price(input="1", output="5")


async def test_pages_cover_each_key_once_and_filters_apply(engine):
    model = ScriptedModel(lambda request: "Done", price=PRICE)
    accounts = [Account("shop", Budget(tokens=10**6))]
    async with engine(make_clerk(), model, accounts=accounts) as delta:
        results = {"": await delta.send("Go")}
        for key in ("é", "-b", "a c", "Z"):
            results[key] = await delta.send("Go", key=key, account="shop" if key < "a" else None)
        pages = [await delta.spend("key", limit=1)]
        while pages[-1].next:
            pages.append(await delta.spend("key", limit=2, after=pages[-1].next))
        assert [[line.name for line in page] for page in pages] == [
            [None],
            ["-b", "Z"],
            ["a c", "é"],
        ]
        for line in (line for page in pages for line in page):
            assert line.money == (results[line.name or ""].spent.money,)
        assert [line.name for line in await delta.spend("key", account="shop")] == ["-b", "Z"]
        [month] = await delta.spend("month", key="Z", account="shop")
        today = datetime.now(UTC).date()
        assert (month.name, month.tokens) == (f"{today:%Y-%m}", results["Z"].spent.tokens)
        assert await delta.spend("key", since=today + timedelta(2)) == []
        reversed_range = {"since": today, "until": date(2020, 1, 1)}
        for arguments in ({"after": "zz"}, {"after": "00"}, {"limit": 0}, reversed_range):
            with pytest.raises(InvalidArgumentError):
                await delta.spend("key", **arguments)


@pytest.mark.parametrize("fault", [Turn("x", drop=True), Turn("x", usage=False)])
async def test_a_request_with_no_reported_usage_is_counted_as_unconfirmed(engine, fault):
    with Provider(["Confirmed", fault, "Done"]) as provider:
        async with engine(make_clerk(), provider.create_model(price=PRICE)) as delta:
            await delta.send("Go", key="a")
            turn = (await delta.inspect((await delta.send("Go", key="a")).task_id)).turns[0]
            for by in ("key", "month"):
                [line] = await delta.spend(by)
                assert line.tokens > line.unconfirmed_tokens == turn.held.tokens
                assert (line.unconfirmed_money, line.unpriced_tokens) == ((turn.held.money,), 0)


async def test_a_late_reply_replaces_the_unconfirmed_charge(engine):
    started, released = asyncio.Event(), asyncio.Event()

    class UncancellableModel(ScriptedModel):
        async def request(self, request):
            started.set()
            while not released.is_set():
                with suppress(asyncio.CancelledError):
                    await released.wait()
            return await super().request(request)

    async with engine(make_clerk(), UncancellableModel(["Done"], price=PRICE)) as delta:
        result = await delta.submit("Go")
        await started.wait()
        await delta.abort(result)
        [charged] = await delta.spend()
        released.set()

        async def get_corrected_lines():
            return [line for line in await delta.spend() if line.tokens < charged.tokens]

        [corrected] = await wait_until(get_corrected_lines)
    assert charged.unconfirmed_money == charged.money
    assert (corrected.unconfirmed_tokens, corrected.unconfirmed_money) == (0, ())


async def test_tokens_of_a_model_with_no_price_are_counted_as_unpriced(engine):
    async with engine(make_clerk(), ScriptedModel(["Done"], price=None)) as delta:
        result = await delta.send("Go")
        [line] = await delta.spend()
    assert line.unpriced_tokens == result.spent.tokens > 0
    assert (line.money, line.unconfirmed_tokens) == ((), 0)
