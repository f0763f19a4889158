"""The overhead of the HTTP API and the CLI."""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median

import aiohttp

from delta_agents import Delta
from job import (
    BENCHMARKS_DIRECTORY,
    Job,
    Stopwatch,
    assert_equal,
    emit_sample,
    iter_repeats,
    measure_interleaved,
)
from peers import delta_memory
from workloads import comparisons
from workloads.http_interface import TOKEN, HttpInterface
from workloads.scripted_engines import generate_key, run_in_batches
from workloads.statements import record_statements

STREAMS = 500
IDLE_SECONDS = 2
BACKLOG_GOALS = 20
"""Each goal is nearly 1 MB, so the backlog exceeds a socket's buffers."""


async def measure_http_task(job: Job) -> None:
    """The server runs in a separate process, and the client reuses its connection."""
    command, env = (
        [sys.executable, BENCHMARKS_DIRECTORY / "http_server.py", job.create_store()],
        {"DELTA_TOKEN": TOKEN},
    )
    server = await asyncio.create_subprocess_exec(
        *command, stdout=subprocess.PIPE, env=os.environ | env
    )
    try:
        address = (await server.stdout.readline()).split()[-1].decode()
        async with (
            HttpInterface.connect(address) as interface,
            job.load_adapter().open_agent(job.make_setup()) as run,
        ):

            async def send_over_http() -> None:
                assert_equal(await interface.send_goal("steps=10", key=generate_key()), "done")

            times = await measure_interleaved(
                100, http_us=send_over_http, direct_us=lambda: comparisons.measure_tasks(run, 10)
            )
            newest = (await interface.list_resource("tasks", limit=1))[0]
            assert_equal(await interface.count_executions(newest["id"]), 10)
    finally:
        server.terminate()
        await server.wait()
    emit_sample(**times)


async def measure_cli_start(job: Job) -> None:
    setup = job.make_setup()
    async with job.load_adapter().open_agent(setup) as run:
        await comparisons.measure_tasks(run, 1, 20)
    command = [
        Path(sys.executable).with_name("delta-agents"),
        "tasks",
        "--store",
        setup.sqlite_path,
    ]
    for _ in iter_repeats():
        with Stopwatch() as stopwatch:
            output = await asyncio.to_thread(subprocess.check_output, command)
        assert_equal(output.count(b"completed"), 20)
        emit_sample(ms=stopwatch.wall * 1e3)


async def _measure_delivery(delta: Delta, readers: list[aiohttp.ClientResponse]) -> float:
    """The median ms from sending a three-step task until every reader has its last event."""
    times = []
    for _ in range(5):
        with Stopwatch() as stopwatch:
            (await delta.send("steps=3", key="live")).raise_for_status()
            last = b"id: %d\n" % await delta.last_event_id()
            for reader in readers:
                while (line := await reader.content.readline()) != last:
                    assert_equal(bool(line), True)
        times.append(stopwatch.wall * 1e3)
    return median(times)


async def measure_streams(job: Job) -> None:
    """The readers share the server's process, so that its statements can be counted."""
    async with AsyncExitStack() as stack:
        record = stack.enter_context(record_statements())
        delta = delta_memory.make_engine(job.make_setup(), job.create_store())
        interface = await stack.enter_async_context(HttpInterface.open(lambda: delta))

        async def open_reader(_: int) -> aiohttp.ClientResponse:
            opening = interface.session.get("/v1/events?key=live", raise_for_status=True)
            return await stack.enter_async_context(opening)

        readers: list[aiohttp.ClientResponse] = []
        for name, count in (("one", 1), ("many", STREAMS)):
            readers += await run_in_batches(count - len(readers), open_reader)
            await asyncio.sleep(0.5)
            before = record.count
            await asyncio.sleep(IDLE_SECONDS)
            emit_sample(**{f"{name}_statements": (record.count - before) / IDLE_SECONDS})
        emit_sample(free_ms=await _measure_delivery(delta, readers))

        url = readers[0].url
        stalled_socket = stack.enter_context(socket.create_connection((url.host, url.port)))
        head = f"Host: {url.host}:{url.port}\r\nAuthorization: Bearer {TOKEN}"
        stalled_socket.sendall(f"GET /v1/events HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert_equal(await asyncio.to_thread(stalled_socket.recv, 12), b"HTTP/1.1 200")
        for _ in range(BACKLOG_GOALS):
            (await delta.send("filler " * 130_000, key="backlog")).raise_for_status()
        emit_sample(stuck_ms=await _measure_delivery(delta, readers))
