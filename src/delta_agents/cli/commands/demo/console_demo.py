"""The demo in the web console: something on every page, and customers who keep coming."""

import asyncio
import sys
from contextlib import suppress
from itertools import count, cycle

from delta_agents import Budget, ConflictError, Delta
from delta_agents.cli.commands.demo.terminal_demo import NOTE, PARCEL, REFUND, RESEARCH
from delta_agents.cli.rendering.output import print_notice
from delta_agents.server import serve

_ARRIVAL_SECONDS = 8
_CUSTOMERS = 200
_SAMPLE_GOALS = (
    "My milk jug is dented. Can you refund ORD-63?",
    "Has order ORD-57 shipped yet?",
    "I am still waiting for ORD-78. Where is it?",
)


async def show_in_console(
    engine: Delta, support: Budget, research: Budget, port: int, scripted: bool
) -> None:
    """Customers keep arriving only if the model is scripted, since a real one bills for them."""

    async def populate_store() -> None:
        await listening.wait()  # A port that is taken must fail before any spend.
        await _submit_sample_goals(delta, support, research)
        for number, goal in zip(range(_CUSTOMERS * scripted), cycle(_SAMPLE_GOALS), strict=False):
            await asyncio.sleep(_ARRIVAL_SECONDS)
            await delta.submit(goal, agent="triage", key=f"customer-{10 + number}", budget=support)

    def on_ready(_: str) -> None:
        print_notice("Two refunds will wait for your approval. Ctrl-C ends the demo.")
        listening.set()

    listening = asyncio.Event()
    async with engine as delta:
        populate_task = asyncio.create_task(populate_store())
        try:
            await serve(delta, port=port, open_browser=sys.stdout.isatty(), on_ready=on_ready)
        finally:
            populate_task.cancel()
            with suppress(asyncio.CancelledError):
                await populate_task


async def _submit_sample_goals(delta: Delta, support: Budget, research: Budget) -> None:
    await delta.submit(RESEARCH, agent="researcher", budget=research)
    for number, goal in zip(count(1), _SAMPLE_GOALS):
        await delta.submit(goal, agent="triage", key=f"customer-{number}", budget=support)
    lost = "Order ORD-78 never came. I would like a refund."
    await delta.submit(lost, agent="triage", key="customer-7", budget=support)
    await delta.message("Refunds are checked on Fridays.", sender="triage", to="billing")
    await delta.send(REFUND, agent="triage", budget=support)
    await delta.submit(PARCEL, agent="triage", budget=support)
    await delta.message(NOTE, sender="triage", to="billing")
    mistaken_message = await delta.message("Refund ORD-24 too.", sender="triage", to="billing")
    with suppress(ConflictError):  # A visitor may have approved already, so that it was read.
        await delta.unsend(mistaken_message.id)
