"""What leaves a request that would not fit, and how the model reads it back."""

import re

import pytest
from support.conversations import (
    LARGE,
    count_prefix_changes,
    create_desk,
    create_script,
    join_texts,
    list_events,
    send_turns,
)
from support.provider import WIRES, Provider, Turn, call
from support.single_agent import sqlite_only

from delta_agents import Budget, TextDelta
from delta_agents.audit import check_store
from delta_agents.testing import ScriptedModel

WINDOW = 6000


def create_model(provider, wire="chat", context_window=WINDOW):
    return provider.create_model(wire, context_window=context_window, max_output_tokens=500)


@pytest.mark.parametrize("wire", WIRES)
async def test_results_leave_in_batches_only_once_window_is_nearly_full(engine, store, wire):
    with Provider(create_script(300, reasoning_tokens=5), context_window=WINDOW) as provider:
        for numbers in (range(18), range(18, 24)):
            async with engine(create_desk(), create_model(provider, wire)) as delta:
                await send_turns(delta, numbers)
                events = await list_events(delta, "compacted")
    sizes = [seen.input_tokens for seen in provider.requests]
    first = next(index for index in range(1, len(sizes)) if sizes[index] < sizes[index - 1])
    assert sizes[first - 1] > 0.75 * WINDOW, "it removed too early"
    assert 0.3 * WINDOW < sizes[first] < 0.6 * WINDOW, "one batch halves the request"
    assert count_prefix_changes(provider.requests) == len(events) <= 4
    assert (events[0].data["cause"], events[0].data["turns"]) == ("window", 0)
    assert provider.too_long == 0
    assert await check_store(store) == []


@pytest.mark.parametrize("context_window", [WINDOW, None])
async def test_removed_turns_and_results_can_be_read_back_after_restart(engine, context_window):
    script = create_script(200, answer_words=400)

    def reply(seen):
        if seen.last == "Recall":
            return call("read_result", ref="history", find="order a0 IS")
        return (
            seen.last
            if seen.messages[-2:][0].calls[:1] and "Recall" in join_texts(seen)
            else script(seen)
        )

    with Provider(reply, context_window=WINDOW) as provider:
        model = create_model(provider, context_window=context_window)
        async with engine(create_desk(), model) as delta:
            await send_turns(delta, range(16))
        async with engine(create_desk(), create_model(provider)) as delta:
            await delta.send("Recall", key="k", budget=LARGE)
            assert len(await delta.get_history(key="k")) == 4 * 17
    last = provider.requests[-1]
    assert last.goal.startswith("[Earlier messages were removed")
    assert "Order A0 is packed" in last.last
    assert "Where is A1\n" not in "\n".join(m.text for m in last.messages[:-1])


async def test_reference_to_earlier_turn_pages_only_within_its_conversation(engine):
    script, refs = create_script(600), []

    def reply(seen):
        refs.extend(re.findall(r'ref="([^"]+)"', join_texts(seen)))
        if seen.last == "Read":
            return call("read_result", ref=refs[0])
        return "ok" if "Read\n" in join_texts(seen) else script(seen)

    with Provider(reply) as provider:
        async with engine(create_desk(), create_model(provider)) as delta:
            await send_turns(delta, range(9))
            await delta.send("Read", key="k", budget=LARGE)
            assert provider.requests[-1].last.startswith("Order A0 is packed")
            await delta.send("Read", key="stranger", budget=LARGE)
    assert provider.requests[-1].last.startswith("Refused")


@pytest.mark.parametrize("wire", WIRES)
@sqlite_only
async def test_long_task_drops_old_steps_and_keeps_goal(engine, wire):
    steps = [
        Turn("thinking aloud " * 150, [call("find_order", order=f"A{n}")], reasoning_tokens=5)
        for n in range(25)
    ]
    with Provider([*steps, "Done"], context_window=WINDOW) as provider:
        model = provider.create_model(wire, context_window=WINDOW, max_output_tokens=700)
        async with engine(create_desk(history=False), model) as delta:
            result = await delta.send("The goal", budget=LARGE)
    last = provider.requests[-1]
    assert (result.output, provider.too_long) == ("Done", 0)
    assert last.goal.startswith("The goal") and last.instructions == "Be brief."
    assert "Earlier messages were removed" in join_texts(last)
    assert last.last.startswith("Order A24")
    assert count_prefix_changes(provider.requests) <= 5


async def test_small_budget_compacts_and_next_large_one_restores(engine):
    with Provider(create_script(400, answer_words=200)) as provider:
        async with engine(create_desk(), provider.create_model()) as delta:
            await send_turns(delta, range(8))
            before = provider.billed
            await send_turns(delta, [8], budget=Budget(tokens=4000))
            assert provider.billed - before <= 4000
            await send_turns(delta, [9])
            assert {e.data["cause"] for e in await list_events(delta, "compacted")} == {"budget"}
            assert len(await list_events(delta, "compaction_undone")) == 1
    assert "Removed to make room" not in join_texts(provider.requests[-1])
    assert {text[:8] for text in provider.requests[-1].results} == {
        f"Order A{n}" for n in range(10)
    }


@sqlite_only
async def test_oversized_goal_does_not_cost_later_turns_their_history(engine):
    model = ScriptedModel(lambda _: "ok")
    async with engine(create_desk(), model) as delta:
        await delta.send("My order is A1", key="k")
        assert (await delta.send("1," * 50_000, key="k")).code == "budget_exhausted"
        assert await list_events(delta, "compacted") == []
        assert (await delta.send("Sorry", key="k")).output == "ok"
    assert model.requests[-1].messages[0].text == "My order is A1"
    assert '-goal") has it' in join_texts(model.requests[-1])


@pytest.mark.parametrize("summary", ["The customer asked after A0.", Turn(status=400)])
async def test_summary_is_billed_and_kept_and_its_failure_is_harmless(engine, store, summary):
    script = create_script(answer_words=460)
    with Provider(lambda seen: script(seen) if seen.tools else summary) as provider:
        async with engine(create_desk(summarize=True), create_model(provider)) as delta:
            streamed = [
                item
                for n in range(13)
                async for item in delta.stream(f"Where is A{n}", key="k", budget=LARGE)
            ]
            [spend] = await delta.spend()
        async with engine(create_desk(summarize=True), create_model(provider)) as delta:
            assert spend.tokens == provider.billed
            await send_turns(delta, [13])
    assert "Order A0 is packed" in next(seen.goal for seen in provider.requests if not seen.tools)
    assert ("asked after A0" in provider.requests[-1].goal) == isinstance(summary, str)
    assert "asked after" not in "".join(i.text for i in streamed if isinstance(i, TextDelta))
    assert await check_store(store) == []
