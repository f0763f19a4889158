"""Workflows that callers send and models call."""

from decimal import Decimal

import pydantic
import pytest
from support.team import (
    LARGE_BUDGET,
    Gate,
    echo_results,
    get_goal,
    get_prompt_text,
    get_roster_entry,
    get_tool_names,
    make_pay_action,
    make_team_model,
)

from delta_agents import (
    END,
    ActionError,
    Agent,
    Branch,
    Budget,
    Context,
    Cost,
    Delegate,
    DeltaError,
    InvalidArgumentError,
    Money,
    NotFoundError,
    Phase,
    Price,
    Step,
    Workflow,
    action,
    tool,
)
from delta_agents.testing import call


class Claim(pydantic.BaseModel):
    order: str
    amount: int = pydantic.Field(gt=0)


class Order(pydantic.BaseModel):
    refundable: bool
    total: Decimal


@tool
async def look_up(order: str) -> Order:
    return Order(refundable=order != "final sale", total="9.90")


def create_refund_workflow(**options):
    pay, paid = make_pay_action(**options)
    workflow = Workflow(
        "refund",
        [
            Phase(
                "check",
                [look_up],
                next=Branch(lambda run: run[look_up].refundable, then="pay", otherwise=END),
            ),
            Phase("pay", [pay]),
        ],
        input=Claim,
    )
    return Agent("a", actions=[pay], tools=[look_up], workflows=[workflow]), paid


def create_single_step_workflow(*phases, actions, **options):
    return Agent("a", actions=actions, workflows=[Workflow("w", phases, **options)])


CLAIM = {"order": "A1", "amount": 5}


async def test_a_sent_workflow_runs_its_phases_with_no_model(engine):
    agent, paid = create_refund_workflow()
    async with engine([agent]) as delta:
        result = await delta.send(workflow="refund", input=Claim(**CLAIM))
        executions = (await delta.inspect(result.task_id)).executions
    assert (result.output, result.spent.tokens, paid) == ("paid 5", 0, [5])
    assert [(e.action, e.verdict) for e in executions] == [
        ("look_up", "allowed"),
        ("pay", "allowed"),
    ]


async def test_a_branch_reads_a_typed_result_and_can_end_the_workflow(engine):
    agent, paid = create_refund_workflow()
    async with engine([agent]) as delta:
        result = await delta.send(workflow="refund", input=CLAIM | {"order": "final sale"})
    assert (result.output, paid) == ({"refundable": False, "total": "9.90"}, [])


@pytest.mark.parametrize("value", ["", "text", None, 0, False, [], {"a": 1.5}], ids=repr)
async def test_later_steps_see_a_result_as_the_action_returned_it(engine, value):
    @action
    async def produce():
        return value

    agent = create_single_step_workflow(
        Phase("p", [produce]), actions=[produce], output=lambda run: [run["produce"]]
    )
    async with engine([agent]) as delta:
        assert (await delta.send(workflow="w")).output == [value]


async def test_branches_chain_and_fall_through_to_the_next_phase(engine):
    pay, paid = make_pay_action()
    medium = Branch(lambda run: run.input > 10, then="medium")
    route = Phase("route", next=Branch(lambda run: run.input > 100, then="large", otherwise=medium))
    ends = [
        Phase(name, [Step(pay, {"amount": n}, name=name)], next=END)
        for n, name in enumerate(["small", "medium", "large"])
    ]
    async with engine(
        [create_single_step_workflow(route, *ends, actions=[pay], input=int)]
    ) as delta:
        for size in (5, 50, 500):
            await delta.send(workflow="w", input=size)
    assert paid == [0, 1, 2]


async def test_a_branch_can_loop_until_max_steps(engine):
    pay, paid = make_pay_action()
    again = Branch(lambda run: len(paid) < run.input["times"], then="p")
    agent = create_single_step_workflow(
        Phase("p", [Step(pay, {"amount": 1})], next=again), actions=[pay]
    )
    async with engine([agent], max_steps=5) as delta:
        assert (await delta.send(workflow="w", input={"times": 3})).status == "completed"
        assert len(paid) == 3
        assert (await delta.send(workflow="w", input={"times": 99})).code == "step_limit"
        assert len(paid) == 8


async def test_a_model_calls_a_workflow_and_is_asked_nothing_until_it_ends(engine):
    agent, paid = create_refund_workflow()
    model = make_team_model(
        a=[call("refund", order="A1", amount=-1), call("refund", **CLAIM), echo_results]
    )
    async with engine([agent], model) as delta:
        refusal, answer = (await delta.send("Refund A1")).output.split(" | ")
    assert "amount" in refusal
    assert (answer, paid, model.request_count) == ("paid 5", [5], 3)


