"""The contract again, through the engine: whatever the provider does, its bill fits the budget."""

import threading
from decimal import Decimal

import pytest
from support.provider import API_KEY, Provider, Turn, call
from support.running import start_python_process, wait_until

from delta_agents import Agent, Budget, Delta, Money, PartialOutput, action
from delta_agents.models import Price, Usage, listed_price

BUDGET = Budget(tokens=12_000)
LOOK = call("lookup", order="A1")
LONG = "Shipped. " * 30


@action(idempotent=True)
async def lookup(order: str) -> str:
    """Look up an order."""
    return "shipped"


CLERK = Agent("clerk", instructions="Be brief.", actions=[lookup])


async def run_goal(delta, streaming, goal="Where is A1?", budget=BUDGET):
    if not streaming:
        return await delta.send(goal, agent="clerk", budget=budget)
    return [item async for item in delta.stream(goal, agent="clerk", budget=budget)][-1]


# The script, the task's status or failure code, and whether the true bill can be known.
CASES = {
    "usage": ([Turn(calls=[LOOK], reasoning_tokens=300), LONG], "completed", True),
    "cap": (lambda seen: Turn(LONG, output_tokens=10**5), "budget_exhausted", True),
    "refusal": ([Turn("No.", refusal=True)], "model_refused", True),
    "429": ([Turn(status=429, retry_after=0.01), LONG], "completed", True),
    "5xx": ([Turn(status=500), Turn(status=529), LONG], "completed", True),
    "gateway timeout": ([Turn(LONG, status=504), LONG], "completed", False),
    "broken": ([Turn(LONG, broken=True), LONG], "completed", False),
    "always lost": (lambda seen: Turn(output_tokens=10**5, drop=True), "budget_exhausted", False),
    "missing usage": ([Turn(calls=[LOOK], usage=False), LONG], "completed", False),
}


@pytest.mark.parametrize("case", CASES)
async def test_the_bill_stays_within_the_budget(engine, wire, streaming, case):
    script, outcome, is_known = CASES[case]
    with Provider(script, hidden_prompt_tokens=800) as provider:
        async with engine([CLERK], provider.create_model(wire, max_output_tokens=16_000)) as delta:
            result = await run_goal(delta, streaming)
    assert (result.code or result.status) == outcome, result.reason
    assert result.output == (LONG if outcome == "completed" else None)
    assert 0 < provider.billed <= result.spent.tokens <= BUDGET.tokens
    assert result.spent.tokens == provider.billed or not is_known
    assert all(bool(seen.body.get("stream")) == streaming for seen in provider.requests)


async def test_money_is_recorded_as_billed_with_the_cache_and_stays_within_its_budget(engine, wire):
    price, limit = listed_price("anthropic:claude-haiku-4-5"), Decimal("0.02")

    def script(seen):
        return Turn(calls=[call("lookup", order=str(len(seen.results)))], output_tokens=400)

    with Provider(script) as provider:
        async with engine([CLERK], provider.create_model(wire, price=price)) as delta:
            budget = Budget(tokens=10**6, money=Money(limit, "USD"))
            result = await run_goal(delta, False, budget=budget)
    bill = provider.bill
    used = Usage(bill.input_tokens, bill.output_tokens, bill.cached_tokens, bill.cache_write_tokens)
    assert result.code == "budget_exhausted"
    assert limit / 2 < result.spent.money.value == price.cost(used) <= limit
    assert bool(bill.cached_tokens) == (wire == "anthropic")


async def test_an_overloaded_model_falls_back_to_another_format_at_its_own_price(engine, wire):
    thinking = Turn(calls=[LOOK], reasoning_tokens=100)
    with Provider([thinking, Turn(status=529)]) as first, Provider(["Shipped."]) as second:
        models = [
            first.create_model(wire, price=Price(input=1, output=1, cache_write=1)),
            second.create_model(
                "anthropic", "spare", price=Price(input=7, output=7, cache_write=7)
            ),
        ]
        async with engine([CLERK], models) as delta:
            result = await run_goal(delta, False)
    assert result.output == "Shipped."
    assert result.spent.money.value * 10**6 == first.billed + 7 * second.billed


