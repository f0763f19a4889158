"""What must not leak into the store or the log, and what must not stall the event loop."""

import asyncio
import logging
import sqlite3
from contextlib import closing

import pydantic
import pytest
from support.single_agent import get_last_results, make_clerk, make_per_task_model, sqlite_only

from delta_agents import ActionError, Agent, ConfigurationError, Context, Delta, action
from delta_agents.testing import ScriptedModel, call

SECRET = "hunter2-swordfish"


def leak(*_):
    raise ConnectionError(f"postgresql://app:{SECRET}@db")


class Checked(pydantic.BaseModel):
    _check = pydantic.model_validator(mode="before")(lambda data: leak())


class Unwritable(pydantic.BaseModel):
    _write = pydantic.model_serializer(lambda self: leak())


def checked(value: Checked) -> None: ...


def chained() -> None:
    try:
        leak()
    except ConnectionError as error:
        raise ActionError("the bank is down") from error


SOURCES = {
    "an action": (action(name="work")(lambda: leak()), call("work")),
    "the cause of an ActionError": (action(name="work")(chained), call("work")),
    "a predicate": (action(name="work", approval=leak)(lambda: None), call("work")),
    "a validator": (action(name="work")(checked), call("work", value={})),
    "a serializer": (action(name="work")(lambda: Unwritable()), call("work")),
    "a model": (action(name="work")(lambda: None), ConnectionError(SECRET)),
}


@pytest.mark.parametrize("source", SOURCES)
async def test_a_secret_in_an_exception_reaches_no_store_log_or_model(tmp_path, caplog, source):
    caplog.set_level(logging.DEBUG)
    work, reply = SOURCES[source]
    model = ScriptedModel([reply, "Done"])
    async with Delta(make_clerk(work), model, tmp_path / "delta.db", resources=SECRET) as delta:
        state = await delta.inspect((await delta.send("A plain goal")).task_id)
        stored = b"".join(path.read_bytes() for path in tmp_path.glob("*.db-wal"))
    stored += (tmp_path / "delta.db").read_bytes()
    assert b"A plain goal" in stored
    assert SECRET not in f"{stored}{caplog.text}{state}{model.requests}"


@sqlite_only
async def test_the_model_sees_an_action_errors_text_and_only_the_type_of_any_other(engine, caplog):
    model, errors = make_per_task_model([call("chained"), call("work")], "Done"), []
    agents = make_clerk(chained, SOURCES["an action"][0])
    async with engine(agents, model, on_error=errors.append) as delta:
        await delta.send("Go")
    first_lines = [result.splitlines()[0] for result in get_last_results(model)]
    assert first_lines == ["Error: the bank is down", "Error: ConnectionError"]
    assert "action work raised ConnectionError" in caplog.text
    assert SECRET in str(errors[0])


@sqlite_only
async def test_deps_and_resources_reach_the_action_and_not_the_model(engine):
    seen, pool = [], object()

    @action
    def work(ctx: Context) -> None:
        seen.append((ctx.deps, ctx.resources))

    model = make_per_task_model(call("work"), "Done")
    async with engine(make_clerk(work), model, resources=pool) as delta:
        await delta.send("Go", deps={"customer": "c-4711"})
    assert seen == [({"customer": "c-4711"}, pool)]
    assert "c-4711" not in repr(model.requests)


async def test_a_wait_for_the_stores_lock_does_not_stall_the_event_loop(tmp_path):
    path = tmp_path / "delta.db"
    async with Delta(make_clerk(), make_per_task_model("Done"), path) as delta:
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            sending = asyncio.create_task(delta.send("Go"))
            # Only this loop can free the lock, so a blocking wait would end in a StoreError.
            await asyncio.sleep(0.1)
            assert (await delta.tasks(), sending.done()) == ([], False)
        assert (await sending).output == "Done"


async def test_a_scripted_engine_does_not_take_real_work_from_the_default_store(store, monkeypatch):
    monkeypatch.setenv("DELTA_STORE", store)
    async with Delta([Agent("clerk")], "openai:gpt-6-luna", work=False) as real:
        sent = await real.submit("A customer's goal")
        with pytest.raises(ConfigurationError, match="scripted model"):
            await Delta([Agent("clerk")], ScriptedModel(["Fake"])).open()
        assert (await real.abort(sent)).status == "aborted"
    async with Delta([Agent("clerk")], ScriptedModel(["Fake"])) as scripted:
        assert (await scripted.send("A test")).output == "Fake"
