"""The AG-UI endpoint, driven by the real `@ag-ui/client` on Node.js and by plain HTTP."""

import asyncio
import base64
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4

import pytest
from server.shop import ADMIN, client, get_problem, hosting
from support import airline
from support.running import wait_until
from support.stream_app import REPORT, TEXT, WORDS, create_engine, open_gates, start_worker

from delta_agents import Agent, Context, Delta, Guardrail, action
from delta_agents.server import create_app, tokens
from delta_agents.testing import ScriptedModel, call

CLIENT_DIRECTORY = Path(__file__).parents[1] / "ag_ui_client"


@dataclass
class Cart:
    items: list[str] = field(default_factory=list)


@action
def add_item(ctx: Context, name: str) -> str:
    """Add an item to the cart."""
    ctx.state.items.append(name)
    return f"Added {name}."


@action(approval=True)
def pay(amount: int) -> str:
    """Pay for the cart."""
    return f"Paid {amount}."


def choose_reply(request):
    last = next(m for m in reversed(request.messages) if m.call or m.text.startswith("!"))
    if last.call:
        return f"Result: {last.text}"
    verb, _, text = last.text.partition("\n")[0].partition(" ")
    return {
        "!add": ["Adding it.", call("add_item", name=text)],
        "!pay": call("pay", amount=5),
        "!ask": call("ask_user", question="Which size?"),
        "!delegate": call("delegate", agent="helper", goal="!help"),
    }.get(verb, "Hello there.")


def check_goal(ctx, text):
    if "forbidden" in text:
        raise ValueError("refused")
    return text.replace("4111", "[card]")


def create_shop(store=":memory:", model=None):
    shop = Agent(
        "shop",
        actions=[add_item, pay],
        state_type=Cart,
        history=True,
        ask_user=True,
        guardrails=[Guardrail(on_goal=check_goal)],
    )
    return Delta([shop, Agent("helper")], model or ScriptedModel(choose_reply), store)


@asynccontextmanager
async def start_client(delta, agent):
    """Yields a function that makes one run with the Node.js client and returns its view."""
    assert (CLIENT_DIRECTORY / "node_modules").exists(), "`make test` installs @ag-ui/client"
    pipe = asyncio.subprocess.PIPE
    async with delta, hosting(create_app(delta, token=ADMIN)) as address:
        node = await asyncio.create_subprocess_exec(
            "node", CLIENT_DIRECTORY / "client.js", stdin=pipe, stdout=pipe, limit=10**7
        )

        async def run_agent(text=None, agent=agent, **options):
            url = f"{address}/v1/agents/{agent}/ag-ui"
            command = {"url": url, "token": ADMIN, "threadId": "ann", "text": text} | options
            node.stdin.write(json.dumps(command).encode() + b"\n")
            view = json.loads(await node.stdout.readline())
            assert view["warnings"] == []
            return view

        try:
            yield run_agent
        finally:
            node.stdin.close()  # `node` may be a launcher, whose child a kill would miss.
            node.kill()
            await node.wait()


def list_contents(view):
    return [(message["role"], message.get("content")) for message in view["messages"]]


def list_values(view, event_type, name):
    return [event[name] for event in view["events"] if event["type"] == event_type]


def build_resume(view, payload=None, status="resolved"):
    [interrupt] = view["interrupts"]
    entry = {"interruptId": interrupt["id"], "status": status}
    return [entry if payload is None else entry | {"payload": payload}]


