"""Leases follow the PostgreSQL server's clock, which these tests really move."""

from pathlib import Path

import pytest
from support.workers import Workers, build_reply, encode_plan, make_team

from delta_agents import Delta
from delta_agents.testing import ScriptedModel
from proving.environment import JUMP_MS
from proving.soak.server import Server


@pytest.fixture
def server(cluster):  # `cluster` says so if PostgreSQL is not installed.
    library = next(Path("/usr/lib").glob("*/faketime/libfaketime.so.1"), None)
    if library is None:
        pytest.skip("libfaketime is not installed")
    with Server(libfaketime=library) as server:
        yield server


async def test_a_dead_workers_task_moves_after_the_servers_clock_is_set_back(server, tmp_path):
    with Workers(server.store, tmp_path) as workers:
        [worker] = await workers.start_workers()
        async with Delta(store=server.store) as client:
            sent = await client.submit(encode_plan(boss=[["look", {"until": "go"}]]), agent="boss")
        await workers.wait_for_calls("look")
        worker.kill()
        worker.wait()
        server.set_clock(-JUMP_MS)
        workers.open_gate("go")
    async with Delta(make_team(tmp_path), ScriptedModel(build_reply), server.store) as delta:
        assert (await delta.wait(sent, timeout_ms=60_000)).output == "seen"
