"""Near the end of its budget, a model is told to answer with what it has."""

import pytest
from support.provider import Provider, call
from support.single_agent import (
    get_last_results,
    make_clerk,
    make_per_task_model,
    make_refund_action,
    make_usd,
    sqlite_only,
)
from support.team import LARGE_BUDGET

from delta_agents import Agent, Budget, Cost, action
from delta_agents.models import Price

WARNING = "Budget nearly spent"


def create_researcher(*last_words, result_words=60):
    """An agent, and a script that keeps reading until it is warned."""

    @action
    async def read(page: int) -> str:
        return f"Page {page}: " + "some plain words " * (result_words // 3)

    after_warning = iter(last_words)

    def script(seen):
        warned = any(WARNING in message.text for message in seen.messages)
        return next(after_warning) if warned else call("read", page=len(seen.messages))

    return read, script


@sqlite_only
@pytest.mark.parametrize("result_words", [3, 60, 600])
@pytest.mark.parametrize("tokens", [3000, 7000, 20_000])
async def test_a_task_that_stops_short_fails_with_its_partial_output(engine, tokens, result_words):
    read, script = create_researcher("PARTIAL: Half of it.", result_words=result_words)
    with Provider(script) as provider:
        async with engine(make_clerk(read), provider.create_model()) as delta:
            result = await delta.send("Research", budget=Budget(tokens=tokens))
    assert (result.status, result.code, result.output) == ("failed", "budget_exhausted", None)
    assert result.partial_output == "Half of it."
    assert provider.billed <= tokens


@sqlite_only
async def test_a_task_that_finishes_in_its_last_turn_completes(engine):
    read, script = create_researcher("All of it.")
    with Provider(script) as provider:
        async with engine(make_clerk(read), provider.create_model()) as delta:
            result = await delta.send("Research")
    assert (result.output, result.partial_output) == ("All of it.", None)
    assert provider.billed > 7000, "the warning came too early"


@sqlite_only
@pytest.mark.parametrize(
    ("tokens", "dollars", "named"), [(10_000, 100, "tokens"), (None, "0.02", "money")]
)
async def test_the_failure_names_the_axis_that_ran_out(engine, tokens, dollars, named):
    read, script = create_researcher("PARTIAL: Half of it.")
    with Provider(script) as provider:
        async with engine(
            make_clerk(read), provider.create_model(price=Price(input=3, output=15))
        ) as delta:
            result = await delta.send("Research", budget=Budget(tokens, money=make_usd(dollars)))
    assert result.partial_output == "Half of it."
    assert named in result.reason


@sqlite_only
async def test_an_action_that_does_not_fit_still_fails_the_task_after_the_warning(engine):
    refund, paid = make_refund_action(estimated_cost=Cost(tokens=5000))
    read, script = create_researcher(call("refund", amount=1))
    with Provider(script) as provider:
        async with engine(make_clerk(read, refund), provider.create_model()) as delta:
            result = await delta.send("Research")
    assert (result.code, paid) == ("budget_exhausted", [])
    assert "refund needs" in result.reason


async def test_a_parent_sees_a_partial_answer_marked_as_partial(engine):
    read, script = create_researcher("PARTIAL: Half of it.")
    boss = make_per_task_model(call("delegate", agent="clerk", goal="Research"), "Done")
    with Provider(script) as provider:
        async with engine(
            [Agent("boss", model=boss), *make_clerk(read)], provider.create_model()
        ) as delta:
            assert (await delta.send("Go", agent="boss")).output == "Done"
    assert "Partial answer, not complete: Half of it." in get_last_results(boss)[0]


async def test_a_retry_goes_on_from_a_partial_answer(engine):
    read, script = create_researcher("PARTIAL: Half of it.", "All of it.")
    with Provider(script) as provider:
        async with engine(make_clerk(read), provider.create_model()) as delta:
            failed = await delta.send("Research")
            result = await delta.wait(await delta.retry(failed.task_id, budget=LARGE_BUDGET))
    assert result.output == "All of it."
