"""Subtasks are funded from their parent, and what they leave comes back once."""

import asyncio
from decimal import Decimal

import pytest
from support.provider import Provider, Turn
from support.team import (
    LARGE_BUDGET,
    Gate,
    SteppedClock,
    echo_results,
    get_agent_requests,
    get_roster_entry,
    iter_task_states,
    make_delegate_call,
    make_pay_action,
    make_team,
    make_team_model,
    wait_for_queue_length,
)

from delta_agents import Agent, Budget, Context, Cost, Money, Price, action
from delta_agents.models import Reply, Usage
from delta_agents.testing import call

PRICE = Price(input="1", output="2")


def own_tokens(state):
    return sum(turn.cost.tokens for turn in state.turns)


@pytest.mark.parametrize(("each_spends", "third"), [(500, "done"), (3900, "Refused")])
async def test_a_third_child_starts_only_if_refunds_cover_it(engine, each_spends, third):
    gate = Gate(Reply("done", usage=Usage(each_spends - 10, 10)))
    asks = [make_delegate_call(name, budget={"tokens": 4000}) for name in "bcd"]
    model = make_team_model(a=[asks, echo_results], b=[gate], c=[gate], d=[gate])
    async with engine(make_team(*"abcd"), model) as delta:
        root = await delta.submit("go", agent="a", budget=Budget(tokens=12_000))
        await gate.wait_for_arrivals(2)
        state = await delta.inspect(root.task_id)
        assert [child.budget.tokens for child in state.children] == [4000, 4000]
        assert state.held.tokens == 8000
        gate.open_gate()
        assert (await delta.wait(root)).output.startswith(f"done | done | {third}")
        state = await delta.inspect(root.task_id)
    assert state.spent.tokens == own_tokens(state) + each_spends * len(state.children)
    assert (state.held.tokens, state.remaining.tokens) == (0, 12_000 - state.spent.tokens)


async def test_the_root_of_a_deep_tree_is_charged_the_whole_bill(engine):
    def script(seen):
        level = int(seen.instructions)
        if seen.results or level == 3:
            return f"{level}({''.join(seen.results)})"
        return make_delegate_call(f"level{level + 1}")

    agents = [Agent(f"level{n}", str(n)) for n in range(4)]
    with Provider(script) as provider:
        async with engine(agents, provider.create_model(price=PRICE)) as delta:
            budget = Budget(tokens=50_000, money=Money("1", "USD"))
            result = await delta.send("go", agent="level0", budget=budget)
    bill = provider.bill
    assert (result.output, result.spent.tokens) == ("0(1(2(3())))", bill.tokens)
    assert result.spent.money.value == Decimal(bill.input_tokens + 2 * bill.output_tokens) / 10**6


async def test_children_that_name_no_amount_split_every_axis_and_are_refunded(engine):
    gate = Gate()
    model = make_team_model(
        a=[[make_delegate_call("b"), make_delegate_call("c")], echo_results],
        b=[gate],
        c=[gate],
        options={"price": PRICE},
    )
    budget = Budget(40_000, 60_000, latency_ms=50_000, memory=1000, money=Money("1", "USD"))
    async with engine(make_team(*"abc"), model) as delta:
        root = await delta.submit("go", agent="a", budget=budget)
        await gate.wait_for_arrivals(2)
        state = await delta.inspect(root.task_id)
        gate.open_gate()
        await delta.wait(root)
        ended = await delta.inspect(root.task_id)
    one, two = (child.budget for child in state.children)
    for axis in ("tokens", "latency_ms", "memory"):
        whole, shares = getattr(budget, axis), (getattr(one, axis), getattr(two, axis))
        assert shares == pytest.approx(shares[::-1], abs=1)
        assert whole / 2 < sum(shares) == getattr(state.held, axis) <= whole
        assert getattr(ended.held, axis) == 0
        assert getattr(ended.remaining, axis) == whole - getattr(ended.spent, axis)
    assert Decimal("0.9") < one.money.value + two.money.value == state.held.money.value < 1
    assert ended.remaining.money.value == 1 - ended.spent.money.value
    assert min(one.duration_ms, two.duration_ms) > 30_000, "time is never split"


