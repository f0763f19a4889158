"""A conversation with tools on a real model."""

import pytest
from support.provider import create_model_at

from delta_agents import Agent, Budget, action

CITIES = {"ORD-42": "Lisbon", "ORD-57": "Oslo", "ORD-63": "Madrid"}
GOALS = (
    "What is the status of order ORD-42?",
    "Call lookup_order for the order ORD-57.",
    "Which city is order ORD-42 in?",
    "Call lookup_order for the order ORD-63.",
    "Which city was the first order that I asked about in?",
)


@pytest.mark.timeout(1800)  # On a busy CPU, the model generates one token a second.
async def test_five_turns_call_tools_and_recall_the_result_of_the_first(engine, meter):
    order_ids = []

    @action(idempotent=True)
    async def lookup_order(order_id: str) -> dict:
        """Look up the status of an order."""
        order_ids.append(order_id)
        return {"order_id": order_id, "status": "shipped", "city": CITIES[order_id]}

    clerk = Agent("clerk", "You are a helpful assistant.", actions=[lookup_order], history=True)
    results = []
    async with engine([clerk], create_model_at(meter.url, "chat", "smollm2")) as delta:
        for goal in GOALS:
            result = await delta.send(goal, key="customer-7", budget=Budget(tokens=20_000))
            print(goal, result.status, repr(result.output), result.spent.tokens, order_ids)
            results.append(result.raise_for_status())
        history = await delta.get_history(key="customer-7")
    assert tuple(message.text for message in history if message.role == "user") == GOALS
    assert sum(result.spent.tokens for result in results) == meter.tokens
    assert set(order_ids) == set(CITIES)
    assert "Lisbon" in results[-1].output
