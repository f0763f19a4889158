"""A keyed root task gets every earlier turn, with its calls and how it ended."""

import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest
from support.conversations import (
    LARGE,
    count_prefix_changes,
    create_desk,
    create_script,
    find_order,
    join_texts,
    send_turns,
)
from support.provider import WIRES, Provider, Turn, call
from support.single_agent import Latch, make_refund_action, sqlite_only

from delta_agents import Agent, Attachment, Budget, Clock, Cost, Phase, Workflow
from delta_agents.audit import check_store
from delta_agents.testing import ScriptedModel

PNG = b"\x89PNG\r\n\x1a\n" + bytes(40)


@pytest.mark.parametrize("wire", WIRES)
async def test_requests_only_grow_across_turns_restarts_and_workers(engine, store, wire):
    with Provider(create_script(reasoning_tokens=20)) as provider:
        model = provider.create_model(wire)
        async with engine(create_desk(), model) as delta:
            await send_turns(delta, [1, 2])
            async with engine(create_desk(), model) as other:
                await send_turns(other, [3])
            await send_turns(delta, [4])
        async with engine(create_desk(), model) as delta:
            await send_turns(delta, [5])
    last = provider.requests[-1]
    assert [result[:8] for result in last.results] == [f"Order A{n}" for n in range(1, 6)]
    assert count_prefix_changes(provider.requests) == 0
    assert await check_store(store) == []


@pytest.mark.parametrize("wire", WIRES)
async def test_sliding_history_keeps_last_turns_with_their_calls(engine, wire):
    with Provider(create_script(reasoning_tokens=20)) as provider:
        async with engine(create_desk(history=2), provider.create_model(wire)) as delta:
            await send_turns(delta, range(1, 6))
    last = provider.requests[-1]
    assert last.goal == "Where is A3"
    assert [result[:8] for result in last.results] == ["Order A3", "Order A4", "Order A5"]


async def test_attachments_of_earlier_turns_stay_in_request(engine):
    model = ScriptedModel(["Seen", "Still here"])
    files = [Attachment(b"total,12", "bill.csv"), Attachment(PNG, "photo.png")]
    async with engine(create_desk(), model) as delta:
        await delta.send("Look", key="k", attachments=files)
    async with engine(create_desk(), model) as delta:
        await delta.send("Again", key="k")
    first = model.requests[-1].messages[0]
    assert "total,12" in first.text
    assert [media.data for media in first.media] == [PNG]


@pytest.mark.parametrize("wire", WIRES)
async def test_failed_turn_shows_what_ran_what_did_not_and_why(engine, wire):
    refund, paid = make_refund_action(estimated_cost=Cost(tokens=6000))
    agents = [Agent("desk", actions=[refund], history=True)]
    with Provider([[call("refund", amount=1), call("refund", amount=2)], "Sorry"]) as provider:
        async with engine(agents, provider.create_model(wire)) as delta:
            assert (await delta.send("Refund both", key="k")).code == "budget_exhausted"
            await delta.send("Well?", key="k")
    assert provider.requests[-1].results == ["refunded 1", "Not run: the turn ended first."]
    assert "failed (budget_exhausted)" in join_texts(provider.requests[-1])
    assert paid == [1]


async def test_aborted_turn_marks_running_call_as_unknown(engine):
    latch = Latch()
    with Provider([call("slow"), "Sorry"]) as provider:
        agents = [Agent("desk", actions=[latch.make_action()], history=True)]
        async with engine(agents, provider.create_model()) as delta:
            submitted = await delta.submit("Go", key="k")
            await latch.reached.wait()
            await delta.abort(submitted, reason="The customer left.")
            await delta.send("Back again", key="k")
    assert "may or may not have happened" in provider.requests[-1].results[0]
    assert "The customer left." in join_texts(provider.requests[-1])


async def test_retried_turn_moves_behind_later_turns_and_appears_once(engine):
    with Provider([Turn(status=400), "second", "first", "third"]) as provider:
        async with engine(create_desk(), provider.create_model()) as delta:
            failed = await delta.send("one", key="k")
            await delta.send("two", key="k")
            await delta.wait(await delta.retry(failed.task_id))
            await delta.send("three", key="k")
    assert join_texts(provider.requests[-1]).split() == ["two", "second", "one", "first", "three"]


async def test_workflow_turn_shows_its_steps(engine):
    workflow = Workflow("track", [Phase("look", [find_order])])
    with Provider(["Yes"]) as provider:
        async with engine(create_desk(workflows=[workflow]), provider.create_model()) as delta:
            await delta.send(workflow="track", input={"order": "A7"}, key="k")
            await delta.send("Packed?", key="k")
    assert provider.requests[-1].results[0].startswith("Order A7")


async def test_earlier_turn_meets_no_prerequisite_and_covers_no_approval(engine):
    refund, paid = make_refund_action(requires=[find_order], approval=True)
    lookup, payment = call("find_order", order="A1"), call("refund", amount=5)
    model = ScriptedModel([lookup, payment, "Done", payment, lookup, payment])
    async with engine(create_desk(actions=[refund]), model) as delta:
        first = await delta.send("Refund", key="k", budget=LARGE)
        await delta.approve(first.pending_approvals[0].id)
        await delta.wait(first)
        second = await delta.send("Again", key="k", budget=LARGE)
    assert "first needs a successful find_order" in join_texts(model.requests[-1])
    assert (second.code, paid) == ("approval_needed", [5])


@sqlite_only
async def test_stored_bytes_per_turn_do_not_grow(engine, store):
    def count_bytes():
        with closing(sqlite3.connect(store)) as connection:
            return connection.execute("SELECT sum(length(data)) FROM journal").fetchone()[0]

    async with engine(create_desk(), ScriptedModel(lambda _: "words " * 50)) as delta:
        await send_turns(delta, range(20))
        early = count_bytes()
        await send_turns(delta, range(80))
    assert count_bytes() < 5.5 * early


class ShiftedClock(Clock):
    days = 0

    def now(self):
        return super().now() + self.days * 86_400_000


@pytest.mark.parametrize(("history", "kept_goals"), [(True, 4), (2, 2)])
async def test_prune_keeps_turns_that_live_conversation_shows(engine, store, history, kept_goals):
    clock, model = ShiftedClock(), ScriptedModel(lambda _: "ok")
    async with engine(create_desk(history), model, clock=clock) as delta:
        await delta.set_history("desk", [{"role": "user", "content": "Hi"}], key="imported")
        await send_turns(delta, [1, 2, 3])
        await send_turns(delta, [1, 2], key="gone")
        clock.days = 40
        await send_turns(delta, [4])
        pruned = await delta.prune(timedelta(days=30))
        assert pruned.trees == 6 - kept_goals
        assert await delta.get_history(key="imported") == []
        await send_turns(delta, [5])
        assert join_texts(model.requests[-1]).count("Where is") == kept_goals + 1
        await send_turns(delta, [3], key="gone")
        assert join_texts(model.requests[-1]) == "Where is A3"
    assert await check_store(store) == []


@sqlite_only
async def test_turn_after_budget_warning_is_told_of_fresh_budget(engine):
    def reply(request):
        last = request.messages[-1].text
        if "nearly spent" in last or "fresh budget" in last:
            return "Done"
        return call("find_order", order=str(len(request.messages)), words=100)

    model = ScriptedModel(reply)
    async with engine(create_desk(), model) as delta:
        await delta.send("Go", key="k", budget=Budget(tokens=5000))
        await delta.send("Go on", key="k", budget=LARGE)
    assert [m.text[:16] for m in model.requests[-1].messages[-2:]] == ["Go on", "You have a fresh"]
