"""What all workers share of one model endpoint, and the order in which its queue is served."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

from delta_agents.governance.providers.circuit_breaker import CircuitBreaker
from delta_agents.governance.providers.rate_limits import (
    MINUTE_MS,
    NO_LIMITS,
    RateLimits,
    RateWindow,
)

INTERACTIVE_WAIT_MS = 60_000
BACKGROUND_WAIT_MS = 6 * 3_600_000
_CLOCK_SKEW_MS = 5000
_LIMIT_LIFETIME_MS = 2 * MINUTE_MS
"""How long a limit applies after a worker last declared it or a response last reported it."""


class QueuedRequest(NamedTuple):
    task_id: str
    is_interactive: bool
    tokens: int
    """Its hold, or 0 if the request has not been built yet."""
    woken_at: int | None


@dataclass(slots=True)
class EndpointState:
    breaker: CircuitBreaker = field(default_factory=CircuitBreaker)
    window: RateWindow = field(default_factory=RateWindow)
    declared: RateLimits = NO_LIMITS
    declared_at: int = 0
    learned: RateLimits = NO_LIMITS
    learned_at: int = 0
    last_hold: int = 0
    """The tokens of the latest request, as the estimate for one that has not been built."""
    served_interactive_last: bool = False
    updated_at: int = 0

    @property
    def limits(self) -> RateLimits:
        return self.declared.fill_from(self.learned)

    @property
    def is_restricted(self) -> bool:
        """Whether requests and their outcomes must be recorded here."""
        breaker = self.breaker
        return bool(breaker.concurrency or breaker.failure_count or self.limits != NO_LIMITS)

    def advance_time(self, now: int) -> bool:
        """Drop what has expired. Returns True if the clock went back; delays keep their length."""
        offset_ms = now - self.updated_at
        if has_jumped := offset_ms < -_CLOCK_SKEW_MS:
            self.breaker.shift_times(offset_ms)
            self.window.shift_times(offset_ms)
            self.declared_at += offset_ms
            self.learned_at += offset_ms
        self.updated_at = now
        self.window.expire_slots(now)
        self.breaker.expire_failures(now)
        if not self.breaker.is_open:
            if now - self.declared_at > _LIMIT_LIFETIME_MS:
                self.declared = NO_LIMITS
            if now - self.learned_at > _LIMIT_LIFETIME_MS:
                self.learned = NO_LIMITS
        return has_jumped

    def compute_start_time(self, tokens: int, now: int) -> int | None:
        """The earliest time for a request, or None if one in flight must end first."""
        start = self.breaker.compute_start_time(now)
        return start and max(start, self.window.compute_start_time(self.limits, tokens, now))

    def add_request(self, task_id: str, tokens: int, now: int) -> None:
        self.breaker.add_request(task_id)
        self.last_hold = tokens
        if self.limits != NO_LIMITS:
            self.window.add_request(self.limits, tokens, now)

    def to_stored(self) -> list[Any]:
        return [
            astuple(self.breaker),
            [self.window.slots, self.window.requests_paid_at, self.window.tokens_paid_at],
            self.declared[:2], self.declared_at, self.learned[:2], self.learned_at, self.last_hold,
            self.served_interactive_last, self.updated_at,
        ]  # fmt: skip

    @staticmethod
    def from_stored(data: list[Any]) -> EndpointState:
        breaker, (slots, requests_paid_at, tokens_paid_at), declared, at, learned, *rest = data
        return EndpointState(
            CircuitBreaker(*breaker),
            RateWindow([list(slot) for slot in slots], requests_paid_at, tokens_paid_at),
            RateLimits(*declared),
            at,
            RateLimits(*learned),
            *rest,
        )


def select_requests(
    state: EndpointState,
    woken: Sequence[QueuedRequest],
    queued: Sequence[QueuedRequest],
    now: int,
) -> tuple[list[QueuedRequest], int | None]:
    """Choose the queued requests that can start now. Interactive ones alternate with the others.

    Args:
        state: The endpoint. It is not changed.
        woken: Requests that were chosen earlier and have not started yet.
        queued: The others, in order of their turns.
        now: Epoch milliseconds.

    Returns:
        The chosen requests, and the time at which the next can start, if that is known.
    """
    trial = EndpointState.from_stored(state.to_stored())
    for request in woken:
        trial.add_request(request.task_id, request.tokens or state.last_hold, now)
    first, second = (
        [request for request in queued if request.is_interactive is is_interactive]
        for is_interactive in (not state.served_interactive_last, state.served_interactive_last)
    )
    selected: list[QueuedRequest] = []
    for request in (waiter for pair in zip_longest(first, second) for waiter in pair if waiter):
        tokens = request.tokens or state.last_hold
        if (start := trial.compute_start_time(tokens, now)) != now:
            return selected, start
        trial.add_request(request.task_id, tokens, now)
        selected.append(request)
    return selected, now if selected else None
