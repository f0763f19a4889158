"""The cost of engine operations, each compared with a plain step or a fixed limit."""

import asyncio
import gc
import time
from functools import partial
from itertools import pairwise
from statistics import median

import psutil

from common import TOOLS, Setup, work
from delta_agents import Agent, Budget, Cost, Delta, action
from delta_agents.models import Request
from delta_agents.testing import call
from job import Job, Stopwatch, assert_equal, emit_sample, iter_repeats, measure_interleaved
from peers import delta_memory
from workloads import comparisons
from workloads.scripted_engines import (
    generate_key,
    make_repeating_script,
    make_scripted_engine,
    refund,
    run_in_batches,
)
from workloads.statements import record_statements

LONG_TASK_STEPS = 1000
WINDOW_STEPS = 100
TEAM_STEPS = 40
WAITING_TASK_COUNT = 10_000
DEADLINE_MS = 100


async def _run_task(delta: Delta, agent: str = "lead") -> str:
    result = await delta.send("Go.", agent=agent, key=generate_key())
    assert_equal(result.raise_for_status().output, "done")
    return result.task_id


async def measure_late_step(job: Job) -> None:
    times: list[float] = []

    async def build_reply(request: Request) -> object:
        times.append(time.perf_counter())
        return await delta_memory.build_reply(request)

    async with make_scripted_engine(
        [Agent("lead", actions=TOOLS)], build_reply, job.create_store()
    ) as delta:
        run = delta_memory.make_run(delta)
        await comparisons.measure_tasks(run, WINDOW_STEPS)
        for _ in iter_repeats():
            times.clear()
            await comparisons.measure_tasks(run, LONG_TASK_STEPS)
            micros = 1e6 / WINDOW_STEPS
            early, late = times[1 + WINDOW_STEPS] - times[1], times[-1] - times[-1 - WINDOW_STEPS]
            emit_sample(early_us=early * micros, late_us=late * micros)


async def measure_late_http_step(job: Job, steps: str) -> None:
    """Time early and late steps over HTTP, in CPU time so that the provider's work is excluded."""
    cpu_times: list[float] = []

    @action(name="work")
    async def record_step(n: int) -> object:
        """Do one unit of work."""
        cpu_times.append(time.process_time())
        return await work(n)

    tools = [record_step, *TOOLS[1:]]
    async with delta_memory.make_engine(
        job.make_setup(), job.create_store(), actions=tools
    ) as delta:
        run = delta_memory.make_run(delta)
        await comparisons.measure_tasks(run, 10)
        for _ in iter_repeats():
            cpu_times.clear()
            await comparisons.measure_tasks(run, int(steps))
            step_us = [(end - start) * 1e6 for start, end in pairwise(cpu_times)]
            emit_sample(early_us=median(step_us[:9]), late_us=median(step_us[-9:]))


async def measure_team(job: Job) -> None:
    """A delegation includes the child's whole task: its start, one model call and its end."""
    scripts = {
        "step": make_repeating_script(TEAM_STEPS, lambda n: call("work", n=n), "step"),
        "delegation": make_repeating_script(
            TEAM_STEPS, lambda n: call("delegate", agent="clerk", goal=f"Part {n}."), "delegation"
        ),
        "mail": make_repeating_script(
            TEAM_STEPS, lambda n: call("send_message", to="clerk", payload=f"Note {n}."), "mail"
        ),
    }
    agents = [Agent(name, actions=TOOLS) for name in (*scripts, "clerk")]

    def build_reply(request: Request) -> object:
        return scripts.get(request.agent, scripts["step"])(request)

    async with make_scripted_engine(agents, build_reply, job.create_store()) as delta:
        state = await delta.inspect(await _run_task(delta, "delegation"))
        assert_equal([child.output for child in state.children], ["done"] * TEAM_STEPS)
        state = await delta.inspect(await _run_task(delta, "mail"))
        assert_equal(len(await delta.inbox("clerk", key=state.key)), TEAM_STEPS)
        times = await measure_interleaved(
            7, **{f"{n}_us": partial(_run_task, delta, n) for n in scripts}
        )
    emit_sample(**{name: micros / TEAM_STEPS for name, micros in times.items()})


