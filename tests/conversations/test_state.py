"""Conversation state is typed, belongs to a key, and is committed with a call's result."""

import asyncio
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import pytest
from pydantic import BaseModel, SecretStr
from support.running import start_python_process, wait_until
from support.single_agent import sqlite_only

from delta_agents import (
    ActionError,
    Agent,
    ConfigurationError,
    Context,
    InvalidArgumentError,
    SyncDelta,
    action,
    tool,
)
from delta_agents.audit import check_store
from delta_agents.testing import ScriptedModel, call


class Cart(BaseModel, extra="forbid"):
    items: list[str] = []
    token: SecretStr | None = None


@dataclass
class Identity:
    is_verified: bool = False


def add(ctx: Context[Any, Cart], item: str) -> int:
    """Add an item."""
    ctx.state.items.append(item)
    if item == "sold out":
        raise ActionError("Sold out.")
    return len(ctx.state.items)


def create_shop(function=add, **options):
    return Agent("shop", actions=[function], state_type=Cart, **options)


async def test_changes_persist_per_key_unless_the_action_raises(engine, store):
    calls = [call("add", item=item) for item in ("tea", "sold out", "jam")]
    async with engine([create_shop()], ScriptedModel([calls, "Done."])) as delta:
        result = await delta.send("Shop", key="k")
        changes = [e.data async for e in delta.events(result) if e.kind == "state_changed"]
        assert [each["changes"] for each in changes] == [
            {"items": ["tea"]},
            {"items": ["tea", "jam"]},
        ]
    model = ScriptedModel(["Hi."])
    async with engine([create_shop(instructions=lambda ctx: str(ctx.state.items))], model) as delta:
        await delta.send("Hi", key="k")
        assert model.requests[0].instructions == "['tea', 'jam']"
        assert await delta.get_state(key="other") == Cart()
        await delta.prune(timedelta(days=1))
        assert await delta.get_state(key="k") == Cart(items=["tea", "jam"])
        assert await check_store(store) == []
        await delta.prune(timedelta(0))
        assert await delta.get_state(key="k") == Cart()


@sqlite_only
def test_agents_with_different_types_keep_each_others_fields(store):
    def verify(ctx: Context) -> None:
        """Verify the customer."""
        ctx.state = Identity(True)

    shop = create_shop()
    desk = Agent("desk", actions=[verify], state_type=Identity, handoffs=[shop])
    script = [[call("verify"), call("hand_off", agent="shop")], call("add", item="tea"), "Done."]
    with SyncDelta([desk, shop], ScriptedModel(script), store) as delta:
        delta.set_state(shop, {"items": ["jam"]}, key="k")
        delta.send("Shop", agent=desk, key="k")
        assert delta.get_state(desk, key="k") == Identity(True)
        assert delta.get_state("shop", key="k").items == ["jam", "tea"]
        delta.clear_state(key="k")
        assert delta.get_state(desk, key="k") == Identity()


@sqlite_only
@pytest.mark.parametrize(
    ("decorator", "field", "value", "expected"),
    [
        (action, "items", [1], "Cart.items.0"),
        (action, "items", ["x" * 1_000_001], "bytes"),
        (action, "token", SecretStr("s3cret"), "secret"),
        (tool, "items", ["tea"], "only reads"),
    ],
    ids=["type", "size", "secret", "tool"],
)
async def test_invalid_change_fails_the_task(engine, decorator, field, value, expected):
    def write(ctx: Context) -> None:
        """Write."""
        setattr(ctx.state, field, value)

    async with engine([create_shop(decorator(write))], ScriptedModel([call("write")])) as delta:
        result = await delta.send("Go", key="k")
        assert result.code == "state_invalid"
        assert expected in result.reason
        assert await delta.get_state(key="k") == Cart()


async def test_concurrent_change_of_a_field_is_not_overwritten(engine):
    async def race(ctx: Context) -> None:
        """Add an item."""
        await delta.set_state("shop", Cart(items=["jam"]), key="k")
        ctx.state.items.append("tea")

    async with engine([create_shop(race)], ScriptedModel([call("race")])) as delta:
        assert (await delta.send("Go", key="k")).code == "state_conflict"
        assert (await delta.get_state(key="k")).items == ["jam"]


