"""Whatever the model, the actions and the provider do, the bill stays within the budget."""

import random
from decimal import Decimal

import pytest
from support.provider import Provider, Turn, call
from support.single_agent import has_no_holds, make_clerk, make_usd, sqlite_only
from support.team import LARGE_BUDGET

from delta_agents import Agent, Budget, Context, Cost, action, tool
from delta_agents.models import Price, ToolCall

ALPHABETS = ["the order has shipped ", "0123456789,", "漢字😀é", '"\\\n\0', "ﷺ", " "]
FEE = Decimal("0.004")
SEEDS_PER_TEST = 25


def create_noise(size, alphabet):
    letters = ALPHABETS[alphabet]
    return (letters * (size // len(letters) + 1))[:size]


def random_call(chance, seen):
    size, alphabet = int(10 ** chance.uniform(0, 4.7)), chance.randrange(len(ALPHABETS))
    return chance.choice(
        [
            call("fetch", size=size, alphabet=alphabet),
            call("fetch", size=size, alphabet=alphabet),
            call("pay", fail=chance.random() < 0.3),
            call("read_result", ref=str(chance.randrange(3)), offset=size),
            call("delegate", agent="helper", goal=create_noise(size // 20 + 1, alphabet) + "."),
            call("send_message", to="helper", payload=create_noise(size // 20 + 1, alphabet)),
            ToolCall(
                chance.choice([*seen.tools, "no such"]), "{" + create_noise(size // 50, alphabet)
            ),
        ]
    )


def random_turn(chance, seen):
    turn = Turn("Done", reasoning_tokens=chance.choice([0, 0, 300, 2000]))
    if chance.random() < 0.85:
        turn.calls = [random_call(chance, seen) for _ in range(chance.choice([1, 1, 2, 5]))]
    faults = [
        *[("status", status) for status in (429, 500, 504)],
        *[("drop", True), ("broken", True), ("usage", False), ("output_tokens", 10**5)],
    ]
    if chance.random() < 0.25:
        setattr(turn, *chance.choice(faults))
    elif chance.random() < 0.3 and seen.cap > turn.reasoning_tokens + 2000:
        turn.output_tokens = seen.cap - turn.reasoning_tokens
    return turn


async def run_seed(engine, seed):
    """Checks one random task, and returns how it ended and the share of its budget billed."""
    chance, fees = random.Random(seed), []

    @tool
    async def fetch(size: int, alphabet: int) -> str:
        return create_noise(size, alphabet)

    @action(estimated_cost=Cost(money=make_usd(FEE)))
    async def pay(ctx: Context, fail: bool) -> None:
        fees.append(FEE)
        if fail:
            raise ConnectionError

    tokens = int(10 ** chance.uniform(3.3, 5))
    money = make_usd(f"{10 ** chance.uniform(-2, 0):.4f}") if seed % 2 else None
    hidden, wire = chance.choice([0, 200, 800]), chance.choice(["chat", "responses"])

    def script(seen):
        # Seeded by the request, so that the order in which threads arrive changes nothing.
        return random_turn(
            random.Random(f"{seed} {seen.input_tokens} {seen.cap} {tries(seen)}"), seen
        )

    def tries(seen):
        return sum(each.messages == seen.messages for each in provider.requests)

    with Provider(script, hidden_prompt_tokens=hidden) as provider:
        model = provider.create_model(wire, price=Price(input=3, output=15))
        team = [Agent(name, actions=[pay], tools=[fetch]) for name in ("lead", "helper")]
        async with engine(team, model, risk_threshold=6, max_steps=12) as delta:
            budget = Budget(tokens, money=money)
            result = await delta.send("Go", agent="lead", key=str(seed), budget=budget)
            if result.status == "blocked":
                result = await delta.abort(result)
            state = await delta.inspect(result.task_id)
    bill = provider.bill
    price = Decimal(3 * bill.input_tokens + 15 * bill.output_tokens) / 10**6 + sum(fees)
    assert result.code not in ("internal_error", "model_unusable"), (seed, result.reason)
    assert bill.tokens <= result.spent.tokens <= tokens, seed
    assert not money or price <= result.spent.money.value <= money.value, seed
    assert has_no_holds(state), seed
    return result.code or result.status, max(
        bill.tokens / tokens, (money and price / money.value) or 0
    )


@sqlite_only
@pytest.mark.parametrize("first_seed", [0, SEEDS_PER_TEST])
async def test_no_random_script_takes_the_bill_past_the_budget(engine, first_seed):
    runs = [await run_seed(engine, first_seed + n) for n in range(SEEDS_PER_TEST)]
    assert {"completed", "budget_exhausted"} <= {ending for ending, _ in runs}
    assert max(share for _, share in runs) > 0.85, "no run came near its budget"


async def ten_steps(engine, budget):
    @action
    async def lookup(order: str) -> str:
        """Look up an order."""
        return f"Order {order} was shipped on Monday and should arrive by the end of the week."

    with Provider(
        [*(call("lookup", order=f"A{n}") for n in range(10)), "All shipped."]
    ) as provider:
        async with engine(make_clerk(lookup), provider.create_model()) as delta:
            return await delta.send("Check ten orders", budget=budget), provider.billed


@sqlite_only
async def test_a_ten_step_task_completes_on_115_percent_of_its_true_bill(engine):
    _, true_bill = await ten_steps(engine, LARGE_BUDGET)
    result, billed = await ten_steps(engine, Budget(tokens=int(true_bill * 1.15)))
    assert result.output == "All shipped.", result.reason
    assert result.spent.tokens == billed
