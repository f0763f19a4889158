"""A tool's context can look, but can change nothing."""

import pytest
from support.single_agent import sqlite_only
from support.team import echo_results, make_team_model

from delta_agents import Agent, ConfigurationError, Context, action, tool
from delta_agents.testing import call

WRITES = {
    "delegate": lambda ctx: ctx.delegate("Help", agent="b"),
    "send_message": lambda ctx: ctx.send_message("hi", to="b"),
    "unsend_message": lambda ctx: ctx.unsend_message("msg_1"),
    "remember": lambda ctx: ctx.remember("a note"),
    "forget": lambda ctx: ctx.forget("memory_1"),
}


@sqlite_only
@pytest.mark.parametrize("write", WRITES)
async def test_a_tool_that_tries_to_write_is_told_to_be_an_action(engine, write):
    @tool
    async def look(ctx: Context) -> None:
        await WRITES[write](ctx)

    errors, agents = [], [Agent("a", tools=[look]), Agent("b")]
    async with engine(
        agents, make_team_model(a=[call("look"), echo_results]), on_error=errors.append
    ) as delta:
        await delta.send("go", agent="a")
        assert await delta.inbox("b") == await delta.memories("a") == []
    [error] = errors
    assert isinstance(error, ConfigurationError) and "make it an @action" in str(error)


async def test_a_tool_can_recall(engine):
    @tool
    async def look(ctx: Context) -> str:
        return (await ctx.recall("tea"))[0].text

    model = make_team_model(a=[call("remember", text="likes tea"), call("look"), echo_results])
    async with engine([Agent("a", tools=[look], memory=True)], model) as delta:
        assert (await delta.send("go")).output.endswith("| likes tea")


def test_an_action_cannot_be_listed_as_a_tool():
    with pytest.raises(ConfigurationError, match="belongs in actions="):
        Agent("a", tools=[action(name="pay")(lambda: "paid")])
