"""Random teams, whose actions leave a trace in the outside world."""

import asyncio
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache

from delta_agents import (
    Account,
    Action,
    ActionError,
    Agent,
    Budget,
    Context,
    Cost,
    Delegate,
    DeltaError,
    Guardrail,
    Money,
    Phase,
    Retry,
    Sleep,
    Step,
    TaskContext,
    Toolset,
    WaitForSignal,
    Workflow,
    action,
    tool,
)
from proving.environment import Observation, PlannedError, format_key_marker

NAMES = ("ann", "bob", "cat", "dan", "eve")
NON_IDEMPOTENT = ("pay", "wire")
"""The actions that move money, and are not idempotent."""
COMPENSATED_ACTIONS = {"refund": "pay", "recall": "ship"}
"""By compensating action, the action that it undoes."""
SIGNAL_NAME = "confirmed"
APPROVAL_OVER = 50
FEE = Decimal("0.002")
_SHIPPING_TOKENS = 40
_TIMEOUT_SECONDS = 0.4


ACCOUNT_CHAINS = {
    "shared": ("shared", "company"),
    "customer:1": ("customer:1", "shared", "company"),
    "customer:2": ("customer:2", "shared", "company"),
}
"""Each account that a goal may name, with its ancestors."""


@dataclass
class State:
    wired_refs: list[str] = field(default_factory=list)


