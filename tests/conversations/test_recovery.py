"""A conversation goes on after a retry, a deploy, a fallback or a turn that failed."""

import itertools

import pytest
from support.conversations import (
    LARGE,
    POLICY,
    create_desk,
    create_script,
    join_texts,
    list_events,
    send_turns,
)
from support.provider import Provider, Turn, call
from support.single_agent import sqlite_only

from delta_agents import Agent, Budget, Money, Price, action, testing
from delta_agents.audit import check_store
from delta_agents.testing import ScriptedModel

PRICE = Price(input=1, output=5)


async def test_retry_of_compacted_turn_stays_compacted_and_within_budget(engine, store):
    steps = [call("find_order", order=f"A{n}", words=500) for n in range(40)]
    with Provider(lambda _: steps.pop(0) if steps else "Done") as provider:
        async with engine(create_desk(), provider.create_model(max_output_tokens=500)) as delta:
            failed = await delta.send("Go", key="k", budget=Budget(tokens=60_000))
            assert failed.code == "budget_exhausted"
            steps.clear()
            billed, previous = provider.billed, provider.requests[-1]
            result = await delta.wait(await delta.retry(failed.task_id, budget=Budget(5000)))
            assert provider.billed - billed <= 5000
            assert result.output == "Done"
            assert join_texts(provider.requests[-1]).startswith(join_texts(previous))
        async with engine(create_desk(), provider.create_model(max_output_tokens=500)) as delta:
            billed = provider.billed
            assert (await delta.send("Thanks", key="k", budget=Budget(5000))).output == "Done"
            assert provider.billed - billed <= 5000
    assert await check_store(store) == []


@sqlite_only
async def test_compacted_task_keeps_its_results_when_deploy_turns_history_off(engine):
    @action(approval=True)
    async def refund() -> str:
        """Refund the order."""
        return "Refunded."

    steps = [Turn("thinking aloud " * 150, [call("find_order", order=f"A{n}")]) for n in range(14)]
    with Provider([*steps, call("refund"), "Done"]) as provider:
        limits = {"context_window": 6000, "max_output_tokens": 700}
        async with engine(create_desk(actions=[refund]), provider.create_model(**limits)) as delta:
            blocked = await delta.send("Go", key="k", budget=LARGE)
            assert await list_events(delta, "compacted")
        async with engine(
            create_desk(False, actions=[refund]), provider.create_model(**limits)
        ) as delta:
            await delta.approve(blocked.pending_approvals[0].id)
            assert (await delta.wait(blocked)).output == "Done"
    assert provider.requests[-1].last == "Refunded."


@sqlite_only
async def test_history_returns_after_fallback_refused_its_size(engine):
    script, is_down = create_script(300), False
    with (
        Provider(lambda seen: Turn(status=503) if is_down else script(seen)) as primary,
        Provider(script, context_window=2000) as fallback,
    ):
        models = [
            primary.create_model(),
            fallback.create_model(name="small", max_output_tokens=300),
        ]
        async with engine(create_desk(), models) as delta:
            await send_turns(delta, range(8))
            is_down = True
            await send_turns(delta, [8])
            is_down = False
            await send_turns(delta, [9])
    assert fallback.too_long
    assert "Order A0 is packed" in join_texts(primary.requests[-1])


@pytest.mark.parametrize("context_window", [6000, None])
async def test_goal_over_context_window_does_not_cost_later_turns_their_history(
    engine, context_window
):
    with Provider(lambda _: "ok", context_window=6000) as provider:
        model = provider.create_model(context_window=context_window, max_output_tokens=300)
        async with engine(create_desk(), model) as delta:
            await delta.send("My order is A1", key="k", budget=LARGE)
            failed = await delta.send("plain words " * 9000, key="k", budget=LARGE)
            refusal_count = provider.too_long
            result = await delta.send("Sorry", key="k", budget=LARGE)
    assert (failed.code, result.output) == ("context_full", "ok")
    assert provider.requests[-1].goal == "My order is A1"
    assert provider.too_long == refusal_count


@sqlite_only
async def test_tool_list_is_the_same_under_token_and_money_budgets(engine):
    model = ScriptedModel(lambda _: "ok", price=PRICE)
    async with engine([*create_desk(team="shop"), Agent("stock", team="shop")], model) as delta:
        for budget in (LARGE, Budget(money=Money(1, "USD"))):
            await delta.send("Hi", agent="desk", key="k", budget=budget)
    assert model.requests[0].tools == model.requests[1].tools


def create_lookup_model():
    """Makes three calls for a goal that starts with "Where", and obeys the low-budget warning."""
    order_numbers = itertools.count()

    def build_reply(request):
        texts = [message.text for message in request.messages]
        goal_index = max(i for i, text in enumerate(texts) if text.startswith(("Where", "Note")))
        result_count = sum(text.startswith(("Order", "[Removed")) for text in texts[goal_index:])
        if result_count >= 3 or texts[goal_index].startswith("Note"):
            return "All of it is packed."
        if "Budget nearly spent" in texts[-1]:
            return "PARTIAL: not finished"
        return testing.call("find_order", order=f"A{next(order_numbers)}", words=30)

    return ScriptedModel(build_reply, price=PRICE, max_output_tokens=1000)


@sqlite_only
@pytest.mark.parametrize("budget", [None, Budget(money=Money("0.02", "USD"))])
async def test_growing_history_does_not_fail_turns_of_several_requests(engine, budget):
    async with engine(create_desk(instructions=POLICY[:1500]), create_lookup_model()) as delta:
        codes = [(await delta.send("Where is it?", key="k", budget=budget)).code for _ in range(50)]
        assert codes == [None] * 50
        assert await list_events(delta, "compacted")
        assert await list_events(delta, "compaction_undone") == []


@sqlite_only
async def test_turn_after_exhausted_one_leaves_budget_for_its_calls(engine):
    async with engine(create_desk(), create_lookup_model()) as delta:
        for _ in range(23):
            await delta.send("Note " + "plain words " * 130, key="k", budget=LARGE)
        codes = [(await delta.send("Where is it?", key="k")).code for _ in range(3)]
    assert codes == ["budget_exhausted", None, None]
