"""Interpretation of model replies and errors, for `turns`."""

from dataclasses import replace

from delta_agents import limits
from delta_agents.governance.amount import Amount
from delta_agents.models.base import ModelError
from delta_agents.models.messages import Reply
from delta_agents.runtime.journal import entries, model_text, reader
from delta_agents.runtime.journal.wrapped_calls import CALL_TOOL_NAME
from delta_agents.runtime.transaction.step import StepContext
from delta_agents.text import replace_surrogates, truncate_text

_CODES_CAUSED_BY_HOLDS = ("budget_exhausted", "context_full", "output_limit")


def describe_error(step: StepContext, error: ModelError | None) -> entries.ModelFailure:
    """Return the stored form of `error`, which is None for a timeout."""
    if error is None:
        return entries.ModelFailure(fault="transient", message="the request timed out")
    projection, fault, quota_error_count = step.projection, error.fault, 0
    if fault == "quota":
        quota_error_count = 1 + (projection.error.quota_error_count if projection.failures else 0)
        # Waiting restores no quota, so the task fails once every model has reported one.
        if quota_error_count >= len(step.agent.models):
            fault = "permanent"
    return entries.ModelFailure(
        fault=fault,
        message=truncate_text(replace_surrogates(str(error)), 1000),
        retry_after_seconds=error.retry_after or 0,
        quota_error_count=quota_error_count,
    )


def explain_missing_usage(step: StepContext, outcome: entries.TaskOutcome) -> entries.TaskOutcome:
    """Add to a failure's reason that replies without usage were charged their whole holds."""
    if outcome.code not in _CODES_CAUSED_BY_HOLDS:
        return outcome
    step.unit_of_work.flush_changes()
    reply_count = sum(
        isinstance(entry, entries.ModelReply) and entry.is_unconfirmed
        for entry, _ in reader.read_entries(step.unit_of_work.tx, step.task)
    )
    if not reply_count:
        return outcome
    cause = (
        f"The model's host reported no token usage for {reply_count:,} of its replies, so each "
        "was charged its whole hold. Enable usage reporting on the host, or lower the model's "
        "max_output_tokens."
    )
    return replace(outcome, reason=f"{outcome.reason} {cause}")


def build_reply_entry(
    step: StepContext, reply: Reply, cost: Amount, usage: list[int] | None
) -> entries.ModelReply:
    """Return the journal entry of a conversation reply. Only a complete, valid one has calls."""
    text = replace_surrogates(reply.text) if reply.text.strip() else ""
    invalid_reason = _find_invalid_reason(reply, text) if reply.stop == "end" else None
    calls = [
        [
            replace_surrogates(call.id[:100]),
            replace_surrogates(call.name[:100]),
            _normalize_arguments(call.arguments),
        ]
        for call in (reply.calls if reply.stop == "end" and not invalid_reason else ())
    ]
    return entries.ModelReply(
        cost=cost,
        usage=usage,
        is_unconfirmed=not usage,
        text=text,
        stop=reply.stop,
        invalid_reason=invalid_reason,
        calls=calls,
        has_wrapped_calls=step.tools.conditions.tool_index is not None
        and any(name == CALL_TOOL_NAME for _, name, _ in calls),
        echo=reply.echo,
    )


def _find_invalid_reason(reply: Reply, text: str) -> str | None:
    if reply.invalid:
        return f"Nothing ran: {truncate_text(replace_surrogates(reply.invalid), 600)}"
    if len(reply.calls) > limits.CALLS_PER_REPLY:
        return f"Nothing ran: make at most {limits.CALLS_PER_REPLY} calls in one reply."
    return None if reply.calls or text else model_text.EMPTY_REPLY


def _normalize_arguments(text: str) -> str:
    # One byte past the limit is enough for the gateway to refuse it.
    return replace_surrogates(text[: limits.ARGUMENT_BYTES + 1]).strip() or "{}"
