"""One task per agent: goals for a busy agent wait as messages."""

import asyncio

import pytest
from support.team import (
    LARGE_BUDGET,
    Gate,
    echo_results,
    get_goal,
    get_prompt_text,
    get_roster_entry,
    make_delegate_call,
    make_pay_action,
    make_team,
    make_team_model,
    wait_for_queue_length,
)

from delta_agents import (
    Agent,
    AgentBusyError,
    Budget,
    ConflictError,
    InvalidArgumentError,
    LimitError,
    action,
)
from delta_agents.models import ModelError
from delta_agents.testing import call


@pytest.mark.parametrize("engines", [1, 2])
async def test_a_hundred_simultaneous_goals_make_one_task_and_run_in_order(engine, engines):
    gate = Gate()
    model = make_team_model(a=[gate])
    async with engine(make_team("a"), model) as one, engine(make_team("a"), model) as two:
        submitted = await asyncio.gather(
            *((one, two)[n % engines].submit(f"goal {n}") for n in range(100))
        )
        [first] = await one.tasks()
        assert sorted(each.status for each in submitted) == ["queued"] * 99 + ["running"]
        assert {each.task_id for each in submitted} == {first.id}
        order = [first.goal, *(message.payload for message in await one.inbox("a"))]
        gate.open_gate()
        done = await asyncio.gather(*map(two.wait, submitted))
    assert [each.output for each in done] == [f"goal {n}" for n in range(100)]
    assert gate.goals == order


async def test_a_second_goal_leaves_a_running_action_alone_and_gets_its_own_answer(engine):
    gate = Gate()

    @action
    async def work() -> str:
        await gate.wait_until_open()
        return "worked"

    model = make_team_model(a=[call("work"), get_prompt_text])
    async with engine([Agent("a", actions=[work])], model) as delta:
        first = await delta.submit("first")
        await gate.wait_for_arrivals()
        second = asyncio.create_task(delta.send("second"))
        await wait_for_queue_length(delta, "a", 1)
        gate.open_gate()
        first, second = await delta.wait(first), await second
    assert first.output.split() == ["first", "worked"]
    assert second.output.split() == ["second", "worked"]
    assert first.task_id != second.task_id


async def test_a_goal_from_an_agent_is_a_message_on_the_busy_agents_task(engine):
    gate = Gate()
    async with engine(
        make_team("a", "b"),
        make_team_model(a=[make_delegate_call("b", "later"), echo_results], b=[gate]),
    ) as delta:
        busy = await delta.submit("now", agent="b")
        parent = await delta.submit("go", agent="a")
        [goal] = await queued_goals(delta, "b")
        assert (goal.kind, goal.sender, goal.payload) == ("goal", "a", "later")
        assert (goal.task_id, goal.read_at) == (busy.task_id, None)
        assert len(await delta.tasks(agent="b")) == 1
        gate.open_gate()
        assert (await delta.wait(parent)).output == "later"
        assert (await delta.outbox("a"))[0].read_at


async def queued_goals(delta, agent):
    await wait_for_queue_length(delta, agent, 1)
    return await delta.inbox(agent)


@pytest.mark.parametrize("ending", ["failed", "aborted"])
async def test_queued_goals_run_however_the_task_ahead_ends(engine, ending):
    broken = ModelError("no", fault="permanent", billed=False)
    gate = Gate(lambda request: broken if get_goal(request) == "first" else get_goal(request))
    async with engine(make_team("a"), make_team_model(a=[gate])) as delta:
        sent = [await delta.submit(goal) for goal in ("first", "second", "third")]
        await gate.wait_for_arrivals()
        if ending == "aborted":
            await delta.abort(sent[0])
        gate.open_gate()
        done = [await delta.wait(each) for each in sent]
    assert done[0].status == ending
    assert [each.output for each in done] == [None, "second", "third"]


async def test_a_queued_goal_runs_on_its_own_budget_and_scope(engine):
    (pay, paid), gate = make_pay_action(), Gate(call("pay", amount=1))
    async with engine(
        [Agent("a", actions=[pay])], make_team_model(a=[gate, echo_results])
    ) as delta:
        await delta.submit("rich", budget=LARGE_BUDGET)
        poor = await delta.submit("poor", budget=Budget(tokens=3000), allow=[])
        gate.open_gate()
        state = await delta.inspect((await delta.wait(poor)).task_id)
    assert (state.budget.tokens, state.scope, paid) == (3000, (), [1])


async def test_an_unsent_goal_never_runs_and_its_caller_is_told(engine):
    gate = Gate()
    async with engine(make_team("a"), make_team_model(a=[gate])) as delta:
        _, second, third = [await delta.submit(goal) for goal in ("1", "2", "3")]
        waiting = asyncio.create_task(delta.wait(second))
        await delta.unsend(second.message_id)
        assert ((await waiting).status, (await waiting).code) == ("aborted", "unsent")
        gate.open_gate()
        await delta.wait(third)
    assert gate.goals == ["1", "3"]


