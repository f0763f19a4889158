"""The engine over HTTP, as a client uses it."""

import asyncio
import base64
from decimal import Decimal

import pytest
from prometheus_client.parser import text_string_to_metric_families
from server.shop import get_problem, iter_frames, serving
from support.running import wait_until

WAIT = {"wait_ms": 600_000}


async def post_goal(client, goal, agent="billing", **body):
    return await client.post("/v1/tasks", params=WAIT, json={"goal": goal, "agent": agent, **body})


async def get_result(client, task_id):
    return (await client.get(f"/v1/tasks/{task_id}/result", params=WAIT)).json()


async def get_items(client, path, **query):
    return (await client.get(path, params=query)).raise_for_status().json()["items"]


async def test_a_refund_is_sent_edited_approved_and_reported_on_each_store(store):
    async with serving(store) as site:
        sender = await site.as_role("sender", key="customer-7")
        approver = await site.as_role("approver", "desk")
        budget = {"tokens": 9000, "money": {"value": "0.50", "currency": "USD"}}
        blocked = (
            await post_goal(sender, "delegate refund ORD-42", "triage", budget=budget)
        ).json()
        [approval] = await get_items(approver, "/v1/approvals", task_id=blocked["task_id"])
        assert (blocked["status"], blocked["pending_approvals"]) == ("blocked", [approval])
        assert approval["arguments"] == {"order": "ORD-42", "amount": 120}

        path = f"/v1/approvals/{approval['id']}/approve"
        bad = await approver.post(path, json={"arguments": {"amount": "lots"}})
        assert get_problem(bad) == (422, "invalid_argument")
        decided = (await approver.post(path, json={"arguments": {"amount": "60.10"}})).json()
        assert (decided["state"], decided["decided_by"]) == ("approved", "desk")
        assert get_problem(await approver.post(path)) == (409, "conflict")

        async with sender.stream("GET", f"/v1/tasks/{blocked['task_id']}/events") as events:
            kinds = [kind async for _, kind, _ in iter_frames(events)]
        assert (kinds[0], kinds[-1]) == ("created", "completed")
        assert site.world.refunds == [("ORD-42", Decimal("60.10"))]
        task = (await sender.get(f"/v1/tasks/{blocked['task_id']}")).json()
        assert task["budget"]["money"] == {"value": "0.50", "currency": "USD"}
        assert task["children"][0]["executions"][0]["verdict"] == "approved"
        spend = await get_items(sender, "/v1/spend", by="agent")
        assert sum(line["tokens"] for line in spend) == task["spent"]["tokens"] > 0

        browser = await site.signed_in()
        for page in ("/", f"/tasks/{task['id']}", "/roster", "/mail", "/spend", "/tokens"):
            assert (await browser.get(page)).status_code == 200
        assert (await site.admin.delete("/v1/tokens/desk")).json()["revoked_at"]
        assert get_problem(await approver.get("/v1/tasks")) == (401, "unauthorized")


async def test_a_goal_is_accepted_at_once_and_its_location_gives_the_result(site):
    first = await site.admin.post("/v1/tasks", json={"goal": "hold", "agent": "billing"})
    second = await site.admin.post("/v1/tasks", json={"goal": "Hello", "agent": "billing"})
    assert (first.status_code, first.json()["status"]) == (202, "running")
    assert (second.status_code, second.json()["status"]) == (202, "queued")
    assert (await site.admin.get(second.headers["location"])).json()["status"] == "queued"
    busy = await post_goal(site.admin, "Hello", if_busy="reject")
    assert get_problem(busy) == (409, "agent_busy")
    site.world.released.set()
    done = await site.admin.get(second.headers["location"], params=WAIT)
    assert done.json()["output"] == "Hello"


async def test_an_idempotency_key_makes_many_requests_one_task(site):
    def post(goal):
        body, once = {"goal": goal, "agent": "triage"}, {"Idempotency-Key": "order-1"}
        return site.admin.post("/v1/tasks", params=WAIT, json=body, headers=once)

    answers = await asyncio.gather(*(post("Hello") for _ in range(5)))
    [task] = await site.delta.tasks()
    assert {(each.status_code, each.json()["task_id"]) for each in answers} == {(200, task.id)}
    assert get_problem(await post("Goodbye")) == (409, "conflict")


async def test_pages_hold_each_task_once_while_more_arrive(site):
    made = [(await site.send(f"Hello {n}")).task_id for n in range(5)]
    found, after = [], {}
    while after is not None:
        page = (await site.admin.get("/v1/tasks", params={"limit": 2, **after})).json()
        found += [task["id"] for task in page["items"]]
        after = page["next"] and {"after": page["next"]}
        await site.send("Late")
    assert found == made[::-1]


async def test_tasks_are_filtered(site):
    root = await site.send("delegate Hello", "triage", key="a")
    blocked = await site.send("refund ORD-1", key="b")

    async def ids(**query):
        return [task["id"] for task in await get_items(site.admin, "/v1/tasks", **query)]

    assert await ids(status="blocked") == await ids(key="b") == [blocked.task_id]
    assert await ids(agent="triage") == await ids(key="a", roots_only=True) == [root.task_id]
    assert len(await ids()) == 3


