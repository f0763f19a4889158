"""`stream` yields a whole tree's text and events, and then its result."""

import asyncio
import threading
from contextlib import aclosing

import pytest
from support.provider import Provider, Turn, call
from support.running import wait_until
from support.single_agent import (
    has_no_holds,
    make_clerk,
    make_per_task_model,
    make_refund_action,
    read_journal,
    sqlite_only,
)

from delta_agents import Agent, Budget, Event, NotFoundError, Result, TextDelta

TEXT = "The order was shipped on Monday, and should arrive by the end of the week."


async def collect_stream(delta, **options):
    *items, result = [item async for item in delta.stream("Go", **options)]
    assert isinstance(result, Result)
    return items, result


def text_of(items, agent="clerk"):
    return "".join(i.text for i in items if isinstance(i, TextDelta) and i.agent == agent)


async def test_a_stream_has_the_whole_trees_text_and_events_in_order(engine):
    with Provider([call("delegate", agent="clerk", goal="Look"), TEXT, "It is on its way."]) as p:
        async with engine([Agent("boss"), *make_clerk()], p.create_model()) as delta:
            items, result = await collect_stream(delta, agent="boss")
            stored = await read_journal(delta, result.task_id)
    assert (text_of(items), text_of(items, "boss")) == (TEXT, result.output)
    assert [item for item in items if isinstance(item, Event)] == stored
    assert result.spent.tokens == p.billed
    kinds = [getattr(item, "kind", "text") for item in items if item.agent == "clerk"]
    assert kinds.count("text") > 1
    assert [*dict.fromkeys(kinds)] == ["created", "model_call", "text", "model_reply", "completed"]
    assert kinds[-2:] == ["model_reply", "completed"]


async def test_an_abandoned_stream_goes_on_and_is_charged(engine):
    go = threading.Event()
    with Provider([Turn(TEXT, wait=go)]) as provider:
        async with engine(make_clerk(), provider.create_model()) as delta:
            async with aclosing(delta.stream("Go")) as stream:
                first = await anext(stream)
                await wait_until(lambda: provider.in_flight)
            go.set()
            result = await delta.wait(first.task_id)
    assert (result.output, result.spent.tokens) == (TEXT, provider.billed)


@sqlite_only
async def test_a_broken_stream_is_charged_its_hold_and_its_text_starts_again(engine):
    with Provider([Turn(TEXT, broken=True), TEXT]) as provider:
        async with engine(make_clerk(), provider.create_model()) as delta:
            items, result = await collect_stream(delta)
            state = await delta.inspect(result.task_id)
    error = [getattr(item, "kind", None) for item in items].index("model_error")
    assert TEXT.startswith(text_of(items[:error]))
    assert text_of(items[error:]) == result.output == TEXT
    assert state.turns[0].cost.tokens == state.turns[0].held.tokens
    assert provider.billed <= result.spent.tokens <= 10_000
    assert has_no_holds(state)


async def test_a_stream_ends_when_its_task_is_blocked_or_fails(engine):
    refund, _ = make_refund_action(approval=True)
    async with engine(make_clerk(refund), make_per_task_model(call("refund", amount=5))) as delta:
        _, failed = await collect_stream(delta, budget=Budget(tokens=1))
        items, blocked = await collect_stream(delta)
        _, behind = await collect_stream(delta)
    assert (failed.code, blocked.code) == ("budget_exhausted", "approval_needed")
    assert "approval_requested" in [item.kind for item in items]
    assert behind.status == "blocked"


async def test_text_from_another_engine_arrives_whole(engine):
    async with engine(make_clerk(), make_per_task_model(TEXT)), engine() as front:
        items, result = await collect_stream(front, agent="clerk")
    assert text_of(items) == result.output == TEXT


@sqlite_only
async def test_a_stream_raises_for_a_bad_goal_as_send_does(engine):
    async with engine(make_clerk(), make_per_task_model(TEXT)) as delta:
        with pytest.raises(NotFoundError, match="clerk"):
            await collect_stream(delta, agent="clerc")


async def test_concurrent_streams_each_get_only_their_own_events(engine):
    with Provider([TEXT] * 10) as provider:
        async with engine(make_clerk(), provider.create_model()) as delta:
            streams = await asyncio.gather(*(collect_stream(delta, key=f"k{n}") for n in range(10)))
            for items, result in streams:
                events = [item for item in items if isinstance(item, Event)]
                assert events == await read_journal(delta, result.task_id)
                assert text_of(items) == TEXT
                assert result == await delta.wait(result)
