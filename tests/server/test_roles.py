"""Every route of the app, tried with no token, with every role and with another key's token."""

import re
from dataclasses import dataclass

import pytest
from server.shop import KEY, PRIVATE, create_shop, get_problem, stock
from starlette.routing import Mount

from delta_agents import Account, Budget
from delta_agents.server import create_app, tokens

EVERYONE = {"viewer", "sender", "approver", "admin"}
SENDERS, DECIDERS, ADMINS = {"sender", "admin"}, {"approver", "admin"}, {"admin"}
GOAL = {"goal": "Hello", "agent": "triage", "key": KEY}
AG_UI_RUN = {"threadId": KEY, "runId": "run", "messages": []}
MAIL = {"payload": "Hello", "to": "triage", "key": KEY}

# A sender may retry only a batch that it submitted, which `stock` does not have.
# Written out, not read from the routes, so that a change of permission has to be made twice.
WHO_MAY = {
    "POST /v1/tasks": (SENDERS, {"json": GOAL}),
    "POST /v1/stream": (SENDERS, {"json": GOAL}),
    "GET /v1/tasks": (EVERYONE, {}),
    "GET /v1/tasks/{task_id}": (EVERYONE, {}),
    "GET /v1/tasks/{task_id}/result": (EVERYONE, {}),
    "GET /v1/tasks/{task_id}/events": (EVERYONE, {}),
    "GET /v1/tasks/{task_id}/requests/{turn}": (EVERYONE - {"sender"}, {}),
    "GET /tasks/{task_id}/requests/{turn}": (EVERYONE - {"sender"}, {}),
    "GET /v1/tasks/{task_id}/stream": (EVERYONE, {}),
    "POST /v1/agents/{agent}/ag-ui": (SENDERS | DECIDERS, {"json": AG_UI_RUN}),
    "GET /v1/events": (EVERYONE, {}),
    "POST /v1/tasks/{task_id}/abort": (SENDERS | DECIDERS, {}),
    "POST /v1/tasks/{task_id}/pause": (DECIDERS, {}),
    "POST /v1/tasks/{task_id}/resume": (DECIDERS, {}),
    "POST /v1/tasks/{task_id}/signals": (DECIDERS, {"json": {"name": "paid"}}),
    "POST /v1/tasks/{task_id}/answer": (SENDERS | DECIDERS, {"json": {"text": "Yes"}}),
    "POST /v1/tasks/{task_id}/release": (ADMINS, {"json": {"reason": "Not billed"}}),
    "POST /v1/tasks/{task_id}/retry": (SENDERS, {}),
    "POST /v1/batches": (SENDERS, {"json": {"items": ["Hello"], "agent": "triage", "key": KEY}}),
    "GET /v1/batches/{batch_id}/results": (EVERYONE, {}),
    "GET /v1/batches": (EVERYONE, {}),
    "GET /v1/batches/{batch_id}": (EVERYONE, {}),
    "POST /v1/batches/{batch_id}/pause": (DECIDERS, {}),
    "POST /v1/batches/{batch_id}/resume": (DECIDERS, {}),
    "POST /v1/batches/{batch_id}/abort": (SENDERS | DECIDERS, {}),
    "POST /v1/batches/{batch_id}/retry": (ADMINS, {}),
    "GET /batches": (EVERYONE, {}),
    "GET /batches/{batch_id}": (EVERYONE, {}),
    "POST /batches/{batch_id}/pause": (DECIDERS, {}),
    "POST /batches/{batch_id}/resume": (DECIDERS, {}),
    "POST /batches/{batch_id}/abort": (SENDERS | DECIDERS, {}),
    "POST /batches/{batch_id}/retry": (ADMINS, {}),
    "GET /v1/approvals": (EVERYONE, {}),
    "POST /v1/approvals/{approval_id}/approve": (DECIDERS, {}),
    "POST /v1/approvals/{approval_id}/reject": (DECIDERS, {}),
    "GET /v1/unresolved": (EVERYONE, {}),
    "POST /v1/unresolved/{call_id}/resolve": (DECIDERS, {"json": {"happened": True}}),
    "GET /v1/roster": (EVERYONE, {}),
    "GET /v1/schedules": (EVERYONE, {}),
    "DELETE /v1/schedules/{name}": (ADMINS, {}),
    "GET /v1/overloads": (EVERYONE, {}),
    "GET /v1/outbox": (EVERYONE, {}),
    "POST /v1/messages": (SENDERS, {"json": MAIL}),
    "POST /v1/messages/{message_id}/unsend": (SENDERS, {}),
    "GET /v1/agents/{agent}/inbox": (EVERYONE, {}),
    "GET /v1/agents/{agent}/outbox": (EVERYONE, {}),
    "GET /v1/agents/{agent}/memories": (EVERYONE, {}),
    "GET /v1/agents/{agent}/history": (EVERYONE, {}),
    "PUT /v1/agents/{agent}/history": (ADMINS, {"json": {"messages": []}}),
    "GET /v1/agents/{agent}/state": (EVERYONE, {}),
    "PUT /v1/agents/{agent}/state": (ADMINS, {"json": {"state": {}}}),
    "DELETE /v1/agents/{agent}/history": (SENDERS, {}),
    "DELETE /v1/memories/{memory_id}": (ADMINS, {}),
    "GET /v1/spend": (EVERYONE, {}),
    "GET /v1/accounts": (EVERYONE, {}),
    "POST /v1/accounts": (ADMINS, {"json": {"name": "new", "budget": {"tokens": 5}}}),
    "GET /v1/account": (EVERYONE, {}),
    "GET /v1/account/changes": (EVERYONE, {}),
    "PUT /v1/account/limit": (ADMINS, {"json": {"budget": None}}),
    "POST /v1/account/top-up": (ADMINS, {"json": {"amount": {"tokens": 5}}}),
    "POST /v1/account/close": (ADMINS, {}),
    "POST /v1/account/reopen": (ADMINS, {}),
    "GET /v1/estimates/{name}": (EVERYONE, {}),
    "GET /v1/health": (EVERYONE, {}),
    "GET /metrics": (EVERYONE, {}),
    "POST /v1/prune": (ADMINS, {"json": {"older_than_ms": 10**9}}),
    "POST /v1/erase": (ADMINS, {"json": {"key": "absent"}}),
    "POST /v1/export": (ADMINS, {"json": {"key": KEY}}),
    "GET /erasure": (ADMINS, {}),
    "GET /export.json": (ADMINS, {}),
    "POST /erasure": (ADMINS, {"data": {"kind": "key", "name": "x", "confirmation": "x"}}),
    "GET /v1/whoami": (EVERYONE, {}),
    "GET /v1/tokens": (ADMINS, {}),
    "POST /v1/tokens": (ADMINS, {"json": {"name": "by-api", "role": "viewer"}}),
    "DELETE /v1/tokens/{token_id}": (ADMINS, {}),
    "GET /openapi.json": (EVERYONE, {}),
    "GET /": (EVERYONE, {}),
    "GET /tasks/{task_id}": (EVERYONE, {}),
    "GET /approvals": (EVERYONE, {}),
    "GET /unresolved": (EVERYONE, {}),
    "GET /roster": (EVERYONE, {}),
    "GET /mail": (EVERYONE, {}),
    "GET /spend": (EVERYONE, {}),
    "GET /spend.csv": (EVERYONE, {}),
    "GET /conversations": (EVERYONE, {}),
    "GET /live": (EVERYONE, {}),
    "GET /send": (SENDERS, {}),
    "GET /tokens": (ADMINS, {}),
    "POST /send": (SENDERS, {"data": GOAL}),
    "POST /tasks/{task_id}/abort": (SENDERS | DECIDERS, {}),
    "POST /tasks/{task_id}/answer": (SENDERS | DECIDERS, {"data": {"text": "Yes"}}),
    "POST /tasks/{task_id}/pause": (DECIDERS, {}),
    "POST /tasks/{task_id}/resume": (DECIDERS, {}),
    "POST /tasks/{task_id}/release": (ADMINS, {"data": {"reason": "Not billed"}}),
    "POST /tasks/{task_id}/retry": (SENDERS, {"data": {"tokens": "9000"}}),
    "POST /approvals/{approval_id}/approve": (DECIDERS, {}),
    "POST /approvals/{approval_id}/reject": (DECIDERS, {}),
    "POST /unresolved/{call_id}/resolve": (DECIDERS, {"data": {"happened": "true"}}),
    "POST /mail": (SENDERS, {"data": MAIL}),
    "POST /mail/{message_id}/unsend": (SENDERS, {}),
    "POST /tokens": (ADMINS, {"data": {"name": "by-form", "role": "viewer"}}),
    "POST /tokens/{token_id}/revoke": (ADMINS, {}),
    "POST /v1/tasks/{task_id}/replay": (ADMINS, {}),
    "GET /v1/tasks/{task_id}/recording": (ADMINS, {}),
    "GET /v1/tasks/{task_id}/pytest": (ADMINS, {}),
    "GET /tasks/{task_id}/replay": (ADMINS, {}),
    "POST /tasks/{task_id}/replay": (ADMINS, {"data": {"from_turn": "1"}}),
    "GET /tasks/{task_id}/test.py": (ADMINS, {}),
    "POST /v1/evaluations": (ADMINS, {"json": {"task_ids": ["task_0"]}}),
    "GET /evaluation": (ADMINS, {}),
    "POST /evaluation": (ADMINS, {"data": {"task_ids": "task_0"}}),
    "POST /logout": (EVERYONE, {}),
}
# No task of the shop waits for input, so the engine refuses these once the role is accepted.
ENGINE_STATUS = {
    "POST /v1/tasks/{task_id}/replay": 409,
    "GET /v1/tasks/{task_id}/recording": 409,
    "GET /v1/tasks/{task_id}/pytest": 409,
    "POST /tasks/{task_id}/replay": 409,
    "GET /tasks/{task_id}/test.py": 409,
    "POST /v1/evaluations": 404,
    "POST /evaluation": 404,
    "PUT /v1/agents/{agent}/state": 422,  # No agent of the shop has a state_type.
    "POST /v1/tasks/{task_id}/signals": 404,
    "POST /v1/tasks/{task_id}/answer": 409,
    "POST /tasks/{task_id}/answer": 409,
    "POST /v1/tasks/{task_id}/release": 409,  # None has unconfirmed spend either.
    "POST /tasks/{task_id}/release": 409,
}
OPEN = {"GET /healthz", "GET /login", "POST /login"}
ABOUT_EVERY_KEY = {
    "POST /v1/tasks/{task_id}/replay",
    "GET /v1/tasks/{task_id}/recording",
    "GET /v1/tasks/{task_id}/pytest",
    "GET /tasks/{task_id}/replay",
    "POST /tasks/{task_id}/replay",
    "GET /tasks/{task_id}/test.py",
    "POST /v1/evaluations",
    "GET /evaluation",
    "POST /evaluation",
    "GET /v1/tasks/{task_id}/requests/{turn}",
    "GET /tasks/{task_id}/requests/{turn}",
    "GET /v1/account",
    "GET /v1/account/changes",
    "GET /v1/accounts",
    "GET /v1/estimates/{name}",
    "GET /v1/health",
    "GET /metrics",
}
APP_ROUTES = create_app(create_shop()).routes
GUARDED = [
    name
    for route in APP_ROUTES
    for method in getattr(route, "methods", ())
    if (name := f"{method} {route.path}") not in OPEN
]


