"""Accounts over HTTP, and tokens that are bound to one."""

import pytest

from delta_agents import Account, Budget

NAME = "customer:a/b?c"


async def post_goal(client, **body):
    goal = {"goal": "Hello", "agent": "billing"} | body
    return await client.post("/v1/tasks?wait_ms=600000", json=goal)


async def test_each_change_is_recorded_under_the_name_of_its_token(site):
    admin, query = await site.as_role("admin", "finance"), {"name": NAME}
    terms = {"name": NAME, "budget": {"tokens": 100}, "period": None, "parent": "retail"}
    assert (await admin.post("/v1/accounts", json=terms)).status_code == 201
    await admin.put("/v1/account/limit", params=query, json={"budget": {"tokens": 200}})
    for _ in range(2):
        await admin.post(
            "/v1/account/top-up",
            params=query,
            json={"amount": {"tokens": 50}},
            headers={"Idempotency-Key": "payment-1"},
        )
    state = (await admin.post("/v1/account/close", params=query)).json()
    assert (state["budget"]["tokens"], state["period"], state["parent"]) == (250, None, "retail")
    assert (await post_goal(admin, account=NAME)).status_code == 409
    changes = (await admin.get("/v1/account/changes", params=query)).json()["items"]
    assert [(each["kind"], each["changed_by"]) for each in changes] == [
        (kind, "finance") for kind in ("created", "limit_changed", "topped_up", "closed")
    ]


@pytest.mark.parametrize(
    "terms", [{"time_zone": "Mars/Base"}, {"budget": {}}, {"parent": "absent"}, {"thresholds": [0]}]
)
async def test_invalid_terms_are_a_client_error(site, terms):
    body = {"name": "new", "budget": {"tokens": 1}} | terms
    assert (await site.admin.post("/v1/accounts", json=body)).status_code in (400, 422)


async def test_a_bound_token_reaches_only_its_account_and_descendants(site):
    for name, parent in (("customer:*", "retail"), ("project", "customer:1")):
        await site.delta.create_account(Account(name, Budget(tokens=10**5), parent=parent))
    client = await site.as_role("sender", account="customer:1")
    other = await site.send("Hello", key="theirs", account="customer:2")
    own = [
        (await post_goal(client, key="mine", **account)).json()["task_id"]
        for account in ({}, {"account": "project"})
    ]

    async def list_field(path, field):
        return [item[field] for item in (await client.get(path)).json()["items"]]

    assert await list_field("/v1/tasks", "id") == own[::-1]
    assert await list_field("/v1/accounts", "name") == ["customer:1"]
    assert await list_field("/v1/accounts?parent=customer:1", "name") == ["project"]
    assert await list_field("/v1/spend?by=key", "name") == ["mine"]
    expected_statuses = {
        f"/v1/tasks/{own[1]}/events": 200,
        "/v1/roster?key=mine": 200,
        f"/v1/tasks/{other.task_id}": 404,
        "/v1/roster?key=theirs": 403,
        "/v1/account?name=retail": 403,
        "/v1/spend?account=customer:2": 403,
        "/v1/events?follow=false": 403,
    }
    statuses = {path: (await client.get(path)).status_code for path in expected_statuses}
    assert statuses == expected_statuses
    for body in ({"account": "customer:2"}, {"account": "retail"}, {"key": "theirs"}):
        assert (await post_goal(client, **body)).status_code == 403
