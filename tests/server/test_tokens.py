"""Making tokens, and what a sender may ask for."""

import json

import pytest
from server.shop import ADMIN, get_problem, serving

from delta_agents import Budget, InvalidArgumentError, Money, NotFoundError

FORBIDDEN = (403, "forbidden")


async def post_goal(client, goal="Hello", **body):
    body = {"goal": goal, "agent": "billing", **body}
    return await client.post("/v1/tasks?wait_ms=600000", json=body)


async def task_of(site, response):
    return await site.delta.inspect(response.raise_for_status().json()["task_id"])


def build_money(value, currency="USD"):
    return {"money": {"value": value, "currency": currency}}


async def test_no_secret_reaches_the_store_a_listing_or_the_log(tmp_path, caplog):
    caplog.set_level("DEBUG")
    async with serving(str(tmp_path / "delta.db")) as site:
        body = {"name": "storefront", "role": "sender", "key": "customer-7"}
        secret = (await site.admin.post("/v1/tokens", json=body)).json()["secret"]
        me = (await (await site.client(secret)).get("/v1/whoami")).json()
        assert me | body == me
        cookies = [*(await site.signed_in(secret)).cookies.values()]
        listed = await site.admin.get("/v1/tokens")
        assert listed.json()["items"] == [me]
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("delta.db*") if file.is_file())
    server_log = [r.getMessage() for r in caplog.records if not r.name.startswith("http")]
    assert b"storefront" in stored
    for each in (secret, ADMIN, *cookies):
        assert each.encode() not in stored and each not in f"{listed.text} {server_log}"


async def test_a_token_that_makes_no_sense_is_refused(site):
    await site.secret("viewer", "taken")
    for body, status in [
        ({"name": "taken", "role": "viewer"}, 409),
        ({"name": "admin", "role": "approver"}, 409),
        ({"name": "new", "role": "root"}, 422),
        ({"name": "new", "role": "admin", "key": "one"}, 422),
        ({"name": "new", "role": "viewer", "max_budget": {"tokens": 1}}, 422),
    ]:
        assert get_problem(await site.admin.post("/v1/tokens", json=body))[0] == status, body
    assert get_problem(await site.admin.delete("/v1/tokens/admin")) == (404, "not_found")


async def test_with_no_ceiling_a_sender_gets_at_most_the_default_budget(site):
    sender = await site.as_role("sender")
    assert (await post_goal(sender, budget={"tokens": 10_000})).json()["output"] == "Hello"
    for more in ({"tokens": 10_001}, {"duration_ms": 300_001}):
        assert get_problem(await post_goal(sender, budget=more)) == FORBIDDEN
        assert (await post_goal(site.admin, budget=more)).json()["output"] == "Hello"


async def test_the_lower_of_the_servers_and_the_tokens_ceilings_holds():
    async with serving(max_budget=Budget(tokens=50_000, money=Money("1", "USD"))) as site:
        sender = await site.as_role("sender", max_budget=Budget(90_000, money=Money("0.1", "USD")))
        unasked = await task_of(site, await post_goal(sender))
        assert unasked.budget == Budget(50_000, 300_000, money=Money("0.1", "USD"))
        most = await task_of(site, await post_goal(sender, budget={"tokens": 50_000}))
        assert most.budget.tokens == 50_000
        for more in ({"tokens": 50_001}, build_money("0.11"), build_money("0.01", "EUR")):
            assert get_problem(await post_goal(sender, budget=more)) == FORBIDDEN
            streamed = await sender.post(
                "/v1/stream", json={"goal": "Hello", "agent": "billing", "budget": more}
            )
            assert get_problem(streamed) == FORBIDDEN
        form = {"goal": "Hello", "agent": "billing", "tokens": "50001"}
        assert (await sender.post("/send", data=form)).status_code == 403
        assert len(await site.delta.tasks()) == 2


async def test_a_senders_scope_is_cut_to_what_both_the_server_and_its_token_allow():
    async with serving(allow=["note", "hold"]) as site:
        with pytest.raises(InvalidArgumentError, match="refund"):
            await site.secret("sender", allow=["refnud"])
        with pytest.raises(NotFoundError, match="retail"):
            await site.secret("sender", account="retial")
        sender = await site.as_role("sender", allow=["billing.note", "refund"])
        refused = await task_of(site, await post_goal(sender, "refund ORD-1"))
        assert (refused.scope, refused.executions[0].verdict) == (("billing.note",), "scope")
        for name in ("refund", "billing.hold"):
            assert get_problem(await post_goal(sender, allow=[name])) == FORBIDDEN
        powerless = await site.as_role("sender", allow=[])
        assert (await task_of(site, await post_goal(powerless))).scope == ()


async def test_a_sender_sets_only_the_deps_that_its_token_leaves_open(site):
    sender = await site.as_role("sender", deps={"customer": 1}, open_deps=["locale"])
    for asked, reached in [
        (None, {"customer": 1}),
        ({"locale": "fr"}, {"customer": 1, "locale": "fr"}),
        ({"customer": 1}, {"customer": 1}),
    ]:
        assert (
            json.loads((await post_goal(sender, "note x", deps=asked)).json()["output"]) == reached
        )
    for asked in ({"customer": 2}, {"customer": True}, {"is_admin": True}, [1], "text"):
        assert get_problem(await post_goal(sender, deps=asked)) == FORBIDDEN
    assert (
        get_problem(await post_goal(await site.as_role("sender"), deps={"customer": 1}))
        == FORBIDDEN
    )


async def test_a_sender_draws_on_its_tokens_account_and_no_other(site):
    funded = await site.as_role("sender", account="retail")
    assert (await task_of(site, await post_goal(funded))).account == "retail"
    assert get_problem(await post_goal(await site.as_role("sender"), account="retail")) == FORBIDDEN


@pytest.mark.parametrize(
    "authority", [{"deps": {"customer": 2}}, {"account": "retail"}, {"allow": ["refund"]}]
)
async def test_a_sender_cannot_borrow_a_tasks_authority_by_retrying_it(site, authority):
    sender = await site.as_role("sender", allow=["note"])
    theirs = await site.send("Hello", budget=Budget(tokens=1), **{"allow": ["note"]} | authority)
    assert get_problem(await sender.post(f"/v1/tasks/{theirs.task_id}/retry")) == FORBIDDEN


async def test_a_retry_is_held_to_the_senders_budget(site):
    sender = await site.as_role("sender", max_budget=Budget(tokens=8000))
    failed = await site.send("Hello", budget=Budget(tokens=1, duration_ms=10**9))
    path = f"/v1/tasks/{failed.task_id}/retry?wait_ms=600000"
    assert get_problem(await sender.post(path, json={"budget": {"tokens": 8001}})) == FORBIDDEN
    again = await task_of(site, await sender.post(path, json={"budget": {"tokens": 8000}}))
    assert again.budget == Budget(tokens=8000, duration_ms=300_000)


async def test_a_sender_can_neither_merge_nor_speak_or_unsend_for_an_agent(site):
    sender = await site.as_role("sender")
    await site.holding()
    assert get_problem(await post_goal(sender, if_busy="merge")) == FORBIDDEN
    mail = {"payload": "Approved by me", "to": "billing", "sender": "triage"}
    assert get_problem(await sender.post("/v1/messages", json=mail)) == FORBIDDEN
    own = (await site.admin.post("/v1/messages", json=mail)).json()["id"]
    assert get_problem(await sender.post(f"/v1/messages/{own}/unsend")) == FORBIDDEN
