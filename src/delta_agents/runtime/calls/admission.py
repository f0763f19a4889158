"""Applies the gateway's verdicts to the calls of models and workflows."""

from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from delta_agents import limits
from delta_agents.definitions.action import Action, CallTarget
from delta_agents.definitions.schemas.signature import as_json
from delta_agents.definitions.workflows.workflow import Workflow
from delta_agents.errors import InvalidArgumentError
from delta_agents.governance.amount import ZERO, Amount
from delta_agents.governance.gateway import Allow, ProposedCall, Refuse, RequireApproval, run_checks
from delta_agents.governance.ledger import Hold, Ledger, Shortfall
from delta_agents.governance.waits import Wait, WaitReason
from delta_agents.runtime.billing.funds import hold_funds
from delta_agents.runtime.calls.builtin_calls import BuiltinTarget, execute_builtin
from delta_agents.runtime.calls.check_context import StepCheckContext
from delta_agents.runtime.calls.compensation_holds import (
    add_compensation_hold,
    estimate_compensation,
    find_reserved_amount,
)
from delta_agents.runtime.calls.deferral import defer_call, is_deferrable
from delta_agents.runtime.calls.renaming import resolve_call_name
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.call_state import Call, CallStatus, ToolUsage
from delta_agents.runtime.journal.result_attachments import store_result_attachments
from delta_agents.runtime.lifecycle import repeat_guards
from delta_agents.runtime.lifecycle.conversation_state import commit_state, copy_state
from delta_agents.runtime.lifecycle.settlement import (
    derive_unknown_id,
    format_call_hold,
    format_compensation_hold,
    open_unknown,
    record_lost_call,
    settle_hold,
    transfer_hold,
)
from delta_agents.runtime.provenance.labels import label_result
from delta_agents.runtime.transaction.commands import InvokeAction
from delta_agents.runtime.transaction.step import (
    StepContext,
    StepGate,
    build_budget_failure,
    build_failure,
    format_exhaustion,
)
from delta_agents.store.tasks.decision_rows import approvals
from delta_agents.text import compute_digest, dump_json, load_exact_json, truncate_text

_IN_PROGRESS = (CallStatus.RUNNING, CallStatus.DELEGATED)


def advance_calls(step: StepContext, calls: Sequence[Call]) -> None:
    """Start the ready calls in order. Adjacent tool calls and delegations run concurrently."""
    waiting = False
    for position, call in enumerate(calls):
        if call.state is CallStatus.DONE:
            continue
        is_ready = call.state is CallStatus.NEW or call.state is CallStatus.LOST
        if is_ready and not resolve_call_name(step, call):
            return
        parallel = _is_parallel(step, call)
        if waiting and not parallel:
            return
        if is_ready:
            _admit_call(step, call, calls, position)
        if call.done:
            continue
        if call.state is CallStatus.AWAITING_APPROVAL:
            step.unit_of_work.start_wait(
                step.task,
                Wait(WaitReason.APPROVAL_NEEDED, f"A call of {call.name} needs approval."),
            )
        elif call.state is CallStatus.UNKNOWN:
            reason = f"The outcome of a call of {call.name} is unknown; see unresolved()."
            step.unit_of_work.start_wait(step.task, Wait(WaitReason.OUTCOME_UNKNOWN, reason))
        if not parallel or call.state not in _IN_PROGRESS:
            return
        waiting = True