@sqlite_only
async def test_late_result_commits_its_changes(engine, store):
    release = asyncio.Event()
    loop = asyncio.get_running_loop()

    @action(timeout_ms=50)
    def add_slowly(ctx: Context) -> None:
        """Add an item."""
        asyncio.run_coroutine_threadsafe(release.wait(), loop).result()
        ctx.state.items.append("tea")

    model = ScriptedModel([call("add_slowly"), "Done."])
    async with engine([create_shop(add_slowly)], model) as delta:
        blocked = await delta.send("Go", key="k")
        release.set()
        await delta.wait(blocked, until_ended=True)
        assert (await delta.get_state(key="k")).items == ["tea"]
    assert await check_store(store) == []


@sqlite_only
async def test_action_does_not_start_on_state_that_a_deploy_made_invalid(engine):
    class Counts(BaseModel):
        items: int = 0

    async with engine([Agent("shop", state_type=Counts)]) as delta:
        await delta.set_state("shop", Counts(items=3), key="k")
    async with engine([create_shop()], ScriptedModel([call("add", item="tea"), "Done."])) as delta:
        failed = await delta.send("Go", key="k")
        assert (failed.code, failed.effects) == ("state_invalid", ())
        await delta.set_state("shop", {}, key="k")
        assert (await delta.wait(await delta.retry(failed))).output == "Done."


async def test_call_that_is_killed_changes_the_state_once(engine, store):
    source = """
        import os, sys
        from pydantic import BaseModel
        from delta_agents import Agent, Context, SyncDelta, action
        from delta_agents.testing import ScriptedModel, call
        class Cart(BaseModel):
            items: list[str] = []
        @action(idempotent=True)
        def add(ctx: Context, item: str) -> None:
            ctx.state.items.append(item)
            if item == "jam":
                os.kill(os.getpid(), 9)
        model = ScriptedModel([[call("add", item="tea"), call("add", item="jam")]])
        with SyncDelta([Agent("shop", actions=[add], state_type=Cart)], model, sys.argv[1]) as d:
            d.send("Shop", key="k")
    """
    with start_python_process(source, store) as child:
        assert await asyncio.to_thread(child.wait) == -9
    shop = create_shop(action(add, idempotent=True))
    async with engine([shop], ScriptedModel(["Done."])) as delta:
        await wait_until(lambda: delta.tasks(status="completed"))
        assert (await delta.get_state(key="k")).items == ["tea", "jam"]
    assert await check_store(store) == []


@sqlite_only
async def test_bad_input_raises_and_check_finds_damage(engine, store):
    class Required(BaseModel):
        name: str

    for state_type in (Required, dict, Cart()):
        with pytest.raises(ConfigurationError, match="state_type"):
            Agent("shop", state_type=state_type)
    async with engine([create_shop()], ScriptedModel([call("add", item="tea"), "Done."])) as delta:
        for value in ({"item": []}, {"items": 3}, None, Identity(True)):
            with pytest.raises(InvalidArgumentError):
                await delta.set_state("shop", value, key="k")
        with pytest.raises(InvalidArgumentError, match="key is None"):
            await delta.send("Go", key=None)
        await delta.send("Go", key="k")
    with closing(sqlite3.connect(store, autocommit=True)) as connection:
        connection.execute("UPDATE conversation_states SET fields = '[]'")
        connection.execute("UPDATE journal SET kind = 'released' WHERE kind = 'call_finished'")
    assert [problem.check for problem in await check_store(store)].count("state") == 2


def test_agent_without_state_type_rejects_action_that_declares_state():
    def count_items(ctx: Context[None, Cart]) -> int:
        return len(ctx.state.items)

    def read_key(ctx: Context[None]) -> str:
        return ctx.key

    for option in ("actions", "tools"):
        with pytest.raises(ConfigurationError, match=r"'count_items'.*pass state_type=Cart"):
            Agent("shop", **{option: [count_items]})
    assert Agent("shop", actions=[read_key]).state is None