@pytest.mark.parametrize(
    ("axis", "amount"), [("tokens", 20_000), ("latency_ms", 10**6), ("memory", 101), ("money", 2)]
)
async def test_asking_for_more_than_fits_is_refused_back_to_the_model(engine, axis, amount):
    model = make_team_model(
        a=[make_delegate_call("b", budget={axis: amount}), echo_results], options={"price": PRICE}
    )
    budget = Budget(10_000, latency_ms=50_000, memory=100, money=Money("1", "USD"))
    async with engine(make_team("a", "b"), model) as delta:
        result = await delta.send("go", agent="a", budget=budget)
        assert len(await delta.tasks()) == 1
    assert result.output.startswith("Refused") and axis in result.output


async def test_a_parent_can_answer_after_its_child_spends_everything(engine):
    async def spend_it_all(_):
        state = await delta.inspect((await get_roster_entry(delta, "b")).task_id)
        return Reply("word " * 1500, usage=Usage(state.budget.tokens - 10, 10))

    model = make_team_model(a=[make_delegate_call("b"), "answered"], b=[spend_it_all])
    async with engine(make_team("a", "b"), model) as delta:
        result = await delta.send("go", agent="a")
        state = await delta.inspect(result.task_id)
    assert result.output == "answered"
    assert state.children[0].budget.tokens <= 10_000 - 2 * state.turns[0].cost.tokens - 1024


async def test_children_run_one_at_a_time_when_half_would_not_cover_a_first_call(engine):
    agents = [Agent("a"), *make_team("b", "c", instructions="Be thorough. " * 300)]
    gate = Gate()
    model = make_team_model(
        a=[[make_delegate_call("b", "b"), make_delegate_call("c", "c")], echo_results],
        b=[gate],
        c=[gate],
    )
    async with engine(agents, model) as delta:
        root = await delta.submit("go", agent="a")
        await gate.wait_for_arrivals()
        assert len(await delta.tasks()) == 2
        gate.open_gate()
        assert (await delta.wait(root)).output == "b | c"


async def test_an_agents_own_budget_caps_its_subtasks(engine):
    agents = [Agent("a"), Agent("b", budget=Budget(tokens=3000))]
    async with engine(
        agents, make_team_model(a=[make_delegate_call("b"), echo_results], b=["ok"])
    ) as delta:
        result = await delta.send("go", agent="a", budget=LARGE_BUDGET)
        assert (await delta.inspect(result.task_id)).children[0].budget.tokens == 3000


async def test_a_childs_overrun_is_recorded_up_the_tree(engine):
    @action(estimated_cost=Cost(tokens=10))
    async def splurge(ctx: Context) -> str:
        ctx.report(Cost(tokens=50_000))
        return "oops"

    model = make_team_model(
        a=[make_delegate_call("b"), echo_results], b=[call("splurge"), echo_results]
    )
    async with engine([Agent("a"), Agent("b", actions=[splurge])], model) as delta:
        result = await delta.send("go", agent="a")
    assert (result.status, result.code) == ("failed", "budget_exhausted")
    assert result.spent.tokens > 50_000


