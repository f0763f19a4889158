"""A specialist takes over a conversation, and keeps it until it hands back."""

import asyncio
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from support.conversations import join_texts
from support.running import start_python_process
from support.single_agent import sqlite_only
from support.team import Gate

from delta_agents import (
    Agent,
    AgentBusyError,
    Budget,
    ConfigurationError,
    SyncDelta,
    TextDelta,
    action,
    limits,
)
from delta_agents.audit import check_store
from delta_agents.testing import ScriptedModel, call

TO_SEATS, TO_DESK = call("hand_off", agent="seats"), call("hand_off", agent="desk")
MOVE = call("change_seat", seat="2A")


def change_seat(seat: str) -> str:
    """Change the seat."""
    return f"Now in {seat}."


def create_team(seat_action=change_seat, **desk_options):
    seats = Agent("seats", "Seats.", description="Seating", actions=[seat_action], team="seats")
    return [Agent("desk", "Triage.", handoffs=[seats], team="desk", **desk_options), seats]


def send(delta, goal, **options):
    return delta.send(goal, **{"agent": "desk", "key": "k", **options})


async def test_specialist_answers_with_history_until_it_hands_back(engine, store):
    model = ScriptedModel(["Hello.", TO_SEATS, "Which?", MOVE, "Moved.", TO_DESK, "Bye.", "Yes."])
    async with engine(create_team(), model) as delta:
        await send(delta, "I am Ana")
        result = await send(delta, "Another seat")
        assert result.output == "Which?"
        assert "I am Ana" in join_texts(model.requests[-1])
        turns = (await delta.inspect(result)).turns
        assert result.spent.tokens == sum(turn.cost.tokens for turn in turns)
        calls = [e.agent async for e in delta.events(result) if e.kind == "model_call"]
        assert calls == ["desk", "seats"]
    async with engine(create_team(), model) as delta:
        assert await delta.get_active_agent("desk", key="k") == "seats"
        assert await delta.get_active_agent("desk", key="other") == "desk"
        assert (await send(delta, "2A")).output == "Moved."
        assert (await send(delta, "And bags?")).output == "Bye."
        await send(delta, "There?")
        history = await delta.get_history("desk", key="k")
        assert await delta.get_history("seats", key="k") == []
    answers = [message.text for message in history if message.role == "assistant" and message.text]
    assert answers == ["Hello.", "Which?", "Moved.", "Bye.", "Yes."]
    expected = ["Triage."] * 2 + ["Seats."] * 4 + ["Triage."] * 2
    assert [request.instructions for request in model.requests] == expected
    assert await check_store(store) == []


async def test_queued_and_scheduled_goals_follow_the_handoff_in_order(engine, store):
    release = asyncio.Event()

    async def reply(request):
        await release.wait()
        return TO_SEATS if request.instructions == "Triage." else f"To {request.messages[-1].text}"

    async with engine(create_team(), ScriptedModel(reply)) as delta:
        goals = [await delta.submit(text, agent="desk", key="k") for text in "abc"]
        start_at = datetime.now(UTC) + timedelta(milliseconds=500)
        goals.append(await delta.submit("d", agent="desk", key="k", start_at=start_at))
        release.set()
        results = [await delta.wait(goal, until_ended=True) for goal in goals]
        assert [result.output for result in results[1:]] == ["To b", "To c", "To d"]
        history = await delta.get_history("desk", key="k")
    assert [message.text for message in history if message.role == "user"] == list("abcd")
    assert await check_store(store) == []


@sqlite_only
async def test_allow_narrows_the_specialist(engine):
    async with engine(create_team(), ScriptedModel([TO_SEATS, MOVE, "No."])) as delta:
        state = await delta.inspect(await send(delta, "Move me", allow=[]))
    assert [each.status for each in state.executions] == ["succeeded", "refused"]


@sqlite_only
async def test_handoff_loop_ends(engine, store):
    model = ScriptedModel(lambda r: TO_SEATS if r.instructions == "Triage." else TO_DESK)
    async with engine(create_team(), model) as delta:
        result = await send(delta, "Hi", budget=Budget(tokens=1_000_000))
        kinds = [event.kind async for event in delta.events(result)]
    assert (result.code, kinds.count("handed_off")) == ("no_progress", limits.HANDOFFS_PER_TASK)
    assert await check_store(store) == []


@sqlite_only
async def test_handoff_is_refused_when_busy_unknown_or_not_last(engine):
    wrong = [TO_SEATS, call("hand_off", agent="bags")]
    model = ScriptedModel([MOVE, wrong, TO_SEATS, "Later."])
    async with engine(create_team(action(change_seat, approval=True)), model) as delta:
        await send(delta, "Direct", agent="seats")
        state = await delta.inspect(await send(delta, "Hi"))
    assert state.agent == "desk"
    for execution, expected in zip(state.executions, ["last call", "'bags'", "busy"], strict=True):
        assert expected in execution.result


async def test_unresolved_call_guards_the_next_agent(engine, store):
    @action(name="change_seat")
    def fail(seat: str) -> str:
        """Change the seat."""
        raise TimeoutError

    model = ScriptedModel([TO_SEATS, MOVE, "Unsure.", TO_DESK, MOVE, "Done."])
    async with engine(create_team(fail, actions=[change_seat]), model) as delta:
        first = await send(delta, "Move me")
        second = await send(delta, "Again")
        assert "may have happened" in second.pending_approvals[0].why
        with pytest.raises(AgentBusyError):
            await delta.clear_history("desk", key="k")
        await delta.resolve(first.unresolved[0].id, happened=True, result="It is 2A")
        await delta.reject(second.pending_approvals[0].id)
        await delta.wait(second)
    assert "It is 2A" in join_texts(model.requests[-1])
    assert await check_store(store) == []


