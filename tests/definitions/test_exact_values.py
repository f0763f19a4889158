"""A JSON number reaches a `Decimal` with all its digits, and a union takes no invalid member."""

import json
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, TypedDict

import pytest
from pydantic import BaseModel, ConfigDict, Field
from server.shop import serving
from support.provider import Provider, Turn
from support.single_agent import make_clerk, make_per_task_model, make_refund_action

from delta_agents import Delta, InvalidArgumentError, Phase, Workflow, action
from delta_agents.models import ToolCall
from delta_agents.testing import ScriptedModel, call

LITERAL = "0.10000000000000000001"
OTHER_LITERAL = "0.10000000000000000002"


class Line(BaseModel):
    price: Decimal
    parts: list[Line] = []


class FloatLine(BaseModel):
    price: float


class StrictLine(BaseModel):
    model_config = ConfigDict(strict=True)
    day: date
    price: Decimal


@dataclass
class DataclassLine:
    price: Decimal


class DictLine(TypedDict):
    price: Decimal


def parse_value(annotation, text):
    @action
    def pay(value: annotation): ...

    return pay.parse(f'{{"value": {text}}}')["value"]


@pytest.mark.parametrize("literal", [LITERAL, "19.90", "12345678901234567890.12", "1.5E-400"])
@pytest.mark.parametrize(
    ("annotation", "template", "get_decimal"),
    [
        (Decimal, "#", lambda value: value),
        (str | Decimal | None, "#", lambda value: value),
        (Decimal | float, "#", lambda value: value),
        (bool | int | float | Decimal | None, "#", lambda value: value),
        (list[float] | list[Decimal], "[#]", lambda value: value[0]),
        (FloatLine | Line, '{"price": #}', lambda value: value.price),
        (Annotated[Decimal, Field(gt=0)], "#", lambda value: value),
        (dict[str, tuple[Decimal, ...]], f'{{"a": [{OTHER_LITERAL}, #]}}', lambda v: v["a"][1]),
        (Line, '{"price": 1, "parts": [{"price": #}]}', lambda value: value.parts[0].price),
        (StrictLine, '{"day": "2027-01-02", "price": #}', lambda value: value.price),
        (DataclassLine | StrictLine, '{"price": #}', lambda value: value.price),
        (list[DictLine], '[{"price": #}]', lambda value: value[0]["price"]),
    ],
)
def test_a_number_keeps_its_digits_at_any_depth(annotation, template, get_decimal, literal):
    assert str(get_decimal(parse_value(annotation, template.replace("#", literal)))) == literal


@pytest.mark.parametrize("annotation", [Decimal, Annotated[Decimal, Field(strict=True)]])
def test_a_constraint_applies_to_the_exact_number(annotation):
    with pytest.raises(InvalidArgumentError, match="less than or equal"):
        parse_value(Annotated[annotation, Field(le=Decimal("0.1"))], LITERAL)
    assert parse_value(Annotated[annotation, Field(gt=Decimal("0.1"))], LITERAL) == Decimal(LITERAL)


@pytest.mark.parametrize(
    ("annotation", "text", "expected"),
    [
        (float | Decimal, "12345678901234567890123", Decimal(12345678901234567890123)),
        (int | float | Decimal, "12345678901234567890123", 12345678901234567890123),
        (int | Decimal, "1.00000000000000000001", Decimal("1.00000000000000000001")),
        (float | Decimal, "0.5", 0.5),
        (list[float | Decimal], f'["{LITERAL}", 1.50]', [Decimal(LITERAL), Decimal("1.50")]),
        (float | list[Decimal], LITERAL, 0.1),
    ],
)
def test_a_union_selects_a_member_that_keeps_the_number(annotation, text, expected):
    assert repr(parse_value(annotation, text)) == repr(expected)


def test_other_types_beside_a_decimal_get_plain_floats():
    value = parse_value(tuple[Decimal, float, dict[str, Any]], '[1.50, 1.50, {"a": [1.50]}]')
    assert [type(value[1]), type(value[2]["a"][0])] == [float, float]


@pytest.mark.parametrize("edit", [None, Decimal(OTHER_LITERAL), OTHER_LITERAL])
async def test_an_amount_is_exact_after_an_approval_an_edit_and_a_restart(engine, edit):
    refund, paid = make_refund_action(
        approval=lambda arguments: arguments["amount"] > Decimal("0.1")
    )
    model = make_per_task_model(ToolCall("refund", f'{{"amount": {LITERAL}}}'), "Done")
    async with engine(make_clerk(refund), model) as delta:
        blocked = await delta.send("Refund")
    [approval] = blocked.pending_approvals
    assert approval.arguments["amount"] == LITERAL
    async with engine(make_clerk(refund), model) as delta:
        decided = await delta.approve(approval.id, arguments=edit and {"amount": edit})
        await delta.wait(blocked)
    assert paid == [Decimal(edit or LITERAL)] == [Decimal(decided.arguments["amount"])]