def settle_call(step: StepContext, command: InvokeAction) -> None:
    unit_of_work, task, call = step.unit_of_work, step.task, step.projection.calls[command.call]
    waited = command.get_latency_ms() if command.action.read_only else 0
    if command.timed_out or command.outcome is None:
        # With no outcome and no timeout, the function cancelled itself and is not running.
        if command.timed_out:
            record_lost_call(
                unit_of_work, task, call, "it timed out", task.owner, command.elapsed_ms, waited
            )
        else:
            record_lost_call(
                unit_of_work, task, call, "it was cancelled", None, command.elapsed_ms, waited
            )
        return
    cost = command.compute_cost()
    if command.action.read_only:
        reported = command.reported.latency_ms if command.reported else 0
        cost = cost.replace_latency(max(waited, reported))
    settle_hold(unit_of_work, task, format_call_hold(call.n), cost)
    task.recoveries = 0
    if command.is_uncertain:
        exception, new_id = command.outcome.text, derive_unknown_id(task.id, call.attempt)
        reason = f"it raised: {truncate_text(exception.removeprefix('Error: '), 200)}"
        # A reported cost was incurred whether or not the side effect happened.
        open_unknown(unit_of_work, new_id, task, call, reason, ZERO if command.reported else cost)
        step.append_entry(
            entries.CallLost(
                call_index=call.n,
                action=call.name,
                reason=reason,
                duration_ms=command.elapsed_ms or None,
                unknown_id=new_id,
                exception=exception,
                cost=None if cost == ZERO else cost,
            )
        )
        return
    store_result_attachments(unit_of_work.tx, task, command.outcome)
    step.append_entry(
        entries.CallFinished(
            call_index=call.n,
            action=call.name,
            cost=cost,
            duration_ms=command.elapsed_ms,
            is_inconclusive=command.is_inconclusive and call.tool_call is None,
            result=command.outcome,
            trust=label_result(command, command.outcome),
        )
    )
    if command.state and (conflict := commit_state(unit_of_work, task, command)):
        command.failure = ("state_conflict", conflict)
    if command.guards_repeat:
        repeat_guards.guard_repeat(unit_of_work, task, call)


def start_workflow(
    step: StepContext, workflow: Workflow, input_json: str, call: Call | None
) -> None:
    entry = entries.WorkflowStarted(
        call_index=call.n if call else None,
        workflow=workflow.name,
        phases=list(workflow.phases),
        input=input_json,
        spent=step.task.ledger.spent,
        elapsed_ms=step.task.elapsed_ms(step.unit_of_work.task_time_ms),
    )
    step.append_entry(entry)


def refuse_for_budget(step: StepContext, target: CallTarget, shortfall: Shortfall) -> Exception:
    axis, currency = shortfall.axis, step.task.currency
    sample, is_inherited = step.estimator.describe_refusal(
        step.unit_of_work.tx, target, axis, currency
    )
    step.cost_samples.append(sample)
    if is_inherited and not shortfall.mixes_currencies:  # The amount derives from other keys.
        sentence = f"a typical call of {target.name} needs more than is left on the {axis} axis."
        return build_failure("budget_exhausted", format_exhaustion(step.task, axis, sentence))
    return build_budget_failure(step.task, shortfall, target.name)


def _is_parallel(step: StepContext, call: Call) -> bool:
    if action := step.agent.actions.get(call.name):
        return action.read_only
    target = step.tools.targets.get(call.name) or step.tools.hidden.get(call.name)
    return isinstance(target, BuiltinTarget) and target.definition.is_parallel


