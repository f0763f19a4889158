"""A model call holds its worst case. Each figure is checked against the provider's own bill."""

import asyncio
import threading
from decimal import Decimal

import pytest
from support.provider import Provider, Turn, call
from support.running import start_python_process, wait_until
from support.single_agent import (
    has_no_holds,
    make_clerk,
    make_refund_action,
    make_usd,
    read_journal,
    sqlite_only,
)
from support.team import LARGE_BUDGET

from delta_agents import Budget, action
from delta_agents.models import ModelError, Price
from delta_agents.testing import ScriptedModel

SMALL = Budget(tokens=5000)


async def test_a_model_that_would_write_100_000_tokens_is_billed_within_the_budget(engine):
    with Provider(lambda seen: Turn("word " * 100_000)) as provider:
        async with engine(make_clerk(), provider.create_model()) as delta:
            result = await delta.send("Write", budget=SMALL)
    assert (result.status, result.code, result.output) == ("failed", "budget_exhausted", None)
    assert 0 < provider.billed == result.spent.tokens <= 5000


async def test_a_40_kb_result_of_digits_is_billed_within_the_budget(engine):
    digits = ",".join(str(n % 997) for n in range(12_000))[:40_000]

    @action
    async def export() -> str:
        return digits

    with Provider([call("export"), "Done"]) as provider:
        async with engine(make_clerk(export), provider.create_model()) as delta:
            result = await delta.send("Export", budget=SMALL)
            state = await delta.inspect(result.task_id)
    assert result.output == "Done"
    assert provider.billed == result.spent.tokens <= 5000
    assert provider.requests[-1].results[0].startswith(digits[:500])
    assert state.executions[0].result == digits


async def test_each_attempt_passes_the_budget_and_is_in_the_journal(engine):
    with Provider([Turn(status=429), Turn(status=500), "Done"]) as provider:
        async with engine(make_clerk(), provider.create_model()) as delta:
            result = await delta.send("Go", budget=SMALL)
            turns = (await delta.inspect(result.task_id)).turns
            kinds = [event.kind for event in await read_journal(delta, result.task_id)]
    assert (result.output, len(provider.requests), kinds.count("model_call")) == ("Done", 3, 3)
    assert [turn.cost.tokens for turn in turns] == [0, 0, provider.billed]
    assert "429" in turns[0].error
    assert "500" in turns[1].error
    for turn, seen in zip(turns, provider.requests, strict=True):
        assert seen.input_tokens + seen.cap <= turn.held.tokens <= 5000


@pytest.mark.parametrize("ending", ["abort", "deadline"])
async def test_nothing_is_held_after_a_task_ends_in_the_middle_of_a_call(engine, ending):
    script = ["Warm", Turn(output_tokens=10**5, wait=threading.Event())]
    budget = Budget(5000, 1000 if ending == "deadline" else 60_000)
    with Provider(script) as provider:
        async with engine(make_clerk(), provider.create_model()) as delta:
            before = (await delta.send("Connect")).spent.tokens
            result = await delta.submit("Go", budget=budget)
            await wait_until(lambda: provider.in_flight)
            if ending == "abort":
                assert (await delta.inspect(result.task_id)).held.tokens >= provider.billed - before
                await delta.abort(result)
            await delta.wait(result)
            state = await delta.inspect(result.task_id)
    assert state.status == ("aborted" if ending == "abort" else "failed")
    assert has_no_holds(state)
    assert state.turns[0].unconfirmed
    assert provider.billed - before <= state.spent.tokens <= 5000


CALLER = """
    import sys
    from support.provider import create_model_at
    from support.single_agent import make_clerk
    from delta_agents import SyncDelta
    with SyncDelta(make_clerk(), create_model_at(sys.argv[2]), sys.argv[1]) as delta:
        delta.send("Go")
"""


async def test_a_call_lost_to_kill_9_is_charged_and_the_default_budget_survives_it(engine, store):
    with Provider([Turn(output_tokens=10**5, wait=threading.Event()), "Done"]) as provider:
        with start_python_process(CALLER, store, provider.url):
            await wait_until(lambda: provider.in_flight)
        async with engine(make_clerk(), provider.create_model()) as delta:
            [task] = await delta.tasks()
            result = await delta.wait(task.id)
            state = await delta.inspect(task.id)
    assert result.output == "Done"
    assert has_no_holds(state)
    assert [turn.unconfirmed for turn in state.turns] == [True, False]
    assert provider.billed <= result.spent.tokens <= 10_000


@sqlite_only
@pytest.mark.parametrize(
    ("fault", "charged"),
    [
        *((Turn(status=status), False) for status in (400, 401, 429, 500, 502, 503, 529)),
        *((Turn("x", status=status), True) for status in (408, 504)),
        (Turn("x", drop=True), True),
        (Turn("x", usage=False), True),
    ],
)
async def test_a_refused_request_is_free_and_one_of_unknown_fate_costs_its_hold(
    engine, fault, charged
):
    with Provider([fault, "Done"]) as provider:
        async with engine(make_clerk(), provider.create_model()) as delta:
            first = (await delta.inspect((await delta.send("Go")).task_id)).turns[0]
    assert (first.cost.tokens, first.unconfirmed) == (first.held.tokens * charged, charged)


