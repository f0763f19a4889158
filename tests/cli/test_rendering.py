"""What reaches a terminal or a spreadsheet."""

import csv
import io
import os
import subprocess
import sys
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from delta_agents import ActionError, Agent, Budget, Money, Price, SyncDelta, action
from delta_agents.cli.rendering.output import escape_unprintable, format_one_line
from delta_agents.testing import ScriptedModel, call

ODD = "\x1b[2J[red]x[/nope]:smile:\u202e\x9b\r\x08\x1b]0;t\x07\u2066\U000e0041\nerror: forged"
SPELLED = r"\x1b[2J[red]x[/nope]:smile:\u202e"


def is_obeyed(character):
    return character not in "\n\t" and unicodedata.category(character) in ("Cc", "Cf", "Cs")


@pytest.fixture
def odd():
    """A store with `ODD` wherever a user or a model can write, and the ids of two tasks."""

    @action
    def fail(text: str) -> str:
        raise ActionError(text)

    @action(approval=True)
    def post(text: str, extra: dict[str, str]) -> str:
        return text

    replies = [call("fail", text=ODD), call(ODD), ODD, call("post", text=ODD, extra={ODD: ODD})]
    with SyncDelta([Agent("a", actions=[fail, post], team=ODD)], ScriptedModel(replies)) as delta:
        delta.message(ODD, to="a", key="k")
        done = delta.send(ODD, key="[red]k[/nope]\u202e").raise_for_status()
        return done.task_id, delta.send(ODD, key="k")


@pytest.mark.parametrize("width", [None, 200])
def test_users_and_models_text_is_spelled_out_by_every_command(cli, odd, width):
    done, blocked = odd
    approval = blocked.pending_approvals[0].id
    commands = [
        ["tasks"], ["inspect", done], ["inspect", done, "--full"], ["inspect", blocked.task_id],
        ["events"], ["wait", done], ["approvals"], ["roster", "--key=k"], ["inbox", "a", "--key=k"],
        ["spend", "--by=key"], ["reject", approval], ["abort", blocked.task_id, "--reason", ODD],
    ]  # fmt: skip
    for words in commands:
        ran = cli(*words, width=width)
        assert not any(map(is_obeyed, ran.out + ran.err)), words
        assert "[/nope]" in ran.out and r"\u202e" in ran.out, words
        # Only an answer keeps its line breaks.
        assert "\nerror: forged" not in ran.out or done in words, words
    assert SPELLED in cli("inbox", ODD, code=3, width=width).err


def test_json_is_exact_and_plain_ascii(cli, odd):
    ran = cli("wait", odd[0], "--json")
    assert ran.json["output"] == ODD and ran.out.isascii() and ran.out[:-1].isprintable()


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.text(st.characters(categories=["C", "Z", "P", "Lo"])))
def test_no_text_keeps_a_character_that_a_terminal_obeys(text):
    assert set(filter(is_obeyed, escape_unprintable(text))) <= {"\u200c", "\u200d"}
    assert len(format_one_line(text).splitlines()) <= 1


def test_other_scripts_and_emoji_are_left_as_they_are():
    text = "Grüße 你好 שלום 👩\u200d💻\n\tindented"
    assert escape_unprintable(text) == text
    assert escape_unprintable("a\r\nb pay\u200dpal") == "a\nb pay\\u200dpal"


def test_a_spreadsheet_gets_no_formula(cli):
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\uff1d1"]
    plain = ['a",=1', "a;=1", "é-1"]
    with SyncDelta([Agent("a")], ScriptedModel(lambda _: "done")) as delta:
        for key in formulas + plain:
            delta.send("Go", key=key)
    _, *rows = csv.reader(io.StringIO(cli("spend", "--by=key", "--csv").out))
    assert {row[0] for row in rows} == {*(f"'{key}" for key in formulas), *plain}


@pytest.mark.parametrize("width", [36, 60, 80, 160])
def test_no_id_or_figure_is_cropped_at_any_width(cli, width):
    model = ScriptedModel(lambda _: "word " * 2000, price=Price(input=1, output=2))
    budget = Budget(tokens=200_000, money=Money("0.50", "USD"))
    with SyncDelta([Agent("support-triage", team="support")], model) as delta:
        result = delta.send("Refund 注文 " * 30, key="customer-1234567", budget=budget)
        message = delta.message("Photos attached. " * 9, to="support-triage")
    task, tokens = result.task_id[5:13], f"{result.spent.tokens:,}"
    expected = {
        ("tasks",): [task, "support-triage", "completed", "Refund 注文"],
        ("spend",): [tokens, str(result.spent.money)],
        ("roster",): ["support-triage", "idle"],
        ("inbox", "support-triage"): [message.id[4:12], "unread", "Photos attached."],
    }
    for words, parts in expected.items():
        shown = cli(*words, width=width).out
        assert [part for part in parts if part not in shown] == [], shown
        assert max(map(cell_len, shown.splitlines())) <= width
    assert f"{tokens} / 200,000\n" in cli("inspect", task, width=width).out


def test_a_stream_that_cannot_carry_a_character_gets_its_code(cli):
    with SyncDelta([Agent("a")], ScriptedModel(["你"])) as delta:
        task = delta.send("Go").task_id
    command = [sys.executable, "-m", "delta_agents", "inspect", task]
    shown = subprocess.check_output(command, env={**os.environ, "PYTHONIOENCODING": "cp1252"})
    assert shown.endswith(b"Answer\n\\u4f60\n")
