"""The amounts that users write and read: `Money`, `Cost` and `Budget`."""

import math
import re
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from typing import Literal, cast

from delta_agents.errors import InvalidArgumentError

MAX_AMOUNT = 10**15
"""Keeps sums exact in a 64-bit column and in any JSON reader."""

MAX_DECIMALS = 100
_CURRENCY = re.compile("[A-Z]{3}")
_COUNTED_AXES = ("tokens", "duration_ms", "latency_ms", "memory")


def parse_exact_amount(value: Decimal | float | str, name: str) -> Decimal:
    """Read an amount of money without binary rounding, refusing what is not one."""
    try:
        amount = Decimal(str(value))
    except InvalidOperation:
        raise InvalidArgumentError(f"{name} must be a number like '0.50', not {value!r}") from None
    if not amount.is_finite() or not 0 <= amount <= MAX_AMOUNT:
        raise InvalidArgumentError(
            f"{name} must be finite, not negative and at most {MAX_AMOUNT:,}; got {value!r}"
        )
    if cast(int, amount.as_tuple().exponent) < -MAX_DECIMALS:
        raise InvalidArgumentError(f"{name} has more than {MAX_DECIMALS} decimal places; round it")
    return amount


def validate_currency(currency: str) -> str:
    code = str(currency).strip().upper()
    if not _CURRENCY.fullmatch(code):
        raise InvalidArgumentError(
            f"currency must be a three-letter ISO 4217 code such as 'USD', not {currency!r}"
        )
    return code


@dataclass(frozen=True, slots=True, init=False)
class Money:
    """An exact amount in one ISO 4217 currency. Currencies never mix or convert."""

    value: Decimal
    currency: str

    def __init__(self, value: Decimal | float | str, currency: str) -> None:
        object.__setattr__(self, "value", parse_exact_amount(value, "money"))
        object.__setattr__(self, "currency", validate_currency(currency))

    def __str__(self) -> str:
        integer_part, _, fraction = f"{self.value:,f}".partition(".")
        return f"{integer_part}.{fraction.rstrip('0'):0<2} {self.currency}"


@dataclass(frozen=True, slots=True)
class ContentCost:
    """Attachments or other content consumed. It is reported, and no budget limits it."""

    count: int = 0
    bytes: int = 0
    unit_type: Literal["tokens", "pages", "images", "bytes"] | None = None
    item_size: int | None = None

    def __post_init__(self) -> None:
        _check_counts(self, ("count", "bytes", "item_size"))


@dataclass(frozen=True, slots=True)
class CacheUsage:
    """How much of the models' reported input came from providers' prompt caches."""

    input_tokens: int
    cached_tokens: int
    share: float
    """`cached_tokens` divided by `input_tokens`."""
    saved: tuple[Money, ...]
    """Per currency, the price without caching less the bill. Never below zero."""


@dataclass(frozen=True, slots=True)
class Cost:
    """What something used, or is expected to use, on each axis."""

    tokens: int = 0
    duration_ms: int = 0
    latency_ms: int = 0
    memory: int = 0
    """Bytes stored in or recalled from memory."""
    money: Money | None = None
    content: ContentCost | None = None
    other_money: tuple[Money, ...] = ()
    """Spend in further currencies, which only a task without a money budget can have."""
    cache: CacheUsage | None = field(default=None, compare=False)
    """Set on what a task or a model request spent. No budget limits it."""

    def __post_init__(self) -> None:
        _check_counts(self, _COUNTED_AXES)
        _check_money(self.money)


@dataclass(frozen=True, slots=True)
class Budget:
    """A ceiling per axis. Zero means zero.

    An axis left out is unlimited, except that a root task always has `duration_ms` (300,000 by
    default), and has `tokens` (10,000 by default) unless it has `money`.
    """

    tokens: int | None = None
    duration_ms: int | None = None
    latency_ms: int | None = None
    memory: int | None = None
    money: Money | None = None

    def __post_init__(self) -> None:
        _check_counts(self, _COUNTED_AXES)
        _check_money(self.money)

    def over(self, defaults: Budget | None) -> Budget:
        """Fill the axes that this budget omits.

        Args:
            defaults: The source of the omitted axes.

        Returns:
            The combined budget.
        """
        if defaults is None:
            return self
        if self is UNSET:
            return defaults
        return Budget(
            defaults.tokens if self.tokens is None else self.tokens,
            defaults.duration_ms if self.duration_ms is None else self.duration_ms,
            defaults.latency_ms if self.latency_ms is None else self.latency_ms,
            defaults.memory if self.memory is None else self.memory,
            self.money or defaults.money,
        )


def _check_counts(amounts: object, axes: tuple[str, ...]) -> None:
    for axis in axes:
        value = getattr(amounts, axis)
        if type(value) is int and 0 <= value <= MAX_AMOUNT:
            continue
        if value is None:
            if isinstance(amounts, Cost):
                object.__setattr__(amounts, axis, 0)
            continue
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise InvalidArgumentError(f"{axis} must be a number, not {value!r}")
        if not 0 <= value <= MAX_AMOUNT:
            raise InvalidArgumentError(
                f"{axis} must be finite, not negative and at most {MAX_AMOUNT:,}; got {value!r}"
            )
        # Round conservatively: down in a budget, up in a cost.
        rounded = math.floor(value) if isinstance(amounts, Budget) else math.ceil(value)
        object.__setattr__(amounts, axis, rounded)


def _check_money(money: object) -> None:
    if money is not None and not isinstance(money, Money):
        raise InvalidArgumentError(
            f"money needs a currency: write Money('0.50', 'USD'), not {money!r}"
        )


UNSET = Budget()
DEFAULT_BUDGET = Budget(tokens=10_000, duration_ms=300_000)
_DEFAULT_DURATION = Budget(duration_ms=DEFAULT_BUDGET.duration_ms)


def apply_default_budget(budget: Budget) -> tuple[Budget, list[str]]:
    """Return the budget with defaults applied, and the names of the defaulted axes."""
    defaults = _DEFAULT_DURATION if budget.money else DEFAULT_BUDGET
    defaulted = [
        axis
        for axis in ("tokens", "duration_ms")
        if getattr(budget, axis) is None and getattr(defaults, axis) is not None
    ]
    return budget.over(defaults), defaulted
