"""The console with workers in other processes, and against a provider's own bill."""

import csv
import re
from contextlib import asynccontextmanager
from decimal import Decimal

from server.shop import ADMIN, client, hosting
from support.provider import Provider, Turn
from support.running import wait_until
from support.workers import Workers, encode_plan

from delta_agents import Agent, Delta, Money, Price
from delta_agents.server import create_app


@asynccontextmanager
async def open_console(delta):
    async with hosting(create_app(delta, token=ADMIN)) as address, client(address, ADMIN) as admin:
        yield admin


async def read_page(admin, path, **query):
    return (await admin.get(path, params=query)).raise_for_status().text


async def read_export(admin):
    text = await read_page(admin, "/spend.csv")
    return list(csv.DictReader(text.removeprefix("\ufeff").splitlines()))


async def test_the_console_operates_two_separate_workers_on_postgres(postgres_store, tmp_path):
    with Workers(postgres_store, tmp_path) as workers:
        _, clerk_worker = await workers.start_workers({"agents": ["boss"]}, {"agents": ["clerk"]})
        async with Delta([], store=postgres_store) as delta, open_console(delta) as admin:
            await admin.post("/mail", data={"to": "clerk", "payload": "Be kind", "key": "ann "})
            plan = encode_plan(clerk=[["refund", {"order": "A1"}]])
            sent = await admin.post("/send", data={"goal": plan, "agent": "clerk", "key": "ann"})
            task_path = sent.headers["hx-redirect"]
            await admin.post("/send", data={"goal": "{}", "agent": "boss", "key": "bob"})
            await wait_until(delta.approvals)
            await wait_until(lambda: delta.tasks(key="bob", status="completed"))
            await admin.post("/send", data={"goal": "{}", "agent": "clerk", "key": "ann"})
            assert "1 queued for 1 customer" in await read_page(admin, "/roster")
            outbox = await read_page(admin, "/mail", box="operator", key="ann")
            assert re.findall(r'class="status \w+">(\w+)', outbox) == ["queued", "read"]

            [approve_path] = re.findall(r'"(\S+/approve)"', await read_page(admin, "/approvals"))
            await admin.post(approve_path, data={"text:order": "A2"})

            async def have_all_completed():
                return len(await delta.tasks(status="completed")) == 3

            await wait_until(have_all_completed)
            assert workers.get_logged_calls("refund") == [("A2", clerk_worker.pid)]
            assert "Edited to" in await read_page(admin, task_path)
            assert "refunded" in await read_page(admin, "/conversations", key="ann")
            page, rows = await read_page(admin, "/spend"), await read_export(admin)
            assert [row["key"] for row in rows] == ["ann", "bob"]
            for row in rows:
                total = sum(task.spent.money.value for task in await delta.tasks(key=row["key"]))
                assert Decimal(row["USD"]) == total and str(Money(total, "USD")) in page


async def test_spend_equals_each_providers_own_bill_in_two_currencies(engine):
    rates = {"USD": ("0.37", "1.13"), "EUR": ("2.71", "8.09")}
    with (
        Provider(["One", Turn(status=429), "Two words"]) as dollar_provider,
        Provider(["Eins zwei drei", "Vier"]) as euro_provider,
        Provider(["Unpriced"]) as unpriced_provider,
    ):
        providers = {"USD": dollar_provider, "EUR": euro_provider}
        agents = [Agent("local", model=unpriced_provider.create_model(name="local"))]
        for currency, (input_rate, output_rate) in rates.items():
            price = Price(input=input_rate, output=output_rate, currency=currency)
            model = providers[currency].create_model(name=currency, price=price)
            agents.append(Agent(currency.lower(), model=model))
        async with engine(agents) as delta, open_console(delta) as admin:
            await delta.send("Hello", agent="local", key="ann")
            for key in ("ann", "bob"):
                for agent in ("usd", "eur"):
                    (await delta.send(f"Hello from {key}", agent=agent, key=key)).raise_for_status()
            page, rows = await read_page(admin, "/spend"), await read_export(admin)
    for currency, (input_rate, output_rate) in rates.items():
        bill = providers[currency].bill
        expected = (
            bill.input_tokens * Decimal(input_rate) + bill.output_tokens * Decimal(output_rate)
        ) / 1_000_000
        assert f"<span>Money</span><b>{Money(expected, currency)}</b>" in page
        assert sum(Decimal(row[currency]) for row in rows) == expected > 0
    assert f"Unpriced: {unpriced_provider.billed:,} tokens" in page
    assert "Unconfirmed" not in page
