"""Dynamic instructions: what the model gets, what is stored, and what stays cached."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
from pydantic import BaseModel

from delta_agents import Agent, Budget, ConfigurationError, Delta, SyncDelta, TaskContext, action
from delta_agents.testing import ScriptedModel, call

LARGE = Budget(tokens=500_000)


class Customer(BaseModel):
    name: str


@action(approval=True)
def refund() -> str:
    return "refunded"


def test_static_text_precedes_the_text_of_sync_and_async_functions():
    async def greet(ctx: TaskContext[Customer]):
        return f"Serve {ctx.deps.name} of {ctx.resources}."

    parts = [greet, "Be brief.", lambda ctx: None, lambda ctx: f"Key {ctx.key}."]
    model = ScriptedModel(["Hi"])
    with SyncDelta([Agent("a", parts)], model, ":memory:", resources="Acme") as delta:
        delta.send("Hi", key="k1", deps={"name": "Ada"}).raise_for_status()
    assert model.requests[0].instructions == "Be brief.\n\nServe Ada of Acme.\n\nKey k1."


async def test_another_engine_continues_with_the_journaled_text(engine):
    versions = iter(["first", "second"])
    agent = Agent("a", lambda ctx: next(versions), actions=[refund])
    model = ScriptedModel([call("refund"), "Done"])
    async with engine([agent], model) as delta:
        blocked = await delta.send("Refund")
    async with engine([agent], model) as delta:
        await delta.approve(blocked.pending_approvals[0].id)
        assert (await delta.wait(blocked)).output == "Done"
    assert [request.instructions for request in model.requests] == ["first", "first"]
    assert next(versions) == "second"


async def test_failure_is_reported_without_its_message_and_retry_evaluates_again(engine):
    values, errors = iter([KeyError("sk-secret"), 7, "Fine"]), []

    def build_text(ctx):
        if isinstance(value := next(values), Exception):
            raise value
        return value

    model = ScriptedModel(["Hi"])
    async with engine([Agent("a", build_text)], model, on_error=errors.append) as delta:
        raised = await delta.send("Hi")
        assert raised.code == "setup_failed"
        assert "KeyError" in raised.reason and "sk-secret" not in raised.reason
        mistyped = await delta.wait(await delta.retry(raised))
        assert "not text" in mistyped.reason
        assert (await delta.wait(await delta.retry(mistyped))).output == "Hi"
    assert model.request_count == 1 and isinstance(errors[0], KeyError)


async def test_function_that_hangs_is_cancelled_at_the_deadline():
    async def hang(ctx):
        await asyncio.Event().wait()

    async with Delta([Agent("a", hang)], ScriptedModel([]), ":memory:") as delta:
        assert (await delta.send("Hi", budget=Budget(duration_ms=50))).code == "budget_exhausted"


def test_function_without_ctx_raises_at_definition():
    with pytest.raises(ConfigurationError, match="ctx"):
        Agent("a", lambda: "text")


async def test_changed_text_replaces_the_system_prompt_while_history_is_short():
    model = ScriptedModel(["One", "Two"])
    async with Delta([Agent("a", lambda ctx: ctx.deps, history=True)], model, ":memory:") as delta:
        for text in ("Tier 1.", "Tier 2."):
            await delta.send("Hi", key="k", deps=text)
    assert [request.instructions for request in model.requests] == ["Tier 1.", "Tier 2."]


async def test_changed_text_only_appends_to_a_long_conversation_across_restarts(engine):
    agent = Agent("a", ["Be brief.", lambda ctx: ctx.deps], history=True, budget=LARGE)
    model = ScriptedModel(lambda request: "OK")
    texts = ["Tier 1.", "Tier 2.", "Tier 1.", "Tier 1."]
    for text in texts:
        async with engine([agent], model) as delta:
            await delta.send("lorem ipsum " * 800, key="k", deps=text)
            history = await delta.get_history(key="k")
    assert {request.instructions for request in model.requests} == {"Be brief.\n\nTier 1."}
    for earlier, later in zip(model.requests, model.requests[1:], strict=False):
        assert later.messages[: len(earlier.messages)] == list(earlier.messages)
    assert model.requests[1].messages[-1].text.endswith("replaced by:\nTier 2.")
    assert model.requests[2].messages[-1].text.endswith("replaced by:\nTier 1.")
    assert len(history) == 2 * len(texts)


@pytest.mark.parametrize(("instructions", "row_count"), [("Text", 1), (lambda ctx: ctx.key, 0)])
async def test_usage_is_shared_across_keys_only_for_static_text(tmp_path, instructions, row_count):
    path = tmp_path / "delta.db"
    async with Delta([Agent("a", instructions)], ScriptedModel(["Hi"]), str(path)) as delta:
        (await delta.send("Hi", key="k")).raise_for_status()
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("SELECT count(*) FROM prefix_usage").fetchone() == (row_count,)
