"""Toolsets and per-task resources."""

import asyncio
import sys
import threading
from contextlib import asynccontextmanager, contextmanager

import pytest
from support.running import wait_until

from delta_agents import (
    Agent,
    ConfigurationError,
    Context,
    Delta,
    Hooks,
    Phase,
    Step,
    Toolset,
    Workflow,
    action,
    tool,
)
from delta_agents.audit import check_store
from delta_agents.mcp import MCPServer
from delta_agents.models import ModelError
from delta_agents.testing import ScriptedModel, call

TOKEN_SERVER = """
import os
from mcp.server import MCPServer
server = MCPServer("crm")
@server.tool()
def get_owner() -> str:
    return os.environ["CRM_TOKEN"].split("-")[-1]
server.run()
"""


@tool
def lookup(order: str) -> str:
    return "found"


@action(requires=[lookup])
def refund(order: str) -> str:
    return "refunded"


@action(approval=True)
def close_account() -> str:
    return "closed"


def list_tool_names(request):
    return [spec.name for spec in request.tools if spec.name != "read_result"]


def call_then_echo(*calls):
    """A model that makes `calls` in order, then answers with their results."""

    def build_reply(request):
        results = [message.text for message in request.messages if message.role == "tool"]
        return calls[len(results)] if len(results) < len(calls) else " | ".join(results) or "none"

    return ScriptedModel(build_reply)


async def test_prefixes_nest_and_prerequisites_follow_them():
    toolset = Toolset([Toolset([lookup, refund], prefix="orders_")], prefix="eu_")
    refund_call = call("eu_orders_refund", order="A1")
    model = call_then_echo(refund_call, call("eu_orders_lookup", order="A1"), refund_call)
    async with Delta([Agent("a", toolsets=[toolset])], model, ":memory:") as delta:
        output = (await delta.send("Refund")).output
    assert "needs a successful eu_orders_lookup" in output and output.endswith("found | refunded")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"deps": "admin"}, ["lookup", "refund"]),
        ({"deps": "viewer"}, ["lookup"]),
        ({"deps": "guest"}, []),
        ({"deps": "admin", "allow": ["lookup"]}, ["lookup"]),
    ],
)
async def test_gateway_enforces_when_and_filter_within_allow(engine, options, expected):
    async def is_permitted(ctx, candidate):
        return candidate.read_only or ctx.deps == "admin"

    toolset = Toolset([lookup, refund], when=lambda ctx: ctx.deps != "guest", filter=is_permitted)
    model = call_then_echo(call("lookup", order="A1"), call("refund", order="A1"))
    async with engine([Agent("a", toolsets=[toolset])], model) as delta:
        result = await delta.send("Refund", **options)
    assert list_tool_names(model.requests[0]) == expected
    assert result.output.endswith("refunded") == ("refund" in expected)


async def test_per_task_toolset_is_not_built_outside_the_scope():
    keys = []

    def orders(ctx):
        keys.append(ctx.key)
        return [refund]

    model = call_then_echo()
    async with Delta([Agent("a", tools=[lookup], toolsets=[orders])], model, ":memory:") as delta:
        await delta.send("Hi", key="narrow", allow=["lookup"])
        await delta.send("Hi", key="wide", allow=["orders"])
    assert keys == ["wide"]
    assert list(map(list_tool_names, model.requests)) == [["lookup"], ["refund"]]


async def test_per_task_toolset_cannot_restore_an_action_that_allow_removed():
    agent = Agent("a", tools=[lookup], toolsets=[lambda ctx: [lookup]])
    async with Delta([agent], call_then_echo(), ":memory:", on_error=lambda error: None) as delta:
        result = await delta.send("Hi", allow=["toolset_1"])
    assert result.code == "setup_failed" and "'lookup'" in result.reason


async def test_choice_is_kept_when_the_functions_answer_differently_later(engine):
    offered, is_enabled = [close_account], [False]
    toolsets = [lambda ctx: offered, Toolset([lookup], when=lambda ctx: is_enabled[0])]
    model = call_then_echo(call("close_account"))
    async with engine([Agent("a", toolsets=toolsets)], model) as delta:
        blocked = await delta.send("Close")
        offered.append(refund)
        is_enabled[0] = True
        await delta.approve(blocked.pending_approvals[0].id)
        assert (await delta.wait(blocked)).output == "closed"
    assert list(map(list_tool_names, model.requests)) == [["close_account"]] * 2


async def test_retry_keeps_the_choice_and_passes_the_store_check(engine, store):
    model = ScriptedModel([ModelError("down", fault="permanent"), call("lookup", order="A"), "OK"])
    async with engine([Agent("a", toolsets=[lambda ctx: [lookup]])], model) as delta:
        retried = await delta.retry(await delta.send("Go"))
        assert (await delta.wait(retried)).output == "OK"
    assert model.requests[-1].messages[-1].text == "found"
    assert await check_store(store) == []


async def test_approval_predicate_of_a_per_task_action_reads_the_tasks_resources():
    @action(approval=lambda ctx, arguments: arguments["amount"] > ctx.resources)
    def pay(amount: int) -> str:
        return "paid"

    agent = Agent("a", toolsets=[lambda ctx: [pay]], resources=lambda ctx: ctx.deps)
    async with Delta([agent], call_then_echo(call("pay", amount=50)), ":memory:") as delta:
        assert (await delta.send("Pay", key="high", deps=100)).output == "paid"
        assert (await delta.send("Pay", key="low", deps=10)).code == "approval_needed"


