"""Handlers for the decisions of hooks, guardrails and validators."""

from delta_agents.models.messages import Message
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.handlers.tasks import build_goal_message
from delta_agents.runtime.journal.projection import TaskProjection
from delta_agents.runtime.journal.turn_log import LoggedMessage


def apply_task_prepared(projection: TaskProjection, entry: entries.TaskPrepared) -> None:
    projection.is_prepared, messages = True, projection.log.messages
    if entry.goal is not None or entry.file_texts:
        goal = projection.task_spec["goal"] if entry.goal is None else entry.goal
        messages[0] = build_goal_message(projection, goal, entry.file_texts or {})
    if entry.answer is not None:
        projection.answer = entry.answer
        messages.append(LoggedMessage(Message("assistant", entry.answer)))


def apply_call_prepared(projection: TaskProjection, entry: entries.CallPrepared) -> None:
    call = projection.calls[entry.call_index]
    call.is_prepared, call.approval_reason = True, entry.approval_reason
    if entry.arguments is not None:
        # An earlier approval covered other arguments.
        call.name, call.arguments = entry.action, entry.arguments
        call.parsed = call.approved = None


def apply_validation_failed(projection: TaskProjection, entry: entries.ValidationFailed) -> None:
    projection.answer, projection.correction = None, entry.text
    projection.validation_failures += 1