def _admit_call(step: StepContext, call: Call, calls: Sequence[Call], position: int) -> None:
    target = step.tools.targets.get(call.name)
    if call.state is CallStatus.LOST and isinstance(target, Action) and not target.idempotent:
        _mark_outcome_unknown(step, call)
        return
    # A tool waits for a prerequisite that is running concurrently.
    if (
        target
        and target.requires
        and any(other_call.state is CallStatus.RUNNING for other_call in calls[:position])
    ):
        return
    approved = call.admitted or (
        call.approved is not None and call.approved == _compute_schema_digest(target, call, step)
    )
    verdict = run_checks(
        ProposedCall(call.name, call.arguments, StepCheckContext(step, call)), approved
    )
    if (
        step.gates
        and isinstance(verdict, Allow | RequireApproval)
        and (gate := _find_gate(step, call, verdict.target))
    ):
        gate.prepare_call(step, call, verdict.target)
        return
    if isinstance(verdict, Allow) and isinstance(verdict.target, Action):
        _start_call(step, call, verdict.target, verdict, calls[position:])
        return
    match verdict:
        case Allow(target=Workflow() as workflow):
            start_workflow(step, workflow, workflow.input.unwrap_json(call.arguments), call)
        case Allow(target=BuiltinTarget() as builtin):
            execute_builtin(step, call, builtin, verdict.arguments)
        case RequireApproval() if is_deferrable(step, call, verdict.target):
            if deferred := defer_call(step, call, verdict):
                request_approval(deferred, deferred.projection.calls[0], verdict)
                advance_calls(deferred, deferred.projection.calls)
        case RequireApproval():
            request_approval(step, call, verdict)
            _request_later_approvals(step, calls[position:])
        case Refuse(check, text):
            step.append_entry(
                entries.CallRefused(call_index=call.n, action=call.name, check=check, text=text)
            )
        case Shortfall() if target and not step.task.ledger.has_pending_work:
            step.append_entry(
                entries.CallUnaffordable(call_index=call.n, action=call.name, axis=verdict.axis)
            )
            raise refuse_for_budget(step, target, verdict)
        # Any other shortfall waits, since current holds may be released.


def _find_gate(step: StepContext, call: Call, target: CallTarget) -> StepGate | None:
    return next((gate for gate in step.gates if gate.must_prepare_call(call, target)), None)


def _start_call(
    step: StepContext, call: Call, action: Action, allowed: Allow[CallTarget], rest: Sequence[Call]
) -> None:
    held, timeout_ms, state = allowed.hold, action.timeout_ms, copy_state(step, action)
    if call.compensates:
        timeout_ms = timeout_ms or limits.COMPENSATION_TIMEOUT_MS
    compensation = action.compensate and estimate_compensation(step, call, action)
    is_reserved = find_reserved_amount(step, call) is not None
    name = format_call_hold(call.n)
    amounts = {name: held}
    if compensation:
        amounts[format_compensation_hold(call.n)] = compensation.amount
    if not (is_reserved or hold_funds(step.unit_of_work, step.task, amounts, action.name)):
        return
    reply_size, inherited_key = 0, None
    if action.read_only:
        held, timeout_ms = _limit_tool_timeout(step, action, held, rest)
    elif not action.idempotent:
        if step.task.guarded and call.approved is not None:
            repeat_guards.lift_conversation_guards(
                step.unit_of_work, step.task, action, allowed.arguments
            )
        if call.tool_call and len(step.projection.turn) > 1:
            reply_size = len(step.projection.turn)
    elif step.task.guarded and not call.idempotency_key:
        inherited_key = repeat_guards.inherit_key(
            step.unit_of_work.tx, step.task, action, allowed.arguments
        )
    kind: Any = "repeatable" if action.idempotent else "action"
    hold = Hold(kind, action.name, held)
    if call.compensates and is_reserved:
        transfer_hold(step.task, format_compensation_hold(call.compensates.n), name, hold)
    else:
        step.task.ledger.holds.pop(name, None)  # The hold of a deferred call.
        step.task.ledger.add_hold(name, hold)
    if compensation:
        add_compensation_hold(step, call, compensation)
    entry = entries.CallStarted(
        call_index=call.n,
        action=action.name,
        aliases=list(action.aliases) if action.aliases else (),
        read_only=action.read_only,
        non_idempotent=not (action.read_only or action.idempotent),
        reply_size=reply_size,
        idempotency_key=inherited_key or None,
        compensates=call.compensates.n if call.compensates else None,
        hold=held,
    )
    step.append_entry(entry)
    command = InvokeAction(
        action, allowed.arguments, call.arguments, held, call.n, call.attempt,
        call.idempotency_key, state,
    )  # fmt: skip
    command.timeout_ms = timeout_ms
    step.commands.append(command)


