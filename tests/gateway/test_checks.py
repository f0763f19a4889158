"""Scope, schema, prerequisites, risk, budget and approval, in that order; and odd replies."""

from datetime import date
from enum import Enum

import pydantic
import pytest
from support.provider import Provider, Turn, call
from support.single_agent import (
    get_last_results,
    make_clerk,
    make_per_task_model,
    make_refund_action,
    sqlite_only,
)
from support.team import LARGE_BUDGET

from delta_agents import ActionError, Budget, Context, Cost, action
from delta_agents.models import ToolCall
from delta_agents.testing import ScriptedModel


@action
async def lookup(order: str) -> str:
    if order == "missing":
        raise ActionError("no such order")
    return "found"


@sqlite_only
@pytest.mark.parametrize(
    ("allow", "amount", "looked_up", "tokens", "stopped_by"),
    [
        (["lookup"], "x", False, 5000, "scope"),
        (None, "x", False, 5000, "schema"),
        (None, 5, False, 5000, "prerequisites"),
        (None, 5, True, 5000, "budget_exhausted"),
        (None, 5, True, 50_000, "approval_needed"),
    ],
)
async def test_the_first_check_that_a_call_fails_is_its_recorded_verdict(
    engine, allow, amount, looked_up, tokens, stopped_by
):
    refund, paid = make_refund_action(
        requires=[lookup], approval=True, estimated_cost=Cost(tokens=9000)
    )
    calls = [call("lookup", order="A1")] * looked_up + [call("refund", amount=amount)]
    async with engine(make_clerk(lookup, refund), make_per_task_model(calls, "Done")) as delta:
        result = await delta.send("Go", allow=allow, budget=Budget(tokens=tokens))
        verdict = (await delta.inspect(result.task_id)).executions[-1].verdict
    assert (result.code or verdict, paid) == (stopped_by, [])
    assert verdict, "each verdict is recorded"


@sqlite_only
@pytest.mark.parametrize(
    ("looked_up", "refunded", "runs"),
    [("A1", "A1", True), ("A1", "B2", False), ("missing", "missing", False)],
)
async def test_a_prerequisite_must_have_succeeded_with_equal_arguments(
    engine, looked_up, refunded, runs
):
    refund, paid = make_refund_action(requires=[lookup])
    model = make_per_task_model(
        call("lookup", order=looked_up), call("refund", amount=5, order=refunded), "K"
    )
    async with engine(make_clerk(lookup, refund), model) as delta:
        assert (await delta.send("Go")).output == "K"
    assert bool(paid) == runs


async def test_a_prerequisite_carries_over_to_a_retry_but_not_to_another_task(engine):
    refund, paid = make_refund_action(requires=[lookup])
    first = [call("lookup", order="A1"), RuntimeError(), call("refund", amount=1), "Done"]
    model = ScriptedModel([*first, call("refund", amount=2), "Done"])
    async with engine(make_clerk(lookup, refund), model) as delta:
        await delta.wait(await delta.retry((await delta.send("Go")).task_id))
        await delta.send("Again")
    assert paid == [1]


ODD_REPLIES = {
    "cut-off JSON": Turn(calls=[ToolCall("lookup", '{"order": "A')]),
    "not an object": Turn(calls=[ToolCall("lookup", '["A1"]')]),
    "null": Turn(calls=[ToolCall("lookup", "null")]),
    "no arguments": Turn(calls=[ToolCall("lookup", "")]),
    "an extra argument": Turn(calls=[call("lookup", order="A1", admin=True)]),
    "a lone surrogate": Turn(calls=[ToolCall("lookup", '{"order": "\\ud800"}')]),
    "an unknown action": Turn(calls=[call("lookpu", order="A1")]),
    "an impossible name": Turn(calls=[ToolCall("multi_tool.use\0 é" * 20)]),
    "no name": Turn(calls=[ToolCall("")]),
    "nothing": Turn(""),
    "white space": Turn(" \n"),
}


@pytest.mark.parametrize("reply", ODD_REPLIES)
async def test_an_invalid_reply_goes_back_to_the_model_in_a_form_that_providers_take(engine, reply):
    with Provider([ODD_REPLIES[reply], "Done"]) as provider:
        async with engine(make_clerk(lookup), provider.create_model()) as delta:
            result = await delta.send("Go")
    assert (result.output, result.spent.tokens) == ("Done", provider.billed)
    assert provider.requests[-1].last.startswith(("Refused", "Your reply was empty"))


