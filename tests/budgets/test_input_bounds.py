"""The input bound: reported usage first, then the host's counter, then an estimate."""

import asyncio
import re

import pytest
from support.conversations import LARGE, POLICY, create_desk, create_script, send_turns
from support.provider import Provider, call
from support.single_agent import make_usd, sqlite_only

from delta_agents import Account, Agent, Budget, Price
from delta_agents.testing import ScriptedModel

PRICE = Price(input=1, output=5)


async def get_first_request(delta, result):
    turn = (await delta.inspect(result.task_id)).turns[0]
    return turn.held.tokens - turn.max_output_tokens, turn.estimated


async def test_reported_usage_bounds_prefix_across_keys_turns_and_restarts(engine):
    with Provider(create_script(400)) as provider:
        for key in ("a", "b", "b"):
            async with engine(create_desk(instructions=POLICY), provider.create_model()) as delta:
                [result] = await send_turns(delta, [1], key=key)
                bound, estimated = await get_first_request(delta, result)
            billed = provider.requests[-2].input_tokens
            assert not estimated
            assert bound > 3 * billed if key == "a" else billed <= bound <= billed + 200


@sqlite_only
async def test_usage_of_long_first_message_is_not_shared(engine):
    with Provider(lambda _: "ok") as provider:
        async with engine(create_desk(instructions=POLICY), provider.create_model()) as delta:
            await delta.send("private words " * 500, key="a", budget=LARGE)
            bound, _ = await get_first_request(delta, await delta.send("Hi", key="b", budget=LARGE))
    assert bound > len(POLICY)


@sqlite_only
async def test_counter_is_asked_when_byte_bound_would_cut_result(engine):
    with Provider([call("find_order", order="A1", words=3000), "Done"]) as provider:
        model = provider.create_model("responses", host="openai", max_output_tokens=300)
        async with engine(create_desk(history=False), model) as delta:
            result = await delta.send("Go")
            turns = (await delta.inspect(result.task_id)).turns
    assert (provider.counted, [turn.estimated for turn in turns]) == (1, [False, False])
    assert "Cut at" not in provider.requests[-1].last


@sqlite_only
@pytest.mark.parametrize("estimates_tokens", [True, False])
async def test_estimate_starts_prompt_that_bytes_would_refuse(engine, estimates_tokens):
    with Provider(["Done"]) as provider:
        model = provider.create_model(estimates_tokens=estimates_tokens)
        async with engine(create_desk(instructions=POLICY * 2), model) as delta:
            result = await delta.send("Hi", key="k")
            turns = (await delta.inspect(result.task_id)).turns
    assert [turn.estimated for turn in turns] == [True] * estimates_tokens
    assert provider.billed <= 10_000


async def test_model_that_bills_above_estimate_gets_no_more_estimates(engine):
    goal = "these are plain words " * 500
    with Provider(lambda _: "Done", hidden_prompt_tokens=5000) as provider:
        for expected_code in (None, "budget_exhausted"):
            async with engine(create_desk(history=False), provider.create_model()) as delta:
                assert (await delta.send(goal)).code == expected_code
    assert len(provider.requests) == 1


@sqlite_only
async def test_failure_on_default_names_budget_that_is_enough(engine):
    async with engine([Agent("a")], ScriptedModel(["ok"])) as delta:
        failed = await delta.send("1," * 8000)
        tokens = int(re.search(r"Budget\(tokens=([\d_]+)\)", failed.reason)[1])
        assert (await delta.send("1," * 8000, budget=Budget(tokens - 1))).status == "failed"
        assert (await delta.send("1," * 8000, budget=Budget(tokens))).output == "ok"


@pytest.mark.parametrize(
    ("agent_budget", "default_budget", "expected_tokens"),
    [(None, None, None), (Budget(70_000), None, 70_000), (None, Budget(80_000), 80_000)],
)
async def test_money_budget_has_only_tokens_that_user_set(
    engine, agent_budget, default_budget, expected_tokens
):
    model = ScriptedModel(["ok"], price=PRICE)
    async with engine(
        [Agent("a", budget=agent_budget)], model, default_budget=default_budget
    ) as delta:
        result = await delta.send("1," * 20_000, budget=Budget(money=make_usd(1)))
        budget = (await delta.inspect(result.task_id)).budget
    assert (result.output, budget.tokens, budget.duration_ms) == ("ok", expected_tokens, 300_000)


async def test_retry_with_money_drops_default_tokens(engine):
    async with engine([Agent("a")], ScriptedModel(["ok"], price=PRICE)) as delta:
        failed = await delta.send("1," * 20_000)
        retried = await delta.retry(failed.task_id, budget=Budget(money=make_usd(1)))
        assert (await delta.wait(retried)).output == "ok"


@pytest.mark.parametrize(("ceiling", "status"), [(500_000, "completed"), (3000, "failed")])
async def test_subtasks_and_token_accounts_work_under_money_budget(engine, ceiling, status):
    delegation = call("delegate", agent="b", goal="words " * 2000)
    model = ScriptedModel([delegation, "found", "ok"], price=PRICE)
    accounts = [Account("team", Budget(tokens=ceiling))]
    async with engine([Agent("a"), Agent("b")], model, accounts=accounts) as delta:
        result = await delta.send("Go", agent="a", account="team", budget=Budget(money=make_usd(1)))
        [account] = await delta.accounts()
    assert result.status == status
    assert account.spent.tokens == result.spent.tokens <= ceiling


async def test_goals_with_money_budgets_run_together_on_a_token_account(engine):
    barrier = asyncio.Barrier(2)

    async def reply_together(_):
        await barrier.wait()
        return "ok"

    model = ScriptedModel(reply_together, price=Price(input=1, output=5, cached_input="0.1"))
    accounts = [Account("team", Budget(tokens=1_500_000))]
    async with engine([Agent("a")], model, accounts=accounts) as delta:
        budget = Budget(money=make_usd("0.05"))
        async with asyncio.TaskGroup() as group:
            for key in ("x", "y"):

                async def send_goal(key=key):
                    result = await delta.send("Go", key=key, account="team", budget=budget)
                    result.raise_for_status()
                    assert (await delta.inspect(result.task_id)).budget.tokens is None

                group.create_task(send_goal())
