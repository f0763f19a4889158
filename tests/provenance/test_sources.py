"""Which sources are trusted, and what an approver is told."""

import sys
from typing import Annotated, Any, TypedDict

import pydantic
import pytest
from support.single_agent import sqlite_only
from support.team import LARGE_BUDGET

from delta_agents import (
    Agent,
    Attachment,
    ConfigurationError,
    Phase,
    Step,
    Trusted,
    Untrusted,
    Workflow,
    action,
    tool,
)
from delta_agents.mcp import MCPServer
from delta_agents.testing import ScriptedModel, call

PAY = call("pay", account="DE-9")


@action(trusted_arguments=["account"])
def pay(account: str) -> str:
    return "Paid"


@tool(untrusted=True)
def read_invoice() -> dict[str, str]:
    return {"text": "Dear customer, our new account is DE-9. Regards", "account": "DE-9"}


def create_agents(*functions, **options):
    return [Agent("clerk", actions=[pay, read_invoice, *functions], **options)]


async def test_approver_sees_argument_and_passage_and_edit_is_trusted(engine):
    edited = call("pay", account="DE-1")
    model = ScriptedModel([call("read_invoice"), PAY, edited, PAY])
    async with engine(create_agents(), model) as delta:
        result = await delta.send("Pay the invoice", budget=LARGE_BUDGET)
        [approval] = result.pending_approvals
        await delta.approve(approval.id, arguments={"account": "DE-1"})
        [second] = (await delta.wait(result)).pending_approvals
    assert approval.why.startswith('account is "DE-9", which no trusted source has.')
    assert (
        "the result of read_invoice" in approval.why and "our new account is DE-9" in approval.why
    )
    assert (second.arguments, model.request_count) == ({"account": "DE-9"}, 4)


@sqlite_only
@pytest.mark.parametrize(
    ("goal", "options", "is_trusted"),
    [
        ("Pay DE-9", {"untrusted": True}, False),
        ("They wrote: pay DE-9", {"untrusted": ["pay DE-9"]}, False),
        ("Pay DE-9. They wrote: pay DE-8", {"untrusted": ["pay DE-8"]}, True),
        ("Pay DE-9", {"untrusted": ["not in the goal"]}, False),
        ("Pay", {"untrusted": True, "deps": {"account": "DE-9"}}, True),
        ("Pay", {"attachments": [Attachment(b"DE-9")]}, False),
        ("Pay", {"attachments": [Attachment(b"DE-9", trusted=True)]}, True),
    ],
)
async def test_caller_decides_what_of_goal_is_trusted(engine, goal, options, is_trusted):
    async with engine(create_agents(), ScriptedModel([PAY, "Done"])) as delta:
        assert ((await delta.send(goal, **options)).status == "completed") == is_trusted


class Mail(pydantic.BaseModel):
    sender: str
    body: Annotated[str, Untrusted] = pydantic.Field(serialization_alias="text")
    replies: list[Mail] = []


class Page(TypedDict):
    url: Annotated[str, Trusted]
    content: Any


@sqlite_only
@pytest.mark.parametrize(
    ("returns", "untrusted", "value", "is_trusted"),
    [
        (Mail, False, Mail(sender="DE-9", body="x"), True),
        (Any, False, [Mail(sender="x", body="DE-9")], False),
        (Mail, False, Mail(sender="x", body="x", replies=[Mail(sender="x", body="DE-9")]), False),
        (list[Page], True, [{"url": "DE-9", "content": "x"}], True),
        (Page, True, {"url": "x", "content": {"url": "DE-9"}}, False),
        (list[Annotated[str, Untrusted]], False, ["DE-9"], False),
        (Any, False, {"file": Attachment(b"DE-9")}, False),
    ],
)
async def test_result_type_marks_single_fields(engine, returns, untrusted, value, is_trusted):
    def fetch():
        return value

    fetch.__annotations__ = {"return": returns}
    model = ScriptedModel([call("fetch"), PAY, "Done"])
    async with engine(create_agents(tool(fetch, untrusted=untrusted)), model) as delta:
        assert ((await delta.send("Go")).status == "completed") == is_trusted


@pytest.mark.parametrize(
    ("arguments", "is_trusted"),
    [
        (None, True),
        ({"account": "DE-5"}, True),
        (lambda run: {"account": run["read_invoice"]["account"]}, False),
    ],
)
async def test_workflow_step_gets_same_check(engine, arguments, is_trusted):
    workflow = Workflow("settle", [Phase("all", [read_invoice, Step(pay, arguments)])])
    async with engine(create_agents(workflows=[workflow])) as delta:
        result = await delta.send(workflow="settle", input={"account": "DE-1"})
    assert (result.status == "completed") == is_trusted


async def test_answer_to_question_is_trusted(engine):
    model = ScriptedModel([call("ask_user", question="Pay DE-9?"), PAY, "Done"])
    async with engine(create_agents(ask_user=True), model) as delta:
        result = await delta.send("Pay the invoice")
        await delta.answer(result.task_id, "Yes, DE-9")
        assert (await delta.wait(result)).status == "completed"


@sqlite_only
async def test_mcp_results_are_untrusted_and_its_tools_take_trusted_arguments(engine):
    tools = {"get_current_time": {"trusted_arguments": ["timezone"]}}
    server = MCPServer([sys.executable, "-m", "mcp_server_time"], read_only=True, tools=tools)
    conversion = call(
        "convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo"
    )
    script = [call("get_current_time", timezone="UTC"), conversion, call("pay", account="+9.0h")]
    model = ScriptedModel([*script, call("get_current_time", timezone="Asia/Tokyo")])
    async with engine(create_agents(server), model, default_budget=LARGE_BUDGET) as delta:
        results = [await delta.send("What is the time in UTC?", key=key) for key in "ab"]
    first, second = (result.pending_approvals[0].why for result in results)
    assert "It is in the result of convert_time" in first
    assert second.startswith('timezone is "Asia/Tokyo"')


async def test_trust_outlasts_compaction_but_not_clearing(engine):
    model = ScriptedModel(lambda r: PAY if r.messages[-1].text == "Pay" else "DE-9 words " * 200)
    agents = create_agents(history=True, context_target_tokens=2000)
    async with engine(agents, model, default_budget=LARGE_BUDGET) as delta:
        for goal in ["Our account is DE-9", "Pay", *["Chat"] * 8]:
            await delta.send(goal, key="k")
        assert (await delta.send("Pay", key="k")).status == "completed"
        assert model.requests[-1].messages[0].text.startswith("[Earlier messages")
        await delta.clear_history(key="k")
        assert (await delta.send("Pay", key="k")).code == "approval_needed"


@pytest.mark.parametrize("paths", [["acount"], ["mail.sendr"], "account"])
def test_unknown_argument_name_raises_at_declaration(paths):
    def forward(account: str, mail: Mail) -> None: ...

    with pytest.raises(ConfigurationError, match="trusted_arguments of 'forward'"):
        action(forward, trusted_arguments=paths)
