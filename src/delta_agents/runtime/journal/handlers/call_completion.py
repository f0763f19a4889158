"""Projection updates that are shared by every entry that ends a call."""

from collections import Counter

from delta_agents.governance.amount import ZERO, Amount
from delta_agents.governance.gateway import INVALID
from delta_agents.runtime.journal import entries, model_text
from delta_agents.runtime.journal.call_state import (
    Call,
    CallStatus,
)
from delta_agents.runtime.journal.projection import STALE_TURNS_TO_WARN, TaskProjection


def add_call_cost(projection: TaskProjection, call: Call, cost: Amount, duration_ms: int) -> None:
    if cost is ZERO and not duration_ms:
        return
    call.cost = call.cost.plus(cost)
    call.duration_ms += duration_ms
    if usage := projection.tool_usage.get(call.name):
        usage.cost = usage.cost.plus(cost)
        usage.duration_ms += duration_ms


def fail_call(projection: TaskProjection, call: Call, text: str) -> None:
    finish_call(projection, call, entries.CallResult(text=text, is_error=True))


def finish_call(projection: TaskProjection, call: Call, result: entries.CallResult) -> None:
    """Store `result` on `call`, and advance the turn or workflow that made the call."""
    ok = not result.is_error
    call.state, call.ok, call.result, call.form = CallStatus.DONE, ok, result.text, result.form
    if ok:
        projection.successes.setdefault(call.name, []).append(call)
    elif call.idempotency_key and not call.non_idempotent:
        projection.failed_keys[call.identity] = call.idempotency_key
    if call.tool_call is not None:
        projection.unfinished -= 1
        if not projection.unfinished:
            _close_turn(projection)
    elif (workflow_state := projection.workflow_state) and (original := call.compensates):
        if ok:
            original.compensation, workflow_state.has_undone_steps = None, True
            projection.successes[original.name].remove(original)
    elif workflow_state:
        workflow_state.failures = 0 if ok else workflow_state.failures + 1
        if ok:
            workflow_state.record_success(call)


def _close_turn(projection: TaskProjection) -> None:
    valid, hashes = False, set()
    for call in projection.turn:
        valid = valid or call.verdict not in INVALID
        hashes.add(hash((call.name, call.arguments.replace(" ", ""), call.result, *call.media)))
    projection.invalid_turns = 0 if valid else projection.invalid_turns + 1
    if hashes <= projection.call_hashes:
        projection.stale_turns += 1
        projection.repeat_counts.update(hashes)
    else:
        projection.call_hashes |= hashes
        if projection.stale_turns:
            projection.stale_turns, projection.repeat_counts = 0, Counter()
    if projection.stale_turns == STALE_TURNS_TO_WARN:
        projection.correction = model_text.REPEATING
    if projection.answer is not None and not all(call.ok for call in projection.turn):
        projection.answer, projection.correction = None, model_text.ANSWER_AGAIN
