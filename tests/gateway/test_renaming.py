"""A deploy renames an action while a task has a call of it."""

import pytest
from support.single_agent import make_clerk, make_per_task_model, sqlite_only
from support.team import get_tool_names, make_pay_action

from delta_agents import ConfigurationError, Phase, Workflow, action
from delta_agents.audit import check_store
from delta_agents.testing import call

PAY = call("pay", amount=5)


@pytest.mark.parametrize("blocks_first", [True, False])
async def test_an_approved_call_runs_once_its_action_has_the_alias(engine, store, blocks_first):
    model = make_per_task_model(PAY, "Done")
    async with engine(make_clerk(make_pay_action(approval=True)[0]), model) as delta:
        task = await delta.send("Pay")
    approval_id = task.pending_approvals[0].id
    if blocks_first:
        async with engine(
            make_clerk(make_pay_action(name="transfer", approval=True)[0]), model
        ) as delta:
            await delta.approve(approval_id)
            blocked = await delta.wait(task)
        assert blocked.code == "code_changed" and "aliases=['pay']" in blocked.reason
    transfer, paid = make_pay_action(name="transfer", approval=True, aliases=["pay"])
    async with engine(make_clerk(transfer), model) as delta:
        await (delta.resume(task.task_id) if blocks_first else delta.approve(approval_id))
        assert ((await delta.wait(task)).output, paid) == ("Done", [5])
    assert get_tool_names(model.requests[-1]) & {"pay", "transfer"} == {"transfer"}
    assert await check_store(store) == []


async def test_an_unresolved_call_guards_the_renamed_action(engine):
    @action
    def pay(amount: int) -> None:
        raise TimeoutError

    async with engine(make_clerk(pay), make_per_task_model(PAY, "Unknown")) as delta:
        await delta.send("Pay")
    transfer, paid = make_pay_action(name="transfer", aliases=["pay"])
    async with engine(
        make_clerk(transfer), make_per_task_model(call("transfer", amount=5))
    ) as delta:
        assert ((await delta.send("Pay")).code, paid) == ("approval_needed", [])


@sqlite_only
async def test_an_alias_does_not_bring_an_action_into_scope(engine):
    transfer, paid = make_pay_action(name="transfer", aliases=["pay"])
    async with engine(make_clerk(transfer), make_per_task_model(PAY, "Done")) as delta:
        assert ((await delta.send("Pay", allow=[])).output, paid) == ("Done", [])


@pytest.mark.parametrize("waiting_step", ["pay", "ship"])
@pytest.mark.parametrize("aliases", [["pay"], []])
async def test_a_workflow_step_does_not_repeat_under_a_new_name(engine, waiting_step, aliases):
    paid = []

    def create_agents(**options):
        @action(approval=waiting_step == "pay", **options)
        def pay() -> None:
            paid.append(1)

        ship = action(name="ship", approval=waiting_step == "ship", requires=[pay])(lambda: "sent")
        return make_clerk(pay, ship, workflows=[Workflow("flow", [Phase("fulfil", [pay, ship])])])

    async with engine(create_agents()) as delta:
        task = await delta.send(workflow="flow")
    async with engine(create_agents(name="transfer", aliases=aliases)) as delta:
        await delta.approve(task.pending_approvals[0].id)
        result = await delta.wait(task)
    expected = ("sent", 1) if aliases else ("code_changed", int(waiting_step == "ship"))
    assert (result.output or result.code, len(paid)) == expected


@pytest.mark.parametrize("aliases", ["old", ["not valid"], ["pay"], ["delegate"]])
def test_an_invalid_or_conflicting_alias_raises(aliases):
    with pytest.raises(ConfigurationError):
        make_clerk(make_pay_action()[0], make_pay_action(name="transfer", aliases=aliases)[0])
