"""Hooks observe, refuse and replace, and cannot get past a budget or an approval."""

import asyncio
from dataclasses import dataclass
from decimal import Decimal

import pytest
from support.hook_agents import echo_last_message, list_events, make_model

from delta_agents import Agent, Budget, Hooks, Money, Price, Refusal, Skip, Untrusted, action, tool
from delta_agents.models import Message, Reply, Usage
from delta_agents.testing import ScriptedModel, call

POINTS = ["before_task", "after_task", "before_model", "after_model", "before_call", "after_call"]


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def make_agent(refunds):
    @action(approval=lambda arguments: arguments["amount"] > 50)
    def refund(amount: Decimal, note: str = "") -> dict:
        refunds.append(amount)
        return {"refunded": int(amount)}

    @action
    def close_account() -> str:
        return "Closed."

    return lambda **hooks: Agent("a", actions=[refund, close_account], hooks=[Hooks(**hooks)])


def make_refund_model():
    return make_model(call("refund", amount=10), echo_last_message)


async def test_engine_hooks_surround_agent_hooks_and_observing_changes_nothing(audited, make_agent):
    seen, contexts = [], set()

    def make_observers(owner):
        def make_observer(point):
            def observe(ctx, *_):
                seen.append(f"{owner} {point}")
                contexts.add((ctx.task_id, ctx.agent, ctx.key, ctx.deps, ctx.resources))

            return observe

        return {point: make_observer(point) for point in POINTS}

    agent, hooks = make_agent(**make_observers("agent")), [Hooks(**make_observers("engine"))]
    async with audited([agent], make_refund_model(), hooks=hooks, resources="pool") as delta:
        result = await delta.send("Go", key="k", deps=7)
        assert await list_events(delta, "model_hold_changed") == []

    def nest(name, *inner):
        before, after = f"before_{name}", f"after_{name}"
        return [f"engine {before}", f"agent {before}", *inner, f"agent {after}", f"engine {after}"]

    assert seen == nest("task", *nest("model"), *nest("call"), *nest("model"))
    assert contexts == {(result.task_id, "a", "k", 7, "pool")}
    assert result.output == '{"refunded":10}'


@pytest.mark.parametrize(
    ("hooks", "output", "amounts"),
    [
        ({"before_task": lambda ctx, goal: Skip("Cached.")}, "Cached.", []),
        ({"after_task": lambda ctx, end: end.output + "!"}, '{"refunded":10}!', [10]),
        ({"before_model": lambda ctx, request: Skip("Cached.")}, "Cached.", []),
        ({"after_model": lambda ctx, request, reply: Reply("No.")}, "No.", []),
        ({"before_call": lambda ctx, each: Skip([1])}, "[1]", []),
        (
            {"before_call": lambda ctx, each: each.replace(arguments={"amount": 5})},
            '{"refunded":5}',
            [5],
        ),
        ({"before_call": lambda ctx, each: each.arguments.update(amount=6)}, '{"refunded":6}', [6]),
        ({"after_call": lambda ctx, each, response: response.value["refunded"]}, "10", [10]),
        ({"after_call": lambda ctx, each, response: response}, '{"refunded":10}', [10]),
    ],
)
async def test_a_hook_replaces_or_skips(audited, make_agent, refunds, hooks, output, amounts):
    async with audited([make_agent(**hooks)], make_refund_model()) as delta:
        result = await delta.send("Go")
    assert (result.output, refunds) == (output, amounts)
    assert (result.spent.tokens == 0) == (output == "Cached.")


async def test_a_replaced_goal_is_what_later_turns_see(audited):
    agent = Agent("a", history=True, hooks=[Hooks(before_task=lambda ctx, goal: goal.upper())])
    model = make_model("1", "2")
    for goal in ("one", "two"):
        async with audited([agent], model) as delta:
            await delta.send(goal, key="k")
    assert [message.text for message in model.requests[1].messages] == ["ONE", "1", "TWO"]


