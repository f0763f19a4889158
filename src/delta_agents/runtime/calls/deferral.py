"""Moving a call that needs approval out of its turn, into a task that makes only that call."""

from dataclasses import replace
from decimal import Decimal
from typing import cast

from delta_agents import limits
from delta_agents.definitions.action import Action, CallTarget
from delta_agents.governance.accounts import select_account_axes
from delta_agents.governance.amount import ZERO, Amount
from delta_agents.governance.cost import Budget
from delta_agents.governance.gateway import RequireApproval
from delta_agents.governance.ledger import Hold, Ledger, encode_budget
from delta_agents.runtime.billing.funds import hold_funds
from delta_agents.runtime.calls.check_context import StepCheckContext
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.call_state import Call
from delta_agents.runtime.journal.loader import load_projection
from delta_agents.runtime.journal.task_spec import DeferredCall, TaskSpec
from delta_agents.runtime.lifecycle.repeat_guards import check_deferred
from delta_agents.runtime.lifecycle.resolution_notices import is_conversation_turn
from delta_agents.runtime.lifecycle.settlement import format_call_hold
from delta_agents.runtime.lifecycle.start import create_deferred_task
from delta_agents.runtime.transaction.step import StepContext

_AWAITS_APPROVAL = (
    "Not run yet: the call awaits a person's approval, and runs by itself if they approve. Do not "
    "repeat it. Tell the user; a later message will give you the outcome."
)


def is_deferrable(step: StepContext, call: Call, target: CallTarget) -> bool:
    """Only a model's call in a conversation has a later turn that can receive the outcome."""
    return (
        isinstance(target, Action)
        and target.defer_approval
        and call.tool_call is not None
        and not step.task.parent_id
        and is_conversation_turn(step.unit_of_work, step.task)
    )


def defer_call(
    step: StepContext, call: Call, verdict: RequireApproval[CallTarget]
) -> StepContext | None:
    """Return a step of the call's new task, or None if the call was refused or waits for funds."""
    unit_of_work, turn, target = step.unit_of_work, step.task, verdict.target
    if text := _find_refusal(step, call, target):
        step.append_entry(
            entries.CallRefused(call_index=call.n, action=call.name, check="refused", text=text)
        )
        return None
    held = cast(Amount, StepCheckContext(step, call).compute_hold(target))
    if not hold_funds(unit_of_work, turn, {format_call_hold(call.n): held}, call.name):
        return None
    task = create_deferred_task(unit_of_work, _build_spec(step, call, target, held))
    # A toolset's filter must not be re-evaluated.
    if configuration := step.projection.configuration:
        unit_of_work.append_entry(task, replace(configuration, retained_instructions=None))
    task.ledger.add_hold(format_call_hold(0), Hold("deferred", call.name, held))
    if turn.is_funded_per_call:
        unit_of_work.accounts.settle_hold(turn, format_call_hold(call.n), ZERO)
        unit_of_work.accounts.post_hold(task, format_call_hold(0), select_account_axes(held))
    budget = turn.ledger.budget
    turn.ledger.budget = replace(
        Ledger(budget, held).get_available(), duration_ms=budget.duration_ms
    )
    turn.budget = encode_budget(turn.ledger.budget)
    turn.deferred_ids = [*(turn.deferred_ids or ()), task.id]
    step.append_entry(
        entries.CallDeferred(
            call_index=call.n, action=call.name, task_id=task.id, budget=held, text=_AWAITS_APPROVAL
        )
    )
    return replace(step, task=task, projection=load_projection(unit_of_work, task))


def _find_refusal(step: StepContext, call: Call, target: CallTarget) -> str | None:
    if check_deferred(step.unit_of_work, step.task, call, target):
        return "Refused: an identical call already awaits approval or is running."
    if sum(bool(task.slot) for task in step.unit_of_work.active.values()) >= limits.DEFERRED_CALLS:
        return f"Refused: {limits.DEFERRED_CALLS} calls already await approval, which is the limit."
    return None


def _build_spec(step: StepContext, call: Call, target: CallTarget, held: Amount) -> TaskSpec:
    turn, own, limit = step.task, step.projection.task_spec, step.task.ledger.budget
    money = limit.money and replace(
        limit.money, value=held.money.get(limit.money.currency, Decimal(0))
    )
    budget = Budget(
        tokens=None if limit.tokens is None else held.tokens,
        duration_ms=limit.duration_ms,
        latency_ms=None if limit.latency_ms is None else held.latency_ms,
        memory=None if limit.memory is None else held.memory,
        money=money,
    )
    prerequisites = [
        [name, earlier.arguments]
        for required in target.requires
        for name in step.agent.actions[required].names
        for earlier in step.projection.successes.get(name, ())
    ]
    spec = TaskSpec(
        agent=turn.agent,
        conversation=turn.conversation_agent,
        # Provenance trusts a goal, so the model's arguments must not be in it.
        goal=f"Call {call.name} if it is approved",
        budget=encode_budget(budget),
        scope=own["scope"],
        deferred_call=DeferredCall(
            action=call.name,
            arguments=call.arguments,
            prerequisites=prerequisites,
            hold=held.to_stored(),
            turn_id=turn.id,
        ),
    )
    if "deps" in own:
        spec["deps"], spec["deps_type"] = own["deps"], own["deps_type"]
    if turn.account:
        spec["account"] = turn.account
    if turn.trace:
        spec["trace"] = turn.trace
    return spec
