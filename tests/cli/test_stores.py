import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support import postgres
from support.workers import encode_plan

REFUND = encode_plan(boss=[["refund", {"order": "A1"}]])
ON_A_STORE = [
    "tasks", "inspect a", "events", "wait a", "abort a", "pause a", "resume a", "retry a",
    "approvals", "approve a", "reject a", "unresolved", "resolve a --happened", "roster", "inbox a",
    "outbox a", "message a hi", "unsend a", "spend", "accounts", "health", "store check",
    "store prune --older-than 1d", "tokens list", "tokens create a", "tokens revoke a",
]  # fmt: skip


@pytest.mark.parametrize("store", [None, "typo/delta.db", "empty.txt", "."])
def test_no_command_creates_a_store_that_was_mistyped(cli, folder, store):
    Path("empty.txt").touch()
    before = sorted(folder.iterdir())
    for command in ON_A_STORE:
        ran = cli(*command.split(), *(["--store", store] if store else []), code=5)
        assert "there is no store at" in ran.err
    assert sorted(folder.iterdir()) == before and Path("empty.txt").read_bytes() == b""


def test_no_command_creates_a_schema_that_was_mistyped(cli, postgres_server):
    with postgres.temporary_schema(postgres_server) as url:
        for command in ON_A_STORE:
            assert "no store at" in cli(*command.split(), "--store", url, code=5).err
        assert postgres.run_query(url, "SELECT current_schema()") == [(None,)]


def test_a_wrong_url_is_refused_without_showing_its_password(cli, cluster):
    address = f"nobody:s3cret@127.0.0.1:{cluster.port}/postgres"
    for url, code in ((f"postgresql://{address}", 5), (f"postgress://{address}", 2)):
        assert "s3cret" not in cli("tasks", "--store", url, code=code).err


def test_the_environment_names_the_store_and_the_option_overrides_it(cli, monkeypatch):
    monkeypatch.setenv("DELTA_STORE", "named.db")
    assert "--store" not in cli("run", "crew", REFUND, code=6).err
    assert len(cli("tasks", "--json").json["items"]) == 1
    cli("tasks", "--store", "other.db", code=5)


def test_prune_removes_only_finished_work_and_the_store_stays_sound(cli, store):
    at = ["--store", store]
    cli("run", "crew", encode_plan(), *at)
    blocked = cli("run", "crew", REFUND, "--json", *at, code=6).json["task_id"]
    spend = cli("spend", "--json", *at).json

    assert "Removed 0 tasks" in cli("store", "prune", "--older-than=30d", *at).out
    assert cli("store", "prune", "--older-than=0s", "--json", *at).json["tasks"] == 1
    assert [task["id"] for task in cli("tasks", "--json", *at).json["items"]] == [blocked]
    assert cli("spend", "--json", *at).json == spend
    assert cli("store", "check", *at).out == "The store is sound.\n"
    assert "needs a unit" in cli("store", "prune", "--older-than=30", *at, code=2).err


def test_in_a_terminal_prune_asks_first(cli, terminal):
    cli("run", "crew", encode_plan())
    for reply, code, left in (("", 1, 1), ("y", 0, 0)):
        session = terminal("store", "prune", "--older-than", "0s")
        session.answer(r"\[y/N\]", reply)
        assert session.finish() == code
        assert len(cli("tasks", "--json").json["items"]) == left


def test_check_names_a_damaged_task_and_exits_with_1(cli):
    task = cli("run", "crew", encode_plan(), "--json").json["task_id"]
    with closing(sqlite3.connect(".delta/delta.db")) as raw, raw:
        raw.execute("DELETE FROM journal WHERE seq = 2")
    ran = cli("store", "check", code=1)
    assert task in ran.out and "Found" in ran.err
    assert cli("store", "check", "--json", code=1).json["ok"] is False


def test_a_copy_carries_blocked_work_to_postgres(cli, postgres_store, diary):
    goal = ["run", "crew", REFUND, "--idempotency-key=once", "--json"]
    [approval] = cli(*goal, code=6).json["pending_approvals"]
    cli("store", "copy", "typo.db", postgres_store, code=5)
    assert "postgresql://" in cli("store", "copy", ".delta/delta.db", "b.db", code=2).err
    assert "Copied" in cli("store", "copy", ".delta/delta.db", postgres_store).out
    cli("store", "copy", ".delta/delta.db", postgres_store, code=4)

    cli("approve", approval["id"], "--store", postgres_store)
    assert cli(*goal, "--store", postgres_store).json["output"] == "refunded"
    assert len(diary.get_logged_calls("refund")) == 1
    cli("store", "check", "--store", postgres_store)
    assert not Path("typo.db").exists() and not Path("b.db").exists()
