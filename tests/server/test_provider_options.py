"""Outage options and unconfirmed spend, over HTTP, in the console and on the command line."""

import asyncio

import httpx
import pytest

from delta_agents import Account, Agent, Budget, cli
from delta_agents.models import ModelError
from delta_agents.server import create_app
from delta_agents.testing import ScriptedModel

TOKEN = "an-example-token-for-tests"


def create_client(delta):
    transport = httpx.ASGITransport(create_app(delta, token=TOKEN))
    headers = {"Authorization": f"Bearer {TOKEN}"}
    return httpx.AsyncClient(transport=transport, base_url="http://localhost", headers=headers)


@pytest.mark.parametrize(
    ("path", "arguments", "expected_ms"),
    [
        ("/v1/tasks", {"json": {"goal": "Go"}}, 21_600_000),
        ("/v1/tasks?wait_ms=1", {"json": {"goal": "Go"}}, 60_000),
        ("/v1/tasks?wait_ms=1", {"json": {"goal": "Go", "interactive": False}}, 21_600_000),
        ("/v1/tasks", {"json": {"goal": "Go", "provider_wait_ms": 7000}}, 7000),
        ("/send", {"data": {"goal": "Go"}}, 60_000),
    ],
)
async def test_how_a_goal_is_sent_sets_its_wait_in_an_outage(engine, path, arguments, expected_ms):
    # A Retry-After is obeyed up to an hour, so only a background goal waits for this one.
    error = ModelError("down", fault="overloaded", billed=False, retry_after=3000)
    async with (
        engine([Agent("desk")], ScriptedModel([error])) as delta,
        create_client(delta) as client,
    ):
        assert (await client.post(path, **arguments)).status_code < 400
        while (task := (await delta.tasks())[0]).status == "running":
            await asyncio.sleep(0.02)
        state = await delta.inspect(task.id)
    if expected_ms > 3_000_000:
        assert round((state.waiting_until - state.created_at).total_seconds() / 3600) == 6
    else:
        assert f"provider_wait_ms ({expected_ms:,} ms)" in state.reason


@pytest.mark.parametrize(("prefix", "body_type"), [("/v1", "json"), ("", "data")])
async def test_unconfirmed_spend_shows_on_each_account_until_it_is_released(
    engine, store, capsys, prefix, body_type
):
    model = ScriptedModel([ModelError("the connection was dropped"), "Done"])
    budget = Budget(tokens=500_000)
    accounts = [Account("org", budget), Account("team", budget, parent="org")]
    async with (
        engine([Agent("desk")], model, accounts=accounts) as delta,
        create_client(delta) as client,
    ):
        result = await delta.send("Go", account="team")
        assert [each.unconfirmed for each in await delta.accounts()] == [result.unconfirmed] * 2
        await asyncio.to_thread(pytest.raises, SystemExit, cli.main, ["accounts", "--store", store])
        assert f"unconfirmed: {result.unconfirmed.tokens:,}" in capsys.readouterr().out
        assert 'id="release"' in (await client.get(f"/tasks/{result.id}")).text
        assert (await client.get("/spend")).status_code == 200
        path = f"{prefix}/tasks/{result.id}/release"
        assert (await client.post(path, **{body_type: {"reason": " "}})).status_code == 422
        assert (await client.post(path, **{body_type: {"reason": "Not billed"}})).is_success
        assert [each.unconfirmed for each in await delta.accounts()] == [None, None]
        assert 'id="release"' not in (await client.get(f"/tasks/{result.id}")).text
