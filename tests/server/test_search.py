"""Task search over HTTP, within what a token may see."""

from delta_agents import Account, Budget


async def test_bound_tokens_find_only_their_own_tasks_and_get_no_cursor_to_others(site):
    for name in "ab":
        await site.delta.create_account(Account(name, Budget(tokens=10**6)))
    sent = [
        await site.delta.send("Where is ORD-7731?", agent="triage", key=name, account=name)
        for name in "baa"
    ]
    own_id, other_id = sent[0].task_id, sent[1].task_id
    for client in (
        await site.as_role("viewer", key="b"),
        await site.as_role("viewer", account="b"),
    ):
        page = (await client.get("/v1/tasks", params={"text": "ord-7731", "limit": 1})).json()
        assert ([task["id"] for task in page["items"]], page["next"]) == ([own_id], None)
        assert (await client.get(f"/v1/tasks/{own_id[:13]}")).json()["id"] == own_id
        refused = await client.get(f"/v1/tasks/{other_id[:13]}")
        assert (refused.status_code, other_id in refused.text) == (404, False)
