"""Each of the core's limits, just under it and far over it."""

import json
from typing import Any

import pytest
from support.provider import Provider, call
from support.single_agent import (
    Latch,
    get_last_results,
    make_clerk,
    make_per_task_model,
    make_refund_action,
    sqlite_only,
)

from delta_agents import (
    ActionError,
    Agent,
    Budget,
    ConfigurationError,
    Context,
    Cost,
    InvalidArgumentError,
    LimitError,
    Money,
    action,
)
from delta_agents.models import Reply, ToolCall, Usage
from delta_agents.testing import ScriptedModel

VAST = Budget(tokens=10**9)
pytestmark = sqlite_only


def build_nested(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


async def taken(engine, arguments):
    """What an action that takes anything got from a call, and what the model was told."""
    got = []

    @action
    async def take(value: Any) -> None:
        got.append(value)

    model = make_per_task_model(ToolCall("take", arguments), "Done", max_output_tokens=10**8)
    async with engine(make_clerk(take), model) as delta:
        assert (await delta.send("Go", budget=VAST)).output == "Done"
    return got, get_last_results(model)[0]


@pytest.mark.parametrize(("calls", "ran"), [(256, 256), (257, 0), (10_000, 0)])
async def test_a_reply_may_hold_256_calls(engine, calls, ran):
    refund, paid = make_refund_action()
    with Provider([[call("refund", amount=n) for n in range(calls)], "Done"]) as provider:
        async with engine(
            make_clerk(refund), provider.create_model(max_output_tokens=10**6)
        ) as delta:
            result = await delta.send("Go", budget=VAST)
    assert (result.output, len(paid), result.spent.tokens) == ("Done", ran, provider.billed)
    assert ran or "at most 256 calls" in provider.requests[-1].last


@pytest.mark.parametrize(("size", "runs"), [(999_980, True), (10_000_000, False)])
async def test_arguments_may_take_a_megabyte(engine, size, runs):
    got, told = await taken(engine, json.dumps({"value": "x" * size}))
    assert bool(got) == runs
    assert runs or "over 1,000,000 bytes" in told


@pytest.mark.parametrize(("depth", "runs"), [(99, True), (150, False), (100_000, False)])
async def test_arguments_may_nest_100_deep(engine, depth, runs):
    got, told = await taken(engine, '{"value":' + "[" * depth + "0" + "]" * depth + "}")
    assert got == ([build_nested(depth)] if runs else [])
    assert runs or told.startswith("Refused")


async def test_a_number_of_100_000_digits_is_refused(engine):
    got, told = await taken(engine, '{"value":' + "7" * 100_000 + "}")
    assert (got, told[:7]) == ([], "Refused")


@pytest.mark.parametrize("amount", ["1e999999999", '"1e999999999"', '"1e-999999999"'])
async def test_a_decimal_with_a_vast_exponent_does_not_break_an_approval(engine, amount):
    refund, paid = make_refund_action(approval=True)
    model = make_per_task_model(ToolCall("refund", f'{{"amount":{amount}}}'), "Done")
    async with engine(make_clerk(refund), model) as delta:
        result = await delta.send("Go")
    assert (result.code in (None, "approval_needed"), paid) == (True, [])


@pytest.mark.parametrize(("size", "whole"), [(32_000_000, True), (80_000_000, False)])
async def test_a_result_is_kept_up_to_32_megabytes(engine, size, whole):
    export = action(name="export")(lambda: "x" * size)
    async with engine(make_clerk(export), make_per_task_model(call("export"), "Done")) as delta:
        state = await delta.inspect((await delta.send("Go")).task_id)
    kept = state.executions[0].result
    assert (state.output, kept.count("x")) == ("Done", 32_000_000)
    assert kept.endswith("bytes were kept.]") != whole


@pytest.mark.parametrize("kind", ["deep", "circular"])
async def test_a_result_that_nests_without_end_still_finishes_its_call(engine, kind):
    value = build_nested(5000) if kind == "deep" else []
    value.append(value if kind == "circular" else 0)
    model = make_per_task_model(call("export"), "Done")
    async with engine(make_clerk(action(name="export")(lambda: value)), model) as delta:
        assert (await delta.send("Go")).output == "Done"
    assert get_last_results(model)[0].startswith("[")


async def test_an_action_errors_text_is_cut_to_10_000_characters(engine):
    def fail() -> None:
        raise ActionError("x" * 10**6)

    model = make_per_task_model(call("fail"), "Done")
    async with engine(make_clerk(fail), model) as delta:
        await delta.send("Go", budget=VAST)
    assert 10_000 <= len(get_last_results(model)[0]) < 10_100


SENDS = {
    "goal": lambda delta, text: delta.submit(text),
    "deps": lambda delta, text: delta.submit("Go", deps=text),
    "payload": lambda delta, text: delta.message(text, to="clerk"),
}


@pytest.mark.parametrize("what", SENDS)
async def test_a_goal_deps_or_message_may_take_a_megabyte(engine, what):
    async with engine(make_clerk(), make_per_task_model("Done"), work=False) as delta:
        with pytest.raises(LimitError, match=f"{what} is over 1,000,000 bytes.*max_payload_bytes"):
            await SENDS[what](delta, "é" * 10**7)
        assert await delta.tasks() == await delta.inbox("clerk") == []
        await SENDS[what](delta, "é" * 499_990)
        assert await delta.tasks() or await delta.inbox("clerk")


@pytest.mark.parametrize("what", ["deps", "payload"])
async def test_deps_or_a_message_may_nest_100_deep(engine, what):
    circular = []
    circular += [circular]
    async with engine(make_clerk(), make_per_task_model("Done"), work=False) as delta:
        await SENDS[what](delta, build_nested(100))
        for value in (build_nested(101), build_nested(5000), circular):
            with pytest.raises(LimitError, match="100 deep"):
                await SENDS[what](delta, value)


@pytest.mark.parametrize("what", ["key", "idempotency_key"])
async def test_a_key_may_have_256_characters(engine, what):
    async with engine(make_clerk(), make_per_task_model("Done")) as delta:
        assert (await delta.send("Go", **{what: "😀" * 256})).output == "Done"
        with pytest.raises(InvalidArgumentError, match="256"):
            await delta.send("Go", **{what: "k" * 10**6})


async def test_a_name_may_have_64_characters(store):
    assert Agent("a" * 64).name == "a" * 64
    with pytest.raises(ConfigurationError, match="64"):
        Agent("a" * 65)


async def test_a_goal_may_have_100_attachments_of_20_megabytes(engine):
    async with engine(make_clerk(), make_per_task_model("Done"), work=False) as delta:
        for fitting in ([b"note"] * 100, [b"x" * 20_000_000]):
            await delta.submit("Read", attachments=fitting)
        with pytest.raises(LimitError, match="100 attachments"):
            await delta.submit("Read", attachments=[b"note"] * 100_000)
        with pytest.raises(LimitError, match="20,000,000"):
            await delta.submit("Read", attachments=[b"x" * 60_000_000])


async def test_a_page_may_hold_10_000_items(engine):
    async with engine() as delta:
        for listing in (delta.tasks, delta.approvals, delta.unresolved):
            assert await listing(limit=10_000) == []
            with pytest.raises(InvalidArgumentError, match="10,000"):
                await listing(limit=10**12)


async def test_a_full_queue_refuses_further_goals(engine):
    latch = Latch()
    async with engine(
        make_clerk(latch.make_action()), make_per_task_model(call("slow"), "Done"), max_queue=3
    ) as delta:
        sent = [await delta.submit("Go") for _ in range(4)]
        with pytest.raises(LimitError, match="max_queue"):
            await delta.submit("Go")
        latch.opened.set()
        assert [(await delta.wait(each)).output for each in sent] == ["Done"] * 4


async def test_subtasks_go_three_levels_deep(engine):
    def script(request):
        if len(request.messages) > 2:
            return next(each.text for each in request.messages if each.role == "tool")
        return call("delegate", agent=f"a{int(request.agent[1:]) + 1}", goal="Go")

    async with engine([Agent(f"a{n}") for n in range(8)], ScriptedModel(script)) as delta:
        result = await delta.send("Go", agent="a0", budget=VAST)
        assert [task.agent for task in await delta.tasks()] == ["a3", "a2", "a1", "a0"]
    assert result.output.startswith("Refused")


@pytest.mark.parametrize(("replies", "code"), [(100, None), (10_000, "step_limit")])
async def test_a_task_may_make_100_model_calls(engine, replies, code):
    model = ScriptedModel([*(call("refund", amount=n) for n in range(replies - 1)), "Done"])
    async with engine(make_clerk(make_refund_action()[0]), model) as delta:
        assert (await delta.send("Go", budget=VAST)).code == code
    assert model.request_count == 100


async def test_an_amount_may_be_a_thousand_million_million(engine):
    most = 10**15
    async with engine(make_clerk(), make_per_task_model("Done")) as delta:
        assert (await delta.send("Go", budget=Budget(most, most, most, most))).output == "Done"
    with pytest.raises(InvalidArgumentError, match="at most"):
        Budget(tokens=10**400)
    for value in ("1e400", "1e-999999999"):
        with pytest.raises(InvalidArgumentError, match="money"):
            Money(value, "USD")


@pytest.mark.parametrize("source", ["action", "model"])
async def test_a_reported_cost_past_that_fails_the_task_and_leaves_it_readable(engine, source):
    def work(ctx: Context) -> None:
        ctx.report(Cost(tokens=10**15))

    reply = call("work") if source == "action" else Reply("Done", usage=Usage(10**30, 1))
    async with engine(make_clerk(work), make_per_task_model(reply, "Done")) as delta:
        result = await delta.send("Go")
        assert [task.id for task in await delta.tasks()] == [result.task_id]
    assert result.code == "budget_exhausted"
