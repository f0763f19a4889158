"""Tools run in parallel on budgets of their own, and waiting on them counts as latency."""

import asyncio
import threading

import pytest
from support.single_agent import (
    Latch,
    get_last_results,
    has_no_holds,
    make_clerk,
    make_per_task_model,
    make_usd,
    sqlite_only,
)

from delta_agents import Budget, Context, Cost, action, tool
from delta_agents.testing import ScriptedModel, call

SEARCHES = [call("search", n=n) for n in range(4)]


@pytest.mark.parametrize("in_one_reply", [False, True])
@pytest.mark.parametrize(
    "limit",
    [{"budget": Budget(tokens=250)}, {"budget": Budget(money=make_usd("0.02"))}, {"max_calls": 2}],
)
async def test_past_its_budget_a_tool_gets_a_plain_sentence_and_the_task_goes_on(
    engine, limit, in_one_reply
):
    @tool(estimated_cost=Cost(tokens=100, money=make_usd("0.01")), **limit)
    async def search(n: int) -> str:
        return "found"

    model = make_per_task_model(*([SEARCHES] if in_one_reply else SEARCHES), "Done")
    async with engine(make_clerk(tools=[search]), model) as delta:
        for _ in range(2):  # The tally is per task.
            result = await delta.send("Go")
            assert (result.output, result.spent.money) == ("Done", make_usd("0.02"))
            assert get_last_results(model)[:2] == ["found"] * 2
            assert all(
                text.startswith("search has used up its") for text in get_last_results(model)[2:]
            )


@sqlite_only
async def test_a_tools_budget_limits_only_the_axes_that_it_names(engine):
    @tool(budget=Budget(money=make_usd(1)))
    async def search(ctx: Context, n: int) -> str:
        ctx.report(Cost(tokens=20_000))
        return "found"

    model = make_per_task_model(*SEARCHES, "Done")
    async with engine(make_clerk(tools=[search]), model) as delta:
        await delta.send("Go", budget=Budget(tokens=200_000))
    assert get_last_results(model) == ["found"] * 4


@sqlite_only
async def test_a_tools_tally_survives_a_restart(engine):
    @tool(max_calls=1)
    async def search(n: int) -> str:
        return "found"

    agents = make_clerk(action(name="ask", approval=True)(lambda: None), tools=[search])
    model = make_per_task_model(SEARCHES[0], call("ask"), SEARCHES[1], "Done")
    async with engine(agents, model) as delta:
        result = await delta.send("Go")
    async with engine(agents, model) as delta:
        await delta.approve(result.pending_approvals[0].id)
        await delta.wait(result)
    assert "used up" in get_last_results(model)[-1]


@sqlite_only
async def test_a_tool_cannot_reserve_past_its_own_budget(engine):
    @tool(budget=Budget(tokens=100))
    async def search(ctx: Context, n: int) -> str:
        await ctx.reserve(Cost(tokens=5000))
        return "reserved"

    model = make_per_task_model(SEARCHES[0], "Done")
    async with engine(make_clerk(tools=[search]), model) as delta:
        assert (await delta.send("Go")).output == "Done"
    assert get_last_results(model) != ["reserved"]


@sqlite_only
@pytest.mark.parametrize("in_thread", [False, True])
async def test_the_tools_of_one_reply_run_together_and_answer_in_order(engine, in_thread):
    threads, tasks = threading.Barrier(4, timeout=30), asyncio.Barrier(4)

    def in_a_thread(n: int) -> int:
        threads.wait()
        return n

    async def on_the_loop(n: int) -> int:
        await tasks.wait()
        await asyncio.sleep(0.002 * (4 - n))
        return n

    search = tool(name="search")(in_a_thread if in_thread else on_the_loop)
    model = make_per_task_model(SEARCHES, "Done")
    async with engine(make_clerk(tools=[search]), model) as delta:
        await delta.send("Go")
    assert get_last_results(model) == ["0", "1", "2", "3"]


@sqlite_only
async def test_tools_whose_holds_do_not_fit_together_take_turns(engine):
    running, most = set(), []

    @tool(estimated_cost=Cost(tokens=6000))
    async def search(ctx: Context, n: int) -> None:
        running.add(n)
        await asyncio.sleep(0.005)
        most.append(len(running))
        running.remove(n)
        ctx.report(Cost(tokens=1))

    async with engine(
        make_clerk(tools=[search]), make_per_task_model(SEARCHES[:2], "Done")
    ) as delta:
        assert (await delta.send("Go")).output == "Done"
    assert most == [1, 1]


@sqlite_only
async def test_latency_is_the_wait_on_models_and_tools_and_what_an_action_reports(engine):
    @tool
    async def search(n: int) -> None:
        await asyncio.sleep(0.03)

    @action
    async def work(ctx: Context) -> None:
        await asyncio.sleep(0.03)
        ctx.report(Cost(latency_ms=7))

    async def script(request):
        await asyncio.sleep(0.03)
        return "Done" if len(request.messages) > 1 else [SEARCHES[0], call("work")]

    async with engine(make_clerk(work, tools=[search]), ScriptedModel(script)) as delta:
        state = await delta.inspect((await delta.send("Go")).task_id)
    *waits, reported = [each.cost.latency_ms for each in (*state.turns, *state.executions)]
    assert min(waits) >= 29
    assert (reported, state.spent.latency_ms) == (7, sum(waits) + 7)


@sqlite_only
@pytest.mark.parametrize("slow_part", ["model", "tools"])
async def test_a_latency_budget_cuts_waits_short_and_is_never_passed(engine, slow_part):
    never = Latch()

    @tool
    async def search(n: int) -> None:
        await never.wait_until_open()

    async def script(request):
        if slow_part == "model" or len(request.messages) > 1:
            await never.wait_until_open()
        return SEARCHES

    async with engine(make_clerk(tools=[search]), ScriptedModel(script)) as delta:
        result = await delta.send("Go", budget=Budget(latency_ms=100))
        assert has_no_holds(await delta.inspect(result.task_id))
    assert (result.code, result.spent.latency_ms) == ("budget_exhausted", 100)
    assert "latency_ms" in result.reason
