"""`signal`, `answer`, `--start-at`, and questions in `chat`."""

import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def waiting_app(folder):
    Path("waiter.py").write_text("from support.waiting_app import create_app\napp = create_app()")


def test_signal_continues_the_workflow_that_run_left_waiting(cli):
    run = ("run", "waiter", "--workflow=order", "--idempotency-key=a")
    assert "delta-agents signal" in cli(*run, code=6).err
    task_id = cli("tasks", "--status=waiting", "--json").json["items"][0]["id"]
    assert "'paid'. Until 2" in cli("inspect", task_id).out
    assert "signal" in cli("roster").out
    assert "invalid payload" in cli("signal", task_id, "paid", '"five"', code=2).err
    cli("signal", task_id, "paid", "5")
    assert cli(*run).out == "5\n"


def test_answer_continues_the_task_that_asked(cli):
    run = ("run", "waiter", "Help", "--idempotency-key=a")
    cli("answer", cli(*run, "--json", code=6).json["task_id"], "blue")
    assert cli(*run).out == "Got blue\n"


def test_chat_takes_the_next_line_as_the_answer(cli, monkeypatch):
    Path("stdin.txt").write_text("Help\nblue\n")
    with Path("stdin.txt").open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert cli("chat", "waiter").out == "Which <b>?\nGot blue\n"


def test_goal_with_start_at_can_be_inspected_and_aborted_before_it_starts(cli):
    run = ("run", "waiter", "Help", "--start-at=2100-01-31T09:00Z")
    assert "Until 2100-01-31 09:00:00Z" in cli(*run, code=6).err
    goal_id = cli(*run, "--detach").out.strip()
    assert "starts 2100-01-31" in cli("inbox", "clerk").out
    assert "start time" in cli("inspect", goal_id).out
    assert "start time" in cli("wait", goal_id, code=6).err
    assert "aborted" in cli("abort", goal_id).out
