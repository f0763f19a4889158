"""Agents whose model streams one word for each file that the test creates in a directory."""

import asyncio
import sys
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel
from support.running import start_python_process, wait_until

from delta_agents import Agent, Delta, Guardrail, Hooks, action
from delta_agents.testing import ScriptedModel, call

WORDS = ["One", " two\x00", " thr😀e", " four."]
TEXT = "".join(WORDS)


class Report(BaseModel):
    title: str
    lines: list[str]


REPORT = Report(title="A short report", lines=["first line", "second line"])


class GatedModel(ScriptedModel):
    """Emits the first piece of a reply at once, and piece `n` once the file `n` exists."""

    def __init__(self, directory):
        super().__init__(choose_reply)
        self.directory = Path(directory)

    async def request(self, request):
        on_text, on_arguments, pieces = request.on_text, request.on_arguments, []
        request.on_text = lambda text: pieces.append((on_text, text))
        request.on_arguments = lambda name, text: pieces.append((on_arguments, name, text))
        reply = await super().request(request)
        request.on_text = on_text
        is_gated = all(each.name == "final_answer" for each in reply.calls)
        for index, (emit, *arguments) in enumerate(pieces):
            if index and is_gated:
                await wait_until((self.directory / str(min(index, 3))).exists)
            if emit:
                emit(*arguments)
        return reply


def choose_reply(request):
    if request.agent == "reporter":
        return call("final_answer", **REPORT.model_dump())
    if request.agent == "cashier" and not any(each.call for each in request.messages):
        return call("refund")
    return TEXT


@action(approval=True)
async def refund() -> str:
    """Refund the order."""
    return "Refunded."


def open_gates(directory, *indexes):
    for index in indexes or (1, 2, 3):
        (directory / str(index)).touch()


def create_engine(store, directory):
    agents = [
        Agent("cashier", actions=[refund]),
        Agent("writer"),
        Agent("reporter", output_type=Report),
        Agent("guarded", guardrails=[Guardrail(on_output=lambda ctx, t: t.replace("One", "1"))]),
        Agent("hooked", hooks=[Hooks(after_model=lambda ctx, request, reply: "Redacted.")]),
    ]
    return Delta(agents, GatedModel(directory), store, backoff_ms=1, drain_ms=0)


async def run_worker():
    async with create_engine(*sys.argv[1:]):
        print("ready", flush=True)
        await asyncio.Event().wait()


@contextmanager
def start_worker(store, directory):
    source = "import asyncio, support.stream_app as app; asyncio.run(app.run_worker())"
    with start_python_process(source, store, directory) as child:
        assert child.stdout.readline()
        yield child
