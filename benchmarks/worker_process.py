"""A worker in a separate process: `worker_process.py STORE AGENT [TASKS]`.

It prints `ready`, then `called` and `stopped` with the time, for goals that start with "report".
A goal that ends with "hang" blocks in its model call. `TASKS` such goals are submitted at startup.
"""

import asyncio
import sys
import time

from common import TOOLS
from delta_agents import Agent
from delta_agents.models import Request
from peers import delta_memory
from workloads.scripted_engines import generate_key, make_scripted_engine, run_in_batches


def print_event(event_name: str) -> None:
    print(event_name, time.monotonic(), flush=True)  # This clock is the same in every process.


async def build_reply(request: Request) -> object:
    goal = request.messages[0].text
    if goal.startswith("report"):
        print_event("called")
    if goal.endswith("hang"):
        try:
            await asyncio.Event().wait()
        finally:
            print_event("stopped")
    return await delta_memory.build_reply(request)


async def main(store: str, agent: str, tasks: str = "0") -> None:
    async with make_scripted_engine([Agent(agent, actions=TOOLS)], build_reply, store) as delta:
        print_event("ready")
        await run_in_batches(int(tasks), lambda _: delta.submit("report hang", key=generate_key()))
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
