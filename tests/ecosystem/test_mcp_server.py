import asyncio
import json
import signal
import socket
import sys
from contextlib import suppress
from subprocess import PIPE

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from pydantic import BaseModel
from support.running import wait_until

from delta_agents import (
    Account,
    Agent,
    Budget,
    ConfigurationError,
    Context,
    Delta,
    Money,
    Price,
    action,
)
from delta_agents.mcp import MCPServer, as_server, serve
from delta_agents.testing import ScriptedModel, call

TOKEN = "a-token-that-is-long-enough"


@action(approval=True)
def refund(ctx: Context, amount: int) -> str:
    return f"Refunded {amount} to {ctx.deps}"


def choose_reply(request):
    last = request.messages[-1]
    if request.agent == "billing" and last.role != "tool":
        return call("refund", amount=80)
    return last.text if last.role == "tool" else "Hello"


@pytest.fixture
async def delta(engine):
    team = [
        Agent("greeter", description="Greets.", budget=Budget(tokens=5000), team="front"),
        Agent("billing", actions=[refund], team="back"),
    ]
    model = ScriptedModel(choose_reply, price=Price(input=1, output=1))
    async with engine(team, model, accounts=[Account("guests", Budget(tokens=5000))]) as opened:
        yield opened


async def call_tool(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    return result.structured_content or result.content[0].text


APP = """
from delta_agents import Agent, Delta
from delta_agents.testing import ScriptedModel, call

print("This must not reach the wire.")

def chatty() -> str:
    print("Nor must this.", flush=True)
    print("Nor this, which waits in a buffer.")
    return "ok"

agent = Agent("greeter", description="Greets.", actions=[chatty])
app = Delta([agent], ScriptedModel([call("chatty"), "Hello"]), ":memory:")
"""


async def test_the_official_client_talks_to_the_command_over_stdio(tmp_path, caplog):
    (tmp_path / "app.py").write_text(APP)
    arguments = ["-m", "delta_agents", "mcp", "app:app", "--tokens", "3000"]
    command = StdioServerParameters(command=sys.executable, args=arguments, cwd=tmp_path)
    async with Client(command, mode="legacy") as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        result = await call_tool(client, "send", goal="Hi")
        assert "at most 3000" in await call_tool(client, "send", goal="Hi", max_tokens=3001)
    assert "Failed to parse" not in caplog.text
    assert tools.keys() == {"send", "wait", "abort", "roster"}
    assert "greeter: Greets." in tools["send"].description
    assert (result["status"], result["output"]) == ("completed", "Hello")


SLOW_APP = """
import asyncio, sys
from delta_agents import Agent, Delta
from delta_agents.testing import ScriptedModel, call

async def pay() -> str:
    print("paying", file=sys.stderr, flush=True)
    await asyncio.sleep(1)
    print("paid", flush=True)
    return "paid"

app = Delta([Agent("payer", actions=[pay])], ScriptedModel([call("pay"), "Done"]))
"""


@pytest.mark.parametrize("stop", ["end of input", "SIGINT", "SIGTERM"])
async def test_stopping_the_command_lets_a_call_in_flight_settle(tmp_path, stop):
    (tmp_path / "app.py").write_text(SLOW_APP)
    store = str(tmp_path / "delta.db")
    command = [sys.executable, "-m", "delta_agents", "mcp", "app:app", "--store", store]
    child = await asyncio.create_subprocess_exec(*command, cwd=tmp_path, stdin=PIPE, stderr=PIPE)
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    params = {"name": "send", "arguments": {"goal": "Pay"}, "_meta": meta}
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    child.stdin.write(f"{json.dumps(request)}\n".encode())
    await child.stderr.readuntil(b"paying")
    if stop == "end of input":
        child.stdin.close()
    else:
        child.send_signal(signal.Signals[stop])
    assert b"paid" in await child.stderr.read()
    assert await child.wait() == 0
    async with Delta(store=store) as delta:
        (task,) = await delta.tasks()
        assert [each.result for each in (await delta.inspect(task.id)).executions] == ["paid"]


async def test_a_client_waits_for_the_operators_approval(delta):
    async with Client(as_server(delta, deps="customer-7")) as client:
        blocked = await call_tool(
            client, "send", goal="Refund", agent="billing", deps="someone else"
        )
        assert (blocked["status"], blocked["awaiting_approval"]) == ("blocked", ["refund"])
        roster = (await call_tool(client, "roster"))["result"]
        assert {e["agent"]: e["status"] for e in roster} == {
            "greeter": "idle",
            "billing": "blocked",
        }
        (approval,) = await delta.approvals()
        assert "Unknown tool" in await call_tool(client, "approve", id=approval.id)
        await delta.approve(approval.id)
        done = await call_tool(client, "wait", id=blocked["id"])
    assert done["output"] == "Refunded 80 to customer-7"


async def test_aborting_a_queued_goal_leaves_the_task_before_it(delta):
    async with Client(as_server(delta, agents=["billing"])) as client:
        first = await call_tool(client, "send", goal="Refund")
        second = await call_tool(client, "send", goal="Again", wait_seconds=0)
        assert (await call_tool(client, "abort", id=second["id"]))["status"] == "aborted"
        assert (await call_tool(client, "wait", id=first["id"]))["status"] == "blocked"


async def test_a_client_can_lower_the_budget_but_not_raise_it(delta):
    async with Client(as_server(delta, budget=Budget(money=Money("0.05", "USD")))) as client:
        for raised in ({"max_tokens": 5001}, {"max_duration_ms": 10**9}, {"max_money": "0.06"}):
            assert "is at most" in await call_tool(
                client, "send", goal="Hi", agent="greeter", **raised
            )
        assert "negative" in await call_tool(
            client, "send", goal="Hi", agent="greeter", max_tokens=-1
        )
        assert await delta.tasks() == []
        await call_tool(client, "send", goal="Hi", agent="greeter", max_tokens=2000)
        await call_tool(client, "send", goal="Hi", agent="greeter", max_money=0.01)
    budgets = [(task.budget.tokens, str(task.budget.money)) for task in await delta.tasks()]
    assert budgets == [(5000, "0.01 USD"), (2000, "0.05 USD")]


async def test_an_account_limits_what_clients_spend_in_all(delta):
    async with Client(as_server(delta, agents=["greeter"], account="guests")) as client:
        first, again = [
            await call_tool(client, "send", goal="Hi", idempotency_key="a") for _ in "ab"
        ]
        spent = (await delta.get_account("guests")).spent
        await delta.set_account_limit("guests", Budget(tokens=spent.tokens))
        second = await call_tool(client, "send", goal="Hi", idempotency_key="b")
    assert (first["status"], again, second["code"]) == ("completed", first, "budget_exhausted")


@pytest.mark.parametrize("key", [None, "customer-7"])
async def test_a_client_reaches_only_its_own_key_and_the_offered_agents(delta, key):
    other = await delta.send("Private", agent="billing", key=key)
    async with Client(as_server(delta, agents=["greeter"])) as client:
        for tool in ("wait", "abort"):
            assert "no task has the id" in await call_tool(client, tool, id=other.task_id)
        assert "Valid names: greeter." in await call_tool(
            client, "send", goal="Hi", agent="billing"
        )
        assert [each["agent"] for each in (await call_tool(client, "roster"))["result"]] == [
            "greeter"
        ]
    assert (await delta.wait(other)).status == "blocked"


async def test_a_structured_answer_arrives_as_json(engine):
    class Verdict(BaseModel):
        fair: bool

    model = ScriptedModel([call("final_answer", fair=True)])
    async with (
        engine([Agent("judge", output_type=Verdict)], model) as delta,
        Client(as_server(delta)) as client,
    ):
        assert (await call_tool(client, "send", goal="Judge"))["output"] == {"fair": True}


async def test_one_team_calls_another_over_http_with_a_token(delta):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ConfigurationError, match="cannot listen"):
            await serve(delta, port=port, token=TOKEN)
    url = f"http://127.0.0.1:{port}/mcp"
    serving = asyncio.create_task(serve(delta, port=port, token=TOKEN))

    async def status_without_token():
        with suppress(httpx2.ConnectError):
            async with httpx2.AsyncClient() as http:
                return (await http.post(url, json={})).status_code

    assert await wait_until(status_without_token) == 401
    remote = MCPServer(url, headers={"Authorization": f"Bearer {TOKEN}"})
    model = ScriptedModel([call("send", goal="Hi", agent="greeter"), "Done"])
    async with Delta([Agent("caller", actions=[remote])], model, ":memory:") as caller:
        await caller.send("Ask the other team")
    assert '"Hello"' in model.requests[-1].messages[-1].text
    serving.cancel()
    await asyncio.wait([serving])
    socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"port": 0}, "needs a token"),
        ({"agents": ["biling"]}, "did you mean 'billing'"),
        ({"agents": "billing"}, "must be a list"),
        ({"account": "guest"}, "did you mean 'guests'"),
        ({"agents": []}, "no agent to offer"),
        ({"bugdet": Budget()}, "did you mean 'budget'"),
    ],
)
async def test_bad_terms_are_refused_before_serving(delta, options, problem):
    with pytest.raises(ConfigurationError, match=problem):
        await serve(delta, **options)


