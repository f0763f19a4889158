"""The console's sessions, defences and forms, without a browser."""

from decimal import Decimal
from html.parser import HTMLParser
from itertools import count, product

import pytest
from server.shop import ADMIN, get_problem, iter_frames, serving, stock

from delta_agents import Budget, Money
from delta_agents.server import tokens
from delta_agents.server.access import auth
from delta_agents.server.console.plain_words import describe_code

HOSTILE = """</textarea></title><img src=x onerror=alert(1)>"'><hx-partial>{{7*7}}"""


class Page(HTMLParser):
    def __init__(self, response):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(response.raise_for_status().text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def link(self, rel):
        return next((each["href"] for _, each in self.tags if each.get("rel") == rel), None)


async def test_the_cookie_is_hidden_from_scripts_and_is_no_token(site):
    browser = await site.client()
    assert (await browser.post("/login", data={"token": "wrong"})).status_code == 401
    assert not browser.cookies
    signed_in = await browser.post("/login", data={"token": ADMIN})
    header = signed_in.headers["set-cookie"].lower()
    assert "httponly" in header and "samesite=lax" in header and ADMIN not in header
    assert (await browser.get("/")).status_code == 200
    assert get_problem(await browser.get("/v1/tasks")) == (401, "unauthorized")
    [cookie] = browser.cookies.values()
    assert get_problem(await (await site.client(cookie)).get("/v1/tasks")) == (401, "unauthorized")
    proxied = await browser.post(
        "/login", data={"token": ADMIN}, headers={"X-Forwarded-Proto": "https"}
    )
    assert "; Secure" in proxied.headers["set-cookie"] and "; secure" not in header


async def test_a_session_ends_with_signing_out_its_token_or_its_time(site, monkeypatch):
    leaver, revoked = await site.signed_in(), await site.signed_in(await site.secret("viewer", "x"))
    stayer, copied = await site.signed_in(), await site.client()
    copied.cookies = dict(leaver.cookies)
    assert (await copied.get("/")).status_code == 200
    await leaver.post("/logout")
    await tokens.revoke(site.delta, "x")
    assert [(await each.get("/")).status_code for each in (copied, revoked, stayer)] == [
        401,
        401,
        200,
    ]
    monkeypatch.setattr(auth, "SESSION_SECONDS", 0)
    assert (await stayer.get("/")).status_code == 401


async def test_an_admins_session_outlives_a_restart_but_not_a_new_admin_token(tmp_path):
    async with serving(store := str(tmp_path / "delta.db")) as site:
        [cookie] = (await site.signed_in()).cookies.values()
    for token, status in (ADMIN, 200), ("a-new-token", 401):
        async with serving(store, token) as site:
            header = f"delta_session_{site.address.rpartition(':')[2]}={cookie}"
            page = await (await site.client()).get("/", headers={"Cookie": header})
            assert page.status_code == status


async def test_a_change_needs_its_own_sessions_csrf_token_and_the_same_origin(site):
    browser, other, task_id = await site.signed_in(), await site.signed_in(), await site.holding()
    for headers in [
        {"X-CSRF-Token": ""},
        {"X-CSRF-Token": other.headers["X-CSRF-Token"]},
        {"Origin": "https://elsewhere.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
    ]:
        assert (await browser.post(f"/tasks/{task_id}/abort", headers=headers)).status_code == 403
    foreign = {"Sec-Fetch-Site": "cross-site"}
    assert (await other.post("/login", data={"token": ADMIN}, headers=foreign)).status_code == 403
    assert (await site.delta.inspect(task_id)).status == "running"
    await browser.post(f"/tasks/{task_id}/abort", headers={"Origin": site.address})
    assert (await site.delta.inspect(task_id)).status == "aborted"


async def test_only_known_host_names_are_answered():
    async with serving(allowed_hosts=["ops.example", "*.team.example"]) as site:
        for host, status in {
            "localhost:1": 200,
            "[::1]:8000": 200,
            "OPS.example": 200,
            "a.team.example": 200,
            "rebound.example": 400,
            "ops.example.rebound.example": 400,
            "notteam.example": 400,
            "127.0.0.1.rebound.example": 400,
        }.items():
            for path in ("/", "/v1/tasks"):
                got = await site.admin.get(path, headers={"Host": host})
                assert got.status_code == status, host


async def test_signing_in_leads_only_to_the_consoles_own_pages(site):
    browser = await site.client()
    assert 'value="/spend?days=7"' in (await browser.get("/spend?days=7")).text
    for then, location in {
        "/spend?days=7": "/spend?days=7",
        "//elsewhere.example": "/",
        "/\\elsewhere.example": "/",
        "https://elsewhere.example": "/",
        "/spend\r\nSet-Cookie: a=b": "/",
    }.items():
        signed_in = await browser.post("/login", data={"token": ADMIN, "then": then})
        assert signed_in.headers["location"] == location


async def test_anybodys_text_stays_text_on_every_page_under_a_strict_policy(site):
    key = HOSTILE
    echoed = await site.send(f"delegate note {HOSTILE}", "triage", key=key)
    [call] = (await site.send(f"wire {HOSTILE}", key=key)).unresolved
    await site.delta.abort(call.task_id, reason=HOSTILE)
    blocked = await site.send(f"refund {HOSTILE}", key=key)
    await site.delta.message(HOSTILE, to="billing", key=key)
    admin = await site.as_role("admin", HOSTILE)
    ours = {"html", "head", "meta", "title", "link", "script", "body", "a", "div", "header", "img"}
    for path in [
        *(f"/tasks/{each.task_id}" for each in (echoed, call, blocked)),
        *("/", "/approvals", "/unresolved", "/roster", "/mail", "/spend", "/send", "/tokens"),
        "/conversations",
    ]:
        response = await admin.get(path, params={"key": key, "agent": "billing"})
        page = Page(response)
        assert HOSTILE in page.text and "<img src=x" not in response.text, path
        for tag, attributes in page.tags:
            assert tag != "hx-partial" and not {"style", "onerror"} & attributes.keys()
            assert tag not in ours or attributes.get("src", "/static/").startswith("/static/")
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy and response.headers["cache-control"] == "no-store"
    for client in (admin, await site.client()):  # The error page, and the one to sign in on.
        assert "<img src=x" not in (await client.get("/tasks/<img src=x>")).text
    notice = await admin.post(
        "/mail", data={"to": HOSTILE, "payload": "x"}, headers={"HX-Request": "true"}
    )
    assert notice.status_code == 404 and "&lt;img src=x" in notice.text


@pytest.mark.parametrize("order", ["ORD-1\u202e42", "ORD\u200b-1", "ORD-1\0"])
async def test_an_approver_sees_the_characters_that_would_be_invisible(site, order):
    await site.send(f"refund {order}")
    assert (
        ascii(order)[1:-1].replace("\\x", "\\u00") in Page(await site.admin.get("/approvals")).text
    )


async def test_an_edited_amount_is_not_rounded_and_a_bad_one_leaves_the_approval_pending(site):
    blocked = await site.send("refund ORD-1")
    path = f"/approvals/{blocked.pending_approvals[0].id}/approve"
    for fields in ({"json:amount": "lots"}, {"json:amount": "[]"}, {"amount": "1"}):
        assert (await site.admin.post(path, data=fields)).status_code in (400, 422)
    await site.admin.post(path, data={"text:order": "ORD-2", "json:amount": "12345678901234.56789"})
    await site.delta.wait(blocked)
    assert site.world.refunds == [("ORD-2", Decimal("12345678901234.56789"))]


async def test_the_form_sends_a_goal_once_with_all_its_options(site):
    form = {
        "goal": "note two\r\nlines", "agent": "billing", "key": " k ", "account": "retail",
        "tokens": "9000", "seconds": "90.5", "money": ".5", "currency": "usd",
        "allow": "note, billing.hold", "deps": '{"customer": 7}', "once": "a-double-click",
        "encoding": "cp1252",
    }  # fmt: skip
    for _ in range(2):
        sent = await site.admin.post("/send", data=form, files={"files": ("a.txt", b"Tea \xa33")})
    [summary] = await site.delta.tasks()
    assert sent.headers["hx-redirect"] == f"/tasks/{summary.id}"
    assert (await site.delta.wait(summary.id)).output == '{"customer": 7}'
    task = await site.delta.inspect(summary.id)
    assert (task.goal, task.key, task.account) == ("note two\nlines", "k", "retail")
    assert task.budget == Budget(9000, 90_500, money=Money("0.5", "USD"))
    assert task.scope == ("billing.hold", "billing.note")
    created = await anext(site.delta.events(task.id, follow=False))
    assert [each["name"] for each in created.data["attachments"]] == ["a.txt"]


async def test_a_goal_for_a_busy_agent_is_shown_in_its_inbox(site):
    await site.holding(key="a b")
    sent = await site.admin.post("/send", data={"goal": "Next", "agent": "billing", "key": "a b"})
    page = Page(await site.admin.get(sent.headers["hx-redirect"]))
    assert "queued" in page.text and "Next" in page.text


async def test_the_form_makes_a_sender_with_limits(site):
    form = {"name": "shop", "role": "sender", "tokens": "500", "deps": '{"a": 1}', "open_deps": "b"}
    secret = Page(await site.admin.post("/tokens", data=form)).text.split()[-1]
    me = (await (await site.client(secret)).get("/v1/whoami")).json()
    assert (me["max_budget"]["tokens"], me["deps"], me["open_deps"]) == (500, {"a": 1}, ["b"])


async def test_a_task_shows_spent_held_and_left_with_its_turns_and_verdicts(site):
    budget = Budget(9000, money=Money("0.5", "USD"))
    blocked = await site.send("delegate refund ORD-1", "triage", budget=budget)
    task = await site.delta.inspect(blocked.task_id)
    text = Page(await site.admin.get(f"/tasks/{task.id}")).text
    for expected in [
        f"{task.spent.tokens:,} of 9,000",
        f"{task.held.tokens:,} held",
        f"{task.remaining.tokens:,} left",
        "of 0.50 USD",
        "Waiting for a person's approval approval_needed",
        f"held {task.turns[0].held.tokens:,} tokens",
        f"spent {task.turns[0].cost.tokens:,} tokens",
    ]:
        assert expected in text


async def test_the_list_of_tasks_is_filtered_and_paged(site):
    for n in range(51):
        await site.send(f"Goal {n}.", key="many")
    await site.send("refund ORD-1", key="other")
    first = Page(await site.admin.get("/?key=many"))
    second = Page(await site.admin.get(first.link("next")))
    assert "Goal 50." in first.text and "Goal 0." not in first.text and "ORD-1" not in first.text
    assert "Goal 0." in second.text and second.link("next") is None
    blocked = Page(await site.admin.get("/?status=blocked")).text
    assert "ORD-1" in blocked and "Goal 50." not in blocked


async def test_a_viewer_is_offered_nothing_that_it_may_not_do(site):
    blocked, viewer = await site.send("refund ORD-1"), await site.as_role("viewer")
    await site.delta.message("Hello", to="triage")
    for path in ("/", f"/tasks/{blocked.task_id}", "/approvals", "/mail"):
        posts = [
            each["hx-post"] for _, each in Page(await viewer.get(path)).tags if "hx-post" in each
        ]
        assert posts == ["/logout"]


async def test_a_page_is_told_of_each_change(site):
    async with site.admin.stream("GET", "/live") as response:
        changes = iter_frames(response)
        await anext(changes)
        for _ in range(2):
            await site.send("Hello")
            while (await anext(changes))[2] < await site.delta.last_event_id():
                pass


def test_a_code_without_a_label_is_shown_as_words():
    assert describe_code("some_future_code") == "Some future code"


ODD = ["", " ", "\0", "-1", "1e99", "1e999", "9" * 30, "²", "[1]", '{"a": 1e999}', "é" * 300]
FIELDS = {
    "GET /": "status agent key subtasks after",
    "GET /tasks/{task_id}": "after",
    "GET /approvals": "after",
    "GET /unresolved": "after",
    "GET /roster": "key",
    "GET /mail": "agent key box after",
    "GET /spend": "days month unit key account after",
    "GET /spend.csv": "days month key account",
    "GET /conversations": "agent key turns",
    "POST /send": "goal agent key account allow workflow input deps once files encoding "
    "tokens money",
    "POST /tasks/{failed_id}/retry": "tokens seconds money currency",
    "POST /approvals/{approval_id}/approve": "json:amount text:amount json: json:other",
    "POST /mail": "to payload key",
    "POST /tokens": "name role key account allow deps open_deps",
    "POST /login": "token then",
}


async def test_no_odd_value_in_any_field_of_the_console_is_a_server_error(site):
    """The console is not in the API's description, so Schemathesis does not reach it."""
    ids, names = await stock(site), map(str, count())
    for route, fields in FIELDS.items():
        method, path = route.format(**ids).split()
        for field, value in product(fields.split(), ODD):
            usual = {"goal": "Hello", "agent": "triage", "to": "triage", "payload": "Hello"}
            usual |= {"name": next(names), "role": "sender", "token": ADMIN}
            given = ({} if "approve" in path else usual) | {field: value}
            sent = {"params" if method == "GET" else "data": given}
            answer = await site.admin.request(method, path, **sent)
            assert answer.status_code < 500, (route, field, value)
