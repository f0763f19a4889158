"""A burst of goals is admitted in slices, in order, and at the rate at which tasks progress."""

import asyncio
import gc
import sqlite3
from contextlib import closing

from support.single_agent import make_clerk, make_per_task_model

from delta_agents import Agent, Delta, StoreError, action
from delta_agents.engine import submission
from delta_agents.engine.goal_throttle import SLICE_SIZE
from delta_agents.models import Model, Reply, Usage
from delta_agents.store.sqlite import driver
from delta_agents.testing import call

BURST_SIZE = 5 * SLICE_SIZE


async def test_burst_is_admitted_in_order_and_in_slices(engine, monkeypatch):
    admitted, prepare_goal = [], submission.prepare_goal

    def record_goal(runtime, budget, goal, options):
        admitted.append(goal)
        return prepare_goal(runtime, budget, goal, options)

    monkeypatch.setattr(submission, "prepare_goal", record_goal)
    goals = [f"Goal {index}" for index in range(BURST_SIZE)]
    async with engine(make_clerk(), make_per_task_model("Done")) as delta:
        burst = asyncio.gather(*(delta.send(goal, key=goal) for goal in goals))
        while (admitted_count := len(admitted)) < BURST_SIZE:
            await asyncio.sleep(0)
            assert len(admitted) - admitted_count <= SLICE_SIZE
        assert {result.output for result in await burst} == {"Done"}
    assert admitted == goals


async def test_cancelled_goals_are_not_stored_and_do_not_block_later_ones(engine):
    async with engine(make_clerk(), make_per_task_model("Done")) as delta:
        sends = [asyncio.create_task(delta.send("Go", key=f"k{n}")) for n in range(BURST_SIZE)]
        await asyncio.sleep(0)
        for send in sends[SLICE_SIZE:-1]:
            send.cancel()
        await asyncio.wait(sends)
        assert sends[-1].result().output == "Done"
        assert len(await delta.tasks()) == SLICE_SIZE + 1


async def test_running_tasks_stay_bounded_when_sqlite_has_a_backlog(monkeypatch):
    monkeypatch.setattr(driver, "BACKLOG_SIZE", SLICE_SIZE)
    running_counts = []

    @action
    async def count_running() -> None:
        running_counts.append(len(delta._runtime.dispatcher.runners))

    model = make_per_task_model(call("count_running"), "Done")
    async with Delta([Agent("clerk", actions=[count_running])], model, ":memory:") as delta:
        await asyncio.gather(*(delta.send("Go", key=f"k{n}") for n in range(20 * SLICE_SIZE)))
    assert len(running_counts) == 20 * SLICE_SIZE
    assert max(running_counts) <= 6 * SLICE_SIZE


async def test_every_goal_of_a_burst_raises_when_sqlite_stays_locked(tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "BACKLOG_SIZE", SLICE_SIZE)
    monkeypatch.setattr(driver, "LOCK_WAIT_SECONDS", 0.05)
    path = str(tmp_path / "delta.db")
    async with Delta(make_clerk(), make_per_task_model("Done"), path) as delta:
        with closing(sqlite3.connect(path)) as other:
            other.execute("BEGIN IMMEDIATE")
            submits = (delta.submit("Go", key=f"k{n}") for n in range(BURST_SIZE))
            errors = await asyncio.gather(*submits, return_exceptions=True)
        assert {type(error) for error in errors} == {StoreError}
        assert (await delta.send("Go")).output == "Done"


async def test_ended_tasks_retain_no_objects():
    async def count_objects_after_burst(prefix):
        await asyncio.gather(*(delta.send("Go", key=f"{prefix}{n}") for n in range(200)))
        await asyncio.sleep(0)
        gc.collect()
        return sum("delta_agents" in repr(cls) for cls in map(type, gc.get_objects()))

    class FixedModel(Model):  # A ScriptedModel keeps its requests.
        name = "fixed"

        async def request(self, request):
            return Reply("Done", usage=Usage(10, 1))

    async with Delta(make_clerk(), FixedModel(), ":memory:") as delta:
        first_count = await count_objects_after_burst("a")
        assert await count_objects_after_burst("b") - first_count < 20