@dataclass
class Answer:
    status: int
    text: str


async def send_request(client, route, ids, **query):
    method, path = route.replace("{task_id}/retry", "{failed_id}/retry").split()
    path = path.replace("{turn}", "1")
    query = {"follow": False, "agent": "billing"} | query
    if path.startswith("/v1/account"):
        query["name"] = "retail"
    if path.startswith(("/v1/schedules/", "/export.json")):
        query = {"key": KEY} | query
    if path.endswith(("/history", "/state")):
        query, ids = {"key": KEY} | query, ids | {"agent": "triage"}
    async with client.stream(method, path.format(**ids), params=query, **WHO_MAY[route][1]) as got:
        endless = path == "/live" and got.is_success
        return Answer(got.status_code, "" if endless else (await got.aread()).decode())


async def take_snapshot(delta):
    mail = [await delta.inbox(agent, key=KEY) for agent in ("triage", "billing")]
    memories = await delta.memories("billing", key=KEY)
    return await delta.last_event_id(), mail, memories, await tokens.list(delta)


def test_the_table_has_every_route_and_only_assets_are_mounted():
    assert sorted(GUARDED) == sorted(WHO_MAY)
    assert [route.path for route in APP_ROUTES if isinstance(route, Mount)] == ["/static"]


async def test_without_a_valid_token_every_route_answers_401_before_any_validation(site):
    revoked = await site.as_role("admin", "gone")
    await tokens.revoke(site.delta, "gone")
    for client in (await site.client(), await site.client("wrong"), revoked):
        for route in [*GUARDED, "GET /v1/nothing", "PUT /v1/tasks", "HEAD /"]:
            method, path = re.sub(r"{\w+}", "x", route).split()
            got = await client.request(method, f"{path}?limit=x", content=b"{" * (method != "HEAD"))
            assert (got.status_code, got.headers["www-authenticate"]) == (401, "Bearer"), route
    assert get_problem(await revoked.get("/v1/tasks")) == (401, "unauthorized")
    assert (await revoked.get("/healthz")).json() == {"ok": True}


