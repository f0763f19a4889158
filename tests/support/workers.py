"""A team whose workers are separate processes, and a diary in which they note what they do.

A goal is JSON: `{"agent": [reply, ...]}`, where a reply is `[action, arguments]`. An agent that has
run out of replies answers with its results.
"""

import asyncio
import json
import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

from support.provider import create_model_at
from support.running import start_python_process, wait_until

from delta_agents import Agent, Context, Delta, action
from delta_agents.models import Price
from delta_agents.testing import ScriptedModel, call

NAMES = ("boss", "clerk", "runner")


def encode_plan(**replies):
    return json.dumps(replies)


def build_reply(request):
    goal = request.messages[0].text.partition("\n")[0]
    replies = json.loads(goal).get(request.agent, [])
    turn = sum(bool(message.calls) for message in request.messages)
    if turn >= len(replies):
        return " | ".join(each.text for each in request.messages if each.role == "tool") or "done"
    name, arguments = replies[turn]
    return call(name, **arguments, **({"goal": goal} if name == "delegate" else {}))


def make_team(folder, names=NAMES):
    def log_call(*words):
        with Path(folder, "diary").open("a") as diary:
            diary.write(json.dumps([*words, os.getpid()]) + "\n")

    async def wait_for_gate(name):
        while name and not Path(folder, name).exists():
            await asyncio.sleep(0.01)

    @action
    async def pay(ctx: Context, order: str, until: str = "") -> str:
        log_call("pay", order or ctx.key)
        try:
            await wait_for_gate(until)
        except asyncio.CancelledError:
            log_call("cancelled", order)
            raise
        return "paid"

    @action(idempotent=True)
    async def look(until: str = "") -> str:
        log_call("look", until)
        await wait_for_gate(until)
        return "seen"

    @action(approval=True)
    async def refund(order: str) -> str:
        log_call("refund", order)
        return "refunded"

    @action
    async def hog(until: str) -> str:
        """Keeps the event loop to itself."""
        log_call("hog", until)
        while not Path(folder, until).exists():
            signal.sigtimedwait([], 0.01)
        return "done"

    @action(idempotent=True)
    async def crash(after: str = "") -> str:
        await wait_for_gate(after)
        log_call("crash", "")
        os.kill(os.getpid(), signal.SIGKILL)

    return [Agent(name, actions=[pay, look, refund, hog, crash]) for name in names]


async def run_worker():
    store, directory, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
    provider = options.pop("provider", None)
    model = (
        create_model_at(provider, max_output_tokens=300)
        if provider
        else ScriptedModel(build_reply, price=Price(input=1, output=2))
    )
    async with Delta(make_team(directory, options.pop("agents", NAMES)), model, store, **options):
        print("ready", flush=True)
        await asyncio.Event().wait()


class Workers(ExitStack):
    def __init__(self, store, folder):
        super().__init__()
        self.store = store
        self.directory = folder

    def spawn_process(self, source, *arguments):
        return self.enter_context(start_python_process(source, self.store, *arguments))

    def launch_worker(self, **options):
        source = "import asyncio, support.workers; asyncio.run(support.workers.run_worker())"
        return self.spawn_process(source, self.directory, json.dumps(options))

    async def start_workers(self, *each_ones_options):
        """Workers that have opened the store: one for each dict of options, or else just one."""
        children = [self.launch_worker(**options) for options in each_ones_options or [{}]]
        for child in children:
            assert await read_line(child) == "ready"
        return children

    def open_gate(self, name):
        (self.directory / name).touch()

    def get_logged_calls(self, what):
        """The argument and the process id of each call."""
        diary = self.directory / "diary"
        lines = diary.read_text().split("\n")[:-1] if diary.exists() else []
        return [tuple(words[1:]) for words in map(json.loads, lines) if words[0] == what]

    async def wait_for_calls(self, what, times=1):
        await wait_until(lambda: len(self.get_logged_calls(what)) >= times)
        return self.get_logged_calls(what)


async def read_line(child):
    return (await asyncio.to_thread(child.stdout.readline)).strip()
