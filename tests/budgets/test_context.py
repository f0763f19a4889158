"""Results too large for the budget or the context window, and providers' token counters."""

import re

import pytest
from support.provider import Provider, Turn, call
from support.single_agent import get_last_results, make_clerk, make_per_task_model, sqlite_only
from support.team import LARGE_BUDGET

from delta_agents import Budget, action
from delta_agents.testing import ScriptedModel

REPORT = "".join(f"line {n} é漢\n" for n in range(1500))


@action
async def report(n: int = 0, length: int = len(REPORT)) -> str:
    return f"Report {n}. {REPORT[:length]}"


async def test_a_model_can_page_through_the_whole_of_a_cut_result(engine):
    pieces = []

    def script(request):
        last = request.messages[-1]
        if last.role != "tool":
            return call("report")
        text, _, notice = last.text.rpartition("\n[")
        pieces.append(text)
        offset = re.search(r"offset=(\d+)", notice)
        return call("read_result", ref="0", offset=int(offset[1])) if offset else "Done"

    model = ScriptedModel(script, context_window=12_000)
    async with engine(make_clerk(report), model) as delta:
        assert (await delta.send("Read", budget=LARGE_BUDGET)).output == "Done"
    assert "".join(pieces) == f"Report 0. {REPORT}"
    offered = [[spec.name for spec in request.tools] for request in model.requests]
    assert offered == [["report", "read_result"]] * (1 + len(pieces))


@sqlite_only
async def test_a_task_cannot_page_through_another_tasks_result(engine):
    model = ScriptedModel([call("report"), "Done", call("read_result", ref="0"), "Done"])
    async with engine(make_clerk(report), model) as delta:
        await delta.send("Read")
        assert "Cut at" in get_last_results(model)[0]
        await delta.send("Pry")
    assert get_last_results(model)[0].startswith("Refused")


@sqlite_only
async def test_a_small_result_is_shown_whole_beside_a_large_one(engine):
    model = make_per_task_model([call("report"), call("report", length=10)], "Done")
    async with engine(make_clerk(report), model) as delta:
        assert (await delta.send("Read")).output == "Done"
    assert get_last_results(model)[1] == f"Report 0. {REPORT[:10]}"


@sqlite_only
@pytest.mark.parametrize("window_is_known", [True, False])
async def test_the_oldest_results_give_way_to_references_that_page_back_in(engine, window_is_known):
    script = [*(call("report", n=n, length=900) for n in range(15)), call("read_result", ref="0")]
    with Provider([*script, "Done"], context_window=8000) as provider:
        options = {"context_window": 8000} if window_is_known else {}
        model = provider.create_model(max_output_tokens=500, **options)
        async with engine(make_clerk(report), model) as delta:
            result = await delta.send("Read", budget=LARGE_BUDGET)
    assert (result.output, result.spent.tokens) == ("Done", provider.billed), result.reason
    assert bool(provider.too_long) != window_is_known
    assert 'read_result(ref="0")' in provider.requests[-1].results[0]
    assert provider.requests[-1].last.startswith("Report 0. line 0")


@sqlite_only
async def test_a_goal_that_can_never_fit_the_window_fails_without_spend(engine):
    with Provider([], context_window=2000) as provider:
        async with engine(make_clerk(), provider.create_model(max_output_tokens=500)) as delta:
            result = await delta.send("1," * 5000, budget=LARGE_BUDGET)
    assert (result.code, result.spent.tokens, provider.too_long) == ("context_full", 0, 1)


PROSE = "these are plain words " * 400


@sqlite_only
@pytest.mark.parametrize(("wire", "host"), [("responses", "openai"), ("anthropic", "anthropic")])
async def test_the_token_counter_is_asked_only_when_the_byte_bound_does_not_fit(engine, wire, host):
    with Provider(lambda seen: Turn("Done", output_tokens=seen.cap - 1)) as provider:
        async with engine(make_clerk(), provider.create_model(wire, host=host)) as delta:
            await delta.send(PROSE, budget=LARGE_BUDGET)
            assert provider.counted == 0
            before = provider.billed
            result = await delta.send(PROSE, budget=Budget(tokens=5000))
    assert (result.output, provider.counted) == ("Done", 1)
    assert provider.billed - before <= 5000


@sqlite_only
async def test_a_counter_that_fails_leaves_the_byte_bound_in_force(engine):
    class Broken(ScriptedModel):
        counts_tokens, estimates_tokens = True, False

        async def count_tokens(self, request):
            raise ConnectionError

    model = Broken(["Done"])
    async with engine(make_clerk(), model) as delta:
        result = await delta.send(PROSE, budget=Budget(tokens=5000))
    assert (result.code, model.request_count) == ("budget_exhausted", 0)
