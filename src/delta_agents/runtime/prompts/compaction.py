"""Selects what to remove from an oversized request: old results first, then old messages."""

from collections.abc import Callable
from typing import NamedTuple

from delta_agents.runtime.journal.compaction_state import Compaction
from delta_agents.runtime.journal.context_view import ContextView
from delta_agents.runtime.journal.turn_log import LoggedMessage

NOTICE_TOKENS = 200
"""An upper bound on the tokens of the notice that replaces removed messages, without a summary."""
TARGET_SHARE = 0.6
"""The fraction of the available tokens, excluding required messages, that compaction keeps.

The remainder fills before the prefix changes again.
"""
_ACCEPTED_SHARE = 0.8
"""No message is removed if replacing results with references reaches this fraction."""

type Sizer = Callable[[LoggedMessage], float]
"""Returns a message's size in tokens, in the same measure as the request's limit."""


class CompactionPlan(NamedTuple):
    compaction: Compaction
    result_count: int
    message_count: int
    turn_count: int
    removed_tokens: int


def count_required_tokens(view: ContextView, get_size: Sizer) -> float:
    """Count the tokens of the messages that are never removed: the goal and the last reply."""
    log = view.turns[-1]
    required = [logged for logged in log.messages if logged.pinned]
    if log.messages[-1].message.calls:
        required.append(log.messages[-1])
    return sum(map(get_size, required))


def plan_compaction(
    view: ContextView, get_size: Sizer, capacity_tokens: float, result_share: float
) -> CompactionPlan | None:
    """Plan one compaction to well below `capacity_tokens`. None if nothing can be removed.

    Results are replaced with references until the view uses `result_share` of the tokens that
    remain after the required messages.
    """
    required = count_required_tokens(view, get_size)
    spare_tokens = max(capacity_tokens - required - NOTICE_TOKENS, 0)
    target = required + spare_tokens * TARGET_SHARE
    pairs = list(view.iter_references())
    sizes = [get_size(shown) for shown, _ in pairs]
    total = before = sum(sizes)

    compaction, result_count = view.compaction, 0
    for index, (shown, reference) in enumerate(pairs):
        if total <= required + spare_tokens * result_share:
            break
        if reference is not shown:
            total -= sizes[index] - (size := get_size(reference))
            sizes[index] = size
            result_count += 1
            ordinal, offset = view.positions[index]
            # A goal is replaced with a reference only once the boundary is past its turn.
            boundary = (ordinal + 1, 0) if shown.pinned else (ordinal, offset + 1)
            compaction = compaction._replace(
                results_before=max(boundary, compaction.results_before)
            )

    message_count = 0
    if total > required + spare_tokens * _ACCEPTED_SHARE:
        current, freed, skipped = view.turns[-1].ordinal, 0.0, 0
        for index, position in enumerate(view.positions):
            logged = view.shown[index]
            is_step = position[0] == current and logged.message.role == "assistant"
            if skipped and (position[1] == 0 or is_step) and position > compaction.kept_from:
                compaction = compaction._replace(kept_from=position)
                total, message_count = total - freed, message_count + skipped
                freed, skipped = 0, 0
                if total <= target:
                    break
            if (
                not (logged.pinned and position[0] == current)
                and position >= view.compaction.kept_from[:1]
            ):
                freed, skipped = freed + sizes[index], skipped + 1

    if compaction == view.compaction:
        return None
    turn_count = sum(turn.ordinal < compaction.kept_from[0] for turn in view.turns)
    compaction = compaction._replace(removed_turns=compaction.removed_turns or turn_count > 0)
    return CompactionPlan(
        compaction, result_count, message_count, turn_count, round(before - total)
    )
