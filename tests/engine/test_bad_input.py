"""A caller's mistake gets an error that names the cause and the remedy, before any spend."""

import asyncio
import os
import shutil
import socket
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from support.running import start_python_process
from support.single_agent import make_clerk, make_per_task_model, make_refund_action, sqlite_only

from delta_agents import Agent, ConfigurationError, Delta, DeltaError, StoreError, action
from delta_agents.testing import ScriptedModel, call


@sqlite_only
@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"agent": "clerc"}, "did you mean 'clerk'"),
        ({"goal": " "}, "goal"),
        ({"goal": 7}, "goal"),
        ({"key": ""}, "key"),
        ({"key": 7}, "key"),
        ({"budget": 5000}, r"Budget\(tokens="),
        ({"buget": None}, "did you mean 'budget'"),
        ({"allow": ["refnud"]}, "refund"),
        ({"allow": "refund"}, "list"),
        ({"allow": 7}, "allow"),
        ({"allow": [7]}, "7|allow"),
        ({"account": "nobody"}, "account"),
        ({"workflow": "nothing"}, "workflow"),
        ({"deps": object()}, "deps"),
        ({"if_busy": "wait"}, "queue"),
        ({"attachments": ["missing.pdf"]}, "missing.pdf"),
    ],
)
async def test_a_bad_goal_is_refused_by_name_and_nothing_is_stored(engine, arguments, named):
    async with engine(make_clerk(make_refund_action()[0]), ScriptedModel([])) as delta:
        with pytest.raises(DeltaError, match=named):
            await delta.send(**{"goal": "Go", **arguments})
        assert await delta.tasks() == []


@pytest.mark.parametrize("bad_id", ["task_0", "", "\0", None])
async def test_an_id_that_names_nothing_is_refused(engine, bad_id):
    async with engine() as delta:
        verbs = "wait inspect abort pause resume retry approve reject"
        for verb in verbs.split():
            with pytest.raises(DeltaError, match="has the id"):
                await getattr(delta, verb)(bad_id)


MISTAKES = {
    "reason": lambda delta, result: delta.abort(result, reason=ValueError("why")),
    "reason must": lambda delta, result: delta.reject(result.pending_approvals[0].id, reason=7),
    "timeout_ms": lambda delta, result: delta.wait(result, timeout_ms="5"),
    "limit": lambda delta, result: delta.tasks(limit=0),
    "after": lambda delta, result: delta.tasks(after="x"),
    "status": lambda delta, result: delta.tasks(status="done"),
    "happened": lambda delta, result: delta.resolve("call_0", happened="no"),
}


@sqlite_only
@pytest.mark.parametrize("named", MISTAKES)
async def test_an_argument_of_the_wrong_kind_is_refused_by_name(engine, named):
    refund, _ = make_refund_action(approval=True)
    async with engine(make_clerk(refund), make_per_task_model(call("refund", amount=1))) as delta:
        result = await delta.send("Go")
        with pytest.raises(DeltaError, match=named):
            await MISTAKES[named](delta, result)


def untyped(order): ...
def opaque(connection: socket.socket): ...
def variadic(*orders: str): ...


@pytest.mark.parametrize(
    ("define", "named"),
    [
        (lambda: Delta([Agent("a"), Agent("a")]), "two agents are named 'a'"),
        (lambda: make_clerk(make_refund_action()[0], make_refund_action()[0]), "refund"),
        (lambda: make_clerk(make_refund_action(requires=["lookup"])[0]), "lookup"),
        (lambda: make_clerk(make_refund_action(name="delegate")[0]), "delegate"),
        (lambda: action(untyped), "'order' of 'untyped'.*annotation"),
        (lambda: action(opaque), "'opaque'.*ctx.resources"),
        (lambda: action(variadic), "'orders' of 'variadic'"),
        (lambda: make_refund_action(risk=6), "risk"),
        (lambda: make_refund_action(aproval=True), "aproval"),
        (lambda: Delta(max_step=5), "did you mean 'max_steps'"),
        (lambda: Delta(max_steps=-1), "max_steps"),
        (lambda: Delta(concurrency=0), "concurrency"),
        (lambda: Delta(model_timeout_ms=0), "model_timeout_ms"),
    ],
)
def test_a_definition_that_cannot_work_is_refused_when_it_is_made(define, named):
    with pytest.raises(ConfigurationError, match=named):
        define()