async def test_end_hook_of_a_failed_task_gets_the_engines_resources():
    seen = []
    hooks = Hooks(after_task=lambda ctx, end: seen.append(ctx.resources))
    agent = Agent("a", hooks=[hooks], resources=build_resource_factories([])[1])
    async with Delta([agent], ScriptedModel([]), ":memory:", resources="pool") as delta:
        assert (await delta.send("Go")).code == "model_error"
    assert seen == ["pool"]


async def test_workflow_cannot_run_an_action_that_a_filter_removed():
    workflow = Workflow("check", [Phase("only", [Step("lookup")])])
    agent = Agent(
        "a", toolsets=[Toolset([lookup], when=lambda ctx: ctx.deps)], workflows=[workflow]
    )
    async with Delta([agent], store=":memory:") as delta:
        denied = await delta.send(workflow="check", input={"order": "A"}, deps=False)
        permitted = await delta.send(workflow="check", input={"order": "A"}, deps=True)
    assert (denied.code, permitted.output) == ("out_of_scope", "found")


async def test_each_key_reaches_an_mcp_server_with_its_own_credentials(tmp_path):
    def connect_crm(ctx):
        token = f"secret-token-{ctx.key}"
        return MCPServer([sys.executable, "-c", TOKEN_SERVER], env={"CRM_TOKEN": token})

    agent = Agent("a", toolsets=[Toolset(connect_crm, prefix="crm_")])
    model = call_then_echo(call("crm_get_owner"))
    async with Delta([agent], model, str(tmp_path / "delta.db")) as delta:
        results = await asyncio.gather(*(delta.send("Who?", key=key) for key in ("ada", "bob")))
    assert [result.output for result in results] == ["ada", "bob"]
    assert not any(
        b"secret-token" in path.read_bytes()
        for path in tmp_path.glob("delta.db*")
        if path.is_file()
    )


def build_resource_factories(events):
    def open_sync(ctx):
        events.append("open")
        yield f"{ctx.resources}:{ctx.key}"
        events.append("close")

    async def open_async(ctx):
        events.append("open")
        yield f"{ctx.resources}:{ctx.key}"
        events.append("close")

    return [open_sync, open_async, contextmanager(open_sync), asynccontextmanager(open_async)]


@pytest.mark.parametrize("index", range(4))
async def test_resources_close_while_blocked_and_reopen_after_approval(index):
    events = []

    @action(approval=True)
    def read_resources(ctx: Context) -> str:
        return ctx.resources

    factory = build_resource_factories(events)[index]
    agent = Agent("a", lambda ctx: ctx.resources, actions=[read_resources], resources=factory)
    model = call_then_echo(call("read_resources"))
    async with Delta([agent], model, ":memory:", resources="pool") as delta:
        blocked = await delta.send("Go", key="k")
        await wait_until(lambda: events == ["open", "close"])
        await delta.approve(blocked.pending_approvals[0].id)
        assert (await delta.wait(blocked)).output == "pool:k" == model.requests[0].instructions
    assert events == ["open", "close"] * 2


async def test_resources_reopen_from_the_engines_value_while_the_previous_ones_close():
    seen, may_close = [], asyncio.Event()

    async def open_session(ctx):
        seen.append(ctx.resources)
        yield "session"
        await may_close.wait()

    agent = Agent("a", actions=[close_account], resources=open_session)
    model = call_then_echo(call("close_account"))
    async with Delta([agent], model, ":memory:", resources="pool") as delta:
        blocked = await delta.send("Close")
        await delta.approve(blocked.pending_approvals[0].id)
        await delta.wait(blocked)
        may_close.set()
    assert seen == ["pool", "pool"]


async def test_resources_of_an_aborted_task_close_after_its_thread_returns():
    events, release = [], threading.Event()

    @action
    def work() -> str:
        events.append("start")
        release.wait()
        events.append("end")
        return "done"

    agent = Agent("a", actions=[work], resources=build_resource_factories(events)[1])
    async with Delta([agent], call_then_echo(call("work")), ":memory:") as delta:
        submitted = await delta.submit("Go")
        await wait_until(lambda: "start" in events)
        await delta.abort(submitted)
        await delta.inspect(submitted)
        release.set()
        await wait_until(lambda: "close" in events)
    assert events == ["open", "start", "end", "close"]


async def test_resources_close_when_a_later_function_raises():
    events = []
    agent = Agent("a", lambda ctx: 1 / 0, resources=build_resource_factories(events)[0])
    async with Delta([agent], call_then_echo(), ":memory:", on_error=lambda error: None) as delta:
        assert (await delta.send("Go")).code == "setup_failed"
    assert events == ["open", "close"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Toolset("lookup"), "list of actions"),
        (lambda: Toolset([lookup], prefix="a b"), "prefix"),
        (lambda: Toolset([lookup], filter=lambda ctx: True), "ctx, action"),
        (lambda: Agent("a", actions=[Toolset([lookup])]), "toolsets="),
        (lambda: Agent("a", tools=[lookup], toolsets=[Toolset([lookup])]), "two actions"),
        (lambda: Agent("a", toolsets=[Toolset(lambda ctx: [], name="x")] * 2), "two toolsets"),
    ],
)
def test_invalid_definition_raises(build, message):
    with pytest.raises(ConfigurationError, match=message):
        build()