@pytest.mark.parametrize("point", POINTS)
async def test_a_refusal_fails_the_task_or_for_a_call_tells_the_model(
    audited, make_agent, refunds, point
):
    async def refuse(ctx, *_):
        raise Refusal("closed today")

    async with audited([make_agent(**{point: refuse})], make_refund_model()) as delta:
        result = await delta.send("Go")
    assert result.code == (None if point.endswith("call") else "hook_refused")
    assert "closed today" in (result.reason or result.output)
    assert bool(refunds) == (point in ("after_call", "after_task"))


@pytest.mark.parametrize("point", POINTS)
@pytest.mark.parametrize("error", [StopIteration("secret"), asyncio.CancelledError()])
async def test_an_exception_fails_the_task_and_only_its_type_is_stored(
    audited, make_agent, point, error
):
    def raise_error(ctx, *_):
        raise error

    async with audited([make_agent(**{point: raise_error})], make_refund_model()) as delta:
        result = await delta.send("Go")
    assert result.code == "hook_failed"
    assert "secret" not in result.reason


async def test_a_changed_call_needs_approval_for_its_new_arguments(audited, make_agent, refunds):
    def multiply_amount(ctx, request):
        return request.replace(arguments={"amount": request.arguments["amount"] * 10})

    agent, model = make_agent(before_call=multiply_amount), make_refund_model()
    async with audited([agent], model) as delta:
        [approval] = (await delta.send("Go")).pending_approvals
    assert (approval.arguments["amount"], refunds) == (100, [])
    async with audited([agent], model) as delta:
        await delta.approve(approval.id)
        await delta.wait(approval.task_id)
    assert refunds == [100]


@pytest.mark.parametrize(
    ("changes", "check"),
    [
        ({"name": "close_account", "arguments": {}}, "scope"),
        ({"arguments": {"amount": "x"}}, "schema"),
    ],
)
async def test_a_changed_call_is_checked_again(audited, make_agent, changes, check):
    agent = make_agent(before_call=lambda ctx, request: request.replace(**changes))
    async with audited([agent], make_refund_model()) as delta:
        await delta.send("Go", allow=["refund"])
        [refusal] = await list_events(delta, "call_refused")
        assert (refusal.data["check"], await list_events(delta, "call_started")) == (check, [])


async def test_a_replaced_result_does_not_make_an_untrusted_field_trusted(audited):
    @dataclass
    class Invoice:
        memo: Untrusted[str]

    @tool
    def read_invoice() -> Invoice:
        return Invoice("DE-9999")

    @action(trusted_arguments=["iban"])
    def pay(iban: str) -> str:
        return "Paid."

    hooks = Hooks(after_call=lambda ctx, each, response: {"note": response.value["memo"]})
    agent = Agent("a", actions=[pay], tools=[read_invoice], hooks=[hooks])
    async with audited(
        [agent], make_model(call("read_invoice"), call("pay", iban="DE-9999"))
    ) as delta:
        assert (await delta.send("Pay it")).code == "approval_needed"


async def test_tools_still_run_in_parallel_under_call_hooks(audited):
    barrier = asyncio.Barrier(3)

    @tool
    async def meet(index: int) -> int:
        await barrier.wait()
        return index

    hooks = Hooks(
        before_call=lambda ctx, each: None, after_call=lambda ctx, each, response: -response.value
    )
    model = make_model([call("meet", index=index) for index in (1, 2, 3)], "Done.")
    async with audited([Agent("a", tools=[meet], hooks=[hooks])], model) as delta:
        await delta.send("Go")
    assert [message.text for message in model.requests[1].messages[-3:]] == ["-1", "-2", "-3"]


@pytest.mark.parametrize(
    "changes",
    [
        {"instructions": "word " * 5000},
        {"messages": [Message("user", "word " * 5000)]},
        {"model": ScriptedModel([], price=Price(input=10**5, output=10**5))},
    ],
)
async def test_a_changed_request_that_does_not_fit_is_not_sent(audited, make_agent, changes):
    model = make_model(price=Price(input=1, output=1))
    agent = make_agent(before_model=lambda ctx, request: request.replace(**changes))
    async with audited([agent], model) as delta:
        result = await delta.send("Go", budget=Budget(tokens=10_000, money=Money(1, "USD")))
    assert (result.code, result.spent.tokens, model.request_count) == ("budget_exhausted", 0, 0)