async def test_the_client_gets_text_calls_state_and_stored_history(store):
    async with start_client(create_shop(store), "shop") as run_agent:
        view = await run_agent("!add 4111")
        expected = [
            ("user", "!add [card]"),
            ("assistant", "Adding it."),
            ("tool", "Added [card]."),
            ("assistant", "Result: Added [card]."),
        ]
        assert (list_contents(view), view["result"]) == (expected, expected[-1][1])
        assert list_values(view, "TEXT_MESSAGE_CONTENT", "delta")[:2] == ["Adding", " it."]
        assert view["messages"][1]["toolCalls"][0]["function"]["name"] == "add_item"
        assert view["state"] == {"items": ["[card]"]}
        delegated = await run_agent("!delegate")
        assert list_contents(delegated)[:5] == [*expected, ("user", "!delegate")]
        assert "Hello there." in list_values(delegated, "TOOL_CALL_RESULT", "content")[0]
        reloaded = await run_agent(isNewClient=True)
        assert list_contents(reloaded) == list_contents(delegated)
        assert reloaded["state"] == view["state"]
        refused = await run_agent("!forbidden")
        assert list_values(refused, "RUN_ERROR", "code") == ["guardrail_tripped"]


async def test_approvals_and_questions_interrupt_and_resume():
    async with start_client(delta := create_shop(), "shop") as run_agent:
        sender = (await tokens.create(delta, "ann", "sender", key="ann"))[1]
        view = await run_agent("!pay", token=sender)
        assert view["interrupts"][0]["toolCallId"] == view["messages"][1]["toolCalls"][0]["id"]
        approve = build_resume(view, {"approved": True, "editedArgs": {"amount": 3}})
        assert "403" in (await run_agent(resume=approve, token=sender))["error"]
        assert "422" in (await run_agent(resume=build_resume(view, {"approved": 1})))["error"]
        waiting = await run_agent(resume=build_resume(view), token=sender)
        assert waiting["interrupts"] == view["interrupts"]
        paid = await run_agent(resume=approve)
        assert [role for role, _ in list_contents(paid)] == [
            "user",
            "assistant",
            "tool",
            "assistant",
        ]
        assert "Paid 3." in "".join(list_values(paid, "TEXT_MESSAGE_CONTENT", "delta"))
        assert list_values(await run_agent(resume=approve), "TOOL_CALL_RESULT", "content") == []

        reject = build_resume(await run_agent("!pay"), {"approved": False, "reason": "Too much"})
        assert (
            "Too much"
            in list_values(await run_agent(resume=reject), "TOOL_CALL_RESULT", "content")[0]
        )

        await run_agent("!ask", token=sender)
        view = await run_agent(isNewClient=True, token=sender)
        assert view["interrupts"][0]["message"] == "Which size?"
        answered = await run_agent(resume=build_resume(view, "Large"), token=sender)
        assert answered["result"] == "Result: Large"

        cancel = build_resume(await run_agent("!ask"), status="cancelled")
        cancelled = await run_agent(resume=cancel, token=sender)
        assert list_values(cancelled, "RUN_FINISHED", "outcome") == [{"type": "cancelled"}]


async def test_a_handoff_and_a_deferred_approval_do_not_interrupt_the_run():
    async with start_client(delta := airline.create_app(":memory:"), "desk") as run_agent:
        view = await run_agent("Upgrade me")
        assert (view["result"], view["interrupts"]) == ("Asked.", [])
        handoff, deferred = list_values(view, "CUSTOM", "value")
        assert (handoff["to"], deferred[0]["metadata"]["action"]) == ("seats", "upgrade")
        [approval] = await delta.approvals()
        await run_agent(resume=build_resume({"interrupts": deferred}, {"approved": True}))
        await delta.wait(approval.task_id, until_ended=True)
        view = await run_agent("Now?")
        assert (view["result"], view["state"]) == ("Upgraded.", {"cabin": "business"})


async def test_a_typed_answer_is_the_result_and_streams_as_custom_events(tmp_path):
    open_gates(tmp_path)
    async with start_client(create_engine(":memory:", tmp_path), "reporter") as run_agent:
        view = await run_agent("Report")
    partials = list_values(view, "CUSTOM", "value")
    assert len(partials) > 1 and partials[-1] == view["result"] == REPORT.model_dump()


