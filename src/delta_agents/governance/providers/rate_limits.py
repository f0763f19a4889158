"""Requests and tokens per minute: a sliding window that is never exceeded, and pacing within it.

Times are epoch milliseconds.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

MINUTE_MS = 60_000
_SLOT_MS = 500
_SLOT_LIFETIME_MS = MINUTE_MS + 2 * _SLOT_MS
"""One slot longer than a minute after its end, since a request arrives after it is admitted."""
_BURST_MS = 2000
_UNPACED_REQUESTS = 10
"""A window with fewer requests is not paced, so that one task's steps are not delayed."""
_ENFORCED_BELOW = 0.75
"""The remaining share of a reported limit below which requests are metered."""


class RateLimits(NamedTuple):
    """Limits per minute, and what a response reported as left of them. None means unknown."""

    requests: int | None = None
    tokens: int | None = None
    remaining_requests: int | None = None
    remaining_tokens: int | None = None

    def needs_metering(self) -> bool:
        """False if every limit is reported to be far from reached."""
        pairs = ((self.requests, self.remaining_requests), (self.tokens, self.remaining_tokens))
        return any(limit and (left or 0) < limit * _ENFORCED_BELOW for limit, left in pairs)

    def fill_from(self, other: RateLimits) -> RateLimits:
        """These limits, with those of `other` where one is unknown."""
        return RateLimits(self.requests or other.requests, self.tokens or other.tokens)


NO_LIMITS = RateLimits()


@dataclass(slots=True)
class RateWindow:
    """The last minute's use of an endpoint. A request in flight counts at its hold."""

    slots: list[list[int]] = field(default_factory=list)
    """The start time, requests and tokens of each interval that had any, oldest first."""
    requests_paid_at: float = 0
    """When the requests so far would have been sent at exactly the limit's rate."""
    tokens_paid_at: float = 0

    def expire_slots(self, now: int) -> None:
        self.slots = [slot for slot in self.slots if slot[0] + _SLOT_LIFETIME_MS > now]

    def shift_times(self, offset_ms: int) -> None:
        self.slots = [[start + offset_ms, *counts] for start, *counts in self.slots]
        self.requests_paid_at += offset_ms
        self.tokens_paid_at += offset_ms

    def compute_totals(self) -> tuple[int, int]:
        """The requests and the tokens in the window."""
        return sum(slot[1] for slot in self.slots), sum(slot[2] for slot in self.slots)

    def compute_start_time(self, limits: RateLimits, tokens: int, now: int) -> int:
        """The earliest time for a request that holds `tokens`, if no other is settled first.

        A hold above the whole limit needs an empty window, since its real size may fit.
        """
        request_total, token_total = self.compute_totals()
        start = now
        if request_total >= _UNPACED_REQUESTS:
            start = max(now, int(max(self.requests_paid_at, self.tokens_paid_at)) - _BURST_MS)
        for slot_start, slot_requests, slot_tokens in self.slots:
            requests_fit = not limits.requests or request_total < limits.requests
            if requests_fit and (not limits.tokens or token_total + tokens <= limits.tokens):
                break
            start = max(start, slot_start + _SLOT_LIFETIME_MS)
            request_total, token_total = request_total - slot_requests, token_total - slot_tokens
        return start

    def add_request(self, limits: RateLimits, tokens: int, now: int) -> None:
        if limits.requests:
            self.requests_paid_at = self._add_pacing(self.requests_paid_at, 1, limits.requests, now)
        self._add_usage(now, 1, tokens)

    def settle_request(
        self, limits: RateLimits, admitted_at: int, held: int, used: int, now: int
    ) -> None:
        """Replace a request's `held` tokens with those that it `used`.

        Tokens are paced only here, because holds are too far above use to set a rate by.
        """
        if limits.tokens:
            self.tokens_paid_at = self._add_pacing(self.tokens_paid_at, used, limits.tokens, now)
        for slot in reversed(self.slots):
            if slot[0] <= admitted_at:
                slot[2] = max(slot[2] + used - held, 0)
                break

    def reconcile_usage(self, reported: RateLimits, sent_at: int) -> None:
        """Add the use that the provider has counted and this window has not."""
        request_total, token_total = self.compute_totals()
        requests = _compute_excess(reported.requests, reported.remaining_requests, request_total)
        tokens = _compute_excess(reported.tokens, reported.remaining_tokens, token_total)
        if requests or tokens:
            self._add_usage(sent_at, requests, tokens)

    def _add_pacing(self, paid_at: float, count: int, limit: int, now: int) -> float:
        if self.compute_totals()[0] < _UNPACED_REQUESTS:
            return paid_at
        return max(paid_at, now) + min(count / limit, 1) * _SLOT_LIFETIME_MS

    def _add_usage(self, at: int, requests: int, tokens: int) -> None:
        for slot in reversed(self.slots):
            if slot[0] <= at < slot[0] + _SLOT_MS:
                slot[1:] = slot[1] + requests, slot[2] + tokens
                return
        self.slots = sorted([*self.slots, [at - at % _SLOT_MS, requests, tokens]])


def _compute_excess(limit: int | None, remaining: int | None, counted: int) -> int:
    return 0 if limit is None or remaining is None else max(limit - remaining - counted, 0)
