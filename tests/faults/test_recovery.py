"""Faults that the simulator found, each in its plainest form."""

import asyncio

import pytest
from support.running import start_python_process, wait_until

from delta_agents import Agent, Budget, Clock, Context, action
from delta_agents.testing import ScriptedModel, call

HANGING_TEAM = """
    import asyncio, sys
    from delta_agents import Agent, Context, Delta, action
    from delta_agents.testing import ScriptedModel, call

    @action(idempotent=True)
    async def consult(ctx: Context) -> str:
        print("consulting", flush=True)
        return (await ctx.delegate("Advise", agent="helper")).output

    async def think(request):
        if request.agent == "lead":
            return call("consult")
        print("advising", flush=True)
        await asyncio.sleep(1000)

    async def main():
        team = [Agent("lead", actions=[consult]), Agent("helper")]
        async with Delta(team, ScriptedModel(think), sys.argv[1]):
            await asyncio.sleep(1000)

    asyncio.run(main())
"""


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_a_suspect_that_waits_for_its_subtask_does_not_keep_it_from_running(engine, store):
    @action(idempotent=True)
    async def consult(ctx: Context) -> str:
        return (await ctx.delegate("Advise", agent="helper")).output

    team = [Agent("lead", actions=[consult]), Agent("helper")]
    model = ScriptedModel(lambda request: request.messages[-1].text)
    async with engine(team, model, work=False) as client:
        sent = await client.submit("Go", agent="lead", budget=Budget(tokens=100_000))
    for _ in range(2):
        with start_python_process(HANGING_TEAM, store) as worker:
            lines = {worker.stdout.readline(), worker.stdout.readline()}
            assert lines == {"consulting\n", "advising\n"}
    async with engine(team, model) as delta:
        assert (await delta.wait(sent, timeout_ms=20_000)).status == "completed"


class JumpingClock(Clock):
    offset_ms = 0

    def now(self):
        return super().now() + self.offset_ms


async def test_an_abort_after_a_jump_of_the_wall_clock_does_not_charge_the_jump(engine):
    model, clock = ScriptedModel(lambda _: asyncio.sleep(1000)), JumpingClock()
    async with engine([Agent("lead")], model, clock=clock) as delta:
        sent = await delta.submit("Go")
        await wait_until(lambda: model.request_count)
        clock.offset_ms = 3_600_000
        assert (await delta.inspect(sent.task_id)).spent.duration_ms < 300_000
        assert (await delta.abort(sent)).spent.duration_ms < 300_000


async def test_a_jump_of_the_wall_clock_between_two_subtasks_does_not_fail_their_parent(engine):
    clock, slow_started, release = JumpingClock(), asyncio.Event(), asyncio.Event()

    async def think(request):
        if request.agent == "lead" and len(request.messages) < 3:
            return [call("delegate", agent=name, goal="Help") for name in ("slow", "quick")]
        if request.agent == "slow":
            slow_started.set()
            await release.wait()
        return "Done"

    @action(approval=True)
    async def sign() -> str:
        release.set()
        return "Signed"

    quick = Agent("quick", actions=[sign], model=ScriptedModel([call("sign"), "Done"]))
    team = [Agent("lead"), Agent("slow"), quick]
    async with engine(team, ScriptedModel(think), clock=clock) as delta:
        sent = await delta.submit("Go", agent="lead", budget=Budget(tokens=100_000))
        [approval] = await wait_until(delta.approvals)
        await slow_started.wait()
        clock.offset_ms = 3_600_000
        await delta.approve(approval.id)
        result = await delta.wait(sent)
    assert (result.status, result.reason) == ("completed", None)