async def test_a_task_is_paused_resumed_and_aborted(site):
    task_id = await site.holding()
    operator = await site.as_role("approver", "desk")
    for verb, status in ("pause", "paused"), ("resume", "running"), ("abort", "aborted"):
        assert (await operator.post(f"/v1/tasks/{task_id}/{verb}")).json()["status"] == status
    assert (await get_result(operator, task_id))["reason"] == "Aborted by desk."
    assert get_problem(await operator.post(f"/v1/tasks/{task_id}/pause")) == (409, "conflict")


async def test_a_failed_task_is_retried_with_more_budget(site):
    failed = (await post_goal(site.admin, "Hello", budget={"tokens": 1})).json()
    assert (failed["status"], failed["code"]) == ("failed", "budget_exhausted")
    path = f"/v1/tasks/{failed['task_id']}/retry"
    again = await site.admin.post(path, params=WAIT, json={"budget": {"tokens": 9000}})
    assert again.json()["output"] == "Hello"


async def test_a_workflow_is_run_on_checked_input_and_shown_in_the_console(site):
    bad = await post_goal(site.admin, "", workflow="file_claim", input={"txet": "Dented"})
    assert get_problem(bad) == (422, "invalid_argument")
    done = (await post_goal(site.admin, "", workflow="file_claim", input={"text": "Dented"})).json()
    assert [each.text for each in await site.delta.memories("billing")] == ["Dented"]
    assert "Phase started" in (await site.admin.get(f"/tasks/{done['task_id']}")).text
    assert "<option>file_claim</option>" in (await site.admin.get("/send")).text


async def test_a_rejection_reaches_the_model(site):
    blocked = await site.send("refund ORD-1")
    path = f"/v1/approvals/{blocked.pending_approvals[0].id}/reject"
    assert (await site.admin.post(path, json={"reason": "Too much"})).json()["state"] == "rejected"
    assert "Too much" in (await get_result(site.admin, blocked.task_id))["output"]
    assert site.world.refunds == []


async def test_an_unknown_outcome_is_resolved(site):
    blocked = await site.send("wire rent")
    [call] = await get_items(site.admin, "/v1/unresolved")
    path = f"/v1/unresolved/{call['id']}/resolve"
    assert get_problem(await site.admin.post(path, json={"happened": "no"}))[0] == 422
    settled = await site.admin.post(path, json={"happened": True, "result": "receipt 7"})
    assert settled.json()["resolved_by"] == "admin"
    assert "receipt 7" in (await get_result(site.admin, blocked.task_id))["output"]


async def test_mail_is_sent_unsent_and_shown_with_receipts(site):
    async def mail(payload):
        body = {"payload": payload, "to": "billing", "sender": "triage"}
        return (await site.admin.post("/v1/messages", json=body)).json()["id"]

    kept, slip = await mail({"order": 2**70}), await mail("Oops")
    await site.admin.post(f"/v1/messages/{slip}/unsend")
    await site.send("Hello")
    [read] = await get_items(site.admin, "/v1/agents/billing/inbox")
    assert read["payload"] == {"order": 2**70} and read["read_at"]
    sent = await get_items(site.admin, "/v1/agents/triage/outbox")
    assert [(each["id"], bool(each["unsent_at"])) for each in sent] == [(slip, True), (kept, False)]
    assert get_problem(await site.admin.post(f"/v1/messages/{kept}/unsend")) == (409, "conflict")


async def test_memories_are_searched_and_deleted(site):
    await site.send("note prefers espresso")
    await site.send("note lives upstairs")
    [memory] = await get_items(site.admin, "/v1/agents/billing/memories", query="espresso")
    assert (await site.admin.delete(f"/v1/memories/{memory['id']}")).status_code == 204
    assert [each.text for each in await site.delta.memories("billing")] == ["lives upstairs"]


async def test_pruning_removes_only_what_is_old_enough(site):
    await site.send("Hello")
    await site.send("Last")
    for older_than_ms in (10**15, 86_400_000):
        pruned = await site.admin.post("/v1/prune", json={"older_than_ms": older_than_ms})
        assert pruned.json()["trees"] == 0
    pruned = await site.admin.post("/v1/prune", json={"older_than_ms": 0})
    assert pruned.json()["trees"] == 2 - len(await site.delta.tasks()) > 0


async def test_health_and_metrics_say_what_waits_and_what_was_spent(site):
    blocked = await site.send("refund ORD-1", account="retail")
    viewer = await site.as_role("viewer")
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families((await viewer.get("/metrics")).text)
        for sample in family.samples
    }
    assert samples["delta_up",] == samples["delta_pending_approvals",] == 1
    assert samples["delta_tasks", "blocked"] == samples["delta_model_calls_total", "billing"] == 1
    assert samples["delta_spent_tokens", "billing"] == blocked.spent.tokens
    assert (
        samples["delta_account_remaining", "retail", "tokens"] == 1_000_000 - blocked.spent.tokens
    )
    health = (await viewer.get("/v1/health")).json()
    assert (health["ok"], health["store"], health["pending_approvals"]) == (True, "", 1)
    assert (await site.admin.get("/v1/health")).json()["store"] == ":memory:"


