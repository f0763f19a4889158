"""A support team whose goals say what happens, and a server for it on loopback."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from decimal import Decimal

import httpx2
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from support.running import wait_until

from delta_agents import (
    Account,
    Agent,
    Budget,
    Context,
    Delta,
    Phase,
    Price,
    Schedule,
    Workflow,
    action,
)
from delta_agents.models import ModelError, ToolCall
from delta_agents.server import create_app, serve, tokens
from delta_agents.testing import ScriptedModel, call

ADMIN = "the-admins-token"
KEY = "key-of-the-owner"
PRIVATE = "private-words"
EXACT_AMOUNT = "12345678901234.56789"


@dataclass
class World:
    """What the actions did, and what they wait for."""

    refunds: list = field(default_factory=list)
    released: asyncio.Event = field(default_factory=asyncio.Event)


@action(approval=True)
async def refund(ctx: Context, order: str, amount: Decimal) -> str:
    """Refund an order."""
    ctx.resources.refunds.append((order, amount))
    return f"Refunded {amount} for {order}."


@action(timeout_ms=1)
async def wire(note: str) -> None:
    """Send money through a bank that never answers."""
    await asyncio.Event().wait()


@action(idempotent=True)
async def hold(ctx: Context) -> str:
    """Wait until the test lets go."""
    await ctx.resources.released.wait()
    return "Released."


@action
async def note(ctx: Context, text: str) -> str:
    """Remember something, and show the deps."""
    await ctx.remember(text)
    return json.dumps(ctx.deps)


@action
async def report() -> str:
    """Return a long text."""
    return "line\n" * 11_000 + "END-OF-REPORT"


class Claim(BaseModel):
    text: str


def choose_reply(request):
    """A goal is a verb and a text. Any other goal is echoed."""
    results = [message.text for message in request.messages if message.role == "tool"]
    if results:
        return results[-1][:1000]
    goal = request.messages[0].text.partition("\n")[0]
    verb, _, text = goal.partition(" ")
    if verb in ("fail", "drop"):
        raise ModelError("The key is not valid.", fault="permanent", billed=verb == "drop")
    return {
        "refund-exact": ToolCall(
            "refund", f'{{"order": {json.dumps(text)}, "amount": {EXACT_AMOUNT}}}'
        ),
        "report": call("report"),
        "delegate": call("delegate", agent="billing", goal=text),
        "refund": call("refund", order=text, amount="120"),
        "wire": call("wire", note=text),
        "hold": call("hold"),
        "note": call("note", text=text),
    }.get(verb, goal)


def create_shop(store=":memory:", **options):
    agents = [
        Agent("triage", description="Answers customers.", team="support"),
        Agent(
            "billing",
            actions=[refund, wire, hold, note, report],
            workflows=[Workflow("file_claim", [Phase("record", [note])], input=Claim)],
            team="support",
            memory=True,
        ),
    ]
    model = ScriptedModel(choose_reply, price=Price(input="1", output="5"), max_output_tokens=600)
    accounts = [Account("retail", Budget(tokens=1_000_000))]
    given = {"resources": World(), "accounts": accounts, "drain_ms": 0} | options
    return Delta(agents, model, store, **given)


def build_auth_header(secret):
    return {"Authorization": f"Bearer {secret}"}


def client(address, secret=None):
    # Nothing here uses TLS, and loading the certificates takes longer than most tests.
    headers = build_auth_header(secret) if secret else {}
    return httpx2.AsyncClient(
        base_url=address, headers=headers, timeout=None, trust_env=False, verify=False
    )


@dataclass
class Site:
    delta: Delta
    world: World
    address: str
    admin: httpx2.AsyncClient
    stack: AsyncExitStack
    server: asyncio.Task

    async def client(self, secret=None):
        return await self.stack.enter_async_context(client(self.address, secret))

    async def secret(self, role, name=None, **limits):
        name = name or f"{role}-{len(await tokens.list(self.delta))}"
        return (await tokens.create(self.delta, name, role, **limits))[1]

    async def as_role(self, role, name=None, **limits):
        return await self.client(await self.secret(role, name, **limits))

    async def signed_in(self, secret=ADMIN):
        """A client with a console session, which sends the CSRF token as the pages do."""
        browser = await self.client()
        assert (await browser.post("/login", data={"token": secret})).status_code == 303
        page = (await browser.get("/")).text
        browser.headers["X-CSRF-Token"] = page.split('"csrf-token" content="')[1].split('"')[0]
        return browser

    async def send(self, goal, agent="billing", **options):
        return await self.delta.send(goal, agent=agent, **options)

    async def holding(self, **options):
        """The id of a task that runs until `world.released` is set."""
        task_id = (await self.delta.submit("hold", agent="billing", **options)).task_id

        async def in_action():
            return [e for e in (await self.delta.inspect(task_id)).executions if e.verdict]

        await wait_until(in_action)
        return task_id

    async def stop(self):
        self.server.cancel()
        with suppress(asyncio.CancelledError):
            await self.server


@asynccontextmanager
async def serving(store=":memory:", token=ADMIN, **options):
    world, ready = World(), asyncio.get_running_loop().create_future()
    async with create_shop(store, resources=world) as delta, AsyncExitStack() as stack:
        server = asyncio.create_task(
            serve(delta, port=0, token=token, on_ready=ready.set_result, **options)
        )
        await asyncio.wait([server, ready], return_when=asyncio.FIRST_COMPLETED)
        address = server.result() if server.done() else ready.result()
        admin = await stack.enter_async_context(client(address, token))
        site = Site(delta, world, address, admin, stack, server)
        try:
            yield site
        finally:
            await site.stop()


async def stock(site):
    """Something of `KEY`'s for each parameter of a path, in a state that its route accepts."""
    delta = site.delta
    for task in await delta.tasks(key=KEY):
        await delta.abort(task.id)
    batch = await delta.submit_batch([PRIVATE], agent="triage", key=KEY, name=PRIVATE)
    await batch.wait()
    await site.send(f"note {PRIVATE}", key=KEY)
    failed = await site.send(PRIVATE, key=KEY, budget=Budget(tokens=1))
    wired = await site.send(f"wire {PRIVATE}", key=KEY)
    for risky in wired.pending_approvals:  # An action that keeps timing out comes to need one.
        await delta.approve(risky.id)
    [call] = (await delta.wait(wired)).unresolved
    await delta.abort(call.task_id)
    [approval] = (await site.send(f"refund {PRIVATE}", key=KEY)).pending_approvals
    await delta.set_schedule("refund", Schedule("0 0 29 2 *"), PRIVATE, agent="triage", key=KEY)
    await delta.set_history("triage", [{"role": "user", "content": PRIVATE}], key=KEY)
    await delta.message(PRIVATE, sender="billing", to="triage", key=KEY)
    return {
        "task_id": approval.task_id,
        "batch_id": batch.id,
        "failed_id": failed.task_id,
        "approval_id": approval.id,
        "call_id": call.id,
        "message_id": (await delta.message(PRIVATE, to="billing", key=KEY)).id,
        "memory_id": (await delta.memories("billing", key=KEY))[0].id,
        "token_id": (await tokens.create(delta, f"spare-{call.id}"))[0].id,
        "agent": "billing",
        "name": "refund",
    }


