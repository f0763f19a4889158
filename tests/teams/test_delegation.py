"""The supervision tree: slots, depth, scope, cycles, approvals and the cascade."""

import asyncio

import pytest
from support.running import wait_until
from support.team import (
    LARGE_BUDGET,
    Gate,
    SteppedClock,
    echo_results,
    get_agent_requests,
    get_goal,
    get_roster_entry,
    get_tool_names,
    iter_task_states,
    make_delegate_call,
    make_pay_action,
    make_team,
    make_team_model,
    wait_for_queue_length,
)

from delta_agents import Agent, InvalidArgumentError, action, tool
from delta_agents.models import ModelError
from delta_agents.testing import call

BROKEN = ModelError("no", fault="permanent", billed=False)
PAY = call("pay", amount=5)


def create_chain(**leaf):
    """Replies in which a delegates to b, and b to c."""
    return {
        "a": [make_delegate_call("b"), echo_results],
        "b": [make_delegate_call("c"), echo_results],
        **leaf,
    }


@tool
async def lookup() -> str:
    return "found"


async def test_two_subtasks_run_and_the_rest_wait_in_order_without_being_tasks(engine):
    gate = Gate()
    model = make_team_model(
        a=[[make_delegate_call(n, n) for n in "bcde"], echo_results], **{n: [gate] for n in "bcde"}
    )
    async with engine(make_team(*"abcde"), model) as delta:
        root = await delta.submit("go", agent="a", budget=LARGE_BUDGET)
        await gate.wait_for_arrivals(2)
        assert sorted(task.agent for task in await delta.tasks()) == list("abc")
        gate.open_gate("c")
        await gate.wait_for_arrivals(3)
        assert sorted(task.agent for task in await delta.tasks(status="running")) == list("abd")
        assert len(get_agent_requests(model, "a")) == 1, "a waiting parent makes no model calls"
        gate.open_gate()
        assert (await delta.wait(root)).output == "b | c | d | e"


async def test_several_goals_for_one_teammate_run_one_at_a_time_in_order(engine):
    model = make_team_model(
        a=[[make_delegate_call("b", n) for n in "12345"], echo_results], b=[get_goal]
    )
    async with engine(make_team("a", "b"), model) as delta:
        result = await delta.send("go", agent="a", budget=LARGE_BUDGET)
    assert result.output == "1 | 2 | 3 | 4 | 5"
    assert [get_goal(request) for request in get_agent_requests(model, "b")] == list("12345")


async def test_a_task_at_the_depth_limit_cannot_delegate(engine):
    model = make_team_model(**create_chain(c=[make_delegate_call("d"), echo_results]))
    async with engine(make_team(*"abcd"), model, max_depth=2) as delta:
        assert "depth limit (2)" in (await delta.send("go", agent="a", budget=LARGE_BUDGET)).output
        assert await delta.tasks(agent="d") == []
    assert "delegate" not in get_tool_names(get_agent_requests(model, "c")[0])


@pytest.mark.parametrize("target", ["nobody", "a", "outsider"])
async def test_a_delegation_to_no_teammate_is_refused_with_the_valid_names(engine, target):
    agents = [*make_team("a", "b", team="x"), Agent("outsider", team="y")]
    async with engine(
        agents, make_team_model(a=[make_delegate_call(target), echo_results])
    ) as delta:
        assert "Valid names: b." in (await delta.send("go", agent="a")).output
        assert len(await delta.tasks()) == 1


async def test_delegating_back_to_a_waiting_parent_is_refused_and_both_finish(engine):
    model = make_team_model(
        a=[make_delegate_call("b"), echo_results], b=[make_delegate_call("a"), echo_results]
    )
    async with engine(make_team("a", "b"), model) as delta:
        assert "cycle" in (await delta.send("go", agent="a")).output
        assert [task.status for task in await delta.tasks()] == ["completed"] * 2