async def test_bad_input_is_refused_before_there_is_a_task(engine):
    async with engine([create_refund_workflow()[0]]) as delta:
        with pytest.raises(InvalidArgumentError, match="amount"):
            await delta.send(workflow="refund", input=CLAIM | {"amount": 0})
        with pytest.raises(NotFoundError, match="did you mean 'refund'"):
            await delta.send(workflow="refunds", input=CLAIM)
        with pytest.raises(InvalidArgumentError, match="workflow="):
            await delta.send("Refund", input=CLAIM)
        assert await delta.tasks() == []


async def test_a_workflow_gives_no_way_around_the_scope(engine):
    agent, paid = create_refund_workflow()
    model = make_team_model(a=[call("refund", **CLAIM), echo_results])
    async with engine([agent], model) as delta:
        sent = await delta.send(workflow="refund", input=CLAIM, allow=["look_up"])
        await delta.send("Refund A1", allow=["look_up"])
    assert (sent.code, paid) == ("out_of_scope", [])
    assert "refund" not in get_tool_names(model.requests[0])


async def test_a_step_waits_for_approval_and_the_roster_shows_its_phase(engine):
    agent, paid = create_refund_workflow(approval=True)
    async with engine([agent, Agent("b")], make_team_model(b=[get_prompt_text])) as delta:
        blocked = await delta.send(agent="a", workflow="refund", input=CLAIM)
        assert (await get_roster_entry(delta, "a")).phase == "pay"
        assert 'phase "pay"' in (await delta.send("go", agent="b")).output
        await delta.approve(blocked.pending_approvals[0].id, arguments={"amount": 3})
        assert (await delta.wait(blocked)).output == "paid 3"
        assert ((await get_roster_entry(delta, "a")).phase, paid) == (None, [3])


async def test_a_step_must_meet_its_prerequisites(engine):
    pay, paid = make_pay_action(requires=[look_up])
    async with engine(
        [create_single_step_workflow(Phase("p", [pay]), actions=[pay, look_up])]
    ) as delta:
        result = await delta.send(workflow="w", input=CLAIM)
    assert (result.status, paid) == ("failed", [])
    assert "look_up" in result.reason


async def test_a_delegation_step_gives_later_steps_its_typed_answer(engine):
    pay, paid = make_pay_action()
    ask = Delegate("b", lambda run: f"Assess {run.input['order']}", budget=Budget(4000), allow=[])
    agent = create_single_step_workflow(
        Phase("assess", [ask]),
        Phase("pay", [Step(pay, lambda run: {"amount": run["b"].amount})]),
        actions=[pay],
    )
    model = make_team_model(b=[call("final_answer", order="A1", amount=7)])
    async with engine([agent, Agent("b", output_type=Claim)], model) as delta:
        result = await delta.send(agent="a", workflow="w", input={"order": "A1"})
        [child] = (await delta.inspect(result.task_id)).children
    assert (get_goal(model.requests[0]), paid) == ("Assess A1", [7])
    assert (child.budget.tokens, child.scope) == (4000, ())
    assert result.spent.tokens == child.spent.tokens > 0


async def test_a_delegation_to_no_teammate_is_refused_before_any_step_runs(engine):
    pay, paid = make_pay_action()
    agent = create_single_step_workflow(
        Phase("p", [pay, Delegate("biling", "Tell them")]), actions=[pay]
    )
    with pytest.raises(DeltaError, match="did you mean 'billing'"):
        async with engine([agent, Agent("billing")], make_team_model()) as delta:
            await delta.send(agent="a", workflow="w", input=CLAIM)
    assert paid == []


async def test_running_a_half_finished_workflow_again_needs_approval_for_what_it_did(engine):
    pay, paid = make_pay_action()

    @action
    async def notify() -> str:
        raise ActionError("the mail server is down")

    agent = create_single_step_workflow(
        Phase("pay", [pay]), Phase("tell", [notify]), actions=[pay, notify], input=Claim
    )
    model = make_team_model(a=[call("w", **CLAIM), call("w", **CLAIM), echo_results])
    async with engine([agent], model) as delta:
        result = await delta.send("Refund A1", budget=LARGE_BUDGET)
    assert "the mail server is down" in echo_results(model.requests[1])
    assert (result.status, paid) == ("blocked", [5])


async def test_an_abort_starts_no_further_step(engine):
    (pay, paid), gate = make_pay_action(), Gate()

    @tool
    async def wait() -> None:
        await gate.wait_until_open()

    async with engine(
        [create_single_step_workflow(Phase("p", [wait, pay]), actions=[wait, pay])]
    ) as delta:
        running = await delta.submit(workflow="w", input=CLAIM)
        await gate.wait_for_arrivals()
        await delta.abort(running)
        gate.open_gate()
        await delta.send(workflow="w", input={"amount": 6})
    assert paid == [6]


