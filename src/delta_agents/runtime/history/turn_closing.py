"""Completing the messages of an ended task, so that later turns can follow them."""

from delta_agents.models.messages import Message
from delta_agents.runtime.journal import model_text
from delta_agents.runtime.journal.call_state import Call, CallStatus, normalize_tool_call
from delta_agents.runtime.journal.projection import TaskProjection
from delta_agents.runtime.journal.turn_log import LoggedMessage, TurnLog

_STARTED = (CallStatus.RUNNING, CallStatus.LOST, CallStatus.UNKNOWN)


def close_turn(projection: TaskProjection) -> TurnLog:
    """Give every call its result, and the turn its answer or the reason that it has none."""
    log, end_entry = projection.log, projection.end_entry
    messages = log.messages
    if "workflow" in projection.task_spec:
        call_ids: set[str] = set()
        for call in projection.calls:
            call.tool_call = normalize_tool_call(call.n, "", call.name, call.arguments, call_ids)
            messages += [
                LoggedMessage(Message("assistant", "", [call.tool_call])),
                _log_result(call),
            ]
    if end_entry.status == "failed":
        log.exhausted_budget = end_entry.outcome.code == "budget_exhausted" and projection.steps > 0
        _mark_rejected_messages(projection)
    messages += map(_log_result, projection.turn)
    answered = messages[-1].message.role == "assistant"
    if end_entry.status != "completed":
        text = model_text.describe_unfinished_turn(end_entry)
        messages.append(LoggedMessage(Message("user" if answered else "assistant", text)))
    elif not answered:
        messages.append(LoggedMessage(Message("assistant", end_entry.outcome.output or "(empty)")))
    return log


def _mark_rejected_messages(projection: TaskProjection) -> None:
    """Mark messages that no accepted request contained, if they could make later requests fail."""
    is_too_long = projection.end_entry.outcome.code == "context_full"
    is_refused = (
        projection.end_entry.outcome.code == "model_error" and projection.error.fault == "permanent"
    )
    for logged in reversed(projection.log.messages):
        if logged.message.role == "assistant":
            break
        if is_too_long or (is_refused and logged.message.media):
            logged.is_rejected = True
            projection.log.measurements.clear()


def _log_result(call: Call) -> LoggedMessage:
    if call.done:
        return call.log_result()
    if call.state in _STARTED:
        text = model_text.OUTCOME_UNKNOWN_AT_END
    elif call.state in (CallStatus.DELEGATED, CallStatus.IN_WORKFLOW):
        text = model_text.STOPPED_AT_END
    else:
        text = model_text.NOT_RUN_AT_END
    return LoggedMessage(Message("tool", text, call=call.tool_call, is_error=True))
