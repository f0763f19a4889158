"""Offline estimates of input tokens: tighter than `bounds`, but measured rather than proved.

Only a word or a run of punctuation that is listed in `token_counts.txt` counts as less than its
bytes. It counts as its most tokens on any reference tokenizer, times `MARGIN`. Everything else
(digits, ids, base64, rare words, whitespace, other scripts) counts one token per byte.
"""

import functools
import json
import math
import re
from collections.abc import Iterable
from itertools import repeat
lazy from importlib import resources

from delta_agents.models.bounds import PER_CALL, PER_MESSAGE, compute_text_bound, compute_tool_bound
from delta_agents.models.messages import Message, ToolSpec

# Covers the tokenizers that are not published, and so could not be measured.
MARGIN = 1.3
_PIECE_PATTERN = r" ?(?:[A-Za-z0-9\x80-\U0010ffff]+|[!-/:-@\[-`{-~]+)"


def estimate_text_tokens(text: str) -> int:
    """Estimate the tokens of `text`, margin included. Never above `bounds.compute_text_bound`."""
    return compute_text_bound(text) - _count_saved_tokens(text)


def estimate_message_tokens(message: Message) -> int:
    """Estimate a message, apart from its media and echoed reasoning.

    Estimates of messages add up, and none is above `bounds.compute_message_bound`.
    """
    tokens = PER_MESSAGE + estimate_text_tokens(message.text)
    for call in message.calls:
        spaces = call.arguments.count(",") + call.arguments.count(":")
        tokens += PER_CALL + estimate_text_tokens(call.arguments) + spaces
        tokens += 2 * len(call.name) + len(call.id)
    return tokens


def estimate_preamble_tokens(instructions: str, tools: Iterable[ToolSpec]) -> int:
    """Estimate `instructions` and `tools`. Never above `bounds.compute_preamble_bound`."""
    return PER_MESSAGE + estimate_text_tokens(instructions) + sum(map(_estimate_tool_tokens, tools))


def _estimate_tool_tokens(tool: ToolSpec) -> int:
    spaced = json.dumps([tool.name, tool.description, tool.parameters], ensure_ascii=False)
    return compute_tool_bound(tool) - _count_saved_tokens(spaced)


def _count_saved_tokens(text: str) -> int:
    """How many tokens fewer than bytes the listed pieces of `text` take."""
    pieces = re.findall(_PIECE_PATTERN, text)
    return math.floor(sum(map(_load_savings().get, pieces, repeat(0.0))))


@functools.cache
def _load_savings() -> dict[str, float]:
    table = resources.files(__package__).joinpath("token_counts.txt").read_text("ascii")
    savings = {}
    for piece, bare_count, spaced_count in map(str.split, table.splitlines()):
        savings[piece] = max(0.0, len(piece) - int(bare_count) * MARGIN)
        savings[" " + piece] = max(0.0, len(piece) + 1 - int(spaced_count) * MARGIN)
    return savings
