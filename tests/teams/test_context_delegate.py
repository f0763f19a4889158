"""`ctx.delegate`: an idempotent action runs a subtask, and a rerun rejoins it."""

import asyncio

import pytest
from support.team import (
    LARGE_BUDGET,
    Gate,
    SteppedClock,
    echo_results,
    get_agent_requests,
    get_goal,
    make_pay_action,
    make_team_model,
)

from delta_agents import Agent, Budget, ConfigurationError, Context, NotFoundError, action
from delta_agents.models import ModelError
from delta_agents.testing import call


@action(idempotent=True)
async def ask(ctx: Context) -> str:
    return (await ctx.delegate("Help", agent="b", budget=Budget(tokens=5000))).output


@action(idempotent=True, name="ask")
def ask_in_a_thread(ctx: Context) -> str:
    return ctx.delegate("Help", agent="b", budget=Budget(tokens=5000)).output


both_kinds = pytest.mark.parametrize("asker", [ask, ask_in_a_thread], ids=["async", "sync"])
ASK, PAY = call("ask"), call("pay", amount=5)


@both_kinds
async def test_an_action_gets_its_subtasks_result_even_with_one_worker_slot(engine, asker):
    agents = [Agent("a", actions=[asker]), Agent("b")]
    async with engine(
        agents, make_team_model(a=[ASK, echo_results], b=["helped"]), concurrency=1
    ) as delta:
        result = await delta.send("go", agent="a")
        state = await delta.inspect(result.task_id)
    [child] = state.children
    assert (result.output, child.budget.tokens) == ("helped", 5000)
    assert result.spent.tokens == child.spent.tokens + sum(t.cost.tokens for t in state.turns)


@both_kinds
async def test_a_rerun_after_a_restart_rejoins_the_same_child(engine, asker):
    pay, paid = make_pay_action(approval=True)
    agents = [Agent("a", actions=[asker]), Agent("b", actions=[pay])]
    model = make_team_model(a=[ASK, echo_results], b=[PAY, echo_results])
    async with engine(agents, model) as delta:
        blocked = await delta.send("go", agent="a")
    async with engine(agents, model) as delta:
        await delta.approve(blocked.pending_approvals[0].id)
        assert (await delta.wait(blocked)).output == "paid 5"
        assert len(await delta.tasks(agent="b")) == 1
    assert paid == [5]


async def test_a_rerun_after_a_timeout_rejoins_the_same_child(engine):
    (pay, paid), runs = make_pay_action(), []

    @action(idempotent=True, timeout_ms=1000)
    async def ask(ctx: Context) -> str:
        runs.append(ctx.idempotency_key)
        result = await ctx.delegate("Help", agent="b")
        if len(runs) == 1:
            await asyncio.Event().wait()
        return result.output

    def ask_until_answered(request):
        return echo_results(request) if "paid" in echo_results(request) else ASK

    agents = [Agent("a", actions=[ask]), Agent("b", actions=[pay])]
    async with engine(
        agents, make_team_model(a=[ask_until_answered], b=[PAY, echo_results])
    ) as delta:
        result = await delta.send("go", agent="a", budget=LARGE_BUDGET)
    assert result.output.endswith("paid 5") and len(runs) > len(set(runs)) == 1
    assert paid == [5]


async def test_an_action_fans_out_to_more_subtasks_than_there_are_slots(engine):
    @action(idempotent=True)
    async def ask(ctx: Context) -> str:
        done = await asyncio.gather(*(ctx.delegate(name, agent=name) for name in "bcdb"))
        return "".join(each.output for each in done)

    agents = [Agent("a", actions=[ask]), *map(Agent, "bcd")]
    model = make_team_model(a=[ASK, echo_results], b=[get_goal], c=[get_goal], d=[get_goal])
    async with engine(agents, model) as delta:
        assert (await delta.send("go", agent="a", budget=LARGE_BUDGET)).output == "bcdb"
    assert len(get_agent_requests(model, "b")) == 2


