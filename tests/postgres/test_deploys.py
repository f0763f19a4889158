"""A task that outlives its code carries on, or blocks with a reason, on both stores."""

import pytest
from support.running import wait_until
from support.single_agent import Latch, make_clerk
from support.team import LARGE_BUDGET, echo_results, make_delegate_call, make_team_model

from delta_agents import Agent, action
from delta_agents.audit import check_store
from delta_agents.testing import call

MODEL = make_team_model(clerk=[call("ship", order="A1"), echo_results])


async def interrupted(engine, **options):
    """A task whose engine closed in the middle of its call of `ship`."""
    latch = Latch()

    @action(**options)
    async def ship(order: str) -> str:
        await latch.wait_until_open()

    async with engine(make_clerk(ship), MODEL, drain_ms=0) as delta:
        sent = await delta.submit("Ship it")
        await latch.reached.wait()
    return sent


async def approved(engine):
    """A task whose call of `ship` was approved while no worker was up."""

    @action(approval=True)
    async def ship(order: str) -> str:
        raise AssertionError

    async with engine(make_clerk(ship), MODEL) as delta:
        blocked = await delta.send("Ship it")
    async with engine() as delta:
        await delta.approve(blocked.pending_approvals[0].id)
    return blocked


@pytest.fixture(params=["interrupted", "approved"])
async def waiting(request, engine):
    if request.param == "approved":
        return await approved(engine)
    return await interrupted(engine, idempotent=True)


async def test_a_call_that_the_new_schema_refuses_goes_back_to_the_model(engine, store, waiting):
    shipped = []

    @action(idempotent=True)
    async def ship(order: int) -> None:
        shipped.append(order)

    async with engine(make_clerk(ship), MODEL) as delta:
        result = await delta.wait(waiting)
    assert (result.status, shipped) == ("completed", [])
    assert "order" in result.output and "integer" in result.output
    assert await check_store(store) == []


async def test_a_call_of_an_action_that_is_gone_blocks_until_the_code_is_back(
    engine, store, waiting
):
    async with engine(make_clerk(), MODEL) as delta:
        result = await delta.wait(waiting)
    assert (result.status, result.code) == ("blocked", "code_changed")
    assert "ship" in result.reason
    assert await check_store(store) == []


async def test_an_interrupted_call_runs_the_new_code_if_it_still_fits(engine):
    @action(idempotent=True)
    async def ship(order: str, carrier: str = "post") -> str:
        return f"{order} by {carrier}"

    sent = await interrupted(engine, idempotent=True)
    async with engine(make_clerk(ship), MODEL) as delta:
        assert (await delta.wait(sent)).output == "A1 by post"


@pytest.mark.parametrize(("before", "after"), [(True, False), (False, True)])
async def test_an_interrupted_call_is_repeated_only_if_both_releases_call_it_idempotent(
    engine, before, after
):
    shipped = []

    @action(idempotent=after)
    async def ship(order: str) -> None:
        shipped.append(order)

    sent = await interrupted(engine, idempotent=before)
    async with engine(make_clerk(ship), MODEL) as delta:
        result = await delta.wait(sent)
        assert (result.status, result.code) == ("blocked", "outcome_unknown")
        await delta.resolve(result.unresolved[0].id, happened=True)
        assert (await delta.wait(sent)).status == "completed"
    assert shipped == []


async def test_a_task_does_not_gain_an_action_that_a_deploy_adds(engine):
    ran = []

    @action
    async def ship(order: str) -> None:
        ran.append(order)

    async with engine(make_clerk(), MODEL, work=False) as delta:
        sent = await delta.submit("Ship it")
    async with engine(make_clerk(ship), MODEL) as delta:
        await delta.wait(sent)
        assert ran == []
        await delta.send("Ship it")
    assert ran == ["A1"]


async def test_a_tree_whose_agent_is_gone_blocks_until_the_agent_is_back(engine, store):
    latch, team = Latch(), [Agent("boss"), Agent("clerk")]
    boss = [make_delegate_call("clerk"), echo_results]
    async with engine(
        team, make_team_model(boss=boss, clerk=[lambda _: latch.wait_until_open()]), drain_ms=0
    ) as old:
        sent = await old.submit("Go", agent="boss", budget=LARGE_BUDGET)
        await latch.reached.wait()
    model = make_team_model(boss=boss, clerk=["Back again"])
    async with engine(team[:1], model) as new:
        blocked = await new.wait(sent)
        assert (blocked.status, blocked.code) == ("blocked", "no_worker")
        assert "'clerk'" in blocked.reason and "delta-agents worker" in blocked.reason

        async def completed():
            return (await new.inspect(sent.task_id)).output

        async with engine(team[1:], model):
            assert "Back again" in await wait_until(completed)
    assert await check_store(store) == []
