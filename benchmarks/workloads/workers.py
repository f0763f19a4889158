"""Several processes on one store."""

import asyncio
import sys
import time
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from statistics import median

import psutil
import psycopg

from common import TOOLS
from delta_agents import Agent, Delta
from delta_agents.models import Request
from delta_agents.testing import call
from job import BENCHMARKS_DIRECTORY, Job, Stopwatch, assert_equal, emit_sample, iter_repeats
from peers import delta_memory
from workloads import comparisons
from workloads.scripted_engines import generate_key, make_scripted_engine

LEAD = Agent("lead", actions=TOOLS)
TASKS, STEPS = 200, 20


@dataclass
class WorkerProcess:
    process: asyncio.subprocess.Process

    async def wait_for_event(self, event_name: str, times: int = 1) -> float:
        """Read `times` events named `event_name` and return the timestamp of the last."""
        for _ in range(times):
            actual_name, _, timestamp = (
                (await self.process.stdout.readline()).decode().partition(" ")
            )
            assert_equal(actual_name, event_name)
        return float(timestamp)


@asynccontextmanager
async def start_worker(
    store: str, agent: str = "lead", blocked_count: int = 0
) -> AsyncGenerator[WorkerProcess]:
    """Runs `worker_process.py`, with `blocked_count` tasks in a model call. Kills it on exit."""
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        BENCHMARKS_DIRECTORY / "worker_process.py",
        store,
        agent,
        str(blocked_count),
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        worker = WorkerProcess(process)
        await worker.wait_for_event("ready")
        if blocked_count:
            await worker.wait_for_event("called", blocked_count)
        yield worker
    finally:
        process.kill()
        await process.wait()


async def measure_pickup(job: Job) -> None:
    store = job.create_store()
    async with delta_memory.open_agent(job.make_setup(), job.create_store()) as run:
        await comparisons.measure_tasks(run, 10, 3)
        emit_sample(step_us=(await comparisons.measure_tasks(run, 10, 20)).wall * 1e6 / 200)
    async with (
        start_worker(store) as worker,
        make_scripted_engine([LEAD], [], store, work=False) as delta,
    ):
        waits = []
        for _ in range(20):
            await asyncio.sleep(0.05)
            submitted = time.monotonic()
            result = await delta.submit("report", key=generate_key())
            waits.append(await worker.wait_for_event("called") - submitted)
            assert_equal((await delta.wait(result)).output, "done")
    emit_sample(pickup_us=median(waits) * 1e6)


def _get_cpu_seconds(root: psutil.Process) -> float:
    """Return the CPU seconds of `root` and its children, including those that have exited."""
    total = 0.0
    for process in (*root.children(), root):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


async def measure_throughput(job: Job) -> None:
    store = job.create_store()
    with psycopg.connect(store) as connection:
        database = psutil.Process(connection.info.backend_pid).parent()

    async def measure_rate(delta: Delta, tasks: int) -> float:
        with Stopwatch() as stopwatch:
            sent = [delta.send(f"steps={STEPS}", key=generate_key()) for _ in range(tasks)]
            results = await asyncio.gather(*sent)
        assert_equal([result.output for result in results], ["done"] * tasks)
        assert_equal(len((await delta.inspect(results[-1].task_id)).executions), STEPS)
        return tasks * STEPS / stopwatch.wall

    async with (
        make_scripted_engine([LEAD], [], store, work=False) as delta,
        AsyncExitStack() as stack,
    ):
        worker = psutil.Process((await stack.enter_async_context(start_worker(store))).process.pid)
        await measure_rate(delta, 20)
        before = _get_cpu_seconds(database), _get_cpu_seconds(worker)
        rate = await measure_rate(delta, TASKS)
        database_seconds, worker_seconds = (
            _get_cpu_seconds(database) - before[0],
            _get_cpu_seconds(worker) - before[1],
        )
        emit_sample(
            one_steps_per_s=rate,
            database_cpu_us=database_seconds * 1e6 / (TASKS * STEPS),
            worker_cpu_us=worker_seconds * 1e6 / (TASKS * STEPS),
            workers_per_core=worker_seconds / database_seconds,
        )
        await stack.enter_async_context(start_worker(store))
        await measure_rate(delta, 20)
        emit_sample(two_steps_per_s=await measure_rate(delta, TASKS))


