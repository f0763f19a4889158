"""Output validators and `approval=` predicates that read the task's context."""

from dataclasses import dataclass

import pydantic
import pytest
from support.hook_agents import make_model

from delta_agents import Agent, HookContext, ModelRetry, action
from delta_agents.testing import ScriptedModel, call


@dataclass
class Customer:
    limit: int


class Quote(pydantic.BaseModel):
    total: int


async def check_total(ctx: HookContext[Customer], quote: Quote):
    if quote.total > ctx.deps.limit:
        raise ModelRetry(f"The most is {ctx.deps.limit}.")


async def test_a_validator_sends_the_model_back_with_its_reason(audited):
    agent = Agent("a", output_type=Quote, output_validators=[check_total])
    model = make_model(call("final_answer", total=90), call("final_answer", total=40))
    async with audited([agent], model) as delta:
        result = await delta.send("Quote", deps={"limit": 50})
    assert result.output == Quote(total=40)
    assert "The most is 50." in model.requests[1].messages[-1].text


async def test_four_rejections_fail_the_task_and_a_retry_continues(audited):
    agent = Agent("a", output_type=Quote, output_validators=[check_total])
    model = ScriptedModel([call("final_answer", total=total) for total in (90, 80, 70, 60, 50)])
    async with audited([agent], model) as delta:
        failed = await delta.send("Quote", deps={"limit": 50})
        retried = await delta.wait(await delta.retry(failed))
    assert (failed.code, "The most is 50." in failed.reason) == ("output_invalid", True)
    assert retried.output == Quote(total=50)


@pytest.mark.parametrize(
    ("value", "output", "code"),
    [(Quote(total=1), Quote(total=1), None), (False, None, "hook_failed")],
)
async def test_a_validators_value_replaces_the_output_if_it_has_the_type(
    audited, value, output, code
):
    agent = Agent("a", output_type=Quote, output_validators=[lambda ctx, quote: value])
    async with audited([agent], make_model(call("final_answer", total=9))) as delta:
        result = await delta.send("Quote")
    assert (result.output, result.code) == (output, code)


async def is_over_limit(ctx: HookContext[Customer], arguments):
    return arguments["amount"] > ctx.deps.limit


async def is_large(arguments):
    return arguments["amount"] > 70


@pytest.mark.parametrize(
    ("predicate", "limit", "reason"),
    [
        (is_over_limit, 100, None),
        (is_over_limit, 50, "refund needs approval"),
        (is_large, 100, "refund needs approval"),
        (lambda ctx, arguments: arguments["amount"] > ctx.deps["limit"], 100, None),
        (
            lambda ctx, arguments: None,
            100,
            "the approval= of refund returned None, not True or False",
        ),
        (
            lambda ctx, arguments: ctx.deps["missing"],
            100,
            "the approval= of refund raised KeyError",
        ),
    ],
)
async def test_an_approval_predicate_may_take_ctx_and_be_async(audited, predicate, limit, reason):
    refunds = []

    @action(approval=predicate)
    def refund(amount: int) -> None:
        refunds.append(amount)

    model = make_model([call("refund", amount=80), call("refund", amount=1)], "Done.")
    async with audited([Agent("a", actions=[refund])], model) as delta:
        result = await delta.send("Go", deps={"limit": limit})
        assert [each.why for each in result.pending_approvals] == ([reason] if reason else [])
        assert refunds == ([] if reason else [80, 1])
        while result.pending_approvals:
            await delta.approve(result.pending_approvals[0].id)
            result = await delta.wait(result)
    assert refunds == [80, 1]
