"""Queues, trees and mail across the death of a process."""

import asyncio
import signal

from support.running import start_python_process
from support.single_agent import sqlite_only
from support.team import (
    LARGE_BUDGET,
    echo_results,
    get_agent_requests,
    get_goal,
    get_prompt_text,
    make_delegate_call,
    make_team,
    make_team_model,
)

WORKER = """
import asyncio, os, signal, sys
from support.single_agent import sqlite_only
from support.team import make_delegate_call, echo_results, make_team_model, make_team
from delta_agents import Delta

def die(request):
    os.kill(os.getpid(), signal.SIGKILL)

async def main():
    model = make_team_model(a=[make_delegate_call("b"), echo_results], b=[die])
    async with Delta(make_team("a", "b"), model, sys.argv[1]):
        await asyncio.Event().wait()

asyncio.run(main())
"""


async def work_until_killed(store):
    with start_python_process(WORKER, store) as worker:
        assert await asyncio.to_thread(worker.wait, 90) == -signal.SIGKILL


async def submitted(engine, agent, *goals):
    async with engine(make_team("a", "b"), work=False) as delta:
        await delta.message("a note", to="b")
        return [await delta.submit(goal, agent=agent, budget=LARGE_BUDGET) for goal in goals]


async def test_goals_behind_a_killed_task_still_run_and_its_mail_is_not_lost(engine, store):
    sent = await submitted(engine, "b", "first", "second", "third")
    await work_until_killed(store)
    model = make_team_model(b=[get_prompt_text])
    async with engine(make_team("a", "b"), model) as delta:
        done = [await delta.wait(each) for each in sent]
    assert list(map(get_goal, model.requests)) == ["first", "second", "third"]
    assert [each.output.count("a note") for each in done] == [1, 0, 0]


async def test_a_tree_killed_in_a_subtask_goes_on_with_the_same_subtask(engine, store):
    [root] = await submitted(engine, "a", "go")
    await work_until_killed(store)
    async with engine() as onlooker:
        loads = [(each.goal, each.active_subtasks) for each in await onlooker.roster()]
    assert loads == [("go", 1), ("Help", 0)]
    model = make_team_model(a=[make_delegate_call("b"), echo_results], b=["helped"])
    async with engine(make_team("a", "b"), model) as delta:
        assert (await delta.wait(root)).output == "helped"
        state = await delta.inspect(root.task_id)
    [child] = state.children
    assert len(get_agent_requests(model, "a")) == 1
    assert child.turns[0].unconfirmed
    assert state.spent.tokens == sum(turn.cost.tokens for turn in state.turns + child.turns)


@sqlite_only  # tests/postgres/test_processes.py has this case with workers on both stores.
async def test_a_task_that_always_kills_its_worker_fails_and_the_next_goal_runs(engine, store):
    poison, behind = await submitted(engine, "b", "poison", "behind")
    for _ in range(4):
        await work_until_killed(store)
    async with engine(make_team("a", "b"), make_team_model(b=[get_goal])) as delta:
        assert (await delta.wait(poison)).code == "crash_loop"
        assert (await delta.wait(behind)).output == "behind"