async def measure_waiting(job: Job, kind: str) -> None:
    """Memory added by tasks that are `blocked` on an approval, or goals `queued` behind one."""
    script = make_repeating_script(1, lambda n: call("refund", order=n))
    async with make_scripted_engine(
        [Agent("lead", actions=[refund])], script, job.create_store()
    ) as delta:

        async def add_task(_: int) -> None:
            if kind == "queued":
                assert_equal(bool((await delta.submit("Refund.", key="busy")).message_id), True)
            else:
                assert_equal((await delta.send("Refund.", key=generate_key())).status, "blocked")

        await delta.send("Refund.", key="busy")
        gc.collect()
        before = psutil.Process().memory_info().rss
        await run_in_batches(WAITING_TASK_COUNT, add_task)
        gc.collect()
        emit_sample(**{f"{kind}_mb": (psutil.Process().memory_info().rss - before) / 1e6})


async def count_commits(job: Job) -> None:
    """Commits per step, with a plain action and with one whose cost and risk are learned."""
    learning = action(risk=3, estimated_cost=Cost(duration_ms=5, tokens=1))(work)
    for name, tool in (("plain", work), ("learning", learning)):
        with record_statements() as record:
            agent = Agent("lead", actions=[tool])
            async with make_scripted_engine(
                [agent], delta_memory.build_reply, job.create_store()
            ) as delta:
                counts = []
                for steps in (1, 10, 510):
                    before = record.commits
                    await comparisons.measure_tasks(delta_memory.make_run(delta), steps)
                    counts.append(record.commits - before)
        emit_sample(**{name: (counts[2] - counts[1]) / 500})


async def measure_deadline(job: Job) -> None:
    """How soon a task with `DEADLINE_MS` to spend fails, when one call takes two seconds."""

    async def slow_async() -> None:
        """Wait."""
        await asyncio.sleep(2)

    def slow_sync() -> None:
        """Wait."""
        time.sleep(2)

    async def build_reply(request: Request) -> object:
        if (goal := request.messages[0].text) == "model":
            await slow_async()
            return "late"
        return call(f"slow_{goal}")

    agent = Agent("lead", actions=[slow_async, slow_sync])
    async with make_scripted_engine([agent], build_reply, job.create_store()) as delta:
        for _ in iter_repeats():
            for slow in ("model", "async", "sync"):
                with Stopwatch() as stopwatch:
                    budget = Budget(duration_ms=DEADLINE_MS)
                    result = await delta.send(slow, key=generate_key(), budget=budget)
                assert_equal((result.status, result.code), ("failed", "budget_exhausted"))
                emit_sample(**{f"{slow}_ms": stopwatch.wall * 1e3})


async def measure_abort_in_swarm(job: Job, size: str) -> None:
    """Aborts are timed from their scheduled time, so event loop latency is included."""
    async with delta_memory.make_engine(Setup(job.directory), job.create_store()) as delta:
        idle_tasks = [await delta.submit("delay=600000", key=generate_key()) for _ in range(100)]
        run = delta_memory.make_run(delta)
        swarm = asyncio.create_task(
            comparisons.measure_tasks(run, comparisons.SWARM_STEPS, int(size), swarm=True)
        )
        times = []
        for idle_task in idle_tasks:
            due = time.perf_counter() + 0.2
            await asyncio.wait([swarm], timeout=0.2)
            under_load = not swarm.done()
            assert_equal((await delta.abort(idle_task)).status, "aborted")
            if under_load:
                times.append((time.perf_counter() - due) * 1e3)
        await swarm
    emit_sample(abort_ms=median(times), worst_abort_ms=max(times))
