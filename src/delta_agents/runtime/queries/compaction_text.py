"""Compaction events and cache usage as sentences, for the command line and the console."""

from collections.abc import Mapping
from typing import Any

from delta_agents.governance.cost import Cost

_CAUSES = {
    "budget": "to fit the budget",
    "window": "to fit the context window",
    "target": "to keep the bill down",
    "provider": "because the provider refused it as too long",
}


def describe_cache_usage(cost: Cost) -> str | None:
    """None if no input was read from a cache."""
    if not (cost.cache and cost.cache.cached_tokens):
        return None
    saved = " and ".join(str(money) for money in cost.cache.saved if money.value)
    return f"{cost.cache.share:.0%} of input cached" + (f", saving {saved}" if saved else "")


def describe_compaction(kind: str, data: Mapping[str, Any]) -> tuple[str, str] | None:
    """A title and its detail, or None if the event `kind` is not about compaction."""
    match kind:
        case "compacted":
            counts = {"old result": data["results"], "old message": data["messages"]}
            removed = " and ".join(
                f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items() if count
            )
            return "Context shortened", (
                f"Left {removed or 'old content'} (about {data['tokens']:,.0f} tokens) out of the "
                f"request {_CAUSES[data['cause']]}. The model can still read what was left out."
            )
        case "compaction_undone":
            return "Context restored", "The whole conversation fits again, and is sent in full."
        case "summarized" if data["text"]:
            return "Summary written", "It replaces the messages that were left out."
        case "summarized":
            return "Summary skipped", "The model can still read the messages that were left out."
    return None