async def test_server_without_key_uses_the_shared_instance_of_an_agent_with_memory():
    engine = Delta([Agent("desk", memory=True)], ScriptedModel(["Done"]), ":memory:")
    async with engine as delta, Client(as_server(delta)) as client:
        assert (await call_tool(client, "send", goal="Hello"))["status"] == "completed"


async def test_a_goal_that_failed_or_was_aborted_is_an_error_result(delta):
    async with Client(as_server(delta)) as client:
        completed = await client.call_tool("send", {"goal": "Hi", "agent": "greeter"})
        failed = await client.call_tool("send", {"goal": "Hi", "agent": "greeter", "max_tokens": 1})
        blocked = await client.call_tool("send", {"goal": "Refund", "agent": "billing"})
        target = {"id": blocked.structured_content["id"]}
        abort = await client.call_tool("abort", target)
        aborted = await client.call_tool("wait", target)
    results = [completed, failed, blocked, abort, aborted]
    assert [each.is_error for each in results] == [False, True, False, False, True]
    assert failed.structured_content["code"] == "budget_exhausted"
    assert json.loads(failed.content[0].text) == failed.structured_content


async def test_a_client_reads_and_clears_its_conversation_under_a_money_budget(engine):
    model = ScriptedModel(choose_reply, price=Price(input=1, output=1))
    async with engine([Agent("greeter", history=True)], model) as delta:
        await delta.send("Private", key="another")
        async with Client(as_server(delta, budget=Budget(money=Money(1, "USD")))) as client:
            await call_tool(client, "send", goal="Hi", max_tokens=50_000)
            messages = (await call_tool(client, "get_history"))["result"]
            assert [message["content"] for message in messages] == ["Hi", "Hello"]
            await call_tool(client, "clear_history")
        assert await delta.get_history(key="mcp") == []
        assert len(await delta.get_history(key="another")) == 2


async def test_a_client_imports_a_conversation_only_if_the_operator_allows_it(engine):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    async with engine([Agent("greeter", history=True)], ScriptedModel([])) as delta:
        async with Client(as_server(delta)) as client:
            assert (await client.call_tool("set_history", {"messages": messages})).is_error
        async with Client(as_server(delta, import_history=True)) as client:
            await call_tool(client, "set_history", messages=messages)
            invalid = await client.call_tool("set_history", {"messages": [{"role": "user"}]})
            assert invalid.is_error and "messages[0]" in invalid.content[0].text
            assert (await call_tool(client, "get_history"))["result"] == messages
