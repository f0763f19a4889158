"""When to compact: only once the next request would not fit the window, budget or target."""

from typing import NamedTuple

from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.compaction_state import NO_COMPACTION
from delta_agents.runtime.prompts.cache_economics import choose_kept_share
from delta_agents.runtime.prompts.compaction import (
    NOTICE_TOKENS,
    TARGET_SHARE,
    Sizer,
    count_required_tokens,
    plan_compaction,
)
from delta_agents.runtime.prompts.context_access import get_view, record_compaction
from delta_agents.runtime.prompts.request_builder import MIN_RESULT_TOKENS, RequestBuilder
from delta_agents.runtime.transaction.step import StepContext

_REQUESTS_AFTER_EXHAUSTION = 3
"""The number of requests that the budget must cover if the previous turn exhausted it."""


class _Limit(NamedTuple):
    cause: str
    get_size: Sizer
    capacity_tokens: float
    """The token limit for the messages that are already in the view."""
    result_share: float = TARGET_SHARE


def compact_if_needed(builder: RequestBuilder) -> bool:
    """Record a compaction if the request needs one. If it returns True, `builder` is stale."""
    step, view = builder.step, builder.view
    affordable = _get_affordable_input(builder)
    max_tokens = min(affordable, builder.window_tokens, builder.target_tokens)
    if builder.bound <= max_tokens and not step.projection.overflowed:
        return False
    limit = _find_budget_limit(builder, affordable) or _find_window_limit(builder)
    limit = limit or _find_target_limit(builder)
    plan = limit and plan_compaction(
        view, limit.get_size, limit.capacity_tokens, limit.result_share
    )
    if not (limit and plan):
        return False
    removed = view.compaction.removed_tokens
    # A fallback model's refusal implies nothing about the primary model's context window.
    is_permanent = limit.cause == "provider" and not builder.model_index
    compaction = plan.compaction._replace(
        removed_tokens=None if removed is None or is_permanent else removed + plan.removed_tokens,
        token_ratio=round(builder.get_token_ratio(), 3),
    )
    needs_summary = plan.message_count and step.agent.agent.summarize
    entry = entries.Compacted(
        compaction=compaction,
        cause=limit.cause,
        result_count=plan.result_count,
        message_count=plan.message_count,
        turn_count=plan.turn_count,
        removed_tokens=plan.removed_tokens,
        summarize_from=view.compaction.kept_from if needs_summary else None,
    )
    record_compaction(step, entry)
    return True


def restore_if_affordable(builder: RequestBuilder) -> bool:
    """Start a turn with the whole conversation again, if it now fits in half of the limit."""
    if not (removed := builder.view.compaction.removed_tokens):
        return False
    tokens = builder.sent.estimate_tokens() + removed
    # Each request is billed for the history, so a budget for fewer would compact it again mid-turn.
    request_count = max(2, 1 + max(turn.reply_count for turn in builder.view.turns[-4:]))
    available_tokens = min(builder.window_tokens, builder.target_tokens)
    if 2 * tokens > available_tokens or request_count * tokens > builder.affordable:
        return False
    record_compaction(
        builder.step, entries.CompactionUndone(compaction=NO_COMPACTION, restored_tokens=removed)
    )
    return True


def undo_futile_compaction(step: StepContext) -> None:
    """Restore, for later turns, the history that was removed for a goal that fitted no request."""
    view = get_view(step)
    if view.revision is not None and not view.turns[-1].reply_count:
        tokens = view.compaction.removed_tokens or 0
        if view.compaction != NO_COMPACTION:
            record_compaction(
                step, entries.CompactionUndone(compaction=NO_COMPACTION, restored_tokens=tokens)
            )


def _get_affordable_input(builder: RequestBuilder) -> int:
    """The input tokens that the budget allows this request."""
    turns = builder.view.turns
    if builder.step.projection.is_starting and len(turns) > 1 and turns[-2].exhausted_budget:
        # The same history would exhaust the budget of this turn and of every later turn.
        share = builder.affordable // _REQUESTS_AFTER_EXHAUSTION
        if share > builder.estimate_without_history() + NOTICE_TOKENS:
            return share
    return builder.affordable


def _find_budget_limit(builder: RequestBuilder, affordable: int) -> _Limit | None:
    if builder.bound <= affordable:
        return None
    get_size: Sizer = builder.get_size
    preamble: float = (
        builder.sent.estimate_preamble() if builder.estimated else builder.sent.get_preamble_bound()
    )
    sent: float = builder.sent_tokens
    if builder.counted_tokens is not None:  # The compacted request will be counted too.
        get_size, preamble = _calibrate_bound(builder)
        sent = preamble + sum(map(get_size, builder.view.shown))
    capacity = affordable - builder.notice.bound - preamble
    spare_tokens = capacity - count_required_tokens(builder.view, get_size)
    results = [get_size(logged) for logged in builder.results]
    if spare_tokens < NOTICE_TOKENS + sum(min(size, MIN_RESULT_TOKENS) for size in results):
        return None  # No compaction would make the request fit.
    available_tokens = capacity - min(sum(results), spare_tokens / 2)
    return (
        _Limit("budget", get_size, available_tokens) if sent - preamble > available_tokens else None
    )


def _find_window_limit(builder: RequestBuilder) -> _Limit | None:
    projection, view = builder.step.projection, builder.view
    if not projection.overflowed and builder.bound <= builder.window_tokens:
        return None
    get_size, preamble = _calibrate_bound(builder)
    if projection.overflowed:
        # The provider refused this size, so the window is smaller than configured, or unknown.
        size = sum(map(get_size, view.shown))
        return _Limit("provider", get_size, size / projection.context_overflow_count**2)
    sent, results = builder.get_expected_tokens()
    capacity = builder.window_tokens - preamble - builder.notice.bound
    needed = min(results, max(capacity - count_required_tokens(view, get_size), 0) / 2)
    fits = sent + needed <= builder.window_tokens
    return None if fits else _Limit("window", get_size, capacity - needed)


def _find_target_limit(builder: RequestBuilder) -> _Limit | None:
    """Unlike the window and the budget, the target never truncates a new result or fails a task."""
    if builder.bound <= builder.target_tokens:
        return None
    view, (get_size, preamble) = builder.view, _calibrate_bound(builder)
    sent, _ = builder.get_expected_tokens()
    required = count_required_tokens(view, get_size)
    # Compactions must stay infrequent even if the required messages are near the target.
    spare_tokens = max(builder.target_tokens - preamble - required, builder.target_tokens / 2)
    removable = sent - preamble - required
    if removable <= spare_tokens:
        return None
    reply_count = sum(logged.message.role == "assistant" for logged in view.shown)
    full_count = sum(logged.ref is not None for logged in view.shown) or reply_count
    request_count = min(full_count, reply_count) * spare_tokens / removable
    share = choose_kept_share(builder.model.pricing(), builder.target_tokens, request_count)
    return _Limit("target", get_size, required + spare_tokens, min(share, TARGET_SHARE))


def _calibrate_bound(builder: RequestBuilder) -> tuple[Sizer, float]:
    """Return a function for a message's expected tokens, and the preamble's expected tokens."""
    ratio = builder.get_token_ratio()
    return (
        lambda logged: builder.estimate_size(logged) * ratio,
        builder.sent.estimate_preamble() * ratio,
    )
