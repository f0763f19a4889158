"""Whole tasks on a real model, with the spend checked against the server's own usage."""

import pytest
from pydantic import BaseModel
from support.provider import create_model_at

from delta_agents import Agent, Budget, Result, TextDelta, action

# A model this small is fussy: given other words, it may repeat its call and never answer.
QUESTION = "What is the status of order ORD-42?"


@pytest.fixture
def looked_up():
    return []


@pytest.fixture
def clerk(looked_up):
    @action(idempotent=True)
    async def lookup_order(order_id: str) -> dict:
        """Look up the status of an order."""
        looked_up.append(order_id)
        return {"order_id": order_id, "status": "shipped", "city": "Lisbon"}

    return Agent("clerk", instructions="You are a helpful assistant.", actions=[lookup_order])


async def test_an_agent_calls_an_action_and_answers_from_its_result(
    engine, meter, clerk, looked_up, wire
):
    async with engine([clerk], create_model_at(meter.url, wire, "smollm2")) as delta:
        result = await delta.send(QUESTION, agent="clerk")
    print(wire, repr(result.output), "recorded", result.spent.tokens, "reported", meter.tokens)
    assert looked_up == ["ORD-42"]
    assert "Lisbon" in result.raise_for_status().output
    assert result.spent.tokens == meter.tokens


async def test_too_small_a_budget_stops_the_task_inside_it(engine, meter):
    model = create_model_at(meter.url, "chat", "smollm2", host="llamacpp")
    async with engine([Agent("writer", instructions="Write at length.")], model) as delta:
        goal = "Write a story of 2,000 words about a lighthouse."
        result = await delta.send(goal, agent="writer", budget=Budget(tokens=420))
    print(result.reason, "recorded", result.spent.tokens, "reported", meter.tokens)
    assert result.code == "budget_exhausted"
    assert 0 < result.spent.tokens == meter.tokens <= 420


async def test_the_answer_streams(engine, meter, clerk, wire):
    async with engine([clerk], create_model_at(meter.url, wire, "smollm2")) as delta:
        items = [item async for item in delta.stream(QUESTION, agent="clerk")]
    pieces, result = [item.text for item in items if isinstance(item, TextDelta)], items[-1]
    assert isinstance(result, Result)
    assert len(pieces) > 1
    assert "".join(pieces).endswith(result.raise_for_status().output)
    assert result.spent.tokens == meter.tokens


class Person(BaseModel):
    name: str
    age: int


async def test_structured_output_is_typed(engine, meter, wire):
    reader = Agent("reader", instructions="Extract the person.", output_type=Person)
    async with engine([reader], create_model_at(meter.url, wire, "smollm2")) as delta:
        result = await delta.send("Maria is 41 years old.", agent="reader")
    print(wire, repr(result.output), "recorded", result.spent.tokens, "reported", meter.tokens)
    assert result.raise_for_status().output == Person(name="Maria", age=41)
    assert result.spent.tokens == meter.tokens
