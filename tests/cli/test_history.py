"""`history`, and how `inspect` shows a conversation's turns."""

import json
from pathlib import Path

import pytest

from delta_agents import Agent, Budget, Money, Price, SyncDelta
from delta_agents.testing import ScriptedModel

CALL = {"id": "c1", "type": "function", "function": {"name": "lookup", "arguments": "{}"}}
MESSAGES = [
    {"role": "user", "content": "Où est ma commande ?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Lisbon", "tool_call_id": "c1"},
    {"role": "assistant", "content": "In Lisbon."},
]
LINES = [json.dumps(message, ensure_ascii=False) for message in MESSAGES]


@pytest.fixture(autouse=True)
def delta(folder):
    model = ScriptedModel(lambda _: "Noted.", price=Price(input=1, output=1))
    with SyncDelta([Agent("clerk", history=True)], model) as opened:
        yield opened


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(MESSAGES, indent=2).encode(),
        json.dumps({"model": "any", "messages": MESSAGES}).encode("utf-8-sig"),
        "\r\n\r\n".join(LINES).encode("utf-16"),
    ],
    ids=["array", "object", "lines"],
)
def test_set_imports_a_file_that_get_returns_and_clear_removes(cli, data):
    Path("saved").write_bytes(data)
    assert cli("history", "set", "clerk", "saved", "--key=a").out == "Imported 4 messages.\n"
    assert cli("history", "get", "clerk", "--key=a", "--json").json == {"messages": MESSAGES}
    assert "lookup({})" in cli("history", "get", "clerk", "--key=a").out
    cli("history", "clear", "clerk", "--key=a")
    assert "empty" in cli("history", "get", "clerk", "--key=a").err


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "history clear"),
        (f"{LINES[0]}\n{{oops", "line 2"),
        (f"{json.dumps({'messages': MESSAGES})}\n" * 2, "one conversation"),
        ('[{"speaker": "user"}]', "messages[0]"),
        ('[{"role": "user", "text": "Hello"}]', "no 'content'"),
    ],
)
def test_an_invalid_file_is_rejected_and_changes_nothing(cli, delta, text, expected):
    delta.set_history("clerk", MESSAGES, key="a")
    Path("saved").write_text(text)
    assert expected in cli("history", "set", "clerk", "saved", "--key=a", code=2).err
    assert len(delta.get_history("clerk", key="a")) == 4


def test_inspect_shows_compaction_and_estimates_under_a_money_budget(cli, delta):
    turn = [{"role": "user", "content": "the order is late " * 50}, MESSAGES[-1]]
    delta.set_history("clerk", turn * 60, key="a")
    result = delta.send("Hello", key="a", budget=Budget(money=Money("0.006", "USD")))
    output = cli("inspect", result.raise_for_status().task_id, "--full").out
    assert f"tokens  {result.spent.tokens:,}, no limit" in output
    assert "Context shortened" in output and "to fit the budget" in output
    assert "input size estimated" in output


def test_tasks_finds_a_goal_and_request_prints_what_the_model_saw(cli, delta):
    delta.send("Other", key="a")
    task_id = delta.send("Where is ORD-7731?", key="a").task_id
    listed = cli("tasks", "--text=ord-7731", "--since=2020-01-01").out
    assert ("ORD-7731" in listed, "Other" in listed) == (True, False)
    messages = cli("request", task_id[:13], "--json").json["messages"]
    assert [message["content"] for message in messages] == ["Other", "Noted.", "Where is ORD-7731?"]
    assert "Noted." in cli("request", task_id[:13]).out