async def test_the_counter_lets_through_a_goal_whose_bytes_would_not_fit(engine):
    with Provider(["Read."]) as provider:
        async with engine([CLERK], provider.create_model("responses", host="openai")) as delta:
            result = await run_goal(delta, False, goal="plain words " * 1500)
    assert (result.output, provider.counted) == ("Read.", 1)
    assert provider.requests[0].goal.count("plain words") == 1500


async def test_a_wrong_key_fails_the_task_at_once_and_is_never_stored(engine, wire, tmp_path):
    with Provider([], api_key="another") as provider:
        async with engine([CLERK], provider.create_model(wire)) as delta:
            result = await run_goal(delta, False)
            state = await delta.inspect(result.task_id)
    assert (result.code, result.spent.tokens, len(state.turns)) == ("model_error", 0, 1)
    assert "API key is wrong" in result.reason
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert API_KEY not in f"{state}{stored}"


WORKER = """
    import asyncio, sys
    from support.provider import create_model_at
    from delta_agents import Agent, Budget, Delta, action

    @action(idempotent=True)
    async def lookup(order: str) -> str:
        '''Look up an order.'''
        return "shipped"

    async def main(store, url, wire):
        clerk = Agent("clerk", instructions="Be brief.", actions=[lookup])
        async with Delta([clerk], create_model_at(url, wire), store) as delta:
            await delta.send("Where is A1?", agent="clerk", budget=Budget(tokens=30_000))

    asyncio.run(main(*sys.argv[1:]))
"""


async def test_reasoning_blocks_go_back_unchanged_after_a_restart(engine, store, own_wire):
    thinking = Turn("Checking.", [LOOK], reasoning_tokens=200)
    with Provider([thinking, Turn(wait=threading.Event()), "Shipped."]) as provider:
        with start_python_process(WORKER, store, provider.url, own_wire):
            await wait_until(lambda: len(provider.requests) == 2)
        async with engine([CLERK], provider.create_model(own_wire)) as delta:
            (task,) = await delta.tasks()
            result = await delta.wait(task.id)
    before, after = (seen.messages[1] for seen in provider.requests[1:])
    assert result.output == "Shipped."
    assert after == before
    assert after.echo["text"] == "Thought 0 — é\n" + "hm " * 20
    assert after.echo["seal"].endswith("/0==")
    assert provider.billed <= result.spent.tokens <= 30_000


async def test_a_task_continues_on_claude_after_a_deploy_changes_its_instructions(engine, store):
    thinking = Turn("Checking.", [LOOK], reasoning_tokens=200)
    again = Turn(calls=[call("lookup", order="B2")], reasoning_tokens=200)
    deployed = Agent("clerk", instructions="Be thorough.", actions=[lookup])
    with Provider([thinking, Turn(wait=threading.Event()), again, "Shipped."]) as provider:
        with start_python_process(WORKER, store, provider.url, "anthropic"):
            await wait_until(lambda: len(provider.requests) == 2)
        async with engine([deployed], provider.create_model("anthropic")) as delta:
            (task,) = await delta.tasks()
            result = await delta.wait(task.id)
    replies = [each for each in provider.requests[-1].messages if each.role == "assistant"]
    assert (result.output, provider.requests[-1].instructions) == ("Shipped.", "Be thorough.")
    assert [bool(each.echo) for each in replies] == [False, True]


async def test_a_typed_answer_streams_as_partial_values(wire):
    expected = [f"line {index}" for index in range(20)]
    agent = Agent("lister", output_type=list[str])
    with Provider([Turn(calls=[call("final_answer", result=expected)])]) as provider:
        async with Delta([agent], provider.create_model(wire), ":memory:") as delta:
            values = [i.value async for i in delta.stream("List") if isinstance(i, PartialOutput)]
    assert len(values[0]) < len(expected) and values[-1] == expected
