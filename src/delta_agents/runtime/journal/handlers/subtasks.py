"""Handlers for delegation. A numeric `ref` is the index of a `delegate` call."""

from delta_agents.runtime.journal import entries, model_text
from delta_agents.runtime.journal.call_state import (
    CallStatus,
    SubtaskState,
)
from delta_agents.runtime.journal.handlers.call_completion import (
    add_call_cost,
    finish_call,
)
from delta_agents.runtime.journal.projection import TaskProjection


def apply_delegated(projection: TaskProjection, entry: entries.Delegated) -> None:
    subtask = projection.subtasks.setdefault(entry.ref, SubtaskState(entry.call_index))
    subtask.call_index = entry.call_index
    projection.open_subtasks.add(entry.ref)
    if entry.ref.isdigit():
        call = projection.calls[int(entry.ref)]
        call.state, call.verdict = CallStatus.DELEGATED, "allowed"


def apply_subtask_started(projection: TaskProjection, entry: entries.SubtaskStarted) -> None:
    projection.subtasks[entry.ref].task_id = entry.task_id


def apply_subtask_finished(projection: TaskProjection, entry: entries.SubtaskFinished) -> None:
    if entry.call_index is not None:
        subtask = projection.subtasks.setdefault(entry.ref, SubtaskState(entry.call_index))
        subtask.call_index = entry.call_index
    subtask = projection.subtasks[entry.ref]
    subtask.task_id, subtask.end_entry = entry.task_id or subtask.task_id, entry
    projection.open_subtasks.discard(entry.ref)
    if entry.ref.isdigit():
        call = projection.calls[int(entry.ref)]
        call.verdict = "refused" if entry.error_class else call.verdict
        add_call_cost(projection, call, entry.cost, entry.duration_ms or 0)
        completed, text = entry.status == "completed", model_text.format_subtask_result(entry)
        if completed and call.tool_call is not None:
            text += model_text.format_effects(entry.outcome.effects)
        result = entries.CallResult(
            text=text, is_error=not completed, is_json=entry.outcome.is_json
        )
        finish_call(projection, call, result)
