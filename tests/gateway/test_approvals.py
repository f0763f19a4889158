"""An approval covers one call with its exact arguments, once."""

import asyncio
import math
from decimal import Decimal
from itertools import count

import pydantic
import pytest
from support.provider import Provider, call
from support.running import start_python_process, wait_until
from support.single_agent import (
    get_last_results,
    make_clerk,
    make_per_task_model,
    make_refund_action,
    sqlite_only,
)
from support.team import LARGE_BUDGET

from delta_agents import Budget, Clock, ConflictError, InvalidArgumentError, NotFoundError, action
from delta_agents.models import ToolCall
from delta_agents.testing import ScriptedModel


def over_fifty(arguments):
    return arguments["amount"] > 50


async def blocked_on(delta, target=None):
    result = await (delta.wait(target) if target else delta.send("Refund", budget=LARGE_BUDGET))
    assert (result.status, result.code) == ("blocked", "approval_needed"), result
    return result, *result.pending_approvals


@pytest.mark.parametrize("second", [5, 1_000_000])
async def test_each_call_needs_its_own_approval(engine, second):
    refund, paid = make_refund_action(approval=True)
    with Provider([call("refund", amount=5), call("refund", amount=second), "Done"]) as provider:
        async with engine(make_clerk(refund), provider.create_model()) as delta:
            result, first = await blocked_on(delta)
            assert (first.action, first.arguments["amount"], paid) == ("refund", 5, [])
            await delta.approve(first.id, by="ops")
            result, again = await blocked_on(delta, result)
    assert (again.arguments["amount"], paid) == (second, [5])
    assert again.id != first.id
    assert result.spent.tokens == provider.billed


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("accepted", [0, 1])
async def test_two_approvals_of_one_reply_are_listed_together_and_decided_apart(
    engine, order, accepted
):
    refund, paid = make_refund_action(approval=True)
    with Provider([[call("refund", amount=1), call("refund", amount=2)], "Done"]) as provider:
        async with engine(make_clerk(refund), provider.create_model()) as delta:
            result, *listed = await blocked_on(delta)
            assert [each.arguments["amount"] for each in listed] == [1, 2]
            assert list(await delta.approvals()) == listed
            for index in order:
                assert (await delta.wait(result)).status == "blocked"
                await (delta.approve if index == accepted else delta.reject)(listed[index].id)
            assert (await delta.wait(result)).output == "Done"
    assert paid == [accepted + 1]
    assert "rejected" in provider.requests[-1].results[1 - accepted]


async def test_edited_arguments_run_and_the_model_is_told_what_ran(engine):
    refund, paid = make_refund_action(approval=over_fifty)
    with Provider([call("refund", amount=100, order="B2"), "Done"]) as provider:
        async with engine(make_clerk(refund), provider.create_model()) as delta:
            result, approval = await blocked_on(delta)
            decided = await delta.approve(approval.id, by="ops", arguments={"amount": 75})
            assert (await delta.wait(result)).status == "completed"
    assert paid == [75]
    assert (decided.decided_by, decided.arguments) == ("ops", {"amount": 75, "order": "B2"})
    assert '"amount":75' in provider.requests[-1].last


async def test_a_rejected_call_does_not_run_nor_go_out_as_smaller_ones(engine):
    refund, paid = make_refund_action(approval=over_fifty)
    halves = [call("refund", amount=50), call("refund", amount=50)]
    with Provider([call("refund", amount=100), halves, "Done"]) as provider:
        async with engine(make_clerk(refund), provider.create_model()) as delta:
            result, approval = await blocked_on(delta)
            await delta.reject(approval.id, reason="Out of warranty", by="ops")
            _, *smaller = await blocked_on(delta, result)
    assert (paid, len(smaller)) == ([], 2)
    assert "Out of warranty" in provider.requests[-1].last


@sqlite_only
async def test_a_rejection_binds_the_smaller_calls_of_the_same_reply(engine):
    refund, paid = make_refund_action(approval=over_fifty)
    model = ScriptedModel([[call("refund", amount=100), call("refund", amount=50)]])
    async with engine(make_clerk(refund), model) as delta:
        result, approval = await blocked_on(delta)
        await delta.reject(approval.id)
        _, smaller = await blocked_on(delta, result)
    assert (smaller.arguments["amount"], paid) == (50, [])


async def test_a_rejection_still_binds_the_retry_but_not_the_next_goal(engine):
    refund, paid = make_refund_action(approval=over_fifty)
    small = call("refund", amount=50)
    model = ScriptedModel([call("refund", amount=100), RuntimeError(), small, small, "Done"])
    async with engine(make_clerk(refund), model) as delta:
        result, approval = await blocked_on(delta)
        await delta.reject(approval.id)
        assert (await delta.wait(result)).status == "failed"
        retried, _ = await blocked_on(delta, await delta.retry(result.task_id))
        await delta.abort(retried)
        assert (await delta.send("Another")).status == "completed"
    assert paid == [50]