@pytest.mark.parametrize("role", sorted(EVERYONE))
async def test_a_role_can_use_its_own_routes_and_no_others(site, role):
    clients = [await site.as_role(role)]
    clients += [] if role == "admin" else [await site.as_role(role, key=KEY)]
    ids = await stock(site)
    for bound, client in enumerate(clients):
        for route in GUARDED:
            allowed = role in WHO_MAY[route][0] and not (bound and route in ABOUT_EVERY_KEY)
            before = await take_snapshot(site.delta)
            answer = await send_request(client, route, ids)
            if not allowed:
                assert (answer.status, await take_snapshot(site.delta)) == (403, before), route
                continue
            if route in ENGINE_STATUS:
                assert answer.status == ENGINE_STATUS[route], (route, answer)
                continue
            assert 200 <= answer.status < 300, (route, answer)
            if not route.startswith("GET"):
                ids = await stock(site)


@pytest.mark.parametrize("role", ["viewer", "sender", "approver"])
async def test_another_accounts_token_sees_nothing_of_a_key(site, role):
    await site.delta.create_account(Account("another", Budget(tokens=10**6)))
    stranger, ids = await site.as_role(role, account="another"), await stock(site)
    before = await take_snapshot(site.delta)
    for route in GUARDED:
        plain = await send_request(stranger, route, ids, by="key")
        by_key = await send_request(stranger, route, ids, key=KEY)
        by_task = await send_request(stranger, route, ids, task_id=ids["task_id"])
        assert PRIVATE not in plain.text + by_key.text + by_task.text, route
        assert KEY not in plain.text, route
        if "_id}" in route or WHO_MAY[route][1]:
            assert plain.status in (403, 404), route
    assert await take_snapshot(site.delta) == before


