from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, HttpUrl
from support.provider import Provider
from support.provider_client import Conversation

from delta_agents.models import ToolSpec
from delta_agents.models.bounds import compute_preamble_bound


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Card(BaseModel):
    kind: Literal["card"]
    expires: date


class Cash(BaseModel):
    kind: Literal["cash"]
    change: Cash | None = None


class Order(BaseModel):
    title: str = Field("Untitled", min_length=1, description="What to call it.")
    default: int = Field(ge=0)
    amount: Decimal
    colour: Colour = Field(Colour.RED, description="The paint.")
    payment: Annotated[Card | Cash, Field(discriminator="kind")]
    notes: list[str] | None = None
    tags: set[str]
    link: HttpUrl


async def get_sent_schema(wire, host, schema):
    tool = ToolSpec("order", "Place an order.", schema)
    with Provider(["ok"]) as provider:
        model = provider.create_model(wire, host=host, hidden_prompt_tokens=0)
        await Conversation(model, tools=(tool,)).send_request()
    (listed,) = provider.requests[0].body["tools"]
    listed = listed.get("function", listed)
    as_sent = ToolSpec(listed["name"], listed["description"], listed["parameters"])
    assert model.preamble_tokens("", (tool,)) >= compute_preamble_bound("", [as_sent])
    return listed


@pytest.mark.parametrize("wire", ["chat", "responses"])
async def test_nested_models_enums_dates_and_optional_lists_are_sent_as_strict(wire):
    schema = Order.model_json_schema()
    listed = await get_sent_schema(wire, "openai", schema)
    properties = listed["parameters"]["properties"]
    assert listed["strict"] is True
    assert list(properties) == list(Order.model_fields)
    assert properties["title"]["description"] == (
        'What to call it. (default: "Untitled", minLength: 1)'
    )
    assert properties["default"]["minimum"] == 0
    assert schema == Order.model_json_schema()


@pytest.mark.parametrize("wire", ["chat", "responses"])
async def test_an_unknown_host_is_not_asked_for_strict_mode(wire):
    assert not (await get_sent_schema(wire, None, Order.model_json_schema())).get("strict")


@pytest.mark.parametrize(
    "field",
    [
        {"type": "object", "additionalProperties": {"type": "integer"}},
        {"type": "object"},
        {"type": "object", "properties": {"optional": {"type": "string"}}},
        {"type": "array", "prefixItems": [{"type": "string"}]},
        {"type": "array"},
        {"allOf": [{"type": "string"}]},
        {},
        True,
    ],
    ids=str,
)
async def test_a_schema_that_strict_mode_would_change_goes_as_it_is(field):
    schema = {"type": "object", "properties": {"field": field}, "required": ["field"]}
    listed = await get_sent_schema("responses", "openai", schema)
    assert (listed["strict"], listed["parameters"]) == (False, schema)