class TestTheClockOfATree:
    @pytest.fixture
    def clock(self):
        return SteppedClock()

    async def test_it_runs_once_while_two_children_work(self, engine, clock):
        gate = Gate()
        model = make_team_model(
            a=[[make_delegate_call("b"), make_delegate_call("c")], echo_results], b=[gate], c=[gate]
        )
        async with engine(make_team(*"abc"), model, clock=clock) as delta:
            root = await delta.submit("go", agent="a", budget=LARGE_BUDGET)
            await gate.wait_for_arrivals(2)
            clock.advance_time(100_000)
            gate.open_gate()
            assert 100_000 <= (await delta.wait(root)).spent.duration_ms < 200_000

    async def test_it_stops_while_a_child_waits_for_a_person(self, engine, clock):
        agents = [Agent("a"), Agent("b", actions=[make_pay_action(approval=True)[0]])]
        model = make_team_model(
            a=[make_delegate_call("b"), echo_results], b=[call("pay", amount=1), echo_results]
        )
        async with engine(agents, model, clock=clock) as delta:
            blocked = await delta.send("go", agent="a")
            clock.advance_time(3_600_000)
            await delta.approve(blocked.pending_approvals[0].id)
            assert (await delta.wait(blocked)).output == "paid 1"

    async def test_it_stops_while_a_delegation_is_queued(self, engine, clock):
        gate = Gate()
        model = make_team_model(a=[make_delegate_call("b"), echo_results], b=[gate])
        async with engine(make_team("a", "b"), model, clock=clock) as delta:
            await delta.submit("other", agent="b")
            root = await delta.submit("go", agent="a", budget=Budget(duration_ms=60_000))
            await wait_for_queue_length(delta, "b", 1)
            clock.advance_time(100_000)
            gate.open_gate()
            assert (await delta.wait(root)).output == "Help"

    async def test_running_out_aborts_descendants_and_retry_resumes_them(self, engine, clock):
        (pay, paid), gate = make_pay_action(), Gate(echo_results)
        agents = [*make_team("a", "b"), Agent("c", actions=[pay])]
        model = make_team_model(
            a=[make_delegate_call("b"), echo_results],
            b=[make_delegate_call("c"), echo_results],
            c=[call("pay", amount=5), gate],
        )
        async with engine(agents, model, clock=clock) as delta:
            root = await delta.submit("go", agent="a", budget=Budget(100_000, 60_000))
            await gate.wait_for_arrivals()
            clock.advance_time(61_000)
            gate.open_gate()
            failed = await delta.wait(root)
            tree = list(iter_task_states(await delta.inspect(root.task_id)))
            assert (failed.code, failed.effects[0].action) == ("budget_exhausted", "pay")
            assert [each.status for each in tree] == ["failed", "aborted", "aborted"]
            retried = await delta.wait(await delta.retry(root.task_id))
            resumed = list(iter_task_states(await delta.inspect(retried.task_id)))
        assert (retried.output, paid) == ("paid 5", [5])
        assert [each.retry_of for each in resumed] == [each.id for each in tree]
        assert len(get_agent_requests(model, "b")) == 2

    async def test_the_roots_deadline_cancels_a_descendants_call(self, engine):
        async def hang(_):
            await asyncio.Event().wait()

        async with engine(
            make_team("a", "b"),
            make_team_model(a=[make_delegate_call("b"), echo_results], b=[hang]),
        ) as delta:
            result = await delta.send("go", agent="a", budget=Budget(duration_ms=300))
            assert await delta.tasks(status="running") == []
        assert result.code == "budget_exhausted" and "duration_ms" in result.reason


@action(idempotent=True, estimated_cost=Cost(duration_ms=2000))
async def lookup_order(order_id: str) -> dict:
    """Look up an order."""
    return {"order_id": order_id, "status": "delivered", "total": "42.00"}


@action(requires=[lookup_order], approval=lambda args: args["amount"] > 50)
def refund(ctx: Context, order_id: str, amount: Decimal) -> str:
    """Refund an order."""
    return f"Refunded {amount}."


@pytest.mark.parametrize("wire", ["chat", "responses", "anthropic"])
@pytest.mark.parametrize(("reasoning", "hidden"), [(300, 0), (0, 800)])
async def test_a_support_desk_refunds_on_the_default_budget(engine, wire, reasoning, hidden):
    agents = [
        Agent(
            "triage",
            "Route each request to the right teammate.",
            team="support",
            description="Routes requests.",
        ),
        Agent(
            "billing",
            "Look the order up, then refund it.",
            team="support",
            description="Handles refunds.",
            actions=[lookup_order, refund],
        ),
    ]
    replies = [
        {"calls": [make_delegate_call("billing", "Refund order ORD-42 in full.")]},
        {"calls": [call("lookup_order", order_id="ORD-42")]},
        {"calls": [call("refund", order_id="ORD-42", amount=42)]},
        {"text": "I refunded 42.00 for ORD-42."},
        {"text": "Your order has been refunded."},
    ]
    turns = [Turn(**reply, reasoning_tokens=reasoning) for reply in replies]
    with Provider(turns, hidden_prompt_tokens=hidden) as provider:
        async with engine(agents, provider.create_model(wire)) as delta:
            result = await delta.send("Refund order ORD-42", agent="triage", key="customer-7")
            tree = list(iter_task_states(await delta.inspect(result.task_id)))
    assert [(each.status, each.reason) for each in tree] == [("completed", None)] * 2
    assert result.output == "Your order has been refunded."
    assert result.spent.tokens == provider.billed <= 10_000
