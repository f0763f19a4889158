"""Conversations and money budgets, over HTTP and in the console."""

from server.shop import ADMIN, client, get_problem, hosting
from support import airline

from delta_agents import Agent, Budget, Delta, Money, Price
from delta_agents.server import create_app
from delta_agents.testing import ScriptedModel

PATH = "/v1/agents/billing/history"
MESSAGES = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]


async def test_a_bound_token_reads_and_clears_only_its_own_conversation(site):
    for key in ("a", "b"):
        await site.admin.put(PATH, params={"key": key}, json={"messages": MESSAGES})
    sender = await site.as_role("sender", key="a")
    assert (await sender.get(PATH)).json() == {"messages": MESSAGES}
    assert get_problem(await sender.delete(PATH, params={"key": "b"})) == (403, "forbidden")
    assert (await sender.delete(PATH)).status_code == 204
    assert (await sender.get(PATH)).json() == {"messages": []}
    assert (await site.admin.get(PATH, params={"key": "b"})).json() == {"messages": MESSAGES}


async def test_a_missing_key_or_a_malformed_message_is_rejected(site):
    assert get_problem(await site.admin.get(PATH)) == (422, "invalid_argument")
    response = await site.admin.put(PATH, params={"key": "a"}, json={"messages": [{}]})
    assert get_problem(response) == (422, "invalid_argument")


async def test_only_the_operators_money_ceiling_lifts_a_senders_token_limit(site):
    async def get_token_limit(**limits):
        sender = await site.as_role("sender", **limits)
        goal = {
            "goal": "Hi",
            "agent": "triage",
            "budget": {"money": {"value": 1, "currency": "USD"}},
        }
        response = await sender.post("/v1/tasks?wait_ms=60000", json=goal)
        return (await site.delta.inspect(response.json()["task_id"])).budget.tokens

    assert await get_token_limit() == 10_000
    assert await get_token_limit(max_budget=Budget(tokens=50_000)) == 10_000
    assert await get_token_limit(max_budget=Budget(money=Money(2, "USD"))) is None


async def test_the_console_shows_a_money_budget_compaction_and_estimates():
    model = ScriptedModel(["Noted."], price=Price(input=1, output=1))
    delta = Delta([Agent("clerk", history=True)], model, ":memory:")
    async with hosting(create_app(delta, token=ADMIN)) as address, client(address, ADMIN) as admin:
        turn = [{"role": "user", "content": "the order is late " * 50}, MESSAGES[1]]
        await delta.set_history("clerk", turn * 60, key="a")
        result = await delta.send("Hello", key="a", budget=Budget(money=Money("0.006", "USD")))
        page = (await admin.get(f"/tasks/{result.raise_for_status().task_id}")).text
        assert "of 0.006 USD" in (await admin.get("/")).text
    assert "Context shortened" in page and "Input size estimated" in page
    assert f"Tokens {result.spent.tokens:,}" in page


async def test_handoff_state_and_deferred_approval_work_over_http():
    delta, path = airline.create_app(":memory:"), "/v1/agents/desk/state?key=a"
    async with hosting(create_app(delta, token=ADMIN)) as address, client(address, ADMIN) as admin:

        async def send_goal():
            goal = {"goal": "Upgrade me", "agent": "desk", "key": "a"}
            task_id = (await admin.post("/v1/tasks", json=goal)).json()["task_id"]
            await delta.wait(task_id)
            return (await admin.get(f"/v1/tasks/{task_id}/result")).json()

        assert (await admin.put(path, json={"state": {"cabin": 1}})).status_code == 422
        assert (await admin.put(path, json={"state": {"cabin": "premium"}})).status_code == 204
        turn = await send_goal()
        (approval,) = turn["pending_approvals"]
        for page in (
            "/",
            "/approvals",
            f"/tasks/{turn['task_id']}",
            f"/tasks/{approval['task_id']}",
        ):
            assert (await admin.get(page)).status_code == 200
        assert (await admin.post(f"/v1/approvals/{approval['id']}/approve", json={})).is_success
        assert (await delta.wait(approval["task_id"])).output == "Upgraded from premium."
        assert (turn["output"], (await send_goal())["output"]) == ("Asked.", "Upgraded.")
        expected = {"state": {"cabin": "business"}, "active_agent": "seats"}
        assert (await admin.get(path)).json() == expected
