"""Work that is tried again, by a model, a workflow or a person, does not pay again."""

import itertools

import pytest
from support.single_agent import Latch, make_clerk, make_per_task_model, make_usd, sqlite_only
from support.team import LARGE_BUDGET, make_delegate_call, make_pay_action, make_team_model

from delta_agents import (
    ActionError,
    Agent,
    Budget,
    Context,
    Cost,
    Delegate,
    Phase,
    Price,
    Retry,
    Step,
    Workflow,
    action,
)
from delta_agents.models import ModelError
from delta_agents.testing import ScriptedModel, call

DOWN = ModelError("down", fault="permanent", billed=False)
CHARGE = call("charge", amount=5)
AGAIN = Retry(2, backoff_ms=0)


def create_bank(*faults, **options):
    """An idempotent `charge`, which after charging meets each fault in turn, and its keys."""
    keys, upcoming = [], iter(faults)

    @action(idempotent=True, **options)
    async def charge(ctx: Context, amount: int) -> str:
        keys.append(ctx.idempotency_key)
        if fault := next(upcoming, None):
            if isinstance(fault, Latch):
                await fault.wait_until_open()
            raise fault
        return "charged"

    return charge, keys


def in_turn(**replies):
    """Unlike `scripts`, an agent's next task goes on where its last one stopped."""
    upcoming = {agent: iter(each) for agent, each in replies.items()}
    return ScriptedModel(lambda request: next(upcoming[request.agent]))


def pattern(keys):
    return [keys.index(key) for key in keys]


@sqlite_only
@pytest.mark.parametrize("fault", [ConnectionError, ActionError("try again")])
async def test_a_failed_idempotent_call_is_made_again_under_its_key(engine, fault):
    charge, keys = create_bank(fault)
    async with engine(
        make_clerk(charge), make_per_task_model(CHARGE, CHARGE, CHARGE, "Done")
    ) as delta:
        assert (await delta.send("Charge twice")).output == "Done"
    assert pattern(keys) == [0, 0, 2]


async def test_a_retried_workflow_gives_its_failed_step_the_same_key(engine):
    charge, keys = create_bank(ConnectionError)
    amounts = itertools.count()
    flow = Workflow("flow", [Phase("pay", [Step(charge, lambda run: {"amount": next(amounts)})])])
    async with engine(make_clerk(charge, workflows=[flow])) as delta:
        failed = await delta.send(workflow="flow")
        assert (await delta.wait(await delta.retry(failed.task_id))).output == "charged"
    assert pattern(keys) == [0, 0]


@sqlite_only
async def test_a_later_step_with_equal_arguments_has_a_key_of_its_own(engine):
    charge, keys = create_bank(Latch(), timeout_ms=200)
    steps = [Step(charge, {"amount": 5}, name=name) for name in ("deposit", "balance")]
    flow = Workflow("flow", [Phase("pay", steps, on_failure=AGAIN)])
    async with engine(make_clerk(charge, workflows=[flow])) as delta:
        assert (await delta.send(workflow="flow")).output == "charged"
    assert pattern(keys) == [0, 0, 2]


async def test_a_second_subtask_gets_each_key_of_a_failed_one_once(engine):
    charge, keys = create_bank()
    flow = Workflow("flow", [Phase("pay", [Delegate("billing", "Charge")], on_failure=AGAIN)])
    model = in_turn(billing=[CHARGE, CHARGE, DOWN, CHARGE, CHARGE, CHARGE, "Done"])
    agents = [Agent("lead", workflows=[flow]), Agent("billing", actions=[charge])]
    async with engine(agents, model) as delta:
        assert (
            await delta.send(agent="lead", workflow="flow", budget=LARGE_BUDGET)
        ).output == "Done"
    assert pattern(keys) == [0, 1, 0, 1, 4]


