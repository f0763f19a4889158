"""Which callbacks run again after their process is killed."""

import asyncio
import signal
from collections import Counter

import pytest
from support.hook_agents import CARD, list_events, make_logging_agent
from support.running import start_python_process

WORKER = """
import asyncio, pathlib, sys
from support.hook_agents import make_logging_agent
from delta_agents import Delta

async def main(store, log_path, fatal_point):
    async with Delta([make_logging_agent(pathlib.Path(log_path), fatal_point)], store=store):
        await asyncio.Event().wait()

asyncio.run(main(*sys.argv[1:]))
"""
ONCE = {"before_task": 1, "before_call": 1, "pay 2": 1, "on_result": 1, "after_task": 1}


@pytest.mark.parametrize(
    ("fatal_point", "code", "expected"),
    [
        ("before_call", None, ONCE | {"before_call": 2}),
        ("after_task", None, ONCE | {"after_task": 2}),
        ("on_result", "outcome_unknown", ONCE | {"after_task": 0}),
    ],
)
async def test_only_the_callback_whose_result_was_lost_runs_again(
    audited, store, tmp_path, fatal_point, code, expected
):
    log_path = tmp_path / "callbacks.log"
    agent = make_logging_agent(log_path, None)
    async with audited([agent], work=False) as client:
        submitted = await client.submit("Go")
    with start_python_process(WORKER, store, str(log_path), fatal_point) as worker:
        assert await asyncio.to_thread(worker.wait, 90) == -signal.SIGKILL
    async with audited([agent]) as delta:
        result = await delta.wait(submitted)
        [lost_request] = await list_events(delta, "hook_model_settled")
        assert CARD not in repr(await list_events(delta))
    assert (result.code, Counter(log_path.read_text().splitlines())) == (code, Counter(expected))
    assert lost_request.data["unconfirmed"]
