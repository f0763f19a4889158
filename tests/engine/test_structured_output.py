"""`output_type=` makes the answer a validated, typed value."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Literal

import pydantic
import pytest
from support.provider import Provider, call
from support.single_agent import (
    get_last_results,
    make_clerk,
    make_per_task_model,
    make_refund_action,
    sqlite_only,
)

from delta_agents import Agent, ConfigurationError, Context, action


class Verdict(pydantic.BaseModel):
    amount: Decimal = pydantic.Field(gt=0)
    due: date


@dataclass
class Point:
    x: int


class Tree(pydantic.BaseModel):
    children: list[Tree]


VERDICT = Verdict(amount=Decimal("19.99"), due=date(2030, 1, 2))
ANSWER = call("final_answer", amount=19.99, due="2030-01-02")


@sqlite_only
@pytest.mark.parametrize(
    ("output_type", "text", "value"),
    [
        (Verdict, VERDICT.model_dump_json(), VERDICT),
        (Point, '```json\n{"x": 1}\n```', Point(1)),
        (list[Point], '[{"x": 1}]', [Point(1)]),
        (Tree, '{"children": [{"children": []}]}', Tree(children=[Tree(children=[])])),
        (dict[str, int], '{"a": 1}', {"a": 1}),
        (Literal["yes", "no"], '"no"', "no"),
        (int | None, "null", None),
        (bool, "false", False),
        (str, "Plain words", "Plain words"),
    ],
)
async def test_the_answer_is_of_any_type_that_pydantic_validates(engine, output_type, text, value):
    async with engine(make_clerk(output_type=output_type), make_per_task_model(text)) as delta:
        result = await delta.send("Go")
    assert (result.status, result.output, type(result.output)) == ("completed", value, type(value))


async def test_validation_errors_go_back_to_the_model_and_the_answer_stays_typed(engine):
    wrong = call("final_answer", amount=-1, due="soon")
    agents = make_clerk(output_type=Verdict)
    with Provider([wrong, "About twenty.", ANSWER]) as provider:
        async with engine(agents, provider.create_model()) as delta:
            result = await delta.send("Go")
        async with engine(agents, provider.create_model()) as delta, engine() as bare:
            assert (await delta.wait(result)).output == result.output == VERDICT
            assert (await bare.wait(result)).output == {"amount": 19.99, "due": "2030-01-02"}
    assert "amount: Input should be greater than 0" in provider.requests[1].last
    assert result.spent.tokens == provider.billed


@sqlite_only
async def test_a_model_that_never_gives_the_type_fails_the_task(engine):
    async with engine(
        make_clerk(output_type=Verdict), make_per_task_model("No", "No", "No")
    ) as delta:
        result = await delta.send("Go")
    assert (result.code, result.output) == ("invalid_calls", None)


@sqlite_only
@pytest.mark.parametrize("answer_first", [False, True])
async def test_an_answer_given_beside_a_call_that_fails_is_not_accepted(engine, answer_first):
    refund, _ = make_refund_action(approval=True)
    reply = [call("refund", amount=5), ANSWER][:: -1 if answer_first else 1]
    model = make_per_task_model(reply, call("final_answer", amount=1, due="2030-01-02"))
    async with engine(make_clerk(refund, output_type=Verdict), model) as delta:
        result = await delta.send("Go")
        await delta.reject(result.pending_approvals[0].id)
        assert (await delta.wait(result)).output.amount == 1


async def test_a_subtasks_answer_is_typed_for_an_action_and_json_for_a_model(engine):
    got = []

    @action(idempotent=True)
    async def consult(ctx: Context) -> None:
        got.append((await ctx.delegate("Judge", agent="clerk")).output)

    boss = make_per_task_model(
        call("consult"), call("delegate", agent="clerk", goal="Judge"), "Done"
    )
    team = [Agent("boss", actions=[consult], model=boss), *make_clerk(output_type=Verdict)]
    async with engine(team, make_per_task_model(ANSWER)) as delta:
        state = await delta.inspect((await delta.send("Go", agent="boss")).task_id)
    assert got == [VERDICT]
    assert [child.output for child in state.children] == [VERDICT] * 2
    assert Verdict.model_validate_json(get_last_results(boss)[-1]) == VERDICT


def test_a_type_with_no_schema_is_refused_when_the_agent_is_defined():
    with pytest.raises(ConfigurationError, match="no JSON schema"):
        make_clerk(output_type=type("Opaque", (), {}))