@pytest.mark.parametrize(
    ("model", "named"), [(None, "no model"), ("openai:gpt-5", "OPENAI_API_KEY")]
)
async def test_a_missing_model_or_key_is_named_before_anything_is_stored(monkeypatch, model, named):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    async with Delta(make_clerk(), model, ":memory:") as delta:
        with pytest.raises(ConfigurationError, match=named):
            await delta.submit("Go")
        assert await delta.tasks() == []


async def test_an_engine_that_is_not_open_says_how_to_open_it():
    with pytest.raises(DeltaError, match="async with"):
        await Delta(store=":memory:").tasks()


@sqlite_only
async def test_a_request_that_nobody_scripted_fails_clearly(engine):
    async with engine(make_clerk(), ScriptedModel([])) as delta:
        assert "nobody scripted" in (await delta.send("Go")).reason


@pytest.fixture
async def used(tmp_path):
    path = tmp_path / "used.db"
    async with Delta(make_clerk(), make_per_task_model("Done"), path) as delta:
        await delta.send("Go")
    return path


def run_sql(path, statement):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(statement)


def make_foreign(path):
    path.unlink()
    run_sql(path, "CREATE TABLE customers (name)")


def overwrite_from(start):
    def overwrite(path):
        content = path.read_bytes()
        path.write_bytes(content[:start] + b"\xff" * (len(content) - start))

    return overwrite


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda path: path.write_text("name,amount\n" * 100), "not a SQLite database"),
        (make_foreign, "another program"),
        (lambda path: run_sql(path, "PRAGMA user_version = 9999"), "newer"),
        (overwrite_from(100), "damaged"),
        (overwrite_from(4096), "damaged"),
        (lambda path: os.truncate(path, path.stat().st_size // 2), "damaged"),
    ],
)
async def test_a_store_that_is_not_ours_to_use_is_refused_and_left_untouched(used, spoil, named):
    spoil(used)
    before = used.read_bytes()
    with pytest.raises(StoreError, match=f"used.db.*{named}"):
        await Delta(make_clerk(), ScriptedModel([]), used).open()
    assert used.read_bytes() == before


async def test_damage_found_while_waiting_is_an_error_and_not_a_hang(used):
    async with Delta(store=used) as delta:
        [task] = await delta.tasks()
    with closing(sqlite3.connect(used)) as connection:
        [(page, size)] = connection.execute(
            "SELECT rootpage, page_size FROM sqlite_master, pragma_page_size WHERE name = 'journal'"
        )
    with used.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)
    with pytest.raises(StoreError, match="damaged"):
        async with Delta(store=used) as delta, asyncio.timeout(5):
            await delta.wait(task.id)


READER = """
    import asyncio, os, sys
    from delta_agents import Delta, StoreError

    async def main():
        await (await Delta(store=":memory:").open()).close()  # Loads what opening needs.
        await asyncio.to_thread(int)
        if os.geteuid() == 0:  # File modes don't bind root.
            os.seteuid(65534)
        try:
            await Delta(store=sys.argv[1]).open()
        except StoreError as error:
            print(error)

    asyncio.run(main())
"""


def test_a_read_only_store_is_refused_and_left_untouched(used):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(shutil.copy(used, directory))
        path.parent.chmod(0o777)
        path.chmod(0o444)
        with start_python_process(READER, path) as child:
            assert "read-only. Make it and its folder writable" in child.stdout.read()
        assert path.read_bytes() == used.read_bytes()


async def test_a_folder_is_not_a_store(tmp_path):
    with pytest.raises(StoreError, match="must be a file"):
        await Delta(store=tmp_path).open()
