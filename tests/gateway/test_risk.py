"""Risk rises with failures and falls with success, and a model that goes in circles is stopped."""

import random

import pytest
from support.single_agent import make_clerk, make_per_task_model, make_refund_action, sqlite_only
from support.team import LARGE_BUDGET

from delta_agents import ActionError, Budget, Context, Delta, action
from delta_agents.testing import ScriptedModel, call


def flaky(fails):
    @action(idempotent=True)
    async def ship(order: int = 0) -> str:
        if fails():
            raise ConnectionError
        return "shipped"

    return ship


@sqlite_only
async def test_one_failure_and_then_fifty_successes_escalate_nothing(engine):
    ship = flaky(iter([True] + [False] * 50).__next__)
    model = make_per_task_model(call("ship"), *(call("ship", order=n) for n in range(50)), "Done")
    async with engine(make_clerk(ship), model) as delta:
        assert (await delta.send("Ship", budget=LARGE_BUDGET)).output == "Done"
        assert (await delta.estimate(ship)).risk == 1
    assert [each.role for each in model.requests[-1].messages].count("user") == 1


@pytest.mark.parametrize("cycle", [1, 2])
async def test_a_model_that_repeats_itself_is_warned_and_then_stopped(engine, cycle):
    model = ScriptedModel(lambda request: call("ship", order=model.request_count % cycle))
    async with engine(make_clerk(flaky(lambda: False)), model) as delta:
        result = await delta.send("Ship")
    assert result.code == "no_progress"
    assert result.spent.tokens < 2000
    assert any("repeating" in each.text for each in model.requests[-1].messages)


@sqlite_only
async def test_polling_whose_result_changes_is_progress(engine):
    poll = action(name="poll")(lambda: f"{model.request_count} done")
    model = make_per_task_model(*[call("poll")] * 12, "Done")
    async with engine(make_clerk(poll), model) as delta:
        assert (await delta.send("Wait")).output == "Done"


async def test_an_action_that_keeps_failing_needs_approval_until_it_works_again(engine):
    broken = True
    agents, model = make_clerk(flaky(lambda: broken)), make_per_task_model(call("ship"), "Done")
    async with engine(agents, model) as delta:
        assert [(await delta.send("Ship")).output for _ in range(5)] == ["Done"] * 5
    broken, asked = False, []
    async with engine(agents, model) as delta:
        while (result := await delta.send("Ship")).status == "blocked":
            asked += result.pending_approvals
            assert len(asked) < 10
            await delta.approve(asked[-1].id)
            await delta.wait(result)
    assert "keep failing" in asked[0].why


@sqlite_only
@pytest.mark.parametrize("declared", [{"approval": True}, {"risk": 4}])
async def test_good_behaviour_never_waives_a_declared_approval(engine, declared):
    refund, _ = make_refund_action(**declared)
    async with engine(
        make_clerk(refund), make_per_task_model(call("refund", amount=1), "Done")
    ) as delta:
        for _ in range(12):
            result = await delta.send("Refund")
            assert result.status == "blocked"
            await delta.approve(result.pending_approvals[0].id)
            await delta.wait(result)


async def healthy_runs_stopped(runs, seed=0):
    """Each run ships five orders, and tries again when a call fails, as one in twenty does."""
    chance, stopped = random.Random(seed), 0

    def script(request):
        shipped = sum(each.text == "shipped" for each in request.messages)
        return call("ship", order=shipped) if shipped < 5 else "Done"

    agents = make_clerk(flaky(lambda: chance.random() < 0.05))
    async with Delta(agents, ScriptedModel(script, keep_requests=0), ":memory:") as delta:
        for _ in range(runs):
            result = await delta.send("Ship", budget=Budget(tokens=50_000))
            stopped += result.status != "completed"
            while result.pending_approvals:
                await delta.approve(result.pending_approvals[0].id)
                result = await delta.wait(result)
    return stopped


async def test_risk_stops_under_one_percent_of_1000_healthy_runs():
    assert await healthy_runs_stopped(1000) < 10


async def test_action_error_never_raises_risk(engine):
    @action
    async def charge() -> str:
        raise ActionError("Card declined.")

    async with engine(make_clerk(charge), make_per_task_model(call("charge"), "Done")) as delta:
        assert [(await delta.send("Pay", key="a")).output for _ in range(9)] == ["Done"] * 9
        assert (await delta.estimate(charge, key="a")).risk == 1


async def test_risk_from_failures_applies_only_to_the_failing_key(engine):
    @action(idempotent=True)
    async def ship(ctx: Context) -> str:
        if ctx.key == "failing":
            raise ValueError
        return "shipped"

    async with engine(make_clerk(ship), make_per_task_model(call("ship"), "Done")) as delta:
        for _ in range(5):
            await delta.send("Ship", key="failing")
        for _ in range(8):
            assert (await delta.send("Ship", key="other")).output == "Done"
        assert (await delta.send("Ship")).output == "Done"
        assert (await delta.send("Ship", key="failing")).code == "approval_needed"
