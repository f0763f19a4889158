"""Handlers for compensation."""

from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.call_state import Call
from delta_agents.runtime.journal.projection import TaskProjection


def apply_compensation_held(projection: TaskProjection, entry: entries.CompensationHeld) -> None:
    projection.calls[entry.call_index].compensation = entry.action


def apply_compensation_released(
    projection: TaskProjection, entry: entries.CompensationReleased
) -> None:
    projection.calls[entry.call_index].compensation = None


def apply_compensation_started(
    projection: TaskProjection, entry: entries.CompensationStarted
) -> None:
    if projection.compensation is None:
        projection.open_subtasks.clear()  # They are aborted, and report no result.
    projection.compensation = entry


def apply_compensation_called(
    projection: TaskProjection, entry: entries.CompensationCalled
) -> None:
    original = projection.calls[entry.compensates]
    call = Call(len(projection.calls), entry.action, entry.arguments, compensates=original)
    if original.undo_call and not original.undo_call.non_idempotent:
        call.idempotency_key = original.undo_call.idempotency_key
    original.undo_call = call
    projection.calls.append(call)


def apply_compensation_rejected(projection: TaskProjection, entry: entries.ApprovalDecided) -> None:
    """An expired approval is requested again, since no operator has decided it."""
    if entry.state == "rejected" and (original := projection.calls[entry.call_index].compensates):
        original.compensation = None


def apply_workflow_finished(projection: TaskProjection, entry: entries.WorkflowFinished) -> None:
    projection.compensation = None


def apply_task_retried(projection: TaskProjection, entry: entries.TaskCreated) -> None:
    if projection.compensation is None:
        return
    projection.compensation = None
    workflow_state = projection.workflow_state
    if workflow_state and workflow_state.find_undone_index() is not None:
        # The arguments of the open step may come from results that were undone.
        workflow_state.call = workflow_state.failed = None