@pytest.mark.parametrize("axis", ["tokens", "duration_ms"])
async def test_a_workflows_estimate_is_checked_before_its_first_phase(engine, axis):
    pay, paid = make_pay_action()
    agent = create_single_step_workflow(
        Phase("p", [pay]), actions=[pay], input=Claim, estimated_cost=Cost(**{axis: 900_000})
    )
    async with engine([agent], make_team_model(a=[call("w", **CLAIM)])) as delta:
        for result in (await delta.send(workflow="w", input=CLAIM), await delta.send("go")):
            assert result.code == "budget_exhausted" and axis in result.reason
    assert paid == []


async def test_a_workflows_estimate_is_learned_across_restarts(engine):
    @action
    async def work(ctx: Context) -> None:
        ctx.report(Cost(tokens=400))

    agent = create_single_step_workflow(
        Phase("p", [work]), actions=[work], estimated_cost=Cost(tokens=100)
    )
    async with engine([agent]) as delta:
        for _ in range(20):
            await delta.send(workflow="w")
    async with engine([agent]) as delta:
        estimate = await delta.estimate("w")
    assert (estimate.declared.tokens, estimate.observations) == (100, 20)
    assert 400 <= estimate.learned.tokens <= 600


async def test_a_delegation_step_takes_a_money_budget_and_actions_as_its_scope(engine):
    pay, _ = make_pay_action()
    ask = Delegate("b", "Pay", budget=Budget(money=Money("0.25", "USD")), allow=[pay])
    agents = [
        create_single_step_workflow(Phase("p", [ask]), actions=[]),
        Agent("b", actions=[pay], tools=[look_up]),
    ]
    model = make_team_model(b=["ok"], options={"price": Price(input="1", output="1")})
    async with engine(agents, model) as delta:
        result = await delta.send(agent="a", workflow="w", budget=Budget(money=Money("1", "USD")))
        assert (result.status, result.reason) == ("completed", None)
        [child] = (await delta.inspect(result.task_id)).children
    assert (child.budget.money, child.scope) == (Money("0.25", "USD"), ("b.pay",))


class Aliased(pydantic.BaseModel):
    amount: int = pydantic.Field(alias="totalAmount")


@pytest.mark.parametrize(
    "given", [Aliased(totalAmount=5), {"totalAmount": 5}], ids=["model", "json"]
)
async def test_an_input_with_aliases_reaches_the_steps(engine, given):
    pay, paid = make_pay_action()
    async with engine(
        [create_single_step_workflow(Phase("p", [pay]), actions=[pay], input=Aliased)]
    ) as delta:
        result = await delta.send(workflow="w", input=given)
    assert (result.reason, paid) == (None, [5])


async def test_an_input_need_not_be_an_object(engine):
    pay, paid = make_pay_action()
    total = Step(pay, lambda run: {"amount": sum(run.input)})
    agent = create_single_step_workflow(Phase("p", [total]), actions=[pay], input=list[int])
    async with engine([agent], make_team_model(a=[call("w", input=[3, 4]), echo_results])) as delta:
        await delta.send(workflow="w", input=[1, 2])
        await delta.send("go")
    assert paid == [3, 7]


async def test_a_result_that_is_not_json_never_reaches_a_branch_as_something_else(engine):
    class Verdict:
        def __bool__(self):
            return False

    pay, paid = make_pay_action()
    check = tool(name="check")(lambda: Verdict())
    decide = Branch(lambda run: run["check"], then="pay", otherwise=END)
    agent = create_single_step_workflow(
        Phase("check", [check], next=decide), Phase("pay", [pay]), actions=[check, pay]
    )
    async with engine([agent]) as delta:
        await delta.send(workflow="w", input=CLAIM)
    assert paid == []


async def test_an_approvers_edit_of_an_input_field_reaches_later_steps(engine):
    pay, paid = make_pay_action(approval=lambda arguments: arguments["amount"] > 100)
    steps = [Step(pay, name="first"), Step(pay, lambda run: run.input, name="second")]
    flow = Workflow("flow", [Phase("pay", steps)])
    async with engine([Agent("clerk", actions=[pay], workflows=[flow])]) as delta:
        blocked = await delta.send(workflow="flow", input={"amount": 120})
        await delta.approve(blocked.pending_approvals[0].id, arguments={"amount": 80})
        assert ((await delta.wait(blocked)).status, paid) == ("completed", [80, 80])