APPROVER = """
    import sys
    from delta_agents import ConflictError, SyncDelta
    with SyncDelta(store=sys.argv[1]) as delta:
        print("ready", flush=True)
        try:
            print(delta.approve(sys.argv[2], by="there").decided_by)
        except ConflictError:
            print("conflict")
"""


async def test_of_two_processes_that_decide_one_approval_only_one_counts(engine, store):
    refund, paid = make_refund_action(approval=True)
    with Provider([call("refund", amount=5), "Done"]) as provider:
        async with engine(make_clerk(refund), provider.create_model()) as delta:
            result, approval = await blocked_on(delta)
            with start_python_process(APPROVER, store, approval.id) as other:
                await asyncio.to_thread(other.stdout.readline)
                try:
                    here = (await delta.approve(approval.id, by="here")).decided_by
                except ConflictError:
                    here = "conflict"
                there = (await asyncio.to_thread(other.stdout.readline)).strip()
            assert (here, there) in [("here", "conflict"), ("conflict", "there")]
            assert (await delta.wait(result)).status == "completed"
            with pytest.raises(ConflictError, match=r"already decided by '.?here'"):
                await delta.reject(approval.id)
    assert paid == [5]


async def test_an_approval_is_void_after_an_abort(engine):
    refund, paid = make_refund_action(approval=True)
    async with engine(make_clerk(refund), ScriptedModel([call("refund", amount=5)])) as delta:
        result, approval = await blocked_on(delta)
        await delta.abort(result)
        with pytest.raises(ConflictError, match="void"):
            await delta.approve(approval.id)
        assert (await delta.approvals(), paid) == ([], [])


async def test_an_approval_survives_a_restart_and_needs_no_agents_to_decide(engine):
    refund, paid = make_refund_action(approval=True)
    model = ScriptedModel([call("refund", amount=Decimal("19.99")), "Done"])
    async with engine(make_clerk(refund), model) as delta:
        result, approval = await blocked_on(delta)
    async with engine() as bare:
        assert list(await bare.approvals()) == [approval]
        await bare.approve(approval.id)
    async with engine(make_clerk(refund), model) as delta:
        assert (await delta.wait(result)).output == "Done"
    assert paid == [Decimal("19.99")]


async def test_an_approval_expires_as_a_rejection_after_seven_days(engine):
    class Later(Clock):
        days = 0

        def now(self):
            return super().now() + self.days * 86_400_000

    refund, paid = make_refund_action(approval=True)
    model, clock = ScriptedModel([call("refund", amount=5), "Done"]), Later()
    async with engine(make_clerk(refund), model, clock=clock) as delta:
        result, approval = await blocked_on(delta)
        assert (approval.expires_at - approval.created_at).days == 7
        clock.days = 8
        with pytest.raises(ConflictError, match="expired"):
            await delta.approve(approval.id)
        await wait_until(lambda: model.request_count == 2)
        assert (await delta.wait(result)).status == "completed"
    assert paid == []
    assert "rejected" in get_last_results(model)[0]


@sqlite_only
async def test_time_spent_waiting_for_a_person_is_not_charged(engine):
    class Later(Clock):
        ahead = 0

        def now(self):
            return super().now() + self.ahead

    refund, _ = make_refund_action(approval=True)
    model, clock = ScriptedModel([call("refund", amount=5), "Done"]), Later()
    async with engine(make_clerk(refund), model, clock=clock) as delta:
        result = await delta.send("Refund", budget=Budget(duration_ms=60_000))
        clock.ahead = 3_600_000
        await delta.approve(result.pending_approvals[0].id)
        assert (await delta.wait(result)).status == "completed"


@sqlite_only
async def test_an_edit_that_breaks_the_schema_leaves_the_approval_pending(engine):
    refund, paid = make_refund_action(approval=True)
    async with engine(make_clerk(refund), ScriptedModel([call("refund", amount=5)])) as delta:
        _, approval = await blocked_on(delta)
        for edit in ({"amount": "lots"}, {"colour": "red"}, {"amount": float("nan")}):
            with pytest.raises(InvalidArgumentError, match="still pending"):
                await delta.approve(approval.id, arguments=edit)
        assert (list(await delta.approvals()), paid) == ([approval], [])
        with pytest.raises(NotFoundError, match="approval_0"):
            await delta.approve("approval_0")


@sqlite_only
async def test_edited_arguments_pass_the_prerequisites_again_and_the_model_hears_of_the_edit(
    engine,
):
    @action
    async def lookup(order: str) -> str:
        return "found"

    refund, paid = make_refund_action(approval=True, requires=[lookup])
    model = ScriptedModel([call("lookup", order="A1"), call("refund", amount=5), "Done"])
    async with engine(make_clerk(lookup, refund), model) as delta:
        result, approval = await blocked_on(delta)
        await delta.approve(approval.id, arguments={"order": "Z9"})
        await delta.wait(result)
    assert paid == []
    assert "needs a successful lookup" in get_last_results(model)[-1]
    assert "Z9" in get_last_results(model)[-1]