@pytest.mark.parametrize("role", ["viewer", "sender", "approver"])
async def test_another_keys_token_sees_nothing_and_changes_nothing(site, role):
    stranger, ids = await site.as_role(role, key="another"), await stock(site)
    unmade = {name: re.sub("_[0-9a-f]{20}", "_" + "0" * 20, each) for name, each in ids.items()}
    before, tokens_spent = (
        await take_snapshot(site.delta),
        (await site.delta.spend("day"))[0].tokens,
    )
    secrets = [PRIVATE, KEY, f"{tokens_spent:,}", f'"tokens":{tokens_spent}', *ids.values()][:-2]
    for route in GUARDED:
        plain = await send_request(stranger, route, ids, by="key")
        by_key = await send_request(stranger, route, ids, key=KEY)
        by_task = await send_request(stranger, route, ids, task_id=ids["task_id"])
        if "_id}" in route:
            like = await send_request(stranger, route, unmade)
            assert plain.status in (403, 404), route
            assert Answer(plain.status, re.sub("[0-9a-f]{20}", "0" * 20, plain.text)) == like
        elif WHO_MAY[route][1] or route.endswith(("/history", "/state")):
            assert plain.status == 403, route
        else:
            assert [each for each in secrets if each in plain.text] == [], route
        assert PRIVATE not in by_key.text + by_task.text, route
    assert await take_snapshot(site.delta) == before


async def test_the_owner_sees_what_the_stranger_must_not(site):
    owner, ids = await site.as_role("viewer", key=KEY), await stock(site)
    showing = [
        route
        for route in GUARDED
        if route.startswith("GET") and PRIVATE in (await send_request(owner, route, ids)).text
    ]
    without_text = {
        "GET /v1/overloads",
        "GET /v1/agents/{agent}/state",
        "GET /v1/spend",
        "GET /spend",
        "GET /spend.csv",
        "GET /v1/whoami",
        "GET /openapi.json",
        "GET /live",
    }
    assert (
        set(showing)
        == {
            route
            for route, (roles, _) in WHO_MAY.items()
            if route.startswith("GET") and "viewer" in roles
        }
        - without_text
        - ABOUT_EVERY_KEY
    )


async def test_a_bound_sender_cannot_reach_another_key_through_a_task_or_a_queued_goal(site):
    stranger, ids = await site.as_role("sender", key="another"), await stock(site)
    queued = (await site.delta.submit(PRIVATE, agent="billing", key=KEY)).message_id
    mail = {"payload": "Hello", "to": "billing", "task_id": ids["task_id"]}
    assert get_problem(await stranger.post("/v1/messages", json=mail)) == (404, "not_found")
    assert get_problem(await stranger.get(f"/v1/tasks/{queued}/result")) == (404, "not_found")
    assert get_problem(await stranger.post(f"/v1/tasks/{queued}/abort")) == (404, "not_found")