@sqlite_only
async def test_a_retry_waits_as_long_as_the_provider_asked_with_its_clock_stopped(engine):
    model = ScriptedModel([ModelError("busy", billed=False, retry_after=0.15), "Done"])
    async with engine(make_clerk(), model) as delta:
        result = await delta.send("Go")
        first, second = (await delta.inspect(result)).turns
    assert result.output == "Done"
    assert (second.at - first.at).total_seconds() >= 0.149


@sqlite_only
async def test_a_wait_longer_than_the_time_left_fails_at_once_and_says_why(engine):
    model = ScriptedModel([ModelError("busy", billed=False, retry_after=3600)])
    async with engine(make_clerk(), model) as delta:
        result = await delta.send("Go")
    assert result.code == "provider_unavailable"
    assert "Retry-After" in result.reason
    assert "busy" in result.reason


@sqlite_only
async def test_a_request_that_hangs_is_given_up_charged_and_tried_again(engine):
    async def script(request):
        await asyncio.sleep(60 if model.request_count == 1 else 0)
        return "Done"

    model = ScriptedModel(script)
    async with engine(make_clerk(), model, model_timeout_ms=200) as delta:
        state = await delta.inspect((await delta.send("Go")).task_id)
    assert (state.output, [turn.unconfirmed for turn in state.turns]) == ("Done", [True, False])


@sqlite_only
async def test_calls_in_a_reply_that_was_cut_off_never_run(engine):
    refund, paid = make_refund_action()
    cut = Turn(calls=[call("refund", amount=5)], output_tokens=10**5)
    with Provider(lambda seen: cut) as provider:
        async with engine(
            make_clerk(refund), provider.create_model(max_output_tokens=500)
        ) as delta:
            result = await delta.send("Refund", budget=LARGE_BUDGET)
    assert (result.code, paid, len(provider.requests)) == ("output_limit", [], 1)


@sqlite_only
async def test_a_cut_off_answer_is_asked_for_again_if_a_larger_cap_fits(engine):
    with Provider(lambda seen: Turn("Whole answer", output_tokens=1500)) as provider:
        async with engine(make_clerk(), provider.create_model()) as delta:
            result = await delta.send("Go", budget=Budget(tokens=4500))
    first, second = (seen.cap for seen in provider.requests)
    assert first < 1500 <= second
    assert (result.output, result.spent.tokens) == ("Whole answer", provider.billed)


@sqlite_only
async def test_the_cap_is_the_models_own_cut_to_what_fits_and_never_below_256(engine):
    model, caps = ScriptedModel(lambda request: "Done", max_output_tokens=4096), {}
    async with engine(make_clerk(), model) as delta:
        for tokens in (0, 250, 400, 1200, 5000, 100_000):
            result = await delta.send("Go", budget=Budget(tokens=tokens))
            turns = (await delta.inspect(result.task_id)).turns
            caps[tokens] = turns[0].max_output_tokens if turns else result.code
    assert caps[0] == caps[250] == "budget_exhausted"
    assert 256 <= caps[400] < 400
    assert 1024 < caps[1200] < 1200
    assert 1024 < caps[5000] < 2500
    assert caps[100_000] == 4096


@sqlite_only
async def test_a_money_budget_caps_the_reply_at_the_models_price(engine):
    with Provider(lambda seen: Turn("x", output_tokens=10**5)) as provider:
        model = provider.create_model(price=Price(input=10, output=100))
        async with engine(make_clerk(), model) as delta:
            result = await delta.send("Go", budget=Budget(10**6, money=make_usd("0.10")))
    bill = Decimal(provider.bill.input_tokens * 10 + provider.bill.output_tokens * 100) / 10**6
    assert 0 < bill == result.spent.money.value <= Decimal("0.10")
    assert "money" in result.reason


@sqlite_only
async def test_a_provider_that_ignores_its_cap_is_recorded_truly_and_fails_the_task(engine):
    refund, paid = make_refund_action()
    runaway = Turn(calls=[call("refund", amount=5)], output_tokens=9000, honours_cap=False)
    with Provider([runaway]) as provider:
        async with engine(make_clerk(refund), provider.create_model()) as delta:
            result = await delta.send("Go", budget=SMALL)
    assert (result.code, result.spent.tokens, paid) == ("budget_exhausted", provider.billed, [])
    assert "more than was held" in result.reason


@sqlite_only
async def test_the_context_only_grows_at_its_end(engine):
    refund, _ = make_refund_action()
    with Provider([*(call("refund", amount=n) for n in range(4)), "Done"]) as provider:
        async with engine(make_clerk(refund), provider.create_model()) as delta:
            await delta.send("Go")
    for earlier, later in zip(provider.requests, provider.requests[1:], strict=False):
        assert later.messages[: len(earlier.messages)] == earlier.messages
        assert (later.instructions, later.tools) == (earlier.instructions, earlier.tools)


@sqlite_only
async def test_usage_reported_before_a_deploy_is_not_trusted_for_new_instructions(engine):
    refund, _ = make_refund_action(approval=True)
    with Provider([call("refund", amount=5), Turn("x", output_tokens=10**5)]) as provider:
        async with engine(make_clerk(refund), provider.create_model()) as delta:
            result = await delta.send("Go", budget=SMALL)
        [wordy] = make_clerk(refund)
        wordy.instructions = "1," * 2500
        async with engine([wordy], provider.create_model()) as delta:
            await delta.approve(result.pending_approvals[0].id)
            assert (await delta.wait(result)).code == "budget_exhausted"
    assert provider.billed <= 5000