async def test_a_goal_behind_a_blocked_task_is_blocked_and_names_it(engine):
    pay, _ = make_pay_action(approval=True)
    model = make_team_model(
        a=[lambda r: call("pay", amount=1) if get_goal(r) == "pay" else "hi", "paid"]
    )
    async with engine([Agent("a", actions=[pay])], model) as delta:
        first = await delta.send("pay")
        second = await delta.send("greet")
        assert second.status == "blocked"
        assert first.task_id in second.reason
        await delta.approve(first.pending_approvals[0].id)
        assert (await delta.wait(second)).output == "hi"


async def test_a_caller_may_ask_to_be_rejected_when_the_agent_is_busy(engine):
    async with engine(make_team("a"), make_team_model(a=[Gate()])) as delta:
        first = await delta.submit("first", if_busy="reject")
        with pytest.raises(AgentBusyError, match=first.task_id):
            await delta.submit("second", if_busy="reject")
        with pytest.raises(InvalidArgumentError, match="'queue', 'merge' or 'reject'"):
            await delta.submit("second", if_busy="wait")
        assert await delta.inbox("a") == []
        await delta.abort(first)


async def test_a_merged_goal_joins_the_next_turn_and_shares_the_answer(engine):
    (pay, _), gate = make_pay_action(), Gate(call("pay", amount=1))
    async with engine(
        [Agent("a", actions=[pay])], make_team_model(a=[gate, get_prompt_text])
    ) as delta:
        first = await delta.submit("book a room")
        await gate.wait_for_arrivals()
        second = await delta.submit("with a view", if_busy="merge")
        gate.open_gate()
        first, second = await delta.wait(first), await delta.wait(second)
        assert len(await delta.tasks()) == 1
    assert "with a view" in first.output
    assert (second.task_id, second.output) == (first.task_id, first.output)


async def test_a_goal_too_late_to_merge_becomes_the_next_task(engine):
    gate = Gate()
    async with engine(make_team("a"), make_team_model(a=[gate])) as delta:
        await delta.submit("first")
        await gate.wait_for_arrivals()
        late = await delta.submit("late", if_busy="merge")
        gate.open_gate()
        assert (await delta.wait(late)).output == "late"


@pytest.mark.parametrize(("what", "other"), [("deps", {"deps": 2}), ("scope", {"allow": []})])
async def test_merging_needs_equal_deps_and_scope(engine, what, other):
    async with engine(
        [Agent("a", actions=[make_pay_action()[0]])], make_team_model(a=[Gate()])
    ) as delta:
        first = await delta.submit("first", deps=1)
        with pytest.raises(AgentBusyError, match=f"its {what}"):
            await delta.submit("second", if_busy="merge", **{"deps": 1, **other})
        await delta.abort(first)


async def test_a_full_queue_refuses_new_goals_and_drops_none(engine):
    gate = Gate()
    model = make_team_model(a=[gate], b=[make_delegate_call("a"), echo_results])
    async with engine(make_team("a", "b"), model, max_queue=2) as delta:
        sent = [await delta.submit(goal, agent="a") for goal in "123"]
        with pytest.raises(LimitError, match="full"):
            await delta.submit("4", agent="a")
        assert "full" in (await delta.send("go", agent="b")).output
        assert (await delta.submit("5", agent="a", key="other")).status == "running"
        assert (await get_roster_entry(delta, "a")).queued == 2
        gate.open_gate()
        assert [(await delta.wait(each)).output for each in sent] == list("123")


async def test_an_idempotency_key_gives_one_task_under_a_race_and_after_a_restart(engine):
    model = make_team_model(a=[get_goal])
    async with engine(make_team("a"), model) as one, engine(make_team("a"), model) as two:
        done = await asyncio.gather(*(e.send("hi", idempotency_key="k") for e in [one, two] * 10))
    async with engine(make_team("a"), model) as delta:
        done.append(await delta.send("hi", idempotency_key="k"))
    assert {(each.task_id, each.output) for each in done} == {(done[0].task_id, "hi")}
    assert model.request_count == 1


async def test_an_idempotency_key_follows_its_goal_through_the_queue(engine):
    gate = Gate()
    async with engine(make_team("a"), make_team_model(a=[gate])) as delta:
        await delta.submit("first")
        twice = [await delta.submit("second", idempotency_key="k") for _ in range(2)]
        assert twice[0].message_id == twice[1].message_id
        gate.open_gate()
        assert (await delta.send("second", idempotency_key="k")).output == "second"
    assert gate.goals == ["first", "second"]


@pytest.mark.parametrize(
    "other",
    [
        {"goal": "bye"},
        {"agent": "b"},
        {"deps": 1},
        {"budget": LARGE_BUDGET},
        {"allow": []},
        {"attachments": [b"notes"]},
    ],
    ids=lambda other: next(iter(other)),
)
async def test_an_idempotency_key_with_other_arguments_raises(engine, other):
    same = {"goal": "hi", "agent": "a", "idempotency_key": "k"}
    async with engine(make_team("a", "b"), make_team_model(a=["ok"])) as delta:
        await delta.send(**same)
        with pytest.raises(ConflictError, match="other arguments"):
            await delta.send(**same | other)


async def test_equal_deps_in_another_order_are_the_same_arguments(engine):
    async with engine(make_team("a"), make_team_model(a=["ok"])) as delta:
        first = await delta.send("hi", idempotency_key="k", deps={"x": 1, "y": 2})
        again = await delta.send("hi", idempotency_key="k", deps={"y": 2, "x": 1})
    assert again.task_id == first.task_id