@sqlite_only
@pytest.mark.parametrize("ids", [["", ""], ["same", "same"], ["x" * 500, "a b\0"], ["call_1", ""]])
async def test_calls_with_odd_ids_all_run_and_are_answered(engine, ids):
    def turn(first):
        calls = [ToolCall("refund", f'{{"amount":{first + n}}}', id) for n, id in enumerate(ids)]
        return Turn(calls=calls, raw_ids=True)

    refund, paid = make_refund_action()
    with Provider([turn(0), turn(2), "Done"]) as provider:
        async with engine(make_clerk(refund), provider.create_model()) as delta:
            assert (await delta.send("Go")).output == "Done"
    assert paid == [0, 1, 2, 3]


async def test_three_turns_running_with_nothing_valid_fail_the_task(engine):
    bad, good = call("nope\0"), call("lookup", order="A1")
    model = ScriptedModel([bad, "", good, bad, "", call("lookup")])
    async with engine(make_clerk(lookup), model) as delta:
        result = await delta.send("Go")
    assert (result.code, model.request_count) == ("invalid_calls", 6)
    assert "order" in result.reason


@sqlite_only
async def test_a_task_fails_past_max_steps(engine):
    model = ScriptedModel(lambda request: call("lookup", order=str(len(request.messages))))
    async with engine(make_clerk(lookup), model, max_steps=7) as delta:
        result = await delta.send("Go", budget=LARGE_BUDGET)
    assert (result.code, model.request_count) == ("step_limit", 7)


class Speed(Enum):
    SLOW = "slow"
    FAST = "fast"


class Address(pydantic.BaseModel):
    city: str
    lines: list[str] | None = None


class Parcel(pydantic.BaseModel):
    to: Address
    speed: Speed


def objects_in(schema):
    if isinstance(schema, dict) and "properties" in schema:
        yield schema
    if isinstance(schema, dict | list):
        for inner in schema.values() if isinstance(schema, dict) else schema:
            yield from objects_in(inner)


@sqlite_only
async def test_nested_types_have_a_strict_schema_and_arrive_typed(engine):
    got = []

    @action
    async def ship(parcel: Parcel, on: date, tags: list[str] | None = None) -> None:
        got.append((parcel, on, tags))

    parcel = {"to": {"city": "Lagos", "lines": None}, "speed": "fast"}
    with Provider([call("ship", parcel=parcel, on="2030-01-02", tags=None), "Done"]) as provider:
        async with engine(make_clerk(ship), provider.create_model(host="openai")) as delta:
            await delta.send("Ship")
    assert got == [(Parcel(to=Address(city="Lagos"), speed=Speed.FAST), date(2030, 1, 2), None)]
    objects = list(objects_in(provider.requests[0].tools["ship"]))
    assert len(objects) == 3
    for each in objects:
        assert (each["additionalProperties"], each["required"]) == (False, [*each["properties"]])


@sqlite_only
@pytest.mark.parametrize(
    ("value", "shown"),
    [(None, "null"), ("", "(empty)"), ("\ud800", "\ufffd"), (object(), "<object>")],
)
async def test_whatever_an_action_returns_the_call_counts_as_done(engine, value, shown):
    model = make_per_task_model(call("work"), "Done")
    async with engine(make_clerk(action(name="work")(lambda: value)), model) as delta:
        state = await delta.inspect((await delta.send("Go")).task_id)
    assert state.executions[0].status == "succeeded"
    assert shown in get_last_results(model)[0]


@pytest.mark.parametrize(
    ("deps", "verdict"),
    [({"id": 7}, "allowed"), ({"id": "seven"}, "prerequisites"), (None, "prerequisites")],
)
async def test_an_action_runs_only_with_deps_of_the_type_that_it_names(engine, deps, verdict):
    @action
    async def close(ctx: Context[dict[str, int]]) -> None:
        pass

    async with engine(make_clerk(close), ScriptedModel([call("close"), "Done"])) as delta:
        result = await delta.send("Close", deps=deps)
        assert [each.verdict for each in (await delta.inspect(result.id)).executions] == [verdict]