@pytest.mark.parametrize("names", ["ab", "abc"])
async def test_of_the_delegations_that_would_form_a_ring_across_trees_one_is_refused(engine, names):
    following = dict(zip(names, names[1:] + names[0], strict=True))
    gate = Gate(
        lambda r: make_delegate_call(following[r.agent]) if get_goal(r) == "go" else "helped"
    )
    model = make_team_model(**{name: [gate, echo_results] for name in names})
    async with engine(make_team(*names), model) as one, engine(make_team(*names), model) as two:
        roots = [await (one, two)[n % 2].submit("go", agent=a) for n, a in enumerate(names)]
        await gate.wait_for_arrivals(len(names))
        gate.open_gate()
        outputs = [(await one.wait(root)).output for root in roots]
    assert sum("cycle" in output for output in outputs) == 1
    assert outputs.count("helped") == len(names) - 1


async def test_a_delegation_that_awaits_a_slot_counts_toward_a_cycle(engine):
    gate = Gate()
    model = make_team_model(
        a=[[make_delegate_call(name) for name in "bcd"], echo_results],
        b=[gate],
        c=[gate],
        d=[lambda r: make_delegate_call("a") if get_goal(r) == "go" else "helped", echo_results],
    )
    async with engine(make_team(*"abcd"), model) as delta:
        root = await delta.submit("go", agent="a", budget=LARGE_BUDGET)
        await gate.wait_for_arrivals(2)
        assert "cycle" in (await delta.send("go", agent="d")).output
        gate.open_gate()
        assert (await delta.wait(root)).output.endswith("helped")


async def test_a_grandchild_cannot_use_what_the_root_did_not_allow(engine):
    pay, paid = make_pay_action()
    agents = [*make_team("a", "b"), Agent("c", actions=[pay], tools=[lookup])]
    model = make_team_model(**create_chain(c=[[call("lookup"), PAY], echo_results]))
    async with engine(agents, model) as delta:
        result = await delta.send("go", agent="a", allow=["lookup"], budget=LARGE_BUDGET)
        *_, leaf = iter_task_states(await delta.inspect(result.task_id))
    assert [each.verdict for each in leaf.executions] == ["allowed", "scope"]
    assert "pay" not in get_tool_names(get_agent_requests(model, "c")[0])
    assert paid == []


async def test_a_child_cannot_hand_on_what_its_parent_withheld(engine):
    pay, paid = make_pay_action()
    agents = [*make_team("a", "b"), Agent("c", actions=[pay], tools=[lookup])]
    model = make_team_model(
        a=[make_delegate_call("b", allow=["lookup"]), echo_results],
        b=[[make_delegate_call("c", allow=["pay"]), make_delegate_call("c")], echo_results],
        c=[PAY, echo_results],
    )
    async with engine(agents, model) as delta:
        result = await delta.send("go", agent="a", budget=LARGE_BUDGET)
        _, child, leaf = iter_task_states(await delta.inspect(result.task_id))
    assert child.executions[0].status == "refused"
    assert (child.scope, leaf.scope, paid) == (("c.lookup",), ("c.lookup",), [])


async def test_an_agent_can_pass_on_work_that_it_may_not_do_itself(engine):
    pay, paid = make_pay_action()
    model = make_team_model(
        a=[call("pay", amount=1), make_delegate_call("b"), echo_results], b=[PAY, echo_results]
    )
    async with engine([Agent("a"), Agent("b", actions=[pay])], model) as delta:
        await delta.send("go", agent="a")
    assert paid == [5]


async def test_a_go_between_brings_no_other_teams_actions_into_scope(engine):
    pay, paid = make_pay_action()
    agents = [Agent("a", team="x"), Agent("b"), Agent("c", team="y", actions=[pay])]
    async with engine(agents, make_team_model(**create_chain(c=[PAY, echo_results]))) as delta:
        await delta.send("go", agent="a", budget=LARGE_BUDGET)
        assert paid == []
        await delta.send("go", agent="a", budget=LARGE_BUDGET, allow=["c.pay"])
        assert paid == [5]


async def test_a_bare_name_in_allow_must_be_known_and_unambiguous(engine):
    async with engine(make_team("a", "b", tools=[lookup]), make_team_model()) as delta:
        with pytest.raises(InvalidArgumentError, match=r"'a.lookup' or 'b.lookup'"):
            await delta.send("go", agent="a", allow=["lookup"])
        with pytest.raises(InvalidArgumentError, match="did you mean"):
            await delta.send("go", agent="a", allow=["a.lokup"])


