"""Handlers for calls and their approvals."""

from delta_agents.governance.amount import ZERO
from delta_agents.runtime.journal import entries, model_text
from delta_agents.runtime.journal.call_state import (
    CallStatus,
    ToolUsage,
)
from delta_agents.runtime.journal.handlers.call_completion import (
    add_call_cost,
    fail_call,
    finish_call,
)
from delta_agents.runtime.journal.projection import TaskProjection
from delta_agents.runtime.journal.result_attachments import (
    get_result_media,
)


def apply_call_started(projection: TaskProjection, entry: entries.CallStarted) -> None:
    call, failed_keys = projection.calls[entry.call_index], projection.failed_keys
    call.state, call.admitted, call.attempt = CallStatus.RUNNING, True, projection.seq
    call.verdict = "allowed" if call.approved is None else "approved"
    call.non_idempotent, call.read_only = entry.non_idempotent, entry.read_only
    failed_key = failed_keys.pop(call.identity, None) if failed_keys else None
    previous_key = call.idempotency_key or entry.idempotency_key or failed_key
    call.idempotency_key = previous_key or f"{projection.origin_id}-{call.n}"
    call.rerun = bool(previous_key)
    if call.read_only:
        projection.tool_usage.setdefault(call.name, ToolUsage()).calls += 1


def apply_call_refused(projection: TaskProjection, entry: entries.CallRefused) -> None:
    call = projection.calls[entry.call_index]
    call.verdict = entry.check
    fail_call(projection, call, entry.text)


def apply_call_unaffordable(projection: TaskProjection, entry: entries.CallUnaffordable) -> None:
    # The call stays open, so that a retry of the task can run it.
    projection.calls[entry.call_index].verdict = "budget"


def apply_call_finished(projection: TaskProjection, entry: entries.CallFinished) -> None:
    call = projection.calls[entry.call_index]
    call.verdict = call.verdict or "allowed"
    add_call_cost(projection, call, entry.cost, entry.duration_ms)
    call.is_inconclusive |= entry.is_inconclusive
    if entry.result.answer is not None:
        projection.answer = entry.result.answer
    call.media = get_result_media(entry.result)
    finish_call(projection, call, entry.result)


def apply_call_lost(projection: TaskProjection, entry: entries.CallLost) -> None:
    call = projection.calls[entry.call_index]
    add_call_cost(projection, call, entry.cost or ZERO, entry.duration_ms or 0)
    call.exception = entry.exception
    call.is_inconclusive |= not entry.unknown_id
    if call.exception and call.tool_call is not None:
        fail_call(projection, call, f"{call.exception}\n{model_text.MAY_HAVE_HAPPENED}")
    elif entry.unknown_id:
        call.state = CallStatus.UNKNOWN
    elif entry.timed_out:
        fail_call(projection, call, model_text.TIMED_OUT)
    else:
        call.state = CallStatus.LOST


def apply_call_resolved(projection: TaskProjection, entry: entries.CallResolved) -> None:
    call, resolution = projection.calls[entry.call_index], entry.resolution
    is_open = call.state in (CallStatus.UNKNOWN, CallStatus.LOST, CallStatus.NEW)
    if not (is_open or (call.done and call.outcome == "unknown")):
        return
    call.cost = call.cost.plus(entry.correction)
    if call.done:  # The model may have received `call.result`, so it must not change.
        call.happened = resolution.happened
        if call.happened:
            projection.successes.setdefault(call.name, []).append(call)
        return
    exception, call.exception = call.exception, None
    call.is_inconclusive &= call.state is not CallStatus.UNKNOWN
    if resolution.result:
        call.media = get_result_media(resolution.result)
        finish_call(projection, call, resolution.result)
    elif exception:
        fail_call(projection, call, exception)
    else:
        call.state = CallStatus.NEW


def apply_call_renamed(projection: TaskProjection, entry: entries.CallRenamed) -> None:
    projection.calls[entry.call_index].name = entry.action


def apply_approval_requested(projection: TaskProjection, entry: entries.ApprovalRequested) -> None:
    call = projection.calls[entry.call_index]
    call.state, call.verdict, call.approved = CallStatus.AWAITING_APPROVAL, "approval_needed", None


def apply_approval_decided(projection: TaskProjection, entry: entries.ApprovalDecided) -> None:
    call, approved = projection.calls[entry.call_index], entry.approved
    if approved is None:
        call.verdict = "rejected"
        reason = entry.rejection.reason if entry.rejection else None
        fail_call(projection, call, model_text.format_rejected(reason))
        return
    call.state, call.verdict, call.approved = CallStatus.NEW, "approved", approved.schema_digest
    if approved.edited and projection.workflow_state and projection.workflow_state.call is call:
        projection.workflow_state.propagate_edit(call.arguments, approved.arguments)
    call.arguments, call.parsed = approved.arguments, None
    call.edited |= approved.edited
