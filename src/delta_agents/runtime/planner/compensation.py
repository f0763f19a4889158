"""Undoing a workflow's finished steps, newest first. Each call passes the gateway."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from delta_agents.definitions.action import RESULT_PARAMETER, Action
from delta_agents.definitions.schemas.signature import as_json, to_json_text
from delta_agents.errors import InvalidArgumentError
from delta_agents.governance.gateway import RequireApproval
from delta_agents.governance.status import Status
from delta_agents.runtime.calls.admission import advance_calls, request_approval
from delta_agents.runtime.journal import entries, model_text
from delta_agents.runtime.journal.call_state import Call, CallStatus, WorkflowState
from delta_agents.runtime.lifecycle import finalize, repeat_guards
from delta_agents.runtime.lifecycle.compensation import replace_runner
from delta_agents.runtime.lifecycle.settlement import (
    derive_unknown_id,
    open_unknown,
    release_compensations,
)
from delta_agents.runtime.lifecycle.terminate import end_task
from delta_agents.runtime.transaction.step import StepContext, TaskEnded
from delta_agents.text import load_exact_json, truncate_text


def advance_compensation(step: StepContext, started: entries.CompensationStarted) -> None:
    if step.task.ledger.has_pending_work:
        return  # Subtasks undo their own steps first.
    workflow_state = step.projection.workflow_state
    original = workflow_state.find_call_to_undo() if workflow_state else None
    if (
        workflow_state
        and workflow_state.call
        and workflow_state.call.may_have_happened
        and (original or workflow_state.call.compensation)
    ):
        _require_resolution(step, workflow_state.call)
    elif original:
        _undo_call(step, original)
    else:
        _finish_compensation(step, workflow_state, started)


def report_workflow_failure(step: StepContext, workflow_state: WorkflowState, reason: str) -> None:
    """Return `reason` to the model that called the workflow."""
    release_compensations(step.unit_of_work, step.task)
    # As with a failed subtask, calling it again must not silently repeat what it did.
    effects = list(
        repeat_guards.iter_started_calls(step.unit_of_work, step.task, workflow_state.first_call)
    )
    repeat_guards.guard_effects(step.unit_of_work, step.task, effects)
    reason += model_text.format_effects(finalize.describe_effects(effects))
    step.task.phase = None
    step.append_entry(
        entries.WorkflowFinished(
            workflow=workflow_state.name, result=entries.CallResult(text=reason, is_error=True)
        )
    )


def _require_resolution(step: StepContext, call: Call) -> None:
    """An idempotent step is not rerun to determine its outcome: that could cause its effect."""
    if call.state is not CallStatus.UNKNOWN:
        reason = "it was interrupted, timed out or raised, and its workflow is being undone"
        unknown_id = derive_unknown_id(step.task.id, call.attempt or -step.task.seq)
        open_unknown(step.unit_of_work, unknown_id, step.task, call, reason)
        step.append_entry(
            entries.CallLost(
                call_index=call.n, action=call.name, reason=reason, unknown_id=unknown_id
            )
        )
    advance_calls(step, (call,))


def _undo_call(step: StepContext, original: Call) -> None:
    call = original.undo_call
    name = call.name if call else original.compensation or ""
    action = step.agent.compensations.get(name)
    if call is None or call.done:
        # A failed call keeps its arguments, which an approver may have edited.
        is_reused = call is not None and (call.edited or call.admitted)
        arguments = (
            call.arguments if call and is_reused else _build_arguments(step, original, action)
        )
        step.append_entry(
            entries.CompensationCalled(
                compensates=original.n, action=action.name if action else name, arguments=arguments
            )
        )
        if call:
            _escalate_failure(step, original, call, action)
    elif action is None and call.state in (CallStatus.NEW, CallStatus.LOST):
        _refuse_call(step, call, "scope", f"Agent {step.task.agent} no longer has {name}.")
    elif action and action.name != name and call.state in (CallStatus.NEW, CallStatus.LOST):
        step.append_entry(entries.CallRenamed(call_index=call.n, action=action.name, alias=name))
    else:
        tools, step.tools = step.tools, step.agent.compensation_tools
        try:
            advance_calls(step, (call,))
        except TaskEnded as end:  # Only the first attempt has a reserved hold.
            _refuse_call(step, call, "refused", end.outcome.reason or "")
        finally:
            step.tools = tools


def _refuse_call(step: StepContext, call: Call, check: str, text: str) -> None:
    step.append_entry(
        entries.CallRefused(call_index=call.n, action=call.name, check=check, text=text)
    )


def _escalate_failure(
    step: StepContext, original: Call, failed: Call, action: Action | None
) -> None:
    call = cast(Call, original.undo_call)
    reason = (
        f"{failed.name} could not undo {original.name}: {truncate_text(failed.result, 500)} "
        f"Approve to try it again, or reject to leave {original.name} as it is."
    )
    arguments = load_exact_json(call.arguments)
    request_approval(step, call, RequireApproval(cast(Action, action), arguments, reason))


def _build_arguments(step: StepContext, original: Call, action: Action | None) -> str:
    values: dict[str, Any] = {RESULT_PARAMETER: None}
    if original.form in ("text", "json"):
        is_json = original.form == "json"
        values[RESULT_PARAMETER] = load_exact_json(original.result) if is_json else original.result
    if source := step.agent.actions.get(original.name) or step.agent.aliases.get(original.name):
        with suppress(InvalidArgumentError):  # Its schema has changed since.
            defaults = source.parse(original.arguments)
            values |= {name: as_json(value) for name, value in defaults.items()}
    values |= load_exact_json(original.arguments)
    names = action.spec.parameters.get("properties", ()) if action else values
    return to_json_text({name: values[name] for name in names if name in values})


def _finish_compensation(
    step: StepContext, workflow_state: WorkflowState | None, started: entries.CompensationStarted
) -> None:
    unit_of_work, task, reason = step.unit_of_work, step.task, started.outcome.reason or ""
    task.is_compensating = False
    if workflow_state and started.status is None:
        report_workflow_failure(step, workflow_state, reason)
        replace_runner(unit_of_work, task)
        return
    calls = (
        [call for _, call in reversed(workflow_state.history) if call.undo_call]
        if workflow_state
        else []
    )
    for label, is_undone in (("Undone", True), ("Not undone", False)):
        if names := [call.name for call in calls if call.is_undone is is_undone]:
            reason += f" {label}: {truncate_text(', '.join(names), 500)}."
    release_compensations(unit_of_work, task)
    end_task(
        unit_of_work, task, Status(started.status or ""), replace(started.outcome, reason=reason)
    )
