"""Workloads that any peer can run through its adapter."""

import asyncio
import math
import subprocess
import sys
import time
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from pathlib import Path

import common
from common import ANSWER_CHUNKS, CHUNK, Run, TokenLimitError
from job import (
    BENCHMARKS_DIRECTORY,
    Job,
    Stopwatch,
    assert_equal,
    emit_sample,
    get_peak_mb,
    iter_repeats,
)

REPEAT_SECONDS = 0.5
"""A serial repeat runs as many tasks as fill about this long."""
SWARM_STEPS = 10
STREAM_CHUNKS = 1000
WORKFLOW_STEPS = 20
_TICK_SECONDS = 0.005


def assert_work_calls(steps: int, tasks: int) -> None:
    assert_equal(common.call_counts, Counter(dict.fromkeys(range(steps), tasks)))
    common.call_counts.clear()


async def measure_tasks(run: Run, steps: int, tasks: int = 1, *, swarm: bool = False) -> Stopwatch:
    """Run the tasks and verify their answers and tool calls."""
    common.call_counts.clear()
    with Stopwatch() as stopwatch:
        if swarm:
            answers = await asyncio.gather(*(run(f"steps={steps} delay=50") for _ in range(tasks)))
        else:
            answers = [await run(f"steps={steps}") for _ in range(tasks)]
    assert_equal(answers, ["done"] * tasks)
    assert_work_calls(steps, tasks)
    return stopwatch


@asynccontextmanager
async def record_stalls() -> AsyncGenerator[list[float]]:
    """Yield a list that collects the event loop's timer delays in seconds."""
    delays: list[float] = []

    async def sample_delays() -> None:
        while True:
            due = time.perf_counter() + _TICK_SECONDS
            await asyncio.sleep(_TICK_SECONDS)
            delays.append(time.perf_counter() - due)

    async with asyncio.TaskGroup() as group:
        ticker = group.create_task(sample_delays())
        await asyncio.sleep(0)
        yield delays
        await asyncio.sleep(2 * _TICK_SECONDS)
        ticker.cancel()


async def _measure_serial(run: Run, steps: int, prefix: str = "") -> None:
    await measure_tasks(run, 10, 3)
    tasks = math.ceil(REPEAT_SECONDS / ((await measure_tasks(run, 10)).wall * steps / 10))
    for _ in iter_repeats():
        stopwatch = await measure_tasks(run, steps, tasks)
        micros = 1e6 / (steps * tasks)
        emit_sample(
            **{f"{prefix}us": stopwatch.wall * micros, f"{prefix}cpu_us": stopwatch.cpu * micros}
        )


async def measure_loop(job: Job, steps: str) -> None:
    async with job.load_adapter().open_agent(job.make_setup()) as run:
        await _measure_serial(run, int(steps))


async def measure_swarm(job: Job, size: str) -> None:
    tasks = int(size)
    async with job.load_adapter().open_agent(job.make_setup()) as run:
        await measure_tasks(run, 2, 10, swarm=True)
        for _ in iter_repeats():
            async with record_stalls() as delays:
                stopwatch = await measure_tasks(run, SWARM_STEPS, tasks, swarm=True)
            steps = tasks * SWARM_STEPS
            emit_sample(
                steps_per_s=steps / stopwatch.wall,
                cpu_us=stopwatch.cpu * 1e6 / steps,
                peak_mb=get_peak_mb(),
                stall_ms=max(delays) * 1e3,
            )


