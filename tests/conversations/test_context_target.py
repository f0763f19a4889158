"""Long tasks stay near the context target, whatever the window, and cost a third as much."""

import random
from decimal import Decimal

import pytest
from support.single_agent import sqlite_only

from delta_agents import Agent, Budget, Price, tool
from delta_agents.models import Reply, Usage
from delta_agents.testing import ScriptedModel, call

PRICE = Price(input=1, output=5, cached_input="0.1", cache_write="1.25")
WORDS = [
    "order",
    "parcel",
    "customer",
    "refund",
    "the",
    "a",
    "was",
    "is",
    "sent",
    "late",
    "early",
    "paid",
    "open",
    "closed",
]
UNLIMITED = 10**9


@tool
async def read_page(page: int, size_bytes: int) -> str:
    """Read a page of the report."""
    words = random.Random(page).choices(WORDS, k=size_bytes // 4)
    return f"Page {page}: {' '.join(words)}"[:size_bytes]


class CachingScript:
    """Reads pages, then the first one again. Bills a prefix that it has seen as cached."""

    def __init__(self, page_count, size_bytes):
        pages = [call("read_page", page=n, size_bytes=size_bytes) for n in range(page_count)]
        self._replies = iter([*pages, call("read_result", ref="0")])
        self._previous = []
        self.usages = []

    def __call__(self, request):
        texts = [m.text + "".join(c.arguments for c in m.calls) for m in request.messages]
        pairs = zip(texts, self._previous, strict=False)
        shared = next((n for n, (a, b) in enumerate(pairs) if a != b), len(self._previous))
        total, cached = (
            sum(len(text) // 4 + 8 for text in part) for part in (texts, texts[:shared])
        )
        self._previous = texts
        self.usages.append(Usage(total, 20, cached, total - cached))
        if reply := next(self._replies, None):
            return Reply(calls=[reply], usage=self.usages[-1])
        return Reply(texts[-1][:7], usage=self.usages[-1])


async def run_task(engine, script, **options):
    model = ScriptedModel(script, price=PRICE, context_window=10**7, keep_requests=0)
    agents = [Agent("reader", tools=[read_page], **options)]
    async with engine(agents, model, max_steps=200) as delta:
        result = await delta.send("Read the report", budget=Budget(tokens=UNLIMITED))
        events = [e async for e in delta.events(result.task_id) if e.kind == "compacted"]
    assert result.output == "Page 0:"
    return result, events


@sqlite_only
async def test_long_task_costs_at_most_third_of_plain_loop(engine):
    plain, _ = await run_task(engine, CachingScript(150, 20_000), context_target_tokens=UNLIMITED)
    script = CachingScript(150, 20_000)
    result, events = await run_task(engine, script)
    assert result.spent.money.value <= Decimal("0.33") * plain.spent.money.value
    assert 95_000 < max(usage.input_tokens for usage in script.usages) < 110_000
    assert len(events) <= 10 and {event.data["cause"] for event in events} == {"target"}


@sqlite_only
async def test_result_over_target_is_shown_whole_once(engine):
    script = CachingScript(2, 40_000)
    await run_task(engine, script, context_target_tokens=5000)
    assert [usage.input_tokens // 10_000 for usage in script.usages] == [0, 1, 1, 0]


async def test_result_gives_cached_share_and_saving(engine):
    script = CachingScript(10, 2000)
    result, _ = await run_task(engine, script)
    cache, usages = result.spent.cache, script.usages
    assert cache.share == pytest.approx(sum(u.cached_tokens for u in usages) / cache.input_tokens)
    uncached = sum(PRICE.cost(Usage(u.input_tokens, u.output_tokens)) for u in usages)
    assert [money.value for money in cache.saved] == [uncached - result.spent.money.value]
    assert cache.input_tokens == sum(usage.input_tokens for usage in usages)
