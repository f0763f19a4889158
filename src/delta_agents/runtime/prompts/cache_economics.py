"""Compares the cache writes that a compaction causes with the cache reads that it saves."""

import math

from delta_agents.models.base import Pricing
from delta_agents.models.messages import Usage

_USUAL_WRITE_PREMIUM = (1.25 - 0.1) / 0.1
"""The default for a model with no cache prices."""
_REWRITE_ALLOWANCE = 0.1
"""The part of the saved reads that may be spent on keeping recent results in the request."""


def choose_kept_share(pricing: Pricing | None, input_tokens: int, request_count: float) -> float:
    """The share of a full context to keep, if `request_count` requests fill an empty one.

    Keeping a share k rewrites k of the context once, at the write price in place of the read
    price. It saves reading 1 - k of it on each of the (1 - k) * request_count requests until the
    next batch. So k solves k * premium = allowance * request_count * (1 - k) ** 2.
    """
    ratio = _get_write_premium(pricing, input_tokens) / (_REWRITE_ALLOWANCE * max(request_count, 1))
    return 1 + ratio / 2 - math.sqrt(ratio + ratio**2 / 4)


def _get_write_premium(pricing: Pricing | None, input_tokens: int) -> float:
    """Return the extra cost of a cache write over a read, as a multiple of the read price."""
    if pricing is None:
        return _USUAL_WRITE_PREMIUM
    read = pricing.cost(Usage(input_tokens, 0, cached_tokens=input_tokens))
    write = pricing.cost(Usage(input_tokens, 0, cache_write_tokens=input_tokens))
    has_cache = 0 < read < pricing.cost(Usage(input_tokens, 0))
    return max(float((write - read) / read), 0) if has_cache else _USUAL_WRITE_PREMIUM