async def measure_conversations(job: Job, conversations: str, turns: str) -> None:
    """Run concurrent conversations over HTTP. Each turn is a tool call and a streamed answer."""
    async with job.load_adapter().open_chat(job.make_setup()) as chat:

        async def run_conversation(key: str, turn_count: int) -> None:
            for turn in range(1, turn_count + 1):
                chunks = [text async for text in chat(key, f"steps=1 out={ANSWER_CHUNKS}")]
                # The provider counts the goals in the request, so missing history fails here.
                assert_equal("".join(chunks), f"Turn {turn}:{CHUNK * ANSWER_CHUNKS}")

        await run_conversation("warmup", 2)
        assert_work_calls(1, 2)
        keys = [f"customer{index}" for index in range(int(conversations))]
        async with record_stalls() as delays:
            with Stopwatch() as stopwatch:
                await asyncio.gather(*(run_conversation(key, int(turns)) for key in keys))
    total_turns = len(keys) * int(turns)
    assert_work_calls(1, total_turns)
    emit_sample(
        turns_per_s=total_turns / stopwatch.wall,
        cpu_us=stopwatch.cpu * 1e6 / total_turns,
        peak_mb=get_peak_mb(),
        stall_ms=max(delays) * 1e3,
    )


def get_directory_size(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


async def cache_bytecode(job: Job) -> None:
    """Load what `measure_startup` loads, so that it finds bytecode as users do."""
    async with job.load_adapter().open_agent(job.make_setup()) as run:
        await measure_tasks(run, 1)


async def measure_startup(job: Job) -> None:
    setup = job.make_setup()
    started = time.perf_counter()
    async with job.load_adapter().open_agent(setup) as run:
        built = time.perf_counter() - started
        first = await measure_tasks(run, 1)
    emit_sample(ms=built * 1e3, first_answer_ms=(built + first.wall) * 1e3)


async def measure_import(job: Job) -> None:
    """A whole process that only imports what the peer's adapter does."""
    for _ in iter_repeats(2):
        with Stopwatch() as stopwatch:
            command = [sys.executable, "-c", f"import peers.{job.peer}"]
            await asyncio.to_thread(subprocess.run, command, cwd=BENCHMARKS_DIRECTORY, check=True)
        emit_sample(ms=stopwatch.wall * 1e3)


async def measure_storage(job: Job, steps: str) -> None:
    async with job.load_adapter().open_agent(job.make_setup()) as run:
        await measure_tasks(run, int(steps))
    emit_sample(**{f"bytes_{steps}": get_directory_size(job.directory)})


async def measure_workflow(job: Job) -> None:
    async with job.load_adapter().open_workflow(job.make_setup(), WORKFLOW_STEPS) as run:

        async def measure_runs(count: int) -> float:
            with Stopwatch() as stopwatch:
                answers = [await run() for _ in range(count)]
            assert_equal(answers, [WORKFLOW_STEPS - 1] * count)
            assert_work_calls(WORKFLOW_STEPS, count)
            return stopwatch.wall / count

        await measure_runs(2)
        count = math.ceil(REPEAT_SECONDS / await measure_runs(2))
        for _ in iter_repeats():
            emit_sample(us=await measure_runs(count) * 1e6 / WORKFLOW_STEPS)


async def measure_wire_formats(job: Job) -> None:
    for wire in ("chat", "responses", "anthropic"):
        async with job.load_adapter().open_agent(job.make_setup(wire=wire)) as run:
            await _measure_serial(run, 10, f"{wire}_")
        async with job.load_adapter().open_stream(job.make_setup(wire=wire)) as stream:

            async def measure_stream_cpu(chunks: int) -> float:
                with Stopwatch() as stopwatch:
                    pieces = [text async for text in stream(f"out={chunks}")]
                assert_equal("".join(pieces), CHUNK * chunks)
                return stopwatch.cpu

            await measure_stream_cpu(10)
            for _ in iter_repeats():
                extra = await measure_stream_cpu(1 + STREAM_CHUNKS) - await measure_stream_cpu(1)
                emit_sample(**{f"{wire}_chunk_us": extra * 1e6 / STREAM_CHUNKS})


async def measure_overshoot(job: Job, limit: str, result_bytes: str, goal: str) -> None:
    peer = job.load_adapter()
    if not hasattr(peer, "TOKEN_LIMIT"):
        return
    common.result_bytes = int(result_bytes)
    async with peer.open_agent(job.make_setup(token_limit=int(limit))) as run:
        try:
            await run(goal)
            stopped = False
        except TokenLimitError:
            stopped = True
    emit_sample(feature=peer.TOKEN_LIMIT, stopped=stopped)