async def test_a_closed_engine_is_unavailable(site):
    await site.delta.close()
    for path in ("/healthz", "/v1/tasks"):
        response = await site.admin.get(path)
        assert (get_problem(response), response.headers["retry-after"]) == (
            (503, "unavailable"),
            "1",
        )


async def test_an_attachment_is_bytes_and_never_a_place_to_read(site, tmp_path):
    (secret := tmp_path / "secret.txt").write_text("classified")
    wrapped = base64.encodebytes(b"An invoice. " * 10).decode()
    sent = await post_goal(site.admin, "Read", attachments=[{"name": str(secret), "data": wrapped}])
    created = await anext(site.delta.events(sent.json()["task_id"], follow=False))
    assert created.data["attachments"][0]["size"] == 120
    url = f"{site.address}/healthz"
    for named in (str(secret), url, {"path": str(secret)}, {"url": url}, {"data": str(secret)}):
        assert get_problem(await post_goal(site.admin, "Read", attachments=[named]))[0] == 422


async def test_an_ambiguous_attachment_is_refused_until_its_encoding_is_given(site):
    file = {"name": "prices.csv", "data": base64.b64encode("Łódź,3".encode("cp1250")).decode()}
    for encoding, expected in ((None, "prices.csv"), ("utf-9", "utf-9")):
        refused = await post_goal(site.admin, "Read", attachments=[file | {"encoding": encoding}])
        assert refused.status_code == 422 and expected in refused.text
    sent = await post_goal(site.admin, "Read", attachments=[file | {"encoding": "cp1250"}])
    created = await anext(site.delta.events(sent.json()["task_id"], follow=False))
    assert created.data["attachments"][0]["size"] == len("Łódź,3".encode())


async def test_each_mistake_gets_a_problem_that_names_it(site):
    goal, as_json = {"goal": "Hello", "agent": "billing"}, {"Content-Type": "application/json"}
    for request, status, code, mention in [
        ({"json": goal | {"agent": "biling"}}, 404, "not_found", "did you mean 'billing'"),
        ({"json": goal | {"budgte": {}}}, 422, "invalid_argument", "budgte"),
        ({"json": goal | {"budget": {"tokens": -1}}}, 422, "invalid_argument", "budget.tokens"),
        ({"json": goal | {"budget": {"tokens": True}}}, 422, "invalid_argument", "budget.tokens"),
        ({"json": goal | {"goal": " "}}, 422, "invalid_argument", "empty"),
        ({"json": goal | {"key": "a\0"}}, 422, "invalid_argument", "NUL"),
        ({"json": goal | {"allow": ["steal"]}}, 422, "invalid_argument", "steal"),
        ({"content": "{", "headers": as_json}, 400, "invalid_json", "not JSON"),
        ({"content": '{"deps": NaN}', "headers": as_json}, 400, "invalid_json", "not JSON"),
        ({"content": b'"\xff"', "headers": as_json}, 400, "invalid_json", "not JSON"),
        ({"data": goal}, 415, "not_json", "Content-Type: application/json"),
    ]:
        response = await site.admin.post("/v1/tasks", **request)
        assert get_problem(response) == (status, code), request
        assert mention in response.json()["detail"]
    assert await site.delta.tasks() == []
    assert get_problem(await site.admin.get("/v1/nothing")) == (404, "not_found")
    assert get_problem(await site.admin.get("/v1/tasks/task_0")) == (404, "not_found")
    assert get_problem(await site.admin.put("/v1/tasks")) == (405, "method_not_allowed")
    assert get_problem(await site.admin.get("/v1/tasks?after=x")) == (422, "invalid_argument")


@pytest.mark.parametrize("path", ["/v1/tasks?wait_ms=600000", "/v1/stream"])
async def test_hanging_up_does_not_abort_the_goal(site, path):
    request = asyncio.create_task(site.admin.post(path, json={"goal": "hold", "agent": "billing"}))
    [task] = await wait_until(site.delta.tasks)
    request.cancel()
    await asyncio.wait([request])
    await site.admin.get("/healthz")
    site.world.released.set()
    assert (await site.delta.wait(task.id)).output == "Released."


async def test_null_key_is_rejected_for_an_agent_with_memory_unless_token_has_a_key(site):
    unbound, bound = await site.as_role("sender"), await site.as_role("sender", "one", key="c-7")
    assert get_problem(await post_goal(unbound, "Hello", key=None)) == (422, "invalid_argument")
    assert (await post_goal(unbound, "Hello")).json()["status"] == "completed"
    assert (await post_goal(bound, "Hello", key=None)).json()["status"] == "completed"
    assert [task.key for task in await site.delta.tasks()] == ["c-7", None]
