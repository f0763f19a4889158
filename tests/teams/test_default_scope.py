"""A goal's default scope is its agent's own team and the agents in `delegates_to`."""

import pytest
from support.single_agent import make_refund_action

from delta_agents import Agent, ConfigurationError, InvalidArgumentError
from delta_agents.testing import ScriptedModel, call


def choose_reply(request):
    if any(message.role == "tool" for message in request.messages):
        return "Done"
    if request.agent == "billing":
        return call("refund", amount=49)
    return call("delegate", agent="billing", goal="Refund 49")


@pytest.mark.parametrize(
    ("root_team", "billing_team", "delegates_to", "expected"),
    [
        (None, None, [], [49]),
        ("finance", "finance", [], [49]),
        (None, "finance", [], []),
        ("support", None, [], []),
        ("support", "finance", [], []),
        (None, "finance", ["billing"], [49]),
        ("support", None, ["billing"], [49]),
        ("support", "finance", ["billing"], [49]),
    ],
)
async def test_default_scope_covers_own_team_and_delegates_to(
    engine, root_team, billing_team, delegates_to, expected
):
    refund, paid = make_refund_action()
    agents = [
        Agent("root", team=root_team, delegates_to=delegates_to),
        Agent("billing", actions=[refund], team=billing_team),
    ]
    async with engine(agents, ScriptedModel(choose_reply)) as delta:
        assert (await delta.send("Go", agent="root")).output == "Done"
        assert paid == expected
        await delta.send("Go", agent="root", allow=[])
        assert paid == expected


async def test_delegates_to_does_not_open_mail(engine):
    agents = [Agent("root", team="a", delegates_to=["billing"]), Agent("billing", team="b")]
    async with engine(agents, ScriptedModel(choose_reply)) as delta:
        with pytest.raises(InvalidArgumentError, match="not on a team"):
            await delta.message("Hello", to="billing", sender="root")


async def test_send_raises_when_delegates_to_names_an_unknown_agent(engine):
    agents = [Agent("root", delegates_to=["biling"]), Agent("billing")]
    async with engine(agents, ScriptedModel(choose_reply)) as delta:
        with pytest.raises(ConfigurationError, match=r"delegates_to.*'billing'"):
            await delta.send("Go", agent="root")


@pytest.mark.parametrize("delegates_to", ["billing", [1], ["root"], None])
def test_agent_rejects_invalid_delegates_to(delegates_to):
    with pytest.raises(ConfigurationError, match="delegates_to"):
        Agent("root", delegates_to=delegates_to)
