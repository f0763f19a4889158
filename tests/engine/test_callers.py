"""One caller's missing key, context variables and blocking actions do not affect another caller."""

import asyncio
import time
from contextvars import Context, ContextVar

import pytest
from support.single_agent import Latch, get_last_results, make_clerk, make_per_task_model

from delta_agents import Agent, Budget, InvalidArgumentError, SyncDelta, action
from delta_agents.testing import ScriptedModel, call

TENANT = ContextVar("tenant", default="unset")


@pytest.mark.parametrize(
    "agents",
    [
        [Agent("desk", memory=True)],
        [Agent("desk", history=3)],
        [Agent("desk", team="a"), Agent("router"), Agent("notes", team="b", memory=True)],
    ],
    ids=["memory", "history", "delegate_memory"],
)
async def test_send_rejects_explicit_none_key_when_state_is_per_key(engine, agents):
    async with engine(agents, make_per_task_model("Done")) as delta:
        with pytest.raises(InvalidArgumentError, match="omit key"):
            await delta.send("Hello", agent="desk", key=None)
        assert not await delta.tasks()
        assert (await delta.send("Hello", agent="desk")).output == "Done"


async def test_send_accepts_none_key_when_agent_has_no_memory_or_history(engine):
    async with engine(make_clerk(), make_per_task_model("Done")) as delta:
        assert (await delta.send("Hello", key=None)).output == "Done"


def test_actions_and_predicates_see_default_context_variables(store):
    seen = []

    @action(approval=lambda _: bool(seen.append(TENANT.get())))
    def read_in_thread() -> None:
        seen.append(TENANT.get())

    @action
    async def read_on_loop() -> None:
        seen.append(TENANT.get())
        TENANT.set("action")

    def handle_request(tenant):
        TENANT.set(tenant)
        delta.send("Go", key=tenant)

    model = make_per_task_model([call("read_in_thread"), call("read_on_loop")], "Done")
    delta = SyncDelta(make_clerk(read_in_thread, read_on_loop), model, store)
    try:
        for tenant in ("first", "second"):
            Context().run(handle_request, tenant)
    finally:
        delta.close()
    assert seen == ["unset"] * 6


async def test_blocking_action_is_logged_and_charged_only_to_its_own_task(engine, caplog):
    latch, stall_ms = Latch(), 1500

    @action
    async def block_loop() -> None:
        time.sleep(stall_ms / 1000)  # noqa: ASYNC251
        await asyncio.sleep(0.01)  # Lets the timers that are due fire.
        latch.opened.set()

    def respond(request):
        return "Done" if request.messages[-1].role == "tool" else call(request.messages[0].text)

    agents = make_clerk(block_loop, latch.make_action(timeout_ms=stall_ms))
    async with engine(agents, ScriptedModel(respond)) as delta:
        other = await delta.submit("slow", key="other", budget=Budget(duration_ms=stall_ms))
        await latch.reached.wait()
        blocker = await delta.send("block_loop", key="blocker")
        assert (await delta.wait(other)).output == "Done"
        assert (await delta.estimate("slow", key="other")).learned.duration_ms < stall_ms
        assert (await delta.estimate(block_loop, key="blocker")).learned.duration_ms >= stall_ms
    assert blocker.spent.duration_ms >= stall_ms
    assert "action block_loop blocked the event loop" in caplog.text


async def test_timeout_still_expires_after_a_stall(engine):
    @action(timeout_ms=50, idempotent=True)
    async def block_then_hang() -> None:
        time.sleep(0.06)  # noqa: ASYNC251
        await asyncio.Event().wait()

    model = make_per_task_model(call("block_then_hang"), "Done")
    async with engine(make_clerk(block_then_hang), model) as delta:
        await delta.send("Go")
    assert "timed out" in get_last_results(model)[0]
