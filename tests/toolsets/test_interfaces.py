"""Instructions, toolsets, skills and tool search together: over HTTP, and across `kill -9`."""

import asyncio
import os
import signal

import httpx2
import pytest
from support.provider import Provider
from support.running import start_python_process

from delta_agents import Agent, Context, Delta, SyncDelta, Toolset, action
from delta_agents.audit import check_store
from delta_agents.server import create_app
from delta_agents.testing import ScriptedModel, call

WORKER = """
import sys
from toolsets.test_interfaces import create_engine
create_engine(*sys.argv[1:], "first").send("Go", key="ada", idempotency_key="goal")
"""


def create_agent(skills, version):
    @action(idempotent=True)
    def sync_account(ctx: Context) -> str:
        if version == "first":
            os.kill(os.getpid(), signal.SIGKILL)
        return ctx.resources

    def delete_account() -> str:
        return "deleted"

    def build_reply(request):
        results = [message.text for message in request.messages if message.role == "tool"]
        calls = [
            call("load_skill", name="sync"),
            call("call_tool", name="crm_sync_account", arguments={}),
            call("call_tool", name="delete_account", arguments={}),
        ]
        if len(results) < len(calls):
            return calls[len(results)]
        return "|".join([request.instructions, *(text[:20] for text in results)])

    return Agent(
        "a",
        lambda ctx: f"{version} text for {ctx.key}",
        toolsets=[
            Toolset(lambda ctx: [sync_account], prefix="crm_"),
            Toolset([delete_account], when=lambda ctx: version == "second"),
        ],
        resources=lambda ctx: f"{version} session",
        skills=skills,
        tool_search=True,
        model=ScriptedModel(build_reply),
    )


def create_engine(store, skills, version):
    return SyncDelta([create_agent(skills, version)], store=store)


@pytest.fixture
def skills(tmp_path):
    directory = tmp_path / "sync"
    directory.mkdir()
    (directory / "SKILL.md").write_text("---\nname: sync\ndescription: Syncing.\n---\nSync once.")
    return directory


def test_recovery_keeps_the_text_and_the_choice_and_reopens_resources(store, skills):
    with start_python_process(WORKER, store, skills) as worker:
        assert worker.wait() == -signal.SIGKILL
    with create_engine(store, skills, "second") as delta:
        result = delta.wait(delta.tasks()[0].id, until_ended=True)
    assert result.output == "first text for ada|Sync once.|second session|Refused: no action i"
    assert asyncio.run(check_store(store)) == []


async def test_goal_sent_over_http_gets_its_keys_setup(store, skills):
    token = "t" * 40
    async with Delta([create_agent(skills, "second")], store=store) as delta:
        transport = httpx2.ASGITransport(create_app(delta, token=token))
        headers = {"Authorization": f"Bearer {token}"}
        async with httpx2.AsyncClient(
            transport=transport, base_url="http://127.0.0.1", headers=headers
        ) as client:
            response = await client.post("/v1/tasks", json={"goal": "Go", "key": "bob"})
            result = await delta.wait(response.json()["task_id"])
    assert result.output == "second text for bob|Sync once.|second session|deleted"


async def test_anthropic_request_has_a_cache_breakpoint_after_the_static_text():
    with Provider(["Hi"]) as provider:
        agent = Agent("a", ["Be brief.", lambda ctx: ctx.key])
        async with Delta([agent], provider.create_model("anthropic"), ":memory:") as delta:
            (await delta.send("Hi", key="ada")).raise_for_status()
    static, dynamic = provider.requests[0].body["system"]
    assert static == {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    assert dynamic["text"].strip() == "ada"


@pytest.mark.parametrize("wire", ["chat", "responses", "bridge"])
async def test_every_other_wire_format_sends_the_joined_text(wire):
    with Provider(["Hi"]) as provider:
        agent = Agent("a", ["Be brief.", lambda ctx: ctx.key])
        async with Delta([agent], provider.create_model(wire), ":memory:") as delta:
            (await delta.send("Hi", key="ada")).raise_for_status()
    assert provider.requests[0].instructions == "Be brief.\n\nada"
