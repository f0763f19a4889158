"""`chat`, from a pipe and in a terminal."""

import sys
from pathlib import Path

import pytest
from support.stream_app import open_gates

TESTS_DIRECTORY = Path(__file__).parents[1]

ECHO_APP = """
import asyncio
from delta_agents import Agent, Delta
from delta_agents.testing import ScriptedModel, call

async def sleep_forever() -> None:
    await asyncio.Event().wait()

def reply(request):
    texts = [message.text for message in request.messages if message.role == "user"]
    goals = [text for text in texts if not text.startswith("Teammates:")]
    return call("sleep_forever") if goals[-1] == "sleep" else "|".join(goals)

agents = [Agent("echo", tools=[sleep_forever], history=True), Agent("stateless")]
app = Delta(agents, ScriptedModel(reply))
"""


@pytest.fixture(autouse=True)
def echo_app(folder):
    Path("echo.py").write_text(ECHO_APP)


@pytest.fixture
def run_chat(cli, monkeypatch):
    def run(text, *arguments, code=0):
        Path("stdin.txt").write_text(text)
        with Path("stdin.txt").open() as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            return cli("chat", *arguments, code=code)

    return run


def test_each_line_is_a_turn_and_the_key_resumes_the_conversation(run_chat):
    first = run_chat("one\n\ntwo", "echo")
    assert first.out == "one\none|two\n"
    key_option = first.err.split()[-1]
    resumed = run_chat("three\n/clear\nfour\n/exit\nfive\n", "echo", key_option)
    assert resumed.out == "one|two|three\nfour\n"
    assert "assistant  one|two" in resumed.err
    assert run_chat("six\n", "echo").out == "six\n"


def test_an_agent_without_history_answers_each_line_alone_with_a_notice(run_chat):
    ran = run_chat("one\ntwo\n", "echo", "--agent=stateless")
    assert ran.out == "one\ntwo\n"
    assert "history=True" in ran.err


def test_escape_sequences_are_not_sent_to_the_terminal(run_chat):
    assert run_chat("\x1b]0;title\x07\n", "echo", "--key=a").out == "\\x1b]0;title\\x07\n"
    assert "\x1b" not in run_chat("", "echo", "--key=a").err


def test_a_failed_turn_prints_its_reason_and_the_chat_continues(run_chat):
    ran = run_chat("one\ntwo\n", "echo", "--tokens=1", code=1)
    assert (ran.out, ran.err.count("Budget exhausted")) == ("", 2)


def test_a_blocked_turn_ends_a_piped_chat_and_continues_on_resume(run_chat, cli, project):
    assert run_chat("Refund ORD-42\nRefund ORD-43\n", "app", "--key=a", code=6).out == ""
    cli("approve", cli("approvals", "--json").json["items"][0]["id"])
    assert run_chat("Refund ORD-43\n", "app", "--key=a").out == (
        "Refunded 120.00 USD for ORD-42.\nRefunded 18.50 USD for ORD-43.\n"
    )


def test_an_approval_is_decided_in_place_and_nothing_is_printed_twice(terminal, project):
    session = terminal("chat", "app")
    session.answer("\n> ", "Refund ORD-42")
    session.answer(r"Approve\? .*: ", "y")
    session.expect("\n> ")
    session.type("\x04")
    assert session.finish() == 0
    assert session.text.count("Refunded 120.00 USD") == 1
    assert session.text.count("calls lookup_order") == 1


def test_text_is_live_after_an_approval(terminal):
    source = "from support.stream_app import create_engine\napp = create_engine(':memory:', '.')"
    Path("gated.py").write_text(f"import sys\nsys.path.append({str(TESTS_DIRECTORY)!r})\n{source}")
    session = terminal("chat", "gated")
    session.answer("\n> ", "Refund")
    session.answer(r"Approve\? .*: ", "y")
    session.expect("One")  # The model cannot finish its reply until the gates are open.
    open_gates(Path())
    session.answer("\n> ", "/exit")
    assert (session.finish(), session.text.count("One"), session.text.count("four.")) == (0, 1, 1)


def test_ctrl_c_aborts_a_running_turn_and_exits_at_the_prompt(terminal):
    session = terminal("chat", "echo")
    session.answer("\n> ", "sleep")
    session.expect("calls sleep_forever")
    session.type("\x03")
    session.expect("was aborted")
    session.answer("\n> ", "next")
    session.expect(r"sleep\|next")
    session.expect("\n> ")
    session.type("\x03")
    assert session.finish() == 130


def test_chat_continues_with_the_specialist_while_a_call_awaits_approval(run_chat):
    Path("airline.py").write_text("from support.airline import create_app\napp = create_app()")
    first = run_chat("Upgrade me\nWell?\n", "airline", "--key=a")
    assert first.out == "Asked.\nNot yet.\n"
    assert "hands off to seats" in first.err and "upgrade awaits approval" in first.err
    resumed = run_chat("/approvals\nNow?\n", "airline", "--key=a")
    assert resumed.out == "Not yet.\n"
    assert "upgrade needs approval" in resumed.err