class RecoveryEngine:
    """An engine that finishes the tasks of a worker that was killed."""

    def __init__(self, store: str, tasks: int) -> None:
        self.calls: list[float] = []
        self.delta = make_scripted_engine([LEAD], self._build_reply, store)
        self._tasks = tasks
        self._all_called = asyncio.Event()

    def _build_reply(self, _: Request) -> str:
        self.calls.append(time.monotonic())
        if len(self.calls) == self._tasks:
            self._all_called.set()
        return "done"

    async def wait_until_finished(self) -> float:
        await self._all_called.wait()
        while any((await self.delta.health()).tasks.values()):
            await asyncio.sleep(0.01)
        finished = time.monotonic()
        done = await self.delta.tasks(status="completed", limit=self._tasks)
        assert_equal((len(done), len(self.calls)), (self._tasks, self._tasks))
        return finished


async def measure_failover(job: Job) -> None:
    store = job.create_store()
    recovery_engine = RecoveryEngine(store, 20)
    async with AsyncExitStack() as stack:
        async with start_worker(store, blocked_count=20):
            await stack.enter_async_context(recovery_engine.delta)
            await asyncio.sleep(1)
            assert_equal(recovery_engine.calls, [])
            killed = time.monotonic()
        await recovery_engine.wait_until_finished()
    emit_sample(seconds=recovery_engine.calls[-1] - killed)


async def _wait_for_lease_expiry(store: str) -> None:
    sql = (
        "SELECT 1 FROM delta.engines"
        " WHERE lease_until > extract(epoch FROM clock_timestamp()) * 1000"
    )
    async with await psycopg.AsyncConnection.connect(store, autocommit=True) as connection:
        while await (await connection.execute(sql)).fetchone():
            await asyncio.sleep(0.1)


async def measure_recovery(job: Job) -> None:
    """Time from opening an engine until all tasks finish, excluding the wait for lease expiry."""
    sizes = {"small": 1000, "big": 10_000}
    stores = {name: job.create_store() for name in sizes}
    for name, tasks in sizes.items():
        async with start_worker(stores[name], blocked_count=tasks):
            pass
    for name, tasks in sizes.items():
        if job.server_url:
            await _wait_for_lease_expiry(stores[name])
        recovery_engine, opened = RecoveryEngine(stores[name], tasks), time.monotonic()
        with Stopwatch() as stopwatch:
            async with recovery_engine.delta:
                seconds = await recovery_engine.wait_until_finished() - opened
        emit_sample(**{
            f"{name}_seconds": seconds,
            f"{name}_us": seconds * 1e6 / tasks,
            f"{name}_cpu_us": stopwatch.cpu * 1e6 / tasks,
        })  # fmt: skip


async def measure_remote_abort(job: Job) -> None:
    child_agents = {"root": "child", "child": "grandchild"}

    def build_reply(request: Request) -> object:
        return call("delegate", agent=child_agents[request.agent], goal="report hang")

    store = job.create_store()
    async with (
        start_worker(store, "grandchild") as worker,
        make_scripted_engine(map(Agent, child_agents), build_reply, store) as delta,
    ):
        for _ in iter_repeats():
            result = await delta.submit("Go.", agent="root", key=(key := generate_key()))
            await worker.wait_for_event("called")
            requested_at = time.monotonic()
            await delta.abort(result)
            emit_sample(ms=(await worker.wait_for_event("stopped") - requested_at) * 1e3)
            assert_equal([task.status for task in await delta.tasks(key=key)], ["aborted"] * 3)
