"""`get_history`, `set_history` and `clear_history`."""

import pytest
from support.conversations import create_desk, create_script, join_texts, send_turns
from support.provider import WIRES, Provider, call
from support.single_agent import make_refund_action, sqlite_only

from delta_agents import AgentBusyError, InvalidArgumentError, SyncDelta
from delta_agents.models import Media, Message
from delta_agents.testing import ScriptedModel


def create_call(call_id, arguments='{"order": "A0"}'):
    return {"id": call_id, "function": {"name": "find_order", "arguments": arguments}}


EXPORT = [
    {"role": "system", "content": "The old prompt."},
    {"role": "assistant", "content": "Welcome!"},
    {"role": "user", "content": [{"type": "text", "text": "Two orders\0, please"}]},
    {"role": "assistant", "content": None, "tool_calls": [create_call("a"), create_call("b.1")]},
    {"role": "tool", "tool_call_id": "b.1", "content": "second"},
    {"role": "tool", "tool_call_id": "a", "content": "first"},
    {"role": "assistant", "tool_calls": [create_call("a", {"order": "A9"})]},
    {"role": "assistant", "content": "Both are packed."},
]


@pytest.mark.parametrize("wire", WIRES)
async def test_imported_conversation_replaces_turns_and_goes_on(engine, wire):
    with Provider(create_script()) as provider:
        async with engine(create_desk(), provider.create_model(wire)) as delta:
            await send_turns(delta, [1])
            async with engine() as client:
                await client.set_history("desk", EXPORT, key="k")
            await send_turns(delta, [2, 3])
    last = provider.requests[-1]
    assert last.results[:2] == ["first", "second"]
    assert last.results[2].startswith("No result was recorded")
    assert [text in join_texts(last) for text in ("Welcome!", "A2", "A1", "old prompt")] == [
        True, True, False, False,
    ]  # fmt: skip


async def test_get_history_round_trips_through_set_history(engine):
    photo = Media("photo.png", "image/png", b"\x89PNG\r\n\x1a\n" + bytes(40))
    model = ScriptedModel([call("find_order", order="A1", words=40_000), "Packed"])
    async with engine(create_desk(), model) as delta:
        await delta.set_history("desk", [Message("user", "Look", media=[photo])], key="k")
        await delta.send("Where?", key="k")
        history = await delta.get_history("desk", key="k")
        await delta.set_history("desk", history, key="copy")
        assert await delta.get_history(key="copy") == history
        assert await delta.get_history(key="k", turns=1) == history[1:]
        assert await delta.get_history(key="stranger") == []
    assert [m.role for m in history] == ["user", "user", "assistant", "tool", "assistant"]
    assert len(history[3].text) > 200_000, "the model saw it cut, but the history has all of it"


def test_clear_history_starts_conversation_afresh_for_one_key(store):
    model = ScriptedModel(lambda _: "ok")
    with SyncDelta(create_desk(), model, store) as delta:
        for key in "ab":
            delta.send("before", key=key)
        delta.clear_history("desk", key="a")
        delta.send("after", key="a")
        assert [m.text for m in delta.get_history("desk", key="b")] == ["before", "ok"]
    assert join_texts(model.requests[-1]) == "after"


async def test_set_history_raises_while_turn_is_under_way(engine):
    refund, _ = make_refund_action(approval=True)
    model = ScriptedModel([call("refund", amount=1)])
    async with engine(create_desk(actions=[refund]), model) as delta:
        blocked = await delta.send("Refund", key="k")
        with pytest.raises(AgentBusyError, match=blocked.task_id):
            await delta.clear_history(key="k")


@sqlite_only
@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("Hello", "must be a list"),
        (["Hello"], r"messages\[0\]"),
        ([{"role": "robot", "content": "x"}], "not 'robot'"),
        ([EXPORT[2], {"role": "tool", "tool_call_id": "z", "content": "x"}], "answers call 'z'"),
        ([{"role": "user", "content": [{"type": "audio"}]}], "not 'audio'"),
        (
            [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}],
            "data:",
        ),
    ],
)
async def test_malformed_import_raises_and_changes_nothing(engine, messages, cause):
    async with engine(create_desk(), ScriptedModel(["ok"])) as delta:
        await delta.send("kept", key="k")
        with pytest.raises(InvalidArgumentError, match=cause):
            await delta.set_history("desk", messages, key="k")
        assert len(await delta.get_history(key="k")) == 2
