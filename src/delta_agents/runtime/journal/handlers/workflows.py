"""Handlers for workflow runs."""

from typing import cast

from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.call_state import (
    Call,
    CallStatus,
    WorkflowState,
)
from delta_agents.runtime.journal.handlers.call_completion import (
    finish_call,
)
from delta_agents.runtime.journal.projection import TaskProjection
from delta_agents.runtime.journal.result_attachments import (
    select_referenced_media,
)


def apply_workflow_started(projection: TaskProjection, entry: entries.WorkflowStarted) -> None:
    caller = None if entry.call_index is None else projection.calls[entry.call_index]
    if caller:
        caller.state, caller.verdict = CallStatus.IN_WORKFLOW, "allowed"
    projection.workflow_state = WorkflowState(
        entry.workflow,
        entry.input,
        caller,
        entry.spent,
        entry.elapsed_ms,
        len(projection.calls),
        list(entry.phases),
    )


def apply_phase_started(projection: TaskProjection, entry: entries.PhaseStarted) -> None:
    workflow_state = cast(WorkflowState, projection.workflow_state)
    workflow_state.phase, workflow_state.finished = entry.phase, set()
    workflow_state.visits[entry.phase] = workflow_state.visits.get(entry.phase, 0) + 1


def apply_step_started(projection: TaskProjection, entry: entries.StepStarted) -> None:
    workflow_state = cast(WorkflowState, projection.workflow_state)
    failed = workflow_state.call or (
        workflow_state.failed if workflow_state.step == entry.step else None
    )
    workflow_state.failed = None
    workflow_state.step, workflow_state.escalated = entry.step, entry.escalation_reason
    workflow_state.call = Call(len(projection.calls), entry.action, entry.arguments)
    workflow_state.call.repeats = None if entry.repeats is None else projection.calls[entry.repeats]
    workflow_state.call.is_inconclusive = bool(
        failed and failed.is_inconclusive and not failed.read_only
    )
    if failed and failed.idempotency_key and not failed.non_idempotent:
        workflow_state.call.idempotency_key = failed.idempotency_key
    projection.calls.append(workflow_state.call)


def apply_step_renamed(projection: TaskProjection, entry: entries.StepRenamed) -> None:
    cast(WorkflowState, projection.workflow_state).rename_step(entry.alias, entry.step)


def apply_backoff_started(projection: TaskProjection, entry: entries.BackoffStarted) -> None:
    projection.calls[entry.call_index].retry_at = entry.retry_at


def apply_wait_started(projection: TaskProjection, entry: entries.WaitStarted) -> None:
    call = projection.calls[entry.call_index]
    call.wait, call.verdict = entry, call.verdict or "allowed"


def apply_workflow_finished(projection: TaskProjection, entry: entries.WorkflowFinished) -> None:
    workflow_state, projection.workflow_state = cast(WorkflowState, projection.workflow_state), None
    if caller := workflow_state.caller:
        step_media = [
            attachment for call in workflow_state.results.values() for attachment in call.media
        ]
        caller.media = select_referenced_media(step_media, entry.result.text)
        finish_call(projection, caller, entry.result)