def get_problem(response):
    """The status and code of a refusal, once its form is checked."""
    assert response.headers["content-type"] == "application/problem+json", response.text
    body = response.json()
    assert body["status"] == response.status_code and body["title"] and body["detail"]
    return response.status_code, body["code"]


async def iter_frames(response):
    """The id, name and data of each server-sent event."""
    fields = {}
    async for line in _iter_lines(response):
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
            continue
        if "data" in fields:
            yield fields.get("id"), fields["event"], json.loads(fields["data"])
        fields = {}


async def _iter_lines(response):
    # Not `aiter_lines`, which also breaks at U+2028, as no event reader does.
    rest = b""
    async for chunk in response.aiter_bytes():
        *whole, rest = (rest + chunk).replace(b"\r", b"\n").split(b"\n")
        for line in whole:
            yield line.decode()


@asynccontextmanager
async def hosting(app):
    """Any ASGI app on loopback, as its owner would run it."""
    config = uvicorn.Config(app, port=0, ws="none", log_config=None, timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    running = asyncio.create_task(server.serve())
    try:
        await wait_until(lambda: server.started or running.done())
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        await running


@asynccontextmanager
async def mounted(prefix):
    delta = create_shop()

    @asynccontextmanager
    async def lifespan(_):
        async with delta:
            yield

    app = FastAPI(lifespan=lifespan)
    app.get("/hello")(lambda: "from the host")
    app.mount(prefix, create_app(delta, token=ADMIN))
    async with hosting(app) as address:
        yield address, delta
