"""What being on a team adds to a request."""

import json

import pytest
from support.provider import API_KEY, Provider
from support.team import make_pay_action

from delta_agents import Agent, Delta
from delta_agents.models import Message, Request, resolve_model
from delta_agents.models.messages import ToolSpec
from delta_agents.runtime.builtins.read_result import READ_RESULT

GOAL, INSTRUCTIONS = "Pay 5 for order ORD-42.", "You handle payments."
PEERS = {"billing": "Refunds orders.", "shipping": "Tracks parcels.", "returns": "Books returns."}
PAY, _ = make_pay_action()
MOST_ADDED_BYTES = 1125
"""450 tokens at 2.5 bytes each. The text measures over 4: see docs/delegation.md."""


@pytest.fixture
def provider():
    with Provider(lambda _: "ok") as provider:
        yield provider


@pytest.fixture(
    params=["openai:gpt-5-mini", "openai-chat:gpt-5-mini", "anthropic:claude-haiku-4-5"]
)
def model(request, provider):
    return resolve_model(request.param, base_url=provider.url, api_key=API_KEY)


def last_prompt(provider):
    """The parts of the request that a provider counts as input, as compact JSON."""
    body = provider.requests[-1].body
    counted = ("instructions", "system", "tools", "messages", "input")
    return json.dumps({name: body[name] for name in counted if name in body}, separators=(",", ":"))


async def send_beside(others, model):
    agent = Agent("a", INSTRUCTIONS, actions=[PAY], team="x")
    async with Delta([agent, *others], model, ":memory:") as delta:
        (await delta.send(GOAL, agent="a")).raise_for_status()


async def test_an_agent_with_no_peers_adds_only_read_result_to_a_bare_loop(provider, model):
    await model.request(
        Request(
            INSTRUCTIONS,
            [Message("user", GOAL)],
            (
                PAY.spec,
                ToolSpec(READ_RESULT.name, READ_RESULT.description, READ_RESULT.signature.schema),
            ),
            99,
        )
    )
    bare = last_prompt(provider)
    await send_beside([Agent("stranger", team="y")], model)
    assert last_prompt(provider) == bare


async def test_the_team_tools_and_a_roster_of_three_add_at_most_450_tokens(provider, model):
    await send_beside([], model)
    alone = last_prompt(provider)
    await send_beside([Agent(n, description=d, team="x") for n, d in PEERS.items()], model)
    together = last_prompt(provider)
    assert all(text in together for text in ("unsend_message", *PEERS.values()))
    assert len(together) - len(alone) <= MOST_ADDED_BYTES