async def test_a_grandchilds_approval_blocks_the_root_and_repeats_no_sibling(engine):
    pay, paid = make_pay_action(approval=True)
    agents = [*make_team("a", "b", "sibling"), Agent("c", actions=[pay])]
    replies = create_chain(c=[PAY, echo_results], sibling=["done"])
    model = make_team_model(
        **replies | {"a": [make_delegate_call("sibling"), make_delegate_call("b"), echo_results]}
    )
    async with engine(agents, model) as delta:
        blocked = await delta.send("go", agent="a", budget=LARGE_BUDGET)
    [approval] = blocked.pending_approvals
    assert (blocked.status, approval.agent, approval.root_id) == ("blocked", "c", blocked.task_id)
    async with engine(agents, model) as delta:
        await delta.approve(approval.id)
        assert (await delta.wait(blocked)).output == "done | paid 5"
    assert (paid, len(get_agent_requests(model, "sibling"))) == ([5], 1)


async def test_a_descendants_unknown_outcome_shows_on_the_root(engine):
    @action(timeout_ms=10)
    async def wire() -> str:
        await asyncio.Event().wait()

    agents = [*make_team("a", "b"), Agent("c", actions=[wire])]
    async with engine(
        agents, make_team_model(**create_chain(c=[call("wire"), echo_results]))
    ) as delta:
        blocked = await delta.send("go", agent="a", budget=LARGE_BUDGET)
        assert (blocked.status, blocked.code) == ("blocked", "outcome_unknown")
        await delta.resolve(blocked.unresolved[0].id, happened=True, result="wired")
        assert (await delta.wait(blocked)).output == "wired"


async def test_a_parent_behind_another_trees_paused_task_is_blocked_and_names_it(engine):
    gate = Gate()
    async with engine(
        make_team("a", "b"), make_team_model(a=[make_delegate_call("b"), echo_results], b=[gate])
    ) as delta:
        other = await delta.submit("other", agent="b")
        await delta.pause(other.task_id)
        waiting = await delta.send("go", agent="a")
        assert waiting.status == "blocked"
        assert other.task_id in waiting.reason
        gate.open_gate()
        await delta.resume(other.task_id)
        assert (await delta.wait(waiting)).output == "Help"


async def test_repeating_the_payment_of_a_failed_subtask_needs_approval(engine):
    pay, paid = make_pay_action()
    model = make_team_model(
        a=[make_delegate_call("b"), make_delegate_call("b"), echo_results], b=[PAY, BROKEN]
    )
    async with engine([Agent("a"), Agent("b", actions=[pay])], model) as delta:
        result = await delta.send("go", agent="a", budget=LARGE_BUDGET)
    assert (result.status, result.pending_approvals[0].action, paid) == ("blocked", "pay", [5])
    assert 'pay {"amount":5} (finished)' in echo_results(get_agent_requests(model, "a")[1])


async def test_a_rejection_in_one_subtask_guards_the_action_in_the_next(engine):
    pay, paid = make_pay_action(approval=lambda args: args["amount"] > 50)
    model = make_team_model(
        a=[make_delegate_call("b", "100"), make_delegate_call("b", "50"), echo_results],
        b=[lambda request: call("pay", amount=int(get_goal(request))), echo_results],
    )
    async with engine([Agent("a"), Agent("b", actions=[pay])], model) as delta:
        result = await delta.send("go", agent="a", budget=LARGE_BUDGET)
        await delta.reject(result.pending_approvals[0].id)
        [second] = (await delta.wait(result)).pending_approvals
    assert (second.arguments, paid) == ({"amount": 50}, [])


async def test_aborting_the_root_stops_a_grandchild_in_another_engine(engine):
    (pay, paid), started, cancelled = make_pay_action(), asyncio.Event(), asyncio.Event()

    async def think(_):
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    model = make_team_model(**create_chain(c=[think, PAY]))
    async with (
        engine([Agent("c", actions=[pay], team="x")], model),
        engine(make_team("a", "b", team="x"), model) as delta,
    ):
        root = await delta.submit("go", agent="a", budget=LARGE_BUDGET)
        await started.wait()
        await delta.abort(root)
        await cancelled.wait()
        tree = list(iter_task_states(await delta.inspect(root.task_id)))
    assert [(each.status, each.held.tokens) for each in tree] == [("aborted", 0)] * 3
    assert (paid, model.request_count) == ([], 3)