async def test_a_resumed_subtasks_next_equal_call_is_a_new_one(engine):
    charge, keys = create_bank()
    latch = Latch()
    model = make_team_model(
        lead=[make_delegate_call("billing"), "Done"], billing=[CHARGE, call("slow"), CHARGE, "Done"]
    )
    agents = [Agent("lead"), Agent("billing", actions=[charge, latch.make_action(idempotent=True)])]
    async with engine(agents, model) as delta:
        failed = await delta.send("Go", agent="lead", budget=Budget(duration_ms=1000))
        latch.opened.set()
        retried = await delta.retry(failed.task_id, budget=Budget(duration_ms=60_000))
        assert (await delta.wait(retried)).output == "Done"
    assert pattern(keys) == [0, 1]


class ReadTimeout(Exception):
    pass


def wrapped():
    error = RuntimeError("the bank's SDK failed")
    error.__cause__ = ReadTimeout()
    return error


@sqlite_only
@pytest.mark.parametrize(
    ("fault", "tries", "status"),
    [
        (TimeoutError(), 1, "blocked"),
        (ConnectionResetError(), 1, "blocked"),
        (wrapped(), 1, "blocked"),
        (ConnectionRefusedError(), 1, "blocked"),
        (ActionError("declined"), 2, "completed"),
    ],
)
async def test_repeating_a_payment_that_got_no_answer_needs_approval(engine, fault, tries, status):
    sent = []

    @action
    async def pay() -> None:
        sent.append(1)
        if len(sent) == 1:
            raise fault

    async with engine(
        make_clerk(pay), make_per_task_model(call("pay"), call("pay"), "Done")
    ) as delta:
        assert ((await delta.send("Pay")).status, len(sent)) == (status, tries)


@pytest.mark.parametrize("subtask_is_done", [True, False])
async def test_a_rerun_that_rewords_its_subtask_does_not_pay_again(engine, subtask_is_done):
    (pay, paid), latch, runs = make_pay_action(), Latch(), itertools.count()

    @action(idempotent=True)
    async def ask(ctx: Context) -> None:
        await ctx.delegate(f"Pay, as of run {next(runs)}", agent="billing", budget=Budget(9000))
        await latch.wait_until_open()

    first = [] if subtask_is_done else [call("slow")]
    model = make_team_model(
        lead=[call("ask"), "Done"], billing=[*first, call("pay", amount=5), "Done"]
    )
    billing = Agent("billing", actions=[pay, latch.make_action(idempotent=True)])
    agents = [Agent("lead", actions=[ask]), billing]
    async with engine(agents, model) as delta:
        sent = await delta.submit("Go", agent="lead", budget=LARGE_BUDGET)
        await latch.reached.wait()
    latch.opened.set()
    async with engine(agents, model) as delta:
        assert ((await delta.wait(sent)).code, paid) == ("approval_needed", [5])


async def test_an_unused_approval_does_not_carry_over_to_a_retry(engine):
    pay, paid = make_pay_action(approval=True, estimated_cost=Cost(money=make_usd(4)))
    both = [call("pay", amount=1), call("pay", amount=2)]
    model = make_per_task_model(both, "Done", price=Price(input=1, output=1))
    async with engine(make_clerk(pay), model) as delta:
        blocked = await delta.send("Pay", budget=Budget(money=make_usd(5)))
        for approval in blocked.pending_approvals:
            await delta.approve(approval.id)
        assert (await delta.wait(blocked)).code == "budget_exhausted"
        retried = await delta.wait(await delta.retry(blocked.task_id))
    assert (retried.code, paid) == ("approval_needed", [1])


async def test_an_idempotency_key_follows_its_goals_retry(engine):
    async with engine(make_clerk(), ScriptedModel([DOWN, "Done"])) as delta:
        failed = await delta.send("Go", idempotency_key="row-1")
        retried = await delta.retry(failed.task_id)
        again = await delta.send("Go", idempotency_key="row-1")
    assert (again.task_id, again.output) == (retried.task_id, "Done")
