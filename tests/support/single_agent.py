"""One agent with a few actions: the set-up that most tests of budgets and the gateway need."""

import asyncio
from decimal import Decimal

import pytest

from delta_agents import Agent, Money, action
from delta_agents.testing import ScriptedModel

sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)
"""For tests in which the kind of store plays no part."""


def make_clerk(*actions, **options):
    return [Agent("clerk", "Be brief.", actions=actions, **options)]


def make_usd(value):
    return Money(value, "USD")


def make_refund_action(**options):
    """A `refund` action, and the list of the amounts that it really paid."""
    paid = []

    @action(**options)
    async def refund(amount: Decimal, order: str = "A1") -> str:
        """Refund an order."""
        paid.append(amount)
        return f"refunded {amount}"

    return refund, paid


def get_last_results(model):
    """What a `ScriptedModel` was last shown of its calls' results."""
    return [each.text for each in model.requests[-1].messages if each.role == "tool"]


def make_per_task_model(*replies, **options):
    """A model that gives every task these replies in order."""
    return ScriptedModel(
        lambda request: replies[sum(each.role == "assistant" for each in request.messages)],
        **options,
    )


def has_no_holds(state):
    held = state.held
    money = held.money.value if held.money else 0
    own = not (held.tokens or held.latency_ms or held.memory or money)
    return own and all(map(has_no_holds, state.children))


async def read_journal(delta, task_id):
    return [event async for event in delta.events(task_id, follow=False)]


class Latch:
    """Keeps an async action or model waiting until the test lets it go."""

    def __init__(self):
        self.reached, self.opened = asyncio.Event(), asyncio.Event()
        self.arrivals = 0

    async def wait_until_open(self):
        self.arrivals += 1
        self.reached.set()
        await self.opened.wait()

    def make_action(self, **options):
        @action(**options)
        async def slow() -> str:
            await self.wait_until_open()
            return "finished"

        return slow
