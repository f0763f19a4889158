"""`Agent(ask_user=True)` and `answer`."""

import asyncio

import pytest

from delta_agents import Agent, ConflictError, Context, Delta, Phase, SyncDelta, Workflow, action
from delta_agents.audit import check_store
from delta_agents.testing import ScriptedModel, call


def ask_then_repeat_answer(request):
    results = [message.text for message in request.messages if message.role == "tool"]
    if results:
        return " ".join(results)
    if request.instructions == "lead":
        return [call("delegate", agent=name, goal="Help") for name in ("a", "b")]
    return call("ask_user", question=f"Question of {request.instructions}?")


async def test_answers_from_another_engine_continue_the_subtasks_that_asked(engine, store):
    agents = [Agent("lead", "lead"), *(Agent(name, name, ask_user=True) for name in "ab")]
    async with engine(agents, ScriptedModel(ask_then_repeat_answer)) as delta, engine() as client:
        result = await delta.send("Go", agent="lead")
        assert (result.status, result.code) == ("waiting", "user_input")
        while len(result.questions) < 2:
            result = await client.wait(result)
        assert [each.text for each in result.questions] == ["Question of a?", "Question of b?"]
        assert await check_store(store) == []
        with pytest.raises(ConflictError, match="2 open questions"):
            await client.answer(result.task_id, "Ambiguous")
        await client.answer(result.questions[0], "red")
        await client.answer(result.task_id, "blue")
        final = await client.wait(result)
    assert final.task_id == result.task_id
    assert final.output.index("red") < final.output.index("blue")
    assert await check_store(store) == []


async def test_delegating_action_holds_no_coroutine_while_its_subtask_waits(engine, store):
    cancelled = asyncio.Event()

    @action(idempotent=True)
    async def consult(ctx: Context) -> str:
        try:
            return (await ctx.delegate("Help", agent="a")).output
        except asyncio.CancelledError:
            cancelled.set()
            raise

    workflow = Workflow("run", [Phase("main", [consult])])
    agents = [Agent("lead", actions=[consult], workflows=[workflow]), Agent("a", ask_user=True)]
    async with engine(agents, ScriptedModel(ask_then_repeat_answer)) as delta:
        result = await delta.send(agent="lead", workflow="run")
        await cancelled.wait()
        assert await check_store(store) == []
        assert (await delta.wait(await delta.answer(result, "red"))).output == "red"
        assert len(await delta.tasks()) == 2
    assert await check_store(store) == []


def test_repeated_answer_raises_instead_of_answering_the_next_question():
    model = ScriptedModel([call("ask_user", question=text) for text in ("Size?", "Colour?")])
    with SyncDelta([Agent("clerk", ask_user=True)], model, ":memory:") as delta:
        first = delta.send("Order a shirt")
        assert delta.wait(delta.answer(first, "Large")).reason == "Colour?"
        with pytest.raises(ConflictError, match="no open question"):
            delta.answer(first, "Large")


async def test_stream_ends_with_the_question():
    model = ScriptedModel(ask_then_repeat_answer)
    async with Delta([Agent("a", "a", ask_user=True)], model, ":memory:") as delta:
        *_, result = [item async for item in delta.stream("Go")]
    assert result.questions[0].text == "Question of a?"
