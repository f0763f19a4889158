"""Signals, answers and start times through the HTTP API, the console and MCP."""

import pytest
from mcp import Client
from server import shop
from support.waiting_app import create_app

from delta_agents.mcp import as_server


@pytest.fixture
async def site(monkeypatch):
    monkeypatch.setattr(shop, "create_shop", lambda store, **_: create_app(store))
    async with shop.serving() as site:
        yield site


async def post_and_wait(site, path, **body):
    response = await site.admin.post(f"/v1/tasks{path}?wait_ms=60000", json=body)
    assert response.status_code == 200, response.text
    return response.json()


async def test_signal_over_http_is_validated_and_continues_the_workflow(site):
    order = await post_and_wait(site, "", workflow="order")
    browser, path = await site.signed_in(), f"/{order['task_id']}/signals"
    for page in (f"/tasks/{order['task_id']}", "/roster"):
        assert (
            f'Until <time datetime="{order["waiting_until"][:19]}' in (await browser.get(page)).text
        )
    refused = await site.admin.post(f"/v1/tasks{path}", json={"name": "paid", "payload": "five"})
    assert shop.get_problem(refused) == (422, "invalid_argument")
    assert (await post_and_wait(site, path, name="paid", payload=5))["output"] == 5


async def test_answer_over_http_continues_the_task(site):
    asked = await post_and_wait(site, "", goal="Help")
    [question] = asked["questions"]
    path = f"/{asked['task_id']}/answer"
    answered = await post_and_wait(site, path, text="blue", question_id=question["id"])
    assert answered["output"] == "Got blue"


async def test_console_shows_the_question_as_text_and_takes_the_answer(site):
    result, browser = await site.delta.send("Help"), await site.signed_in()
    assert "Which &lt;b&gt;?" in (await browser.get(f"/tasks/{result.task_id}")).text
    form = {"text": "blue", "question_id": result.questions[0].id}
    assert (await browser.post(f"/tasks/{result.task_id}/answer", data=form)).is_success
    assert (await site.delta.wait(result)).output == "Got blue"


async def test_goal_with_start_at_is_waiting_over_http(site):
    goal = await post_and_wait(site, "", goal="Help", start_at="2100-01-31T10:00+01:00")
    sender = await site.as_role("sender")
    state = (await sender.get(f"/v1/tasks/{goal['task_id']}")).json()
    assert (state["status"], state["waiting_until"]) == ("waiting", "2100-01-31T09:00:00Z")
    assert "2100-01-31" in (await (await site.signed_in()).get("/mail?agent=clerk")).text


async def test_mcp_client_answers_the_question_of_its_goal():
    async with create_app(":memory:") as delta, Client(as_server(delta)) as client:
        asked = (await client.call_tool("send", {"goal": "Help"})).structured_content
        answer = {"id": asked["id"], "question_id": asked["questions"][0]["id"], "text": "blue"}
        assert (await client.call_tool("answer", answer)).structured_content["output"] == "Got blue"