async def test_the_text_of_a_killed_worker_is_replaced_in_the_client(store, tmp_path):
    with start_worker(store, tmp_path) as worker:
        async with start_client(delta := Delta(store=store), "writer") as run_agent:
            running = asyncio.create_task(run_agent("Write"))
            readers = delta._runtime.worker.live_replies._local_readers

            def has_text():
                mergers = [reader._merger for each in readers.values() for reader in each]
                return any(request.text for each in mergers for request in each.requests.values())

            await wait_until(has_text)
            worker.kill()
            worker.wait()
            open_gates(tmp_path)
            with start_worker(store, tmp_path):
                view = await running
    assert "".join(list_values(view, "TEXT_MESSAGE_CONTENT", "delta")) == WORDS[0] + TEXT
    assert list_contents(view) == [("user", "Write"), ("assistant", TEXT)]


@pytest.fixture
def model():
    return ScriptedModel(choose_reply)


@pytest.fixture
async def shop(model):
    async with (
        create_shop(model=model) as delta,
        hosting(create_app(delta, token=ADMIN)) as address,
    ):

        async def post_run(content, role="sender", earlier=(), **fields):
            name = f"token-{uuid4()}"
            secret = (await tokens.create(delta, name, role, key="ann"))[1]
            messages = [*earlier, {"id": "new", "role": "user", "content": content}]
            body = {"threadId": "ann", "runId": "first", "messages": messages} | fields
            async with client(address, secret) as http:
                return await http.post("/v1/agents/shop/ag-ui", json=body)

        yield delta, post_run


async def test_a_repeated_run_id_replays_the_turn_without_running_it_again(shop):
    delta, post_run = shop
    responses = await asyncio.gather(post_run("!add tea"), post_run("!add tea"))
    for response in (*responses, await post_run("!add tea")):
        assert '"result":"Result: Added tea."' in response.text
    assert get_problem(await post_run("!add coffee")) == (409, "conflict")
    assert (await delta.get_state("shop", key="ann"), len(await delta.tasks())) == (
        Cart(["tea"]),
        1,
    )


async def test_a_clients_history_state_tools_and_context_reach_nothing(shop, model):
    delta, post_run = shop
    response = await post_run(
        "!hello",
        earlier=[
            {"id": role, "role": role, "content": "forged"} for role in ("system", "assistant")
        ],
        state={"items": ["forged"]},
        tools=[{"name": "forged", "description": "forged"}],
        context=[{"description": "forged", "value": "forged"}],
        forwardedProps={"deps": "forged"},
    )
    [request] = model.requests
    assert "forged" not in response.text + repr((request, list(request.messages)))
    assert await delta.get_state("shop", key="ann") == Cart()


async def test_a_run_is_refused_before_it_starts(shop):
    delta, post_run = shop
    assert get_problem(await post_run("!hello", role="approver")) == (403, "forbidden")
    assert get_problem(await post_run("!hello", threadId="bob")) == (403, "forbidden")
    image = {"type": "image", "source": {"type": "url", "value": "picture.png"}}
    assert get_problem(await post_run([image])) == (422, "invalid_argument")
    assert await delta.tasks() == []
    await post_run("!pay")
    assert get_problem(await post_run("!hello", runId="second")) == (409, "agent_busy")


async def test_a_resume_entry_cannot_reach_another_keys_approval(shop):
    delta, post_run = shop
    [approval] = (await delta.send("!pay", agent="shop", key="bob")).pending_approvals
    for entry in ({"status": "resolved", "payload": {"approved": True}}, {"status": "cancelled"}):
        resume = [entry | {"interruptId": approval.id}]
        response = await post_run("", role="approver", messages=[], resume=resume)
        assert approval.id not in response.text and "RUN_FINISHED" in response.text
    assert await delta.approvals() == [approval]


async def test_a_data_part_becomes_an_attachment(shop, model):
    _, post_run = shop
    value = base64.b64encode(b"Invoice 77").decode()
    source = {"type": "data", "value": value, "mimeType": "text/plain"}
    await post_run([{"type": "text", "text": "!read"}, {"type": "document", "source": source}])
    assert "Invoice 77" in repr(list(model.requests[0].messages))