async def test_an_abort_withdraws_queued_and_waiting_delegations_and_spares_other_trees(engine):
    gate = Gate()
    model = make_team_model(
        a=[[make_delegate_call(name) for name in "bcd"], echo_results], b=[gate], c=[gate], d=[gate]
    )
    async with engine(make_team(*"abcd"), model) as delta:
        other = await delta.submit("other", agent="b")
        root = await delta.submit("go", agent="a", budget=LARGE_BUDGET)
        await gate.wait_for_arrivals(2)
        await delta.abort(root)
        assert (await delta.outbox("a"))[0].unsent_at
        gate.open_gate()
        assert (await delta.wait(other)).output == "other"
        assert {(each.status, each.queued) for each in await delta.roster()} == {("idle", 0)}
        assert (await delta.inspect(root.task_id)).held.tokens == 0
    assert sorted(gate.goals) == ["Help", "other"]


async def test_aborting_a_subtask_tells_its_parent_which_goes_on(engine):
    gate = Gate()
    async with engine(make_team(*"abc"), make_team_model(**create_chain(c=[gate]))) as delta:
        root = await delta.submit("go", agent="a", budget=LARGE_BUDGET)
        await gate.wait_for_arrivals()
        await delta.abort((await get_roster_entry(delta, "b")).task_id, reason="Wrong approach.")
        assert "Wrong approach." in (await delta.wait(root)).output
        assert (await delta.tasks(agent="c"))[0].status == "aborted"


async def test_unsending_a_delegated_goal_refunds_it_and_wakes_the_parent(engine):
    gate = Gate()
    async with engine(
        make_team("a", "b"), make_team_model(a=[make_delegate_call("b"), echo_results], b=[gate])
    ) as delta:
        await delta.submit("other", agent="b")
        root = await delta.submit("go", agent="a")
        await wait_for_queue_length(delta, "b", 1)
        assert (await delta.inspect(root.task_id)).held.tokens > 5000
        await delta.unsend((await delta.inbox("b"))[0].id)
        assert "unsent" in (await delta.wait(root)).output
        state = await delta.inspect(root.task_id)
        gate.open_gate()
    assert state.spent.tokens == sum(turn.cost.tokens for turn in state.turns)


async def test_pausing_the_root_stops_the_subtree_until_it_is_resumed(engine):
    (pay, paid), gate = make_pay_action(), Gate(PAY)
    agents = [*make_team("a", "b"), Agent("c", actions=[pay])]
    async with engine(agents, make_team_model(**create_chain(c=[gate, echo_results]))) as delta:
        root = await delta.submit("go", agent="a", budget=LARGE_BUDGET)
        await gate.wait_for_arrivals()
        await delta.pause(root.task_id)
        gate.open_gate()
        leaf = (await get_roster_entry(delta, "c")).task_id

        async def settled():
            return (await delta.inspect(leaf)).turns[0].cost

        await wait_until(settled)
        assert ({each.status for each in await delta.roster()}, paid) == ({"paused"}, [])
        await delta.resume(root.task_id)
        assert (await delta.wait(root)).output == "paid 5"


async def test_a_waiting_parent_needs_no_worker_slot_or_model_slot(engine):
    model = make_team_model(**create_chain(c=["deep"]), options={"max_concurrency": 1})
    async with engine(make_team(*"abc"), model, concurrency=1) as delta:
        assert (await delta.send("go", agent="a", budget=LARGE_BUDGET)).output == "deep"


async def test_a_retry_delegates_again_what_was_queued_or_waiting_for_a_slot(engine):
    gate, clock = Gate(), SteppedClock()
    model = make_team_model(
        a=[
            [
                make_delegate_call("b", "1"),
                make_delegate_call("b", "2"),
                make_delegate_call("b", "3"),
            ],
            echo_results,
        ],
        b=[gate],
    )
    async with engine(make_team("a", "b"), model, clock=clock) as delta:
        root = await delta.submit("go", agent="a", budget=LARGE_BUDGET)
        await gate.wait_for_arrivals()
        clock.advance_time(301_000)
        gate.open_gate()
        assert (await delta.wait(root)).status == "failed"
        assert (await delta.wait(await delta.retry(root.task_id))).output == "1 | 2 | 3"
    assert len(get_agent_requests(model, "a")) == 2