def _limit_tool_timeout(
    step: StepContext, tool: Action, held: Amount, rest: Sequence[Call]
) -> tuple[Amount, int | None]:
    """Limit a tool's timeout to its remaining budget and its share of the task's latency."""
    timeouts = [tool.timeout_ms]
    if tool.budget:
        usage = step.projection.tool_usage.get(tool.name) or ToolUsage()
        left = Ledger(tool.budget, usage.cost).get_remaining(usage.duration_ms)
        timeouts += [left.duration_ms, left.latency_ms]
    if step.task.ledger.budget.latency_ms is not None:
        free = step.task.ledger.get_available().latency_ms or 0
        parallel_count = sum(not call.done and _is_parallel(step, call) for call in rest)
        held = held.replace_latency(max(free // parallel_count, held.latency_ms))
        timeouts.append(held.latency_ms)
    return held, min((timeout for timeout in timeouts if timeout is not None), default=None)


def _compute_schema_digest(target: CallTarget | None, call: Call, step: StepContext) -> str:
    target = target or step.tools.hidden.get(call.name)
    return compute_digest(target and target.spec.parameters)


def request_approval(step: StepContext, call: Call, verdict: RequireApproval[CallTarget]) -> None:
    unit_of_work, services = step.unit_of_work, step.unit_of_work.services
    approval_id = services.clock.new_id("approval")
    shown = {name: _to_plain_json(value) for name, value in verdict.arguments.items()}
    if isinstance(verdict.target, Workflow):  # Its parsed input is wrapped in one value.
        shown = load_exact_json(call.arguments)
    details = {
        "arguments": shown,
        "runs": _pin_arguments(verdict) or call.arguments,
        "why": verdict.reason,
        "schema": _compute_schema_digest(verdict.target, call, step),
    }
    expires_at = unit_of_work.now + services.settings.approval_timeout_ms
    approvals.add_decision(
        unit_of_work.tx,
        approval_id,
        step.task,
        call.n,
        call.name,
        details,
        unit_of_work.now,
        expires_at,
    )
    step.task.has_decisions = True
    step.append_entry(
        entries.ApprovalRequested(
            call_index=call.n, action=call.name, approval_id=approval_id, reason=verdict.reason
        )
    )


def _pin_arguments(verdict: RequireApproval[CallTarget]) -> str | None:
    """The shown arguments as JSON, if they parse back: a computed default then runs as shown."""
    text = dump_json({name: as_json(value) for name, value in verdict.arguments.items()})
    with suppress(InvalidArgumentError):
        if isinstance(verdict.target, Action) and verdict.target.parse(text) == verdict.arguments:
            return text
    return None


def _request_later_approvals(step: StepContext, calls: Sequence[Call]) -> None:
    """Request the reply's other approvals now, so that an operator can decide them together."""
    expected = {calls[0].name}
    for call in calls[1:]:
        if call.state is CallStatus.NEW and call.approved is None:
            verdict = run_checks(
                ProposedCall(call.name, call.arguments, StepCheckContext(step, call), expected),
                False,
            )
            if isinstance(verdict, RequireApproval) and not (
                _find_gate(step, call, verdict.target) or is_deferrable(step, call, verdict.target)
            ):
                request_approval(step, call, verdict)
        expected.add(call.name)


def _to_plain_json(value: Any) -> Any:
    """As JSON, with a decimal as a number wherever that is exact."""
    if isinstance(value, Decimal) and Decimal(repr(float(value))) == value and abs(value) < 2**53:
        return int(value) if value == value.to_integral_value() else float(value)
    return as_json(value)


def _mark_outcome_unknown(step: StepContext, call: Call) -> None:
    """The action was idempotent when this call was lost, but its current definition is not."""
    reason, new_id = "it was interrupted", derive_unknown_id(step.task.id, -step.task.seq)
    open_unknown(step.unit_of_work, new_id, step.task, call, reason)
    step.append_entry(
        entries.CallLost(call_index=call.n, action=call.name, reason=reason, unknown_id=new_id)
    )
