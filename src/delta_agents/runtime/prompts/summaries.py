"""Asking the model to summarise the messages that a compaction has removed."""

from delta_agents.governance.sizing import MIN_OUTPUT, AvailableBudget, compute_fair_shares
from delta_agents.models.bounds import compute_message_bound
from delta_agents.models.estimates import estimate_text_tokens
from delta_agents.models.messages import Message, Request
from delta_agents.runtime.journal import entries, model_text
from delta_agents.runtime.journal.compaction_state import Position
from delta_agents.runtime.prompts.context_access import get_view, record_compaction
from delta_agents.runtime.prompts.removed_text import iter_removed_messages
from delta_agents.runtime.prompts.request_builder import RequestBuilder, get_rates
from delta_agents.runtime.transaction.step import StepContext
from delta_agents.text import truncate_text

_MAX_SUMMARY_TOKENS = 2048
_MIN_TRANSCRIPT_LENGTH = 200


def build_summary_request(builder: RequestBuilder, since: Position) -> tuple[Request, int] | None:
    """The request and its input bound, or None if the task's next request needs the budget."""
    step, model, previous = builder.step, builder.model, builder.view.compaction.summary
    lines = list(iter_removed_messages(step, since))
    cap = min(
        _MAX_SUMMARY_TOKENS, model.max_output_tokens, max(builder.window_tokens // 16, MIN_OUTPUT)
    )
    preamble = model.preamble_tokens(model_text.SUMMARIZE, ())
    lengths = [len(line) for line in lines]
    available_budget = AvailableBudget(
        step.task.ledger, get_rates(model, builder.bound + 4 * sum(lengths) + preamble)
    )
    # The summary is paid for as output here, and then as input to the request that it is for.
    budget_room = (
        available_budget.get_max_input_tokens(cap + builder.floor)
        - builder.bound
        - 4 * cap
        - preamble
    )
    length = sum(lengths)
    while length >= _MIN_TRANSCRIPT_LENGTH:
        shares = compute_fair_shares(lengths, length)
        kept = (
            truncate_text(line, share) for line, share in zip(lines, shares, strict=True) if share
        )
        message = Message("user", model_text.build_summary_prompt(previous, "\n".join(kept)))
        bound = compute_message_bound(message)
        excess = max(
            bound / max(budget_room, 1),
            (estimate_text_tokens(message.text) + preamble) / builder.window_tokens,
        )
        if excess <= 1:
            return Request(
                model_text.SUMMARIZE, [message], (), cap, step.task.agent
            ), preamble + bound
        length = int(length / excess * 0.9)
    return None


def record_summary(step: StepContext, text: str) -> None:
    """With no text, the earlier summary is kept, and the removed messages stay readable."""
    compaction = get_view(step).compaction
    summary = text or compaction.summary
    record_compaction(
        step, entries.Summarized(compaction=compaction._replace(summary=summary), text=text)
    )