@both_kinds
async def test_an_abort_reaches_an_actions_subtask(engine, asker):
    gate = Gate()
    agents = [Agent("a", actions=[asker]), Agent("b")]
    async with engine(agents, make_team_model(a=[ASK, echo_results], b=[gate])) as delta:
        root = await delta.submit("go", agent="a")
        await gate.wait_for_arrivals()
        await delta.abort(root)
        assert [task.status for task in await delta.tasks()] == ["aborted"] * 2


@pytest.mark.parametrize(
    ("idempotent", "agent", "kind", "remedy"),
    [(False, "b", ConfigurationError, "idempotent=True"), (True, "x", NotFoundError, "names: b")],
)
async def test_a_delegation_that_cannot_be_made_raises_in_the_action(
    engine, idempotent, agent, kind, remedy
):
    @action(idempotent=idempotent)
    async def ask(ctx: Context) -> None:
        await ctx.delegate("Help", agent=agent)

    errors, agents = [], [Agent("a", actions=[ask]), Agent("b")]
    async with engine(
        agents, make_team_model(a=[ASK, echo_results]), on_error=errors.append
    ) as delta:
        await delta.send("go", agent="a")
        assert len(await delta.tasks()) == 1
    assert isinstance(errors[0], kind) and remedy in str(errors[0])


@both_kinds
async def test_an_actions_deadline_stops_while_its_subtask_waits_for_a_person(engine, asker):
    clock, agents = SteppedClock(), [Agent("b", actions=[make_pay_action(approval=True)[0]])]
    model = make_team_model(a=[ASK, echo_results], b=[PAY, echo_results])
    async with engine([Agent("a", actions=[asker]), *agents], model, clock=clock) as delta:
        blocked = await delta.send("go", agent="a")
        clock.advance_time(3_600_000)
        await delta.approve(blocked.pending_approvals[0].id)
        assert (await delta.wait(blocked)).output == "paid 5"


@both_kinds
async def test_retrying_the_root_resumes_an_actions_interrupted_subtask(engine, asker):
    (pay, paid), gate, clock = make_pay_action(), Gate(echo_results), SteppedClock()
    agents = [Agent("a", actions=[asker]), Agent("b", actions=[pay])]
    async with engine(
        agents, make_team_model(a=[ASK, echo_results], b=[PAY, gate]), clock=clock
    ) as delta:
        root = await delta.submit("go", agent="a", budget=LARGE_BUDGET)
        await gate.wait_for_arrivals()
        clock.advance_time(301_000)
        gate.open_gate()
        assert (await delta.wait(root)).code == "budget_exhausted"
        assert (await delta.wait(await delta.retry(root.task_id))).output == "paid 5"
    assert paid == [5]


async def test_an_action_narrows_its_subtasks_scope_by_name_or_by_action(engine):
    pay, _ = make_pay_action()

    @action(idempotent=True)
    async def ask(ctx: Context) -> None:
        for allow in (["pay"], [pay], []):
            await ctx.delegate("Help", agent="b", allow=allow)

    agents = [Agent("a", actions=[ask]), Agent("b", actions=[pay])]
    async with engine(agents, make_team_model(a=[ASK, echo_results], b=["ok"])) as delta:
        state = await delta.inspect((await delta.send("go", agent="a")).task_id)
    assert [child.scope for child in state.children] == [("b.pay",), ("b.pay",), ()]


async def test_an_action_gets_a_failed_subtask_as_a_result(engine):
    @action(idempotent=True)
    async def ask(ctx: Context) -> str:
        return (await ctx.delegate("Help", agent="b")).code

    model = make_team_model(
        a=[ASK, echo_results], b=[ModelError("no", fault="permanent", billed=False)]
    )
    async with engine([Agent("a", actions=[ask]), Agent("b")], model) as delta:
        assert (await delta.send("go", agent="a")).output == "model_error"