@pytest.mark.parametrize("front", ["api", "console"])
async def test_an_edit_over_http_is_exact_even_if_it_rounds_to_the_shown_amount(front):
    literal = "120.00000000000000000001"
    async with serving() as site:
        blocked = await site.send("refund ORD-1")
        path = f"/approvals/{blocked.pending_approvals[0].id}/approve"
        if front == "api":
            await (await site.as_role("approver")).post(
                f"/v1{path}",
                content=f'{{"arguments": {{"amount": {literal}}}}}',
                headers={"Content-Type": "application/json"},
            )
        else:
            await (await site.signed_in()).post(path, data={"json:amount": literal})
        await site.delta.wait(blocked)
        assert site.world.refunds == [("ORD-1", Decimal(literal))]


@pytest.mark.parametrize("wire", ["chat", "responses", "anthropic", "bridge"])
async def test_a_number_is_exact_on_each_wire_format(wire):
    refund, paid = make_refund_action()
    first_turn = Turn(calls=[ToolCall("refund", f'{{"amount": {LITERAL}}}')])
    if wire == "anthropic":  # Its arguments are an object, which the test provider would round.
        block = {"type": "tool_use", "id": "a", "name": "refund", "input": {"amount": "#"}}
        usage = {"input_tokens": 1, "output_tokens": 1}
        body = json.dumps({"content": [block], "stop_reason": "tool_use", "usage": usage})
        first_turn = Turn(raw=body.replace('"#"', LITERAL).encode())
    with Provider([first_turn, "Done"]) as provider:
        async with Delta(make_clerk(refund), provider.create_model(wire), ":memory:") as delta:
            await delta.send("Refund")
    assert paid == [Decimal(LITERAL)]


async def test_a_number_is_exact_through_an_untyped_workflow_input_and_a_typed_answer(engine):
    refund, paid = make_refund_action()
    flow = Workflow("flow", [Phase("pay", [refund])])
    model = make_per_task_model(
        ToolCall("flow", f'{{"input": {{"amount": {LITERAL}}}}}'),
        ToolCall("final_answer", f'{{"result": [{OTHER_LITERAL}]}}'),
    )
    async with engine(
        make_clerk(refund, workflows=[flow], output_type=list[Decimal]), model
    ) as delta:
        assert (await delta.send("Refund")).output == [Decimal(OTHER_LITERAL)]
    assert paid == [Decimal(LITERAL)]


class Booking(BaseModel):
    reference: str
    day: date


class NoRoom(BaseModel):
    reason: str = ""


@dataclass
class Waitlisted:
    reference: str


class Unavailable(TypedDict, total=False):
    reason: str


class Reply(BaseModel):
    outcome: Booking | NoRoom


@pytest.mark.parametrize(
    ("output_type", "wrap"),
    [
        (Booking | NoRoom, lambda value: {"result": value}),
        (Waitlisted | Booking | None, lambda value: {"result": value}),
        (Booking | Unavailable, lambda value: {"result": value}),
        (list[Booking] | list[NoRoom], lambda value: {"result": [value]}),
        (Reply, lambda value: {"outcome": value}),
    ],
)
async def test_an_invalid_member_of_a_union_goes_back_to_the_model(output_type, wrap):
    answers = [wrap({"reference": "R7", "day": day}) for day in ("1 February", "2027-02-01")]
    model = ScriptedModel([call("final_answer", **answer) for answer in answers])
    async with Delta(make_clerk(output_type=output_type), model, ":memory:") as delta:
        result = await delta.send("Book")
    assert "valid date" in model.requests[-1].messages[-1].text
    assert repr(Booking(reference="R7", day=date(2027, 2, 1))) in repr(result.output)


def test_a_union_keeps_each_valid_member_and_leaves_the_classes_unchanged():
    class Open(BaseModel, extra="allow"):
        kind: str

    assert parse_value(Booking | NoRoom, '{"reason": "full"}') == NoRoom(reason="full")
    assert parse_value(Booking | Open, '{"kind": "a", "more": 1}').more == 1
    assert parse_value(NoRoom | None, '{"more": 1}') == NoRoom.model_validate({"more": 1})
