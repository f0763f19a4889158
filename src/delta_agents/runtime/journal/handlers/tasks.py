"""Handlers for the creation and the end of a task."""

from collections.abc import Mapping

from delta_agents.definitions.attachment import TEXT
from delta_agents.models.messages import Media, Message
from delta_agents.runtime.journal import entries, model_text
from delta_agents.runtime.journal.call_state import (
    CallStatus,
)
from delta_agents.runtime.journal.projection import TaskProjection
from delta_agents.runtime.journal.turn_log import GOAL_REF, LoggedMessage


def apply_task_created(projection: TaskProjection, entry: entries.TaskCreated) -> None:
    spec = projection.task_spec = entry.spec
    projection.seq = 1  # A retry continues the projection, but has its own journal.
    if projection.log.messages:
        _resume_after_failure(projection)
        return
    projection.log.messages.append(build_goal_message(projection, spec["goal"], {}))


def build_goal_message(
    projection: TaskProjection, text: str, file_texts: Mapping[str, str]
) -> LoggedMessage:
    """`file_texts` replaces the text of attachments, by digest."""
    spec, media = projection.task_spec, []
    for ref, content in zip(spec.get("attachments", ()), projection.goal_files, strict=True):
        if ref["media_type"] == TEXT:
            file_text = file_texts.get(ref["digest"], content.decode())
            text += model_text.format_attachment(ref["name"], file_text)
        else:
            text += model_text.format_media(ref["name"], ref["media_type"])
            media.append(Media(ref["name"], ref["media_type"], content))
    # A workflow's media was not validated against any model.
    goal = Message("user", text, media=() if "workflow" in spec else media)
    return LoggedMessage(goal, GOAL_REF, pinned=True)


def apply_task_end(projection: TaskProjection, entry: entries.EndEntry) -> None:
    projection.end_entry = entry


def _resume_after_failure(projection: TaskProjection) -> None:
    is_partial = model_text.PARTIAL in (projection.answer or "")
    if projection.declined or (projection.low_budget_axis and is_partial):
        projection.answer, projection.declined = None, False
    if projection.low_budget_axis or (
        projection.log.messages[-1].message.role == "assistant" and not projection.turn
    ):
        projection.correction = model_text.FRESH_BUDGET
    projection.reset_counters()
    projection.open_subtasks.clear()
    for call in projection.calls:
        if call.state in (CallStatus.AWAITING_APPROVAL, CallStatus.DELEGATED):
            call.state = CallStatus.NEW
        if call.state is CallStatus.NEW and not call.admitted:
            call.approved = None  # The approval applied to the failed task only.
    if workflow_state := projection.workflow_state:
        workflow_state.visits, workflow_state.failures = {}, 0
        if workflow_state.call and workflow_state.call.done:
            workflow_state.call, workflow_state.failed = None, workflow_state.call
