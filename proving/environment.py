"""The world beyond the engine: what the provider billed, and what actions really did."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

KEYS = (None, "alpha", "beta", "gamma")
JUMP_MS = 3_600_000
"""The wall clock jumps by this, which is longer than any task lasts."""
KEY_MARKER = re.compile(r"@(\w+)@")
MAIL_MARKER = re.compile(r"letter-\w+")


def format_key_marker(key: str | None) -> str:
    """Goes in every text of a key, so that it is recognised wherever it turns up."""
    return f"@{key}@"


class Observation(NamedTuple):
    kind: Literal["request", "effect", "fault"]
    """A `fault` is something that the engine itself should never have done or raised."""
    task_id: str
    name: str = ""
    ref: str = ""
    idempotency_key: str = ""
    amount: int = 0
    tokens: int = 0
    money: str = "0"
    overran: bool = False
    """It cost more than it was allowed to, which the budget's promise does not cover."""
    key_markers: tuple[str, ...] = ()
    mail_markers: tuple[str, ...] = ()
    shown_refs: tuple[str, ...] | None = None
    """The `ref` of each call in a request, unless messages had been removed from it."""


class PlannedError(Exception):
    """What an action raises on purpose."""


@dataclass
class Environment:
    """One process's view of the world. Actions get it as `ctx.resources`."""

    random: random.Random
    record_observation: Callable[[Observation], None]
    delay_scale: float = 1.0
    """Scales every delay."""
    provider_faults: float = 0.1
    overruns: float = 0.0

    def roll_chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def draw_delay(self) -> float:
        """Mostly short, and now and then past an action's timeout."""
        return self.delay_scale * self.random.choice((0, 0.01, 0.01, 0.05, 0.1, 0.2, 0.6))

    def on_error(self, error: BaseException) -> None:
        if not isinstance(error, PlannedError):
            frame = error.__traceback__
            while frame and frame.tb_next:
                frame = frame.tb_next
            where = frame and f"{frame.tb_frame.f_code.co_qualname}:{frame.tb_lineno}"
            self.record_observation(Observation("fault", "", f"{error!r} in {where}"))
