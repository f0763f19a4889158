"""Batches over HTTP, with tokens that are bound to a key or an account."""

from server.shop import get_problem

from delta_agents import Account, Budget


async def submit_batch(site, client, **body):
    response = await client.post("/v1/batches", json={"agent": "billing", **body})
    assert response.status_code == 202, response.text
    await (await site.delta.get_batch(response.json()["id"])).wait()
    return f"/v1/batches/{response.json()['id']}"


async def test_a_senders_items_get_the_tokens_account_deps_and_budget(site):
    limits = {"account": "retail", "deps": {"shop": 1}, "max_budget": Budget(tokens=9000)}
    sender = await site.as_role("sender", **limits)
    items = ["note a", {"goal": "Hello", "label": "second", "attachments": [{"data": "aGk="}]}]
    url = await submit_batch(site, sender, items=items, budget={"tokens": 50_000})
    assert await submit_batch(site, sender, items=items) == url
    progress = (await sender.get(url)).json()
    assert (progress["account"], progress["budget"]["tokens"]) == ("retail", 50_000)
    first, second = (await sender.get(f"{url}/results")).json()["items"]
    assert (first["output"], second["label"]) == ('{"shop": 1}', "second")
    assert (await sender.get(f"/v1/tasks/{first['task_id']}")).json()["budget"]["tokens"] == 9000
    page = (await sender.get(f"{url}/results?ordered=false")).json()
    later = (await sender.get(f"{url}/results?ordered=false&after={page['next']}")).json()
    assert (len(page["items"]), later["items"]) == (2, [])


async def test_a_sender_cannot_exceed_its_token_through_a_batch(site):
    await site.delta.create_account(Account("other", Budget(tokens=10**6)))
    await site.send("Hello", key="taken", account="other")
    by_key = await site.as_role("sender", key="mine", max_budget=Budget(tokens=9000))
    by_account = await site.as_role("sender", account="retail")
    for client, body in [
        (by_key, {"items": [{"goal": "a", "key": "taken"}]}),
        (by_key, {"items": [{"goal": "a", "deps": {"admin": True}}]}),
        (by_key, {"items": ["a"], "item_budget": {"tokens": 9001}}),
        (by_account, {"items": ["a"], "account": "other"}),
        (by_account, {"items": [{"goal": "a", "key": "taken"}]}),
    ]:
        response = await client.post("/v1/batches", json={"agent": "billing", **body})
        assert get_problem(response) == (403, "forbidden"), body
    assert await site.delta.batches() == []


async def test_only_its_submitter_or_an_admin_may_retry_a_batch(site):
    owner, other = [await site.as_role("sender", key="mine") for _ in range(2)]
    url = await submit_batch(site, owner, items=["Hello"], item_budget={"tokens": 1})
    body = {"item_budget": {"tokens": 9000}}
    assert get_problem(await other.post(f"{url}/retry", json=body)) == (403, "forbidden")
    assert (await owner.post(f"{url}/retry", json=body)).json()["failed"] == 0
    assert (await (await site.delta.get_batch(url.split("/")[-1])).wait()).completed == 1
