"""Tool search: its cost, its effect on the prefix, and the gateway behind `call_tool`."""

import json
from decimal import Decimal
from itertools import pairwise, product

import pytest
from support.provider import Provider

from delta_agents import Agent, Budget, Delta, Toolset, action, tool
from delta_agents.models import ToolCall
from delta_agents.testing import ScriptedModel, call

VERBS = [
    "get",
    "list",
    "create",
    "update",
    "delete",
    "archive",
    "export",
    "restore",
    "share",
    "count",
]
SERVICES = ["billing", "crm", "wiki", "payroll", "calendar"]
NOUNS = [
    "invoice",
    "contact",
    "page",
    "report",
    "event",
    "user",
    "label",
    "comment",
    "file",
    "note",
]
LARGE = Budget(tokens=2_000_000)


def create_tool(verb, service, noun):
    def run(identifier: str, limit: int = 10) -> str:
        return f"{verb} {noun} {identifier}"

    description = f"{verb.title()} {noun}s in the {service} service, given an identifier."
    return tool(run, name=f"{service}_{verb}_{noun}", description=description)


@pytest.fixture(scope="module")
def tools():
    return [create_tool(*words) for words in product(VERBS, SERVICES, NOUNS)]


@action(approval=True)
def refund(amount: Decimal) -> str:
    """Return money to a customer."""
    return f"refunded {amount}"


def wrap_call(name, /, **arguments):
    return call("call_tool", name=name, arguments=arguments)


@pytest.mark.parametrize("wire", ["chat", "responses", "anthropic", "bridge"])
async def test_500_tools_cost_under_a_tenth_and_requests_only_grow(tools, wire):
    async def run_task(script, **options):
        with Provider(script) as provider:
            agent = Agent("a", tools=tools, budget=LARGE, **options)
            async with Delta([agent], provider.create_model(wire), ":memory:") as delta:
                (await delta.send("Export invoice 7")).raise_for_status()
        assert provider.requests[-1].messages[-1].text == "export invoice 7"
        return provider.requests

    name = "billing_export_invoice"
    plain = await run_task([call(name, identifier="7"), "Done"], tool_search=False)
    search = call("search_tools", query="exporting billing invoices")
    searched = await run_task([search, wrap_call(name, identifier="7"), "Done"])
    assert json.loads(searched[1].messages[-1].text)[0]["name"] == name
    for earlier, later in pairwise(searched):
        assert later.body["tools"] == earlier.body["tools"]
        assert later.messages[: len(earlier.messages)] == earlier.messages
    searched_tokens, plain_tokens = (sum(r.input_tokens for r in run) for run in (searched, plain))
    assert searched_tokens < plain_tokens / 10


@pytest.mark.parametrize(("count", "is_searched"), [(50, False), (51, True)])
async def test_search_starts_above_50_tools_and_keeps_preloaded_ones(tools, count, is_searched):
    model = ScriptedModel(["Hi"])
    agent = Agent("a", tools=tools[: count - 1], toolsets=[Toolset([refund], preload=True)])
    async with Delta([agent], model, ":memory:") as delta:
        (await delta.send("Hi")).raise_for_status()
    names = [spec.name for spec in model.requests[0].tools]
    assert "refund" in names
    assert ("search_tools" in names) == (tools[0].name not in names) == is_searched


async def test_wrapped_call_is_approved_as_the_real_action_with_exact_numbers(engine):
    text = '{"name": "refund", "arguments": {"amount": 0.12345678901234567891}}'
    model = ScriptedModel([ToolCall("call_tool", text), "Done"])
    agent = Agent("a", actions=[refund], tool_search=True)
    async with engine([agent], model) as delta:
        blocked = await delta.send("Refund")
    [approval] = blocked.pending_approvals
    assert approval.action == "refund"
    async with engine([agent], model) as delta:
        await delta.approve(approval.id)
        await delta.wait(blocked)
        assert [each.action for each in (await delta.inspect(blocked)).executions] == ["refund"]
    assert model.requests[1].messages[-1].text == "refunded 0.12345678901234567891"
    assert model.requests[1].messages[-1].call.name == "call_tool"


async def test_search_and_call_tool_stay_within_the_scope(tools):
    name = tools[0].name
    calls = [
        call("search_tools", query="refund"),
        wrap_call("refund", amount=1),
        wrap_call(name, identifier=[]),
        wrap_call("call_tool", arguments={}),
        call("call_tool", name=name, arguments=[1]),
        call("call_tool", name=name, arguments='{"identifier": "1"}'),
        call(name, identifier="2"),
    ]
    model = ScriptedModel([calls, "Done"])
    agent = Agent("a", actions=[refund], tools=tools[:2], tool_search=True)
    async with Delta([agent], model, ":memory:") as delta:
        (await delta.send("Go", allow=[name])).raise_for_status()
    found, *refusals, encoded, direct = (m.text for m in model.requests[1].messages[2:])
    assert found.startswith("No tools match")
    assert "no action in scope named 'refund'" in refusals[0]
    assert all(text.startswith("Refused") for text in refusals)
    assert (encoded, direct) == ("get invoice 1", "get invoice 2")


async def test_own_action_named_call_tool_disables_automatic_search(tools):
    def call_tool(name: str) -> str:
        return "own"

    model = ScriptedModel([call("call_tool", name=tools[0].name), "Done"])
    agent = Agent("a", tools=[*tools[:60], call_tool], budget=LARGE)
    async with Delta([agent], model, ":memory:") as delta:
        await delta.send("Go")
    assert model.requests[1].messages[-1].text == "own"
