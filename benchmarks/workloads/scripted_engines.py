"""Engines and scripted models for the workloads that only Delta Agents runs."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any
from uuid import uuid4

from common import MAX_TURNS
from delta_agents import Agent, Delta, action
from delta_agents.models import Request
from delta_agents.testing import ScriptedModel
from peers.delta_memory import LARGE_BUDGET


def make_scripted_engine(
    agents: Iterable[Agent], script: Any, store: str, kind: type = Delta, **options: Any
) -> Any:
    model = ScriptedModel(script, keep_requests=0, max_output_tokens=100_000)
    return kind(agents, model, store, default_budget=LARGE_BUDGET, max_steps=MAX_TURNS, **options)


def generate_key() -> str:
    return uuid4().hex


def make_repeating_script(times: int, reply: Callable[[int], Any], agent: str = "lead") -> Any:
    """`agent` makes the call `reply(n)` for each n below `times`. Then anyone answers "done"."""

    def build_reply(request: Request) -> Any:
        # Mail and changes to the roster are messages too, so calls carry their own number.
        last = next((message for message in reversed(request.messages) if message.call), None)
        if last and last.is_error:
            return f"a call failed: {last.text}"
        n = int(last.call.id.removeprefix("call_")) + 1 if last else 0
        if request.agent != agent or n >= times:
            return "done"
        return replace(reply(n), id=f"call_{n}")

    return build_reply


async def run_in_batches(
    count: int, call: Callable[[int], Awaitable[Any]], size: int = 100
) -> list:
    results = []
    for start in range(0, count, size):
        results += await asyncio.gather(*map(call, range(start, min(start + size, count))))
    return results


@action(approval=True)
async def refund(order: int) -> str:
    """Refund an order."""
    return "refunded"
