"""The static types of the public API, and the run-time behaviour that they promise."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel

from delta_agents import Agent, Context, Delta, InvalidArgumentError, SyncDelta, action
from delta_agents.testing import ScriptedModel, call

DIRECTORY = Path(__file__).parent


class Ticket(BaseModel):
    priority: int


@pytest.mark.parametrize(
    "command",
    [
        # With the project's options, mypy reuses the cache of the lint run.
        ["mypy", "--config-file", DIRECTORY.parents[1] / "pyproject.toml", DIRECTORY / "usage.py"],
        ["pyright", "--project", DIRECTORY, "--pythonpath", sys.executable],
    ],
    ids=["mypy", "pyright"],
)
def test_type_checker_infers_outputs_and_action_signatures(command, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # Disables its online version check.
    process = subprocess.run(
        [sys.executable, "-m", *command], capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stdout + process.stderr


def test_decorated_action_keeps_its_signature_at_run_time():
    def refund(order_id: str, *, amount: int = 1) -> bool:
        return True

    assert inspect.signature(action(refund)) == inspect.signature(refund)


def test_every_agent_parameter_accepts_an_agent():
    writer = Agent("writer", model=ScriptedModel(["Drafted"]))

    @action(idempotent=True)
    async def draft(ctx: Context) -> str:
        await ctx.send_message("Be brief", to=writer)
        return (await ctx.delegate("Draft", agent=writer)).output

    model = ScriptedModel([call("draft"), call("final_answer", priority=2)])
    support = Agent("support", actions=[draft], output_type=Ticket, history=True, model=model)
    with SyncDelta([support, writer], store=":memory:") as delta:
        assert delta.send("Hi", agent=support, key="a").output == Ticket(priority=2)
        assert model.requests[1].messages[-1].text == "Drafted"
        assert [task.agent for task in delta.tasks(agent=writer)] == ["writer"]
        assert delta.get_history(support, key="a")[0].text == "Hi"
        message = delta.message("Note", to=support, sender=writer)
        assert delta.inbox(support) == delta.outbox(writer) == [message]
        assert delta.memories(support) == []
        assert delta.estimate("draft", agent=support).observations == 1


async def test_client_without_the_agent_decodes_output_when_given_the_agent(engine):
    support = Agent("support", output_type=Ticket)
    model = ScriptedModel([call("final_answer", priority=2)])
    async with engine([support], model), engine() as client:
        result = await client.wait(await client.submit("Hi", agent=support))
    assert result.output == Ticket(priority=2)


async def test_send_raises_when_the_engines_agent_has_another_output_type():
    async with Delta([Agent("support")], ScriptedModel([]), ":memory:") as delta:
        with pytest.raises(InvalidArgumentError, match="another output_type"):
            await delta.send("Hi", agent=Agent("support", output_type=Ticket))
