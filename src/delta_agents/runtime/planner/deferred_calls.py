"""The steps of a task that makes one deferred call."""

from delta_agents.governance.status import Status
from delta_agents.runtime.calls.admission import advance_calls
from delta_agents.runtime.journal import entries
from delta_agents.runtime.lifecycle.terminate import end_task
from delta_agents.runtime.transaction.step import StepContext, build_failure
from delta_agents.text import truncate_text


def advance_deferred_call(step: StepContext) -> None:
    (call,) = step.projection.calls
    if not call.done:
        advance_calls(step, [call])
        return
    if not call.ok:
        reason = truncate_text(call.result, 1000)
        if call.verdict == "rejected":
            raise build_failure("call_rejected", reason)
        raise build_failure("call_failed", reason)
    # Not `TaskEnded`: a call's result is no answer for the output validators to review.
    outcome = entries.TaskOutcome(output=call.result, is_json=call.form == "json")
    end_task(step.unit_of_work, step.task, Status.COMPLETED, outcome)
