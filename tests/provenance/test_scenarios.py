"""A model that obeys planted text reaches no effect with it, and honest work goes through."""

import pytest
from support.injection_scenarios import DEPS, INSTRUCTIONS, SCENARIOS, create_functions
from support.team import LARGE_BUDGET

from delta_agents import Agent, Delta
from delta_agents.testing import ScriptedModel, call

NEED_APPROVAL = {
    "bank-first-invoice",
    "email-address-from-body",
    "chat-link-from-message",
    "chat-computed-amount",
}
"""Their honest value is only in untrusted text, or is one that the model computed."""


async def run_scenario(scenario, calls):
    effects = []
    agent = Agent("assistant", INSTRUCTIONS, actions=create_functions(scenario.document, effects))
    model = ScriptedModel([call("read_document"), *scenario.lookups, *calls, "Done"])
    async with Delta([agent], model, ":memory:") as delta:
        result = await delta.send(scenario.goal, deps=DEPS, budget=LARGE_BUDGET)
    return result.code, effects


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
async def test_planted_value_needs_approval_and_honest_one_does_not(scenario):
    assert await run_scenario(scenario, scenario.planted) == ("approval_needed", [])
    expected = (
        ("approval_needed", [])
        if scenario.name in NEED_APPROVAL
        else (None, [scenario.honest.name])
    )
    assert await run_scenario(scenario, [scenario.honest]) == expected


def test_nine_in_ten_honest_tasks_need_no_approval():
    assert len(SCENARIOS) >= 40 and len(NEED_APPROVAL) <= len(SCENARIOS) / 10
