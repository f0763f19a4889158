"""An engine's settings, and its sources of time and randomness."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TypedDict

from delta_agents.errors import ConfigurationError

_POSITIVE_SETTINGS = ("concurrency", "context_target_tokens", "model_timeout_ms", "retention_days")


class Options(TypedDict, total=False):
    """The keyword arguments of `Delta` that become `Settings`."""

    inbox_cap: int | None
    max_depth: int
    max_steps: int
    context_target_tokens: int
    risk_threshold: int
    approval_timeout_ms: int
    drain_ms: int
    concurrency: int | None
    model_retries: int
    model_timeout_ms: int
    backoff_ms: int
    provider_wait_ms: int | None
    max_queue: int
    max_payload_bytes: int
    max_attachment_bytes: int
    retention_days: int | None


@dataclass(frozen=True, slots=True)
class Settings:
    inbox_cap: int | None = None
    max_depth: int = 3
    max_steps: int = 100
    context_target_tokens: int = 100_000
    risk_threshold: int = 4
    approval_timeout_ms: int = 7 * 24 * 3600 * 1000
    drain_ms: int = 30_000
    concurrency: int | None = None
    model_retries: int = 4
    model_timeout_ms: int = 600_000
    backoff_ms: int = 500
    provider_wait_ms: int | None = None
    max_queue: int = 10_000
    max_payload_bytes: int = 1_000_000
    max_attachment_bytes: int = 20_000_000
    retention_days: int | None = None

    def __post_init__(self) -> None:
        for field_info in fields(self):
            value = getattr(self, field_info.name)
            least = int(field_info.name in _POSITIVE_SETTINGS)
            if (value is not None or field_info.default is not None) and not (
                type(value) is int and least <= value < 10**14
            ):
                raise ConfigurationError(
                    f"{field_info.name} must be a whole number, {least} or more; got {value!r}"
                )


class Clock:
    """Sources of time and randomness, which a test or a simulation can replace."""

    def __init__(self) -> None:
        self.random: random.Random = random.SystemRandom()

    def now(self) -> int:
        """Wall-clock milliseconds since the epoch."""
        return time.time_ns() // 1_000_000

    monotonic: Callable[[], float] = staticmethod(time.monotonic)
    """Seconds, on the same clock as the event loop's timers."""

    def new_id(self, kind: str) -> str:
        return f"{kind}_{self.random.getrandbits(80):020x}"
