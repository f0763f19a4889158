"""An action that commits and then raises is not repeated without approval."""

import asyncio
import json
import threading
import urllib.error

import httpx2
import pytest
from support.running import wait_until
from support.single_agent import (
    Latch,
    get_last_results,
    make_clerk,
    make_per_task_model,
    make_usd,
    sqlite_only,
)
from support.team import (
    LARGE_BUDGET,
    get_agent_requests,
    get_prompt_text,
    make_delegate_call,
    make_pay_action,
    make_team_model,
)

from delta_agents import (
    ActionError,
    Agent,
    Budget,
    ConflictError,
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
from delta_agents.audit import check_store
from delta_agents.models import ModelError, ToolCall
from delta_agents.testing import ScriptedModel, call

PAY_5, PAY_6 = call("pay", amount=5), call("pay", amount=6)
MODEL_DOWN = ModelError("down", fault="permanent", billed=False)


def create_failing_payment(error=None, **options):
    """A `pay` action that raises `error` after its first payment, and the amounts paid."""
    paid = []

    @action(**options)
    async def pay(amount: int) -> str:
        paid.append(amount)
        if len(paid) == 1:
            raise error or ValueError("private")
        return f"paid {amount}"

    return pay, paid


def wrap_error(cause, link="__cause__"):
    error = ActionError("The bank failed.")
    setattr(error, link, cause)
    error.__suppress_context__ = True
    return error


def create_status_error(status):
    request = httpx2.Request("POST", "https://bank.invalid")
    return httpx2.HTTPStatusError("", request=request, response=httpx2.Response(status))


@sqlite_only
@pytest.mark.parametrize(
    "error",
    [
        json.JSONDecodeError("", "<html>", 0),
        create_status_error(402),
        ExceptionGroup("", [ActionError("declined")]),
        wrap_error(TimeoutError()),
        wrap_error(TimeoutError(), "__context__"),
        wrap_error(BrokenPipeError()),
        wrap_error(httpx2.ReadError("")),
        wrap_error(asyncio.IncompleteReadError(b"", 5)),
        wrap_error(urllib.error.URLError("")),
        wrap_error(create_status_error(504)),
        wrap_error(wrap_error(ExceptionGroup("", [httpx2.ReadTimeout("")]))),
    ],
)
async def test_other_arguments_need_approval_after_an_uncertain_exception(engine, error):
    pay, paid = create_failing_payment(error)
    async with engine(make_clerk(pay), make_per_task_model(PAY_5, PAY_6, "Done")) as delta:
        result = await delta.send("Pay")
    assert (result.code, paid) == ("approval_needed", [5])
    assert result.unresolved[0].id in result.pending_approvals[0].why
    assert [effect.outcome for effect in result.effects] == ["unknown"]


@sqlite_only
@pytest.mark.parametrize(
    "error",
    [
        ActionError("declined"),
        wrap_error(KeyError()),
        wrap_error(FileNotFoundError()),
        wrap_error(create_status_error(402)),
        wrap_error(urllib.error.HTTPError("", 404, "", {}, None)),
    ],
)
async def test_a_plain_action_error_allows_another_call(engine, error):
    pay, paid = create_failing_payment(error)
    async with engine(make_clerk(pay), make_per_task_model(PAY_5, PAY_5, "Done")) as delta:
        result = await delta.send("Pay")
        assert await delta.unresolved() == []
    assert (result.output, result.effects, paid) == ("Done", (), [5, 5])


@pytest.mark.parametrize(("happened", "expected"), [(True, "finished"), (False, "failed")])
async def test_a_completed_task_reports_the_call_until_it_is_resolved(
    engine, store, happened, expected
):
    pay, paid = create_failing_payment(estimated_cost=Cost(tokens=100))
    model = ScriptedModel([PAY_5, "It may be paid."])
    async with engine(make_clerk(pay), model) as delta:
        result = await delta.send("Pay")
        assert (result.status, result.effects[0].outcome) == ("completed", "unknown")
        assert list(result.unresolved) == await delta.unresolved() != []
        assert (await delta.inspect(result.task_id)).executions[0].status == "unknown"
        await delta.resolve(result.unresolved[0].id, happened=happened)
        later = await delta.wait(result)
    assert (later.effects[0].outcome, later.unresolved, paid) == (expected, (), [5])
    assert result.spent.tokens - later.spent.tokens == (0 if happened else 100)
    assert "may have happened" in get_last_results(model)[0]
    assert "private" not in get_last_results(model)[0] + result.unresolved[0].why
    assert await check_store(store) == []


async def test_later_tasks_of_the_key_need_approval_until_the_call_is_resolved(engine, store):
    pay, paid = create_failing_payment()
    async with engine(make_clerk(pay), make_per_task_model(PAY_5, "Done")) as delta:
        first = await delta.send("Pay", key="ada")
    async with engine(make_clerk(pay), make_per_task_model(PAY_6, "Done")) as delta:
        assert (await delta.send("Pay", key="bob")).status == "completed"
        second = await delta.send("Pay", key="ada")
        assert (second.code, paid) == ("approval_needed", [5, 6])
        await delta.approve(second.pending_approvals[0].id)
        assert (await delta.wait(second)).status == "completed"
        await delta.resolve(first.unresolved[0].id, happened=False)
        assert (await delta.send("Pay", key="ada")).status == "completed"
    assert (paid, await check_store(store)) == ([5, 6, 6, 6], [])


async def test_the_parent_is_told_and_a_sibling_needs_approval(engine):
    pay, paid = create_failing_payment()
    model = make_team_model(
        lead=[make_delegate_call("east"), make_delegate_call("west"), "Done"],
        east=[PAY_5, "Paid"],
        west=[PAY_6, "Paid"],
    )
    agents = [Agent("lead"), Agent("east", actions=[pay]), Agent("west", actions=[pay])]
    async with engine(agents, model) as delta:
        result = await delta.send("Pay", agent="lead", budget=LARGE_BUDGET)
        assert (result.code, paid) == ("approval_needed", [5])
        assert "(unknown)" in get_prompt_text(get_agent_requests(model, "lead")[-1])
        await delta.resolve(result.unresolved[0].id, happened=True)
        await delta.reject(result.pending_approvals[0].id)
        await delta.wait(result)
    assert "did happen" in get_prompt_text(get_agent_requests(model, "lead")[-1])


@pytest.mark.parametrize(("happened", "expected"), [(True, "did happen"), (False, "did not")])
async def test_the_next_request_has_the_resolution_once(engine, happened, expected):
    (pay, paid), latch = create_failing_payment(), Latch()
    model = ScriptedModel([PAY_5, call("slow"), call("slow"), "Done"])
    async with engine(make_clerk(pay, latch.make_action()), model) as delta:
        task = await delta.submit("Pay")
        await latch.reached.wait()
        await delta.resolve((await delta.unresolved())[0].id, happened=happened)
        latch.opened.set()
        await delta.wait(task)
    before, after, last = (list(request.messages) for request in model.requests[1:])
    assert after[: len(before)] == before and expected in after[-1].text
    assert (sum("Resolved" in message.text for message in last), paid) == (1, [5])


async def test_a_call_chosen_before_the_resolution_arrived_needs_approval(engine):
    (pay, paid), latch = create_failing_payment(), Latch()

    async def pay_twice(request):
        if len(request.messages) == 1:
            return PAY_5
        await latch.wait_until_open()
        return PAY_6

    async with engine(make_clerk(pay), ScriptedModel(pay_twice)) as delta:
        task = await delta.submit("Pay")
        await latch.reached.wait()
        await delta.resolve((await delta.unresolved())[0].id, happened=True)
        latch.opened.set()
        assert ((await delta.wait(task)).code, paid) == ("approval_needed", [5])


@pytest.mark.parametrize("history", [0, 5])
async def test_a_later_turn_gets_the_resolution_only_with_history(engine, history):
    pay, paid = create_failing_payment()
    model = ScriptedModel([PAY_5, "It may be paid.", "Hello", PAY_6, "Done"])
    async with engine(make_clerk(pay, history=history), model) as delta:
        first = await delta.send("Pay", key="ada", budget=LARGE_BUDGET)
        await delta.resolve(first.unresolved[0].id, happened=True, result="receipt 7")
        await delta.send("Hello", key="bob", budget=LARGE_BUDGET)
        second = await delta.send("Pay another", key="ada", budget=LARGE_BUDGET)
    assert (second.status, paid) == ("completed", [5, 6])
    assert "receipt 7" not in get_prompt_text(model.requests[2])
    assert ("receipt 7" in get_prompt_text(model.requests[3])) == bool(history)


async def test_a_retry_gets_the_resolution_of_the_failed_tasks_call(engine):
    pay, _ = create_failing_payment()
    model = ScriptedModel([PAY_5, MODEL_DOWN, "Done"])
    async with engine(make_clerk(pay, history=5), model) as delta:
        failed = await delta.send("Pay", key="ada")
        await delta.resolve(failed.unresolved[0].id, happened=True)
        await delta.wait(await delta.retry(failed.task_id))
    assert get_prompt_text(model.requests[-1]).count("did happen") == 1


async def test_a_thread_that_raises_after_its_timeout_leaves_the_outcome_unknown(engine):
    release, runs = threading.Event(), []

    @action(timeout_ms=20)
    def pay(ctx: Context, amount: int) -> None:
        runs.append(amount)
        release.wait()
        ctx.report(Cost(tokens=50_000))
        raise TimeoutError

    async def is_late_outcome_recorded():
        return (await delta.inspect(result.task_id)).spent.tokens > 50_000

    async with engine(make_clerk(pay), make_per_task_model(PAY_5, PAY_6, "Done")) as delta:
        result = await delta.send("Pay", budget=Budget(100_000))
        try:
            with pytest.raises(ConflictError, match="still running"):
                await delta.resolve(result.unresolved[0].id, happened=False)
        finally:
            release.set()
        await wait_until(is_late_outcome_recorded)
        later = await delta.wait(result)
    assert (later.code, len(later.unresolved), runs) == ("outcome_unknown", 1, [5])


@sqlite_only
async def test_a_refused_first_reservation_is_not_an_unknown_outcome(engine):
    paid = []

    @action
    async def pay(ctx: Context, amount: int) -> None:
        await ctx.reserve(Cost(money=make_usd(amount)))
        paid.append(amount)

    model = make_per_task_model(PAY_6, PAY_5, PAY_6, price=Price(input=0, output=0))
    async with engine(make_clerk(pay), model) as delta:
        result = await delta.send("Pay", budget=Budget(money=make_usd(5)))
    assert (result.code, result.unresolved, paid) == ("approval_needed", (), [5])


@pytest.mark.parametrize(("happened", "expected"), [(True, [5]), (False, [5, 5])])
async def test_a_workflow_retries_a_step_that_raised_only_if_it_did_not_happen(
    engine, happened, expected
):
    pay, paid = create_failing_payment()
    workflow = Workflow("flow", [Phase("pay", [pay], on_failure=Retry(backoff_ms=0))])
    async with engine(make_clerk(pay, workflows=[workflow])) as delta:
        result = await delta.send(workflow="flow", input={"amount": 5})
        assert (result.code, paid) == ("outcome_unknown", [5])
        await delta.resolve(result.unresolved[0].id, happened=happened, result="paid 5")
        assert ((await delta.wait(result)).output, paid) == ("paid 5", expected)


async def test_identical_calls_in_one_reply_run_once_and_the_rest_need_approval(engine, store):
    pay, paid = make_pay_action()
    reply = [PAY_5, PAY_6, ToolCall("pay", '{ "amount": 5.0 }'), PAY_5]
    async with engine(make_clerk(pay), ScriptedModel([reply, PAY_5, "Done"])) as delta:
        result = await delta.send("Pay")
        approved, rejected = result.pending_approvals
        assert paid == [5, 6] and "identical" in approved.why
        await delta.approve(approved.id)
        await delta.reject(rejected.id)
        await delta.wait(result)
    assert (paid, await check_store(store)) == ([5, 6, 5], [])


@sqlite_only
@pytest.mark.parametrize("name", ["pay", "flow"])
@pytest.mark.parametrize(("idempotent", "run_count"), [(False, 1), (True, 20)])
async def test_only_idempotent_work_repeats_within_a_reply(engine, name, idempotent, run_count):
    pay, paid = make_pay_action(idempotent=idempotent)
    workflow = Workflow("flow", [Phase("pay", [Step(pay, {"amount": 5})])])
    model = ScriptedModel([[PAY_5 if name == "pay" else call("flow")] * 20, "Done"])
    async with engine(make_clerk(pay, workflows=[workflow]), model) as delta:
        result = await delta.send("Pay", budget=LARGE_BUDGET)
    assert (len(paid), len(result.pending_approvals)) == (run_count, 20 - run_count)
    expected = {"amount": 5} if name == "pay" else {}
    assert all(each.arguments == expected for each in result.pending_approvals)


@sqlite_only
async def test_the_model_is_told_of_an_unknown_outcome_inside_its_workflow(engine):
    pay, _ = create_failing_payment()
    workflow = Workflow("flow", [Phase("pay", [Delegate("billing", "Pay")])])
    model = make_team_model(lead=[call("flow"), "Done"], billing=[PAY_5, "Paid"])
    agents = [Agent("lead", workflows=[workflow]), Agent("billing", actions=[pay])]
    async with engine(agents, model) as delta:
        result = await delta.send("Pay", agent="lead", budget=LARGE_BUDGET)
    assert "(unknown)" in get_last_results(model)[0]
    assert (result.status, result.effects[0].outcome) == ("completed", "unknown")
