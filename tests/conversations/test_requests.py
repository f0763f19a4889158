"""`get_request` returns what the model was sent, whatever has changed since."""

import sqlite3
from contextlib import closing
from dataclasses import astuple

import pytest
from conversations.test_media import TextOnlyModel, create_image
from support.conversations import LARGE, create_desk, find_order, send_turns
from support.single_agent import sqlite_only

from delta_agents import Agent, InvalidArgumentError, NotFoundError
from delta_agents.models import ModelError
from delta_agents.testing import ScriptedModel, call

IMPORTED = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]


def build_reply(request):
    last = request.messages[-1]
    if not request.tools:
        return "A summary."
    if last.role == "tool":
        return "Answer" + " more words" * 150
    return call("find_order", order=last.text[-3:], words=300)


def describe_request(request):
    messages = [astuple(message) for message in request.messages]
    tools = [astuple(tool) for tool in request.tools]
    return str(request.instructions), tools, messages, request.max_output_tokens, request.agent


async def check_requests(engine, models):
    """A client without any agent's code reads every request back."""
    async with engine() as client:
        rebuilt = [
            describe_request(await client.get_request(task.id, turn + 1))
            for task in reversed(await client.tasks())
            for turn in range(len((await client.inspect(task.id)).turns))
        ]
    assert rebuilt == [describe_request(sent) for model in models for sent in model.requests]
    return rebuilt


@pytest.mark.parametrize("options", [{}, {"summarize": True}, {"history": 2}, {"history": False}])
async def test_every_request_is_rebuilt_after_compaction_and_deploys(engine, options):
    models = []
    for day, instructions in enumerate(["Be brief.", lambda ctx: f"Serve {ctx.task_id}."]):
        models.append(ScriptedModel(build_reply, context_window=4000, max_output_tokens=500))
        async with engine(create_desk(instructions=instructions, **options), models[-1]) as delta:
            if day == 0:
                await delta.set_history(messages=IMPORTED, key="k")
            await send_turns(delta, range(9))
    rebuilt = await check_requests(engine, models)
    was_compacted = any("were removed" in messages[0][1] for _, _, messages, *_ in rebuilt)
    assert was_compacted == ("history" not in options)
    assert any(not tools for _, tools, *_ in rebuilt) == ("summarize" in options)


async def test_requests_keep_their_history_after_a_retry_and_clearing(engine):
    failure = ModelError("down", fault="permanent")
    model = ScriptedModel(["One", call("find_order", order="A"), failure, "Three", "Two", "4", "5"])
    async with engine(create_desk(), model) as delta:
        _, failed, _ = [await delta.send(goal, key="k") for goal in "abc"]
        await delta.wait(await delta.retry(failed))
        await delta.send("d", key="k")
        await delta.clear_history(key="k")
        await delta.send("e", key="k")
    assert len(await check_requests(engine, [model])) == 7


async def test_request_of_a_specialist_has_the_conversation_that_it_took_over(engine):
    desk = Agent("desk", lambda ctx: f"Greet {ctx.key}.", history=True, handoffs=["seats"])
    agents = [desk, Agent("seats", "Seats only.")]
    model = ScriptedModel(["Hello", call("hand_off", agent="seats"), "Which row?", "Done"])
    async with engine(agents, model) as delta:
        for goal in ("Hi", "Change my seat", "Row 3"):
            await delta.send(goal, agent="desk", key="k", budget=LARGE)
    assert (await check_requests(engine, [model]))[-1][-1] == "seats"


@sqlite_only
async def test_image_is_in_only_the_requests_of_the_model_that_could_read_it(engine):
    models = [ScriptedModel(["ok"]), TextOnlyModel(["ok"])]
    for model, attachments in zip(models, ([create_image(0)], []), strict=True):
        async with engine(create_desk(), model) as delta:
            await delta.send("See", key="k", attachments=attachments)
    assert "is not shown" in str((await check_requests(engine, models))[1])


@sqlite_only
async def test_prompt_is_stored_once_for_all_keys_engines_and_dynamic_text(engine, store):
    agent = Agent("desk", ["Static policy.", lambda ctx: f"For {ctx.key}."], tools=[find_order])
    for _ in range(2):
        async with engine([agent], ScriptedModel(lambda _: "ok")) as delta:
            for key in "ab":
                await delta.send("Hi", key=key)
    with closing(sqlite3.connect(store)) as connection:
        [(body,)] = connection.execute("SELECT body FROM prompts").fetchall()
    assert "Static policy." in body
    assert "For a" not in body


async def test_request_that_cannot_be_rebuilt_is_an_error_that_says_why(engine):
    async with engine(create_desk(), ScriptedModel(["ok"])) as delta:
        await delta.set_history(messages=IMPORTED, key="k")
        result = await delta.send("Hi", key="k")
        for turn in (0, 2):
            with pytest.raises(NotFoundError, match=f"no turn {turn}; it made 1 "):
                await delta.get_request(result, turn)
        with pytest.raises(InvalidArgumentError, match="turn must be"):
            await delta.get_request(result, "1")
        await delta.set_history(messages=IMPORTED[:1], key="k")
        with pytest.raises(NotFoundError, match="pruned or replaced"):
            await delta.get_request(result)