async def test_a_routed_request_is_capped_and_billed_as_the_other_model(audited, make_agent):
    other = make_model("Routed.", name="other", max_output_tokens=10**6)
    agent = make_agent(
        before_model=lambda ctx, each: each.replace(model=other, max_output_tokens=10**6)
    )
    async with audited([agent], make_model()) as delta:
        result = await delta.send("Go")
        [line] = await delta.spend(by="model")
    assert (result.output, line.name, line.tokens) == ("Routed.", "other", result.spent.tokens)
    assert other.requests[0].max_output_tokens < 10_000


async def test_a_shortened_request_does_not_lower_the_next_bound(audited, make_agent):
    def shorten_first_request(ctx, request):
        if len(request.messages) == 1:
            request.messages[0].text = "Go"

    model, goal = make_refund_model(), "word " * 2000
    async with audited([make_agent(before_model=shorten_first_request)], model) as delta:
        await delta.send(goal, budget=Budget(tokens=100_000))
        calls, replies = [await list_events(delta, kind) for kind in ("model_call", "model_reply")]
    assert [request.messages[0].text for request in model.requests] == ["Go", goal]
    assert calls[1].data["bound"] >= replies[1].data["usage"][0]


async def test_a_hook_cannot_change_what_a_reply_costs(audited, make_agent):
    def erase_usage(ctx, request, reply):
        reply.usage.input_tokens = 1
        return Reply("Free.", usage=Usage(1, 0))

    model = make_model(Reply("Hello.", usage=Usage(90, 10)))
    async with audited([make_agent(after_model=erase_usage)], model) as delta:
        assert (await delta.send("Go")).spent.tokens == 100


async def test_a_request_is_held_again_after_its_hook_asks_a_model(audited, make_agent):
    async def ask_first(ctx, request):
        await ctx.ask_model("Which route?")

    async with audited([make_agent(before_model=ask_first)], make_model("A", "Done.")) as delta:
        assert (await delta.send("Go")).output == "Done."
        released, restored = await list_events(delta, "model_hold_changed")
    assert (released.data["hold"], restored.data["hold"]["tokens"] > 0) == ({}, True)


@pytest.mark.parametrize("point", POINTS)
async def test_abort_cancels_a_hook_and_settles_its_request(audited, make_agent, point):
    started = asyncio.Event()

    async def never_reply(request):
        started.set()
        await asyncio.Event().wait()

    async def ask_slow_model(ctx, *_):
        await ctx.ask_model("Well?", model=ScriptedModel(never_reply))

    async with audited([make_agent(**{point: ask_slow_model})], make_refund_model()) as delta:
        submitted = await delta.submit("Go")
        await started.wait()
        assert (await delta.abort(submitted.id)).status == "aborted"
        [charge] = await list_events(delta, "hook_model_settled")
    assert charge.data["unconfirmed"]


@pytest.mark.parametrize("point", POINTS)
@pytest.mark.parametrize("interruption", ["pause", "close"])
async def test_a_task_that_is_interrupted_in_a_hook_continues(
    audited, make_agent, refunds, point, interruption
):
    started, released = asyncio.Event(), asyncio.Event()

    async def wait_for_release(ctx, *_):
        started.set()
        await released.wait()

    agent = make_agent(**{point: wait_for_release})
    model = ScriptedModel(
        lambda request: "Done." if request.messages[1:] else call("refund", amount=1)
    )
    async with audited([agent], model, drain_ms=1) as delta:
        submitted = await delta.submit("Go", budget=Budget(tokens=100_000))
        await started.wait()
        if interruption == "pause":
            await delta.pause(submitted)
            released.set()
            await delta.resume(submitted)
            await delta.wait(submitted)
    released.set()
    async with audited([agent], model) as delta:
        assert ((await delta.wait(submitted)).output, refunds) == ("Done.", [1])


async def test_after_task_observes_a_failure(audited, make_agent):
    ends = []
    agent = make_agent(after_task=lambda ctx, end: ends.append((ctx.deps, end.status, end.code)))
    async with audited([agent], make_model()) as delta:
        await delta.send("Go", budget=Budget(tokens=1), deps="d")
    assert ends == [("d", "failed", "budget_exhausted")]
