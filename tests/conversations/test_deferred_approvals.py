"""A call with `defer_approval` awaits approval in its own task, while the conversation goes on."""

import asyncio
import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest
from support.conversations import join_texts
from support.running import start_python_process
from support.single_agent import make_usd, sqlite_only

from delta_agents import (
    Account,
    Agent,
    Budget,
    ConflictError,
    Context,
    Cost,
    Hooks,
    Price,
    SyncDelta,
    action,
    limits,
)
from delta_agents.audit import check_store
from delta_agents.testing import ScriptedModel, call

REFUND = call("refund", order="A1")
FREE = Price(input=0, output=0)


def look_up(order: str) -> str:
    """Look an order up."""
    return "Found."


def create_desk(refunds, agent_options=None, **options):
    @action(approval=True, defer_approval=True, **options)
    def refund(ctx: Context, order: str) -> str:
        """Refund an order."""
        refunds.append((order, ctx.deps))
        return f"Refunded {order}."

    options = {"history": True, **(agent_options or {})}
    return [Agent("desk", actions=[refund], tools=[look_up], **options)]


async def test_turns_continue_and_the_next_one_learns_the_outcome(engine, store):
    refunds = []
    model = ScriptedModel([REFUND, "Asked.", REFUND, "Still waiting.", "Done.", "Bye."])
    async with engine(create_desk(refunds), model) as delta:
        first = await delta.send("Refund A1", key="k", deps={"id": 7})
        assert (first.output, refunds) == ("Asked.", [])
        assert (await delta.inspect(first)).executions[0].status == "deferred"
        second = await delta.send("Well?", key="k")
        assert (second.output, second.pending_approvals) == ("Still waiting.", ())
        assert await check_store(store) == []
    async with engine(create_desk(refunds), model) as delta:
        approval = await delta.approve(first.pending_approvals[0].id)
        assert (await delta.wait(approval.task_id)).output == "Refunded A1."
        await delta.send("And now?", key="k")
        assert "Refunded A1." in model.requests[-1].messages[-1].text
        await delta.send("Thanks", key="k")
        history = await delta.get_history(key="k")
        assert [message.role for message in history].count("user") == 4
        assert await check_store(store) == []
        assert (await delta.prune(timedelta(0))).trees == 5
    assert join_texts(model.requests[-1]).count("Refunded A1.") == 1
    assert refunds == [("A1", {"id": 7})]


@pytest.mark.parametrize("decision", ["approve", "reject", "abort"])
async def test_budget_is_held_until_the_decision(engine, store, decision):
    refunds, budget = [], Budget(money=make_usd(5))
    desk = create_desk(refunds, estimated_cost=Cost(money=make_usd(3)))
    model = ScriptedModel([REFUND, call("refund", order="A2"), "Noted."], price=FREE)
    async with engine(desk, model, accounts=[Account("shop", Budget(money=make_usd(9)))]) as delta:
        turn = await delta.send("Refund both", key="k", budget=budget, account="shop")
        assert turn.code == "budget_exhausted"
        assert (await delta.get_account("shop")).held.money == make_usd(3)
        assert await check_store(store) == []
        (approval,) = turn.pending_approvals
        await getattr(delta, decision)(approval.task_id if decision == "abort" else approval.id)
        result = await delta.wait(approval.task_id)
        account = await delta.get_account("shop")
        await delta.send("Well?", key="k")
    is_approved = decision == "approve"
    assert result.code == {"approve": None, "reject": "call_rejected", "abort": "aborted"}[decision]
    assert (account.held.money, account.spent.money) == (make_usd(0), make_usd(3 * is_approved))
    assert len(refunds) == is_approved
    assert ("did not run" in model.requests[-1].messages[-1].text) is not is_approved
    assert await check_store(store) == []


@sqlite_only
@pytest.mark.parametrize(("order", "code"), [("A1", None), ("A2", "call_failed")])
def test_edited_arguments_must_meet_the_prerequisites_of_the_turn(store, order, code):
    refunds, hooks = [], Hooks(before_call=lambda ctx, request: None)
    desk = create_desk(
        refunds, {"hooks": [hooks], "instructions": lambda ctx: "Hi"}, requires=[look_up]
    )
    with SyncDelta(
        desk, ScriptedModel([call("look_up", order="A1"), REFUND, "Ok"]), store
    ) as delta:
        (approval,) = delta.send("Refund", key="k").pending_approvals
        delta.approve(approval.id, arguments={"order": order})
        assert delta.wait(approval.task_id).code == code
        with pytest.raises(ConflictError):
            delta.retry(approval.task_id)
    assert len(refunds) == (code is None)
    assert asyncio.run(check_store(store)) == []


