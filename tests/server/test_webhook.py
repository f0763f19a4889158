"""The webhook, against a receiver on loopback."""

import asyncio
import base64
import hmac
import json
import time
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from server.shop import create_shop, serving
from support.running import wait_until

from delta_agents import Account, Budget, ConfigurationError
from delta_agents.server import Webhook
from delta_agents.server.webhooks import webhook

KEY = b"twenty-four bytes of key"
SECRET = f"whsec_{base64.b64encode(KEY).decode()}"


class Receiver:
    """Gives the scripted answers in turn, and then `otherwise`."""

    def __init__(self):
        self.script, self.otherwise, self.requests = [], 204, []

    async def answer(self, request):
        self.requests.append((request, await request.read()))
        status = self.script.pop(0) if self.script else self.otherwise
        if status == "hang up":
            request.transport.close()
        return web.Response(
            status=200 if status == "hang up" else status, headers={"Location": "/moved"}
        )

    @property
    def ids(self):
        return [request.headers["webhook-id"] for request, _ in self.requests]

    async def hears(self, question):
        await wait_until(lambda: question.id in self.ids)


@pytest.fixture
async def receiver():
    receiver = Receiver()
    runner = web.ServerRunner(web.Server(receiver.answer, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    receiver.url = f"http://127.0.0.1:{runner.addresses[0][1]}/hook/a-secret-path"
    yield receiver
    await runner.cleanup()


@asynccontextmanager
async def telling(receiver, store=":memory:"):
    async with (
        create_shop(store) as delta,
        Webhook(receiver.url, SECRET, backoff_ms=1).sending(delta),
    ):
        yield delta


async def request_approval(delta, key):
    return (await delta.send("refund ORD-42", agent="billing", key=key)).pending_approvals[0]


async def test_each_need_of_a_person_is_told_and_signed_without_its_arguments(
    receiver, monkeypatch
):
    monkeypatch.setenv("DELTA_WEBHOOK_SECRET", SECRET)
    began = int(time.time())
    async with serving(webhook_url=receiver.url.replace("//", "//user:word@")) as site:
        approval = await request_approval(site.delta, "a")
        await receiver.hears(approval)
        [call] = (await site.send("wire ORD-42", key="b")).unresolved
        await receiver.hears(call)
    told = {"approval.requested": approval, "outcome.unknown": call}
    for (request, body), (kind, question) in zip(receiver.requests, told.items(), strict=True):
        notice, headers = json.loads(body), request.headers
        assert (notice["type"], notice["data"]["id"]) == (kind, question.id)
        assert (notice["data"]["key"], notice["data"]["action"]) == (question.key, question.action)
        assert b"ORD-42" not in body and began <= int(headers["webhook-timestamp"]) <= time.time()
        signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
        signature = base64.b64encode(hmac.digest(KEY, signed, "sha256")).decode()
        assert headers["webhook-signature"] == f"v1,{signature}"
        assert headers["authorization"] == f"Basic {base64.b64encode(b'user:word').decode()}"


async def test_a_notice_is_retried_until_taken_and_never_redirected(receiver, caplog):
    receiver.script = [500, "hang up", 429, 307]
    async with telling(receiver) as delta:
        first, second = await request_approval(delta, "a"), await request_approval(delta, "b")
        await receiver.hears(second)
    assert receiver.ids == [first.id] * 5 + [second.id]
    assert {request.path for request, _ in receiver.requests} == {"/hook/a-secret-path"}
    assert "did not take" in caplog.text and "a-secret-path" not in caplog.text


async def test_a_notice_that_is_refused_ten_times_does_not_hold_up_the_next(receiver):
    receiver.script = [400] * 10
    async with telling(receiver) as delta:
        first, second = await request_approval(delta, "a"), await request_approval(delta, "b")
        await receiver.hears(second)
    assert receiver.ids == [first.id] * 10 + [second.id]


async def test_retries_stop_once_nobody_is_needed(receiver):
    receiver.otherwise = 503
    async with telling(receiver) as delta:
        first = await request_approval(delta, "a")
        await receiver.hears(first)
        await delta.reject(first.id)
        await receiver.hears(await request_approval(delta, "b"))


async def test_what_was_not_taken_or_came_meanwhile_is_told_after_a_restart(receiver, store):
    async with create_shop(store) as delta:
        earlier = await request_approval(delta, "a")
    receiver.script, receiver.otherwise = [204, 204], 503
    async with telling(receiver, store) as delta:
        await receiver.hears(earlier)
        taken, refused = await request_approval(delta, "b"), await request_approval(delta, "c")
        await receiver.hears(refused)
    async with create_shop(store) as delta:
        meanwhile = await request_approval(delta, "d")
    receiver.otherwise, attempts = 204, receiver.ids.count(refused.id)
    async with telling(receiver, store):
        await receiver.hears(meanwhile)
    assert receiver.ids.count(refused.id) > attempts
    assert [each for each in receiver.ids if each != refused.id] == [
        earlier.id,
        taken.id,
        meanwhile.id,
    ]


async def test_of_two_servers_one_tells_and_the_other_takes_over(receiver, tmp_path, monkeypatch):
    monkeypatch.setattr(webhook, "_STANDBY_SECONDS", 0.01)
    hook = Webhook(receiver.url, SECRET)
    async with create_shop(str(tmp_path / "delta.db")) as delta, delta.replace() as other:
        first_server = hook.sending(delta)
        await first_server.__aenter__()
        await receiver.hears(first := await request_approval(delta, "a"))
        async with hook.sending(other):
            second, third = await asyncio.gather(
                request_approval(delta, "b"), request_approval(other, "c")
            )
            await receiver.hears(last := await request_approval(other, "d"))
            await first_server.__aexit__(None, None, None)
            await receiver.hears(await request_approval(other, "e"))
    # The last one's answer may have been cut off, in which case it is rightly told again.
    assert [receiver.ids.count(each.id) for each in (first, second, third)] == [1, 1, 1]
    assert receiver.ids.count(last.id) <= 2


@pytest.mark.parametrize(
    ("url", "secret", "mention"),
    [
        ("hooks", SECRET, "https://"),
        ("ftp://127.0.0.1/", SECRET, "https://"),
        ("http://127.0.0.1/", "", "DELTA_WEBHOOK_SECRET"),
        ("http://127.0.0.1/", "whsec_not base64", "base64"),
    ],
)
def test_a_webhook_that_cannot_work_is_refused_at_the_start(url, secret, mention):
    with pytest.raises(ConfigurationError, match=mention):
        Webhook(url, secret)


async def test_a_threshold_is_posted_once_with_the_same_id_on_a_retry(receiver):
    async with telling(receiver) as delta:
        await receiver.hears(await request_approval(delta, "first"))
        receiver.script, receiver.requests = [500], []
        await delta.create_account(Account("a/b", Budget(tokens=10**5), None, thresholds=[1]))
        while not (await delta.get_account("a/b")).spent.tokens > 2000:
            await delta.send("Hello", agent="billing", account="a/b")
        await receiver.hears(await request_approval(delta, "last"))
    notices = [json.loads(body) for _, body in receiver.requests[:-1]]
    data = {"id": receiver.ids[0], "account": "a/b", "period": None, "percent": 1}
    assert [(each["type"], each["data"]) for each in notices] == [("account.threshold", data)] * 2