@sqlite_only
@pytest.mark.parametrize(
    ("options", "settings", "status"),
    [
        ({"approval": over_fifty}, {}, "completed"),
        ({"approval": lambda arguments: arguments["amount"] == Decimal("0.1")}, {}, "blocked"),
        ({"approval": lambda arguments: arguments["missing"]}, {}, "blocked"),
        ({"risk": 3}, {}, "completed"),
        ({"risk": 4}, {}, "blocked"),
        ({"risk": 5, "approval": lambda arguments: False}, {}, "blocked"),
        ({"risk": 2}, {"risk_threshold": 2}, "blocked"),
    ],
)
async def test_predicates_and_declared_risk_decide_who_is_asked(engine, options, settings, status):
    refund, paid = make_refund_action(**options)
    model = ScriptedModel([call("refund", amount=0.1), "Done"])
    async with engine(make_clerk(refund), model, **settings) as delta:
        assert (await delta.send("Refund")).status == status
    assert len(paid) == (status == "completed")


class Payment(pydantic.BaseModel):
    amount: float


@sqlite_only
@pytest.mark.parametrize("amount", ["NaN", '"NaN"', '"nan"', '"-inf"', "-1e999"])
async def test_a_number_that_is_not_finite_cannot_slip_past_a_predicate(engine, amount):
    paid = []

    @action(approval=lambda arguments: arguments["payment"].amount > 50)
    async def pay(payment: Payment) -> None:
        paid.append(payment)

    model = ScriptedModel([ToolCall("pay", f'{{"payment":{{"amount":{amount}}}}}'), "Done"])
    async with engine(make_clerk(pay), model) as delta:
        await delta.send("Pay")
    assert paid == []


@pytest.mark.parametrize("digits", [23, 400])
async def test_the_approver_sees_a_long_number_exactly(engine, digits):
    number, paid = int("7" * digits), []

    @action(approval=True)
    async def pay(account: int) -> None:
        paid.append(account)

    async with engine(
        make_clerk(pay), ScriptedModel([call("pay", account=number), "Done"])
    ) as delta:
        result, approval = await blocked_on(delta)
        assert int(approval.arguments["account"]) == number
        await delta.approve(approval.id)
        await delta.wait(result)
    assert paid == [number]


@sqlite_only
async def test_what_runs_is_what_was_shown_even_if_a_default_is_computed(engine):
    ran = []

    class Transfer(pydantic.BaseModel):
        batch: int = pydantic.Field(default_factory=count().__next__)

    @action(approval=True)
    async def pay(transfer: Transfer) -> None:
        ran.append(transfer.batch)

    async with engine(make_clerk(pay), ScriptedModel([call("pay", transfer={}), "Done"])) as delta:
        result, approval = await blocked_on(delta)
        await delta.approve(approval.id)
        await delta.wait(result)
    assert ran == [approval.arguments["transfer"]["batch"]]


@sqlite_only
async def test_an_approval_is_asked_again_if_a_deploy_changes_the_action(engine):
    refund, _ = make_refund_action(approval=True)
    model, paid = ScriptedModel([call("refund", amount=5), "Done"]), []

    @action(name="refund", approval=True)
    async def changed(amount: Decimal, order: str, times: int = 100) -> None:
        paid.append(times)

    async with engine(make_clerk(refund), model) as delta:
        result, approval = await blocked_on(delta)
    async with engine(make_clerk(changed), model) as delta:
        await delta.approve(approval.id)
        _, again = await blocked_on(delta, result)
    assert (again.arguments["times"], paid) == (100, [])


@pytest.mark.parametrize(
    ("predicate", "why"), [(lambda _: None, "returned None"), (lambda a: a["amont"], "KeyError")]
)
async def test_a_predicate_that_cannot_decide_asks_and_says_why(engine, predicate, why):
    refund, paid = make_refund_action(approval=predicate)
    async with engine(
        make_clerk(refund), make_per_task_model(call("refund", amount=1), "Done")
    ) as delta:
        [approval] = (await delta.send("Refund")).pending_approvals
    assert (why in approval.why, paid) == (True, [])


async def test_an_approved_decimal_keeps_its_places(engine):
    refund, paid = make_refund_action(approval=True)
    async with engine(
        make_clerk(refund), make_per_task_model(call("refund", amount="120.10"), "Done")
    ) as delta:
        blocked = await delta.send("Refund")
        await delta.approve(blocked.pending_approvals[0].id)
        await delta.wait(blocked)
    assert list(map(str, paid)) == ["120.10"]


@sqlite_only
async def test_an_infinite_default_is_accepted_whatever_the_other_arguments_say(engine):
    limits = []

    @action
    async def search(query: str, max_price: float = math.inf) -> None:
        limits.append(max_price)

    model = ScriptedModel([call("search", query="information on bananas"), "Done"])
    async with engine(make_clerk(search), model) as delta:
        await delta.send("Search")
    assert limits == [math.inf]