@sqlite_only
async def test_retry_continues_with_the_specialist_without_a_key(engine, store):
    model = ScriptedModel([TO_SEATS, RuntimeError(), MOVE, "Moved.", "Hello."])
    async with engine(create_team(), model) as delta:
        failed = await delta.send("Move me", agent="desk")
        assert (await delta.wait(await delta.retry(failed))).output == "Moved."
        await delta.send("Hi", agent="desk")
    assert [request.instructions for request in model.requests[-2:]] == ["Seats.", "Triage."]
    assert await check_store(store) == []


@pytest.mark.parametrize("method", ["clear", "prune"])
async def test_removing_the_conversation_ends_the_handoff(engine, store, method):
    async with engine(create_team(), ScriptedModel([TO_SEATS, "Which?"])) as delta:
        await send(delta, "Move me")
        if method == "clear":
            await delta.clear_history("desk", key="k")
        else:
            assert (await delta.prune(timedelta(0))).trees == 1
        assert await delta.get_active_agent("desk", key="k") == "desk"
        assert await delta.get_history("desk", key="k") == []
    assert await check_store(store) == []


@sqlite_only
async def test_compaction_continues_through_a_handoff(engine, store):
    def reply(request):
        is_due = request.instructions == "Triage." and request.messages[-1].text == "5"
        return TO_SEATS if is_due else "word " * 600

    model = ScriptedModel(reply, context_window=4000, max_output_tokens=900)
    async with engine(create_team(), model) as delta:
        for number in range(12):
            result = await send(delta, str(number), budget=Budget(tokens=100_000))
            assert result.status == "completed"
        events = [event async for event in delta.events(follow=False)]
        assert len(await delta.get_history("desk", key="k")) == 26
    assert {event.agent for event in events if event.kind == "compacted"} == {"desk", "seats"}
    assert await check_store(store) == []


async def test_specialist_continues_after_kill(engine, store):
    source = """
        import os, sys
        from delta_agents import Agent, SyncDelta
        from delta_agents.testing import ScriptedModel, call
        seats = Agent("seats", model=ScriptedModel(lambda _: os.kill(os.getpid(), 9)))
        model = ScriptedModel([call("hand_off", agent="seats")])
        team = [Agent("desk", handoffs=[seats]), seats]
        with SyncDelta(team, model, sys.argv[1]) as delta:
            delta.send("Move me", agent="desk", key="k")
    """
    with start_python_process(source, store) as child:
        assert await asyncio.to_thread(child.wait) == -9
    model = ScriptedModel(["Which?"])
    async with engine(create_team(), model) as delta:
        (task,) = await delta.tasks()
        assert (await delta.wait(task.id)).output == "Which?"
    assert model.requests[0].instructions == "Seats."
    assert await check_store(store) == []


@sqlite_only
def test_stream_names_the_specialist_and_check_finds_a_wrong_agent(store):
    with SyncDelta(create_team(), ScriptedModel([TO_SEATS, "Which?"]), store) as delta:
        items = list(delta.stream("Move me", agent="desk", key="k"))
    assert [(i.agent, i.text) for i in items if isinstance(i, TextDelta)] == [("seats", "Which?")]
    with closing(sqlite3.connect(store, autocommit=True)) as connection:
        connection.execute("UPDATE tasks SET agent = 'desk'")
    assert [problem.check for problem in asyncio.run(check_store(store))] == ["handoff"]


@sqlite_only
async def test_invalid_handoffs_raise(engine):
    for handoffs in (["desk"], "seats", [Agent("seats", output_type=int)]):
        with pytest.raises(ConfigurationError, match="handoff"):
            Agent("desk", handoffs=handoffs)
    async with engine(create_team()[:1], ScriptedModel([])) as delta:
        with pytest.raises(ConfigurationError, match="handoffs of agent 'desk'"):
            await send(delta, "Hi")


@sqlite_only
async def test_four_turns_take_six_requests_and_each_can_be_rebuilt(engine):
    model = ScriptedModel(["Hello.", TO_SEATS, "Which?", MOVE, "Moved.", "Welcome."])
    async with engine(create_team(), model) as delta:
        results = [await send(delta, goal) for goal in ("Hi", "Another seat", "2A", "Thanks")]
        rebuilt = [
            await delta.get_request(result, turn)
            for result in results
            for turn in range(1, len((await delta.inspect(result)).turns) + 1)
        ]
    assert [request.agent for request in rebuilt] == ["desk"] * 2 + ["seats"] * 4
    for actual, expected in zip(rebuilt, model.requests, strict=True):
        assert (actual.instructions, join_texts(actual)) == (
            expected.instructions,
            join_texts(expected),
        )


@pytest.mark.parametrize("is_queued", [False, True])
async def test_retry_returns_the_conversation_to_the_agent_that_failed(engine, store, is_queued):
    gate = Gate("Which seat?")
    replies = iter([RuntimeError(), TO_SEATS, "Retried.", "Hello."])

    async def choose_reply(request):
        return await gate(request) if request.instructions == "Seats." else next(replies)

    model = ScriptedModel(choose_reply)
    async with engine(create_team(), model) as delta:
        failed = await send(delta, "Help")
        turn = await delta.submit("Move me", agent="desk", key="k")
        await gate.wait_for_arrivals()
        if not is_queued:
            gate.open_gate()
            await delta.wait(turn)
        retried = await delta.retry(failed)
        later = await delta.submit("Hi", agent="desk", key="k")
        gate.open_gate()
        assert (await delta.wait(retried)).output == "Retried."
        await delta.wait(later)
    assert [request.instructions for request in model.requests[-3:]] == [
        "Seats.",
        "Triage.",
        "Triage.",
    ]
    assert await check_store(store) == []