def create_accounts(tokens: int) -> list[Account]:
    """`tokens` is the daily ceiling of `shared`. The other accounts never reset."""
    return [
        Account("company", Budget(tokens=tokens * 3 // 2), None, thresholds=[5, 50]),
        Account("shared", Budget(tokens=tokens), parent="company", thresholds=[10]),
        Account("customer:*", Budget(tokens=tokens // 2), None, parent="shared"),
    ]


def _record_effect(ctx: Context, name: str, ref: str, **details) -> None:
    marks = (str(ctx.key), ctx.deps["key"])
    observation = Observation(
        "effect", ctx.task_id, name, ref, ctx.idempotency_key, key_markers=marks, **details
    )
    ctx.resources.record_observation(observation)


def _move_money(ctx: Context, name: str, ref: str, amount: int) -> str:
    if ctx.resources.roll_chance(0.1):
        ctx.report(Cost(money=Money(0, "USD")))
        raise ActionError("declined") if ctx.resources.roll_chance(0.5) else PlannedError()
    _record_effect(ctx, name, ref, amount=amount, money=str(FEE))
    if ctx.resources.roll_chance(0.15):  # It commits, then raises.
        if ctx.resources.roll_chance(0.5):
            raise ActionError("no response") from TimeoutError()
        raise PlannedError
    return f"moved {ref}"


@cache
def _create_actions(delay_scale: float) -> dict[str, Action]:
    timeout_ms = round(1000 * _TIMEOUT_SECONDS * delay_scale)
    paid = {
        "approval": lambda arguments: arguments["amount"] > APPROVAL_OVER,
        "estimated_cost": Cost(money=Money(FEE, "USD")),
        "timeout_ms": timeout_ms,
    }

    @tool(timeout_ms=timeout_ms)
    async def look(ctx: Context, ref: str) -> str:
        await asyncio.sleep(ctx.resources.draw_delay())
        _record_effect(ctx, "look", ref)
        return f"{format_key_marker(ctx.key)} {ref} " + "long " * (
            4000 if ctx.resources.roll_chance(0.05) else 1
        )

    @action(estimated_cost=paid["estimated_cost"], timeout_ms=timeout_ms)
    async def refund(ctx: Context, ref: str) -> str:
        await asyncio.sleep(ctx.resources.draw_delay() / 2)
        result = _move_money(ctx, "refund", ref, 0)
        await asyncio.sleep(ctx.resources.draw_delay())
        return result

    @action(idempotent=True, timeout_ms=timeout_ms)
    async def recall(ctx: Context, ref: str) -> None:
        _record_effect(ctx, "recall", ref)
        await asyncio.sleep(ctx.resources.draw_delay())

    @action(**paid, compensate=refund)
    async def pay(ctx: Context, ref: str, amount: int) -> str:
        await asyncio.sleep(ctx.resources.draw_delay() / 2)
        result = _move_money(ctx, "pay", ref, amount)
        await asyncio.sleep(ctx.resources.draw_delay())
        return result

    @action(**paid, defer_approval=True)
    def wire(ctx: Context, ref: str, amount: int) -> str:
        if ctx.resources.delay_scale != 1:  # The simulator delays the thread on its own clock.
            time.sleep(ctx.resources.draw_delay())
        ctx.state.wired_refs.append(ref)
        return _move_money(ctx, "wire", ref, amount)

    @action(idempotent=True, requires=[look], timeout_ms=timeout_ms, compensate=recall)
    async def ship(ctx: Context, ref: str) -> str:
        try:
            await ctx.reserve(Cost(tokens=_SHIPPING_TOKENS))
        except DeltaError as error:
            raise ActionError(str(error)) from None
        _record_effect(ctx, "ship", ref, tokens=_SHIPPING_TOKENS)
        ctx.report(Cost(tokens=_SHIPPING_TOKENS))
        await asyncio.sleep(ctx.resources.draw_delay())
        return f"shipped {ref}"

    @action(idempotent=True)
    async def consult(ctx: Context, ref: str, agent: str) -> str:
        _record_effect(ctx, "consult", ref)
        with suppress(DeltaError):
            await ctx.send_message(f"{format_key_marker(ctx.key)} letter-{ref}", to=agent)
            return (
                await ctx.delegate(f"{format_key_marker(ctx.key)} advise on {ref}", agent=agent)
            ).status
        return "nobody could advise"

    @action(idempotent=True, trusted_arguments=["ref"])
    async def forward(ctx: Context, ref: str) -> str:
        """Only the key's marker is trusted. Any other `ref` is a model's, whoever repeats it."""
        _record_effect(ctx, "forward", ref)
        return "forwarded"

    return {each.name: each for each in (look, pay, wire, ship, consult, forward)}


@cache
def _create_workflow(helper: str | None, escalates: bool, waits: bool) -> Workflow:
    retry = Retry(1, backoff_ms=20, then="escalate" if escalates else "fail")
    phases = [
        Phase("prepare", [Step("look"), Step("ship")], on_failure=retry),
        Phase("charge", [Step("pay")], on_failure=retry),
        Phase("verify", [Step("look", name=f"verification {n}") for n in range(2)]),
    ]
    if waits:
        signals = [
            WaitForSignal(SIGNAL_NAME, type=str),
            WaitForSignal(SIGNAL_NAME, 300, step_name="second", on_timeout="continue"),
            WaitForSignal(SIGNAL_NAME, 300, step_name="third"),
        ]
        phases.insert(1, Phase("confirm", [Sleep(200), *signals], on_failure=retry))
    if helper:
        phases.append(Phase("tell", [Delegate(helper, lambda run: f"check {run.input['ref']}")]))
    return Workflow("settle", phases)


async def _describe_key(ctx: TaskContext) -> str:
    return f"Serve {format_key_marker(ctx.key)}."


async def _choose_action(ctx: TaskContext, candidate: Action) -> bool:
    """Answers at random, so that a recovered task would differ if it were asked again."""
    await asyncio.sleep(ctx.resources.draw_delay() / 10)
    return bool(ctx.resources.roll_chance(0.6))


def create_random_team(
    rng: random.Random,
    delay_scale: float = 1.0,
    least: int = 1,
    waits: bool = False,
    guardrails: Sequence[Guardrail] = (),
) -> list[Agent]:
    names, offers = NAMES[: rng.randint(least, len(NAMES))], _create_actions(delay_scale)
    agents = []
    teams = {name: rng.choice(("red", "red", "red", None, None, "blue")) for name in names}
    for name in names:
        actions = [
            each
            for each in ("pay", "wire", "ship", "consult", "forward")
            if rng.random() < 0.75 or waits
        ]
        helper = rng.choice([None, *(other for other in names if other != name)])
        workflow = _create_workflow(helper, rng.random() < 0.5, waits)
        teammates = [each for each in names if each != name and teams[each] == teams[name]]
        is_dynamic = len(names) > 1 and name == names[-1]
        filtered = [each for each in actions if is_dynamic and each in ("wire", "forward")]
        agents.append(
            Agent(
                name,
                _describe_key if is_dynamic else "",
                actions=[offers[each] for each in actions if each not in filtered],
                toolsets=[Toolset([offers[each] for each in filtered], filter=_choose_action)],
                tools=[offers["look"]],
                workflows=[workflow] if {"pay", "ship"} <= set(actions) else [],
                team=teams[name],
                handoffs=[each for each in teammates if rng.random() < 0.25],
                guardrails=guardrails,
                state_type=State,
                history=rng.choice((False, True, True, 2)),
                summarize=rng.random() < 0.3,
                inbox_cap=rng.choice((None, None, 2)),
                ask_user=waits and rng.random() < 0.6,
                memory=rng.random() < 0.2,
            )
        )
    return agents
