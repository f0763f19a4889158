"""Delta Agents on an in-memory store. The journal, budget and gateway are all still on."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from uuid import uuid4

from common import (
    ANTHROPIC_MODEL,
    API_KEY,
    INSTRUCTIONS,
    MAX_TURNS,
    MODEL,
    TOOLS,
    Chat,
    Run,
    RunWorkflow,
    Setup,
    Stream,
    TokenLimitError,
    get_next_call,
    work,
)
from delta_agents import Agent, Budget, Delta, Phase, Step, TextDelta, Workflow
from delta_agents.models import (
    Anthropic,
    Model,
    OpenAIChat,
    OpenAIResponses,
    Reply,
    Request,
    ToolCall,
    Usage,
)
lazy from support_agent import SUPPORT_INSTRUCTIONS, SUPPORT_TOOLS

TOKEN_LIMIT = "Budget(tokens=)"
LARGE_BUDGET = Budget(tokens=100_000_000)
WIRES = {
    "chat": (OpenAIChat, MODEL),
    "responses": (OpenAIResponses, MODEL),
    "anthropic": (Anthropic, ANTHROPIC_MODEL),
}


async def build_reply(request: Request) -> Reply:
    messages = request.messages
    n = await get_next_call(messages[0].text, len(messages) // 2)
    if n is None:
        return Reply("done", usage=Usage(100, 20))
    return Reply("", [ToolCall("work", f'{{"n": {n}}}', f"call_{n}")], Usage(100, 20))


class ScriptedModel(Model):
    name = MODEL
    request = staticmethod(build_reply)


def make_engine(
    setup: Setup, store: str, instructions: str = INSTRUCTIONS, **agent_options: Any
) -> Delta:
    model: Model
    if setup.base_url:
        model_class, name = WIRES[setup.wire]
        model = model_class(name, base_url=setup.base_url, api_key=API_KEY)
    else:
        model = ScriptedModel()
    budget = Budget(tokens=setup.token_limit) if setup.token_limit else LARGE_BUDGET
    agent = Agent("bench", instructions, **{"actions": TOOLS} | agent_options)
    return Delta([agent], model, store, default_budget=budget, max_steps=MAX_TURNS)


def make_run(delta: Delta) -> Run:
    async def run_goal(goal: str) -> str:
        result = await delta.send(goal, key=str(uuid4()))
        if result.code == "budget_exhausted":
            raise TokenLimitError(result.reason)
        return str(result.raise_for_status().output)

    return run_goal


@asynccontextmanager
async def open_agent(setup: Setup, store: str = ":memory:") -> AsyncGenerator[Run]:
    async with make_engine(setup, store) as delta:
        yield make_run(delta)


@asynccontextmanager
async def open_stream(setup: Setup, store: str = ":memory:") -> AsyncGenerator[Stream]:
    async def stream_goal(goal: str) -> AsyncIterator[str]:
        async for item in delta.stream(goal, key=str(uuid4())):
            if isinstance(item, TextDelta):
                yield item.text

    async with make_engine(setup, store) as delta:
        yield stream_goal


@asynccontextmanager
async def open_chat(setup: Setup, store: str = ":memory:") -> AsyncGenerator[Chat]:
    async def stream_turn(key: str, goal: str) -> AsyncIterator[str]:
        async for item in delta.stream(goal, key=key):
            if isinstance(item, TextDelta):
                yield item.text

    options = {"actions": SUPPORT_TOOLS, "history": True}
    async with make_engine(setup, store, SUPPORT_INSTRUCTIONS, **options) as delta:
        yield stream_turn


def make_workflow(steps: int) -> Workflow:
    calls = [Step(work, {"n": n}, name=f"step_{n}") for n in range(steps)]
    return Workflow("chain", [Phase("all", calls)])


@asynccontextmanager
async def open_workflow(
    setup: Setup, steps: int, store: str = ":memory:"
) -> AsyncGenerator[RunWorkflow]:
    async def run_workflow() -> int:
        result = await delta.send(workflow="chain", input={}, key=str(uuid4()))
        return int(result.raise_for_status().output["n"])

    async with make_engine(setup, store, workflows=[make_workflow(steps)]) as delta:
        yield run_workflow
