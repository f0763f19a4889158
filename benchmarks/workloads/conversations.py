"""The cost of a turn as a conversation grows. Each turn is one tool call and one answer."""

from statistics import median

from common import ANSWER_CHUNKS, CHUNK
from delta_agents import Agent
from delta_agents.models import Request
from delta_agents.testing import call
from job import Job, Stopwatch, assert_equal, emit_sample
from support_agent import SUPPORT_INSTRUCTIONS, SUPPORT_TOOLS
from workloads.comparisons import assert_work_calls, get_directory_size
from workloads.scripted_engines import generate_key, make_scripted_engine

EARLY_TURN = 5
WINDOW_TURNS = 5
CONVERSATION_COUNT = 3


async def measure_turn_growth(job: Job, turns: str) -> None:
    """Time the turns around `EARLY_TURN` and the last turns, with an in-process model."""
    turn_count, answer = int(turns), CHUNK * ANSWER_CHUNKS
    message_count = 0

    def build_reply(request: Request) -> object:
        nonlocal message_count
        message_count = len(request.messages)
        return answer if request.messages[-1].call else call("work", n=0)

    agent = Agent("support", SUPPORT_INSTRUCTIONS, actions=SUPPORT_TOOLS, history=True)
    store = job.create_store()
    async with make_scripted_engine([agent], build_reply, store):
        pass
    empty_bytes = get_directory_size(job.directory)
    async with make_scripted_engine([agent], build_reply, store) as delta:
        for _ in range(CONVERSATION_COUNT):
            key, durations_us = generate_key(), []
            for turn in range(turn_count):
                with Stopwatch() as stopwatch:
                    result = await delta.send(f"Where is order {turn}?", key=key)
                assert_equal(result.raise_for_status().output, answer)
                durations_us.append(stopwatch.wall * 1e6)
            assert_equal(message_count >= 2 * turn_count - 1, True)
            assert_work_calls(1, turn_count)
            first_index = EARLY_TURN - 1 - WINDOW_TURNS // 2
            emit_sample(
                early_us=median(durations_us[first_index : first_index + WINDOW_TURNS]),
                late_us=median(durations_us[-WINDOW_TURNS:]),
            )
    if job.peer == "delta_sqlite":
        added_bytes = get_directory_size(job.directory) - empty_bytes
        emit_sample(bytes_per_turn=added_bytes / (CONVERSATION_COUNT * turn_count))
