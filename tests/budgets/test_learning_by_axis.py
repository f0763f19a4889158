"""Actions, tools and workflows each have an estimate of their own, on every axis."""

import pytest
from support.single_agent import make_clerk, make_per_task_model, make_usd, sqlite_only
from support.team import SteppedClock, echo_results, make_team_model

from delta_agents import Agent, Budget, Context, Cost, Phase, Workflow, action, tool
from delta_agents.testing import call


@pytest.mark.parametrize("kind", ["action", "tool", "workflow"])
async def test_every_axis_is_learned_and_survives_a_restart(engine, kind):
    clock = SteppedClock()

    async def work(ctx: Context) -> None:
        clock.advance_time(100_000)
        ctx.report(Cost(tokens=300, latency_ms=500_000, memory=70, money=make_usd("0.25")))

    declared = Cost(tokens=100, duration_ms=50_000)
    step = (tool if kind == "tool" else action)(estimated_cost=declared)(work)
    agents = make_clerk(
        step, workflows=[Workflow("w", [Phase("p", [step])], estimated_cost=declared)]
    )
    async with engine(agents, clock=clock) as delta:
        for _ in range(3):
            (await delta.send(workflow="w")).raise_for_status()
    async with engine(agents) as delta:
        estimate = await delta.estimate("w" if kind == "workflow" else "work")
    learned = estimate.learned
    assert (estimate.declared, estimate.observations) == (declared, 3)
    assert (learned.tokens, learned.memory, learned.money) == (300, 70, make_usd("0.25"))
    assert learned.duration_ms >= 100_000 and learned.latency_ms >= 500_000


@sqlite_only
async def test_a_learned_duration_keeps_an_action_from_starting_too_late(engine):
    clock, runs = SteppedClock(), []

    @action
    async def work() -> None:
        runs.append(clock.advance_time(100_000))

    async with engine(
        make_clerk(work), make_per_task_model(call("work"), "Done"), clock=clock
    ) as delta:
        await delta.send("Go")
        late = await delta.send("Go", budget=Budget(duration_ms=90_000))
    assert (late.code, len(runs)) == ("budget_exhausted", 1)


@sqlite_only
async def test_two_agents_actions_of_one_name_are_learned_apart(engine):
    def costing(tokens):
        @action
        async def work(ctx: Context) -> None:
            ctx.report(Cost(tokens=tokens))

        return work

    agents = [Agent("a", actions=[costing(100)]), Agent("b", actions=[costing(900)])]
    async with engine(
        agents, make_team_model(a=[call("work"), echo_results], b=[call("work"), echo_results])
    ) as delta:
        for agent in "ab":
            await delta.send("Go", agent=agent)
        learned = [(await delta.estimate(each.actions[0])).learned.tokens for each in agents]
    assert learned == [100, 900]
