"""Methods that name a task also take its `Result`."""

import asyncio

import pytest
from support.single_agent import make_clerk
from support.team import Gate

from delta_agents import Budget, ConflictError, NotFoundError
from delta_agents.testing import ScriptedModel


async def list_events(delta, target, **options):
    return [event async for event in delta.events(target, **options)]


async def test_each_method_accepts_a_result(engine):
    gate = Gate()
    async with engine(make_clerk(), ScriptedModel(gate)) as delta:
        failed = await delta.send("Go", budget=Budget(tokens=1))
        retried = await delta.retry(failed, budget=Budget(tokens=5000))
        assert (await delta.pause(retried)).status == "paused"
        assert (await delta.resume(retried)).status == "running"
        gate.open_gate()
        assert (await list_events(delta, retried))[-1].kind == "completed"
        assert (await delta.inspect(retried)).status == "completed"


async def test_a_queued_result_names_its_own_task_and_not_the_task_ahead(engine):
    gate = Gate()
    async with engine(make_clerk(), ScriptedModel(gate)) as delta:
        ahead, queued = await delta.submit("First"), await delta.submit("Second")
        for method in (delta.inspect, delta.pause, delta.resume, delta.retry):
            with pytest.raises(ConflictError, match="has not started"):
                await method(queued)
        assert await list_events(delta, queued, follow=False) == []
        events = asyncio.create_task(list_events(delta, queued))
        gate.open_gate()
        task_id = (await delta.wait(queued)).task_id
        assert task_id != ahead.task_id
        assert {event.task_id for event in await events} == {task_id}
        assert (await delta.inspect(queued)).goal == "Second"
        with pytest.raises(NotFoundError):
            await delta.inspect("msg_missing")


async def test_events_leave_out_deps(engine):
    async with engine(make_clerk(), ScriptedModel(["Done"])) as delta:
        events = await list_events(delta, await delta.send("Go", deps={"id": "customer-7"}))
    assert events and "customer-7" not in repr(events)