@sqlite_only
async def test_call_blocks_its_task_without_a_conversation(engine):
    async with engine(create_desk([], {"history": False}), ScriptedModel([REFUND])) as delta:
        assert (await delta.send("Refund", key="k")).code == "approval_needed"


@sqlite_only
async def test_calls_past_the_limit_are_refused(engine):
    calls = [call("refund", order=str(n)) for n in range(limits.DEFERRED_CALLS + 1)]
    async with engine(create_desk([]), ScriptedModel([calls, "Asked."])) as delta:
        turn = await delta.send("Refund all", key="k")
        assert len(turn.pending_approvals) == limits.DEFERRED_CALLS
        assert "limit" in (await delta.inspect(turn)).executions[-1].result
        assert (await delta.roster(key="k"))[0].task_id is None


@sqlite_only
async def test_outcome_reaches_the_agent_that_has_the_conversation_now(engine, store):
    team = [Agent("front", handoffs=["desk"]), *create_desk([], {"history": False})]
    script = [call("hand_off", agent="desk"), REFUND, call("hand_off", agent="front"), "Ok", "Yes"]
    async with engine(team, model := ScriptedModel(script)) as delta:
        turn = await delta.send("Refund", agent="front", key="k")
        await delta.wait((await delta.approve(turn.pending_approvals[0].id)).task_id)
        await delta.send("Done?", agent="front", key="k")
    assert "Refunded A1." in model.requests[-1].messages[-1].text
    assert await check_store(store) == []
    with closing(sqlite3.connect(store, autocommit=True)) as connection:
        connection.execute("UPDATE journal SET kind = 'released' WHERE kind = 'approval_decided'")
    assert "approval" in [problem.check for problem in await check_store(store)]


async def test_call_that_is_killed_does_not_run_again(engine, store):
    source = """
        import os, sys
        from delta_agents import Agent, SyncDelta, action
        from delta_agents.testing import ScriptedModel, call
        @action(approval=True, defer_approval=True)
        def refund(order: str) -> None:
            os.kill(os.getpid(), 9)
        model = ScriptedModel([call("refund", order="A1"), "Asked."])
        with SyncDelta([Agent("desk", actions=[refund], history=True)], model, sys.argv[1]) as d:
            d.wait(d.approve(d.send("Refund", key="k").pending_approvals[0].id).task_id)
    """
    with start_python_process(source, store) as child:
        assert await asyncio.to_thread(child.wait) == -9
    refunds, model = [], ScriptedModel(["Not yet.", "Done."])
    async with engine(create_desk(refunds), model) as delta:
        (task,) = [task for task in await delta.tasks() if task.is_deferred_call]
        (unknown,) = (await delta.wait(task.id)).unresolved
        assert (await delta.send("Well?", key="k")).output == "Not yet."
        await delta.resolve(unknown.id, happened=True, result="Paid out.")
        await delta.wait(task.id)
        await delta.send("Now?", key="k")
    assert (join_texts(model.requests[-1]).count("Paid out."), refunds) == (1, [])
    assert await check_store(store) == []


async def test_an_identical_call_is_refused_after_the_reason_for_approval_has_ended(engine, store):
    orders = []

    @action(defer_approval=True)
    def refund(order: str) -> str:
        """Refund an order."""
        if order == "A0":
            raise ConnectionError
        orders.append(order)
        return "Refunded."

    model = ScriptedModel([call("refund", order="A0"), REFUND, "Asked.", REFUND, "Waiting."])
    async with engine([Agent("desk", actions=[refund], history=True)], model) as delta:
        first = await delta.send("Refund A0 and A1", key="k")
        await delta.resolve(first.unresolved[0].id, happened=False)
        await delta.send("Well?", key="k")
        assert "already awaits approval" in model.requests[-1].messages[-1].text
        approval = await delta.approve(first.pending_approvals[0].id)
        await delta.wait(approval.task_id)
        assert await check_store(store) == []
    assert orders == ["A1"]


async def test_a_duplicate_of_a_deferred_call_that_ran_is_marked_as_identical_in_a_retry(engine):
    refunds = []
    desk = create_desk(refunds, estimated_cost=Cost(money=make_usd(3)))
    model = ScriptedModel([[REFUND, REFUND], "It is refunded.", "Asked."], price=FREE)
    async with engine(desk, model) as delta:
        failed = await delta.send("Refund A1", key="k", budget=Budget(money=make_usd(5)))
        assert failed.code == "budget_exhausted"
        [first] = await delta.approvals()
        await delta.wait((await delta.approve(first.id)).task_id)
        await delta.send("Well?", key="k")
        await delta.wait(await delta.retry(failed))
        [second] = await delta.approvals()
    assert "already has an identical call" in second.why
