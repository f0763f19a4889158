"""Costs in the additive form that the journal stores."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from delta_agents.governance.cost import MAX_AMOUNT, Budget, CacheUsage, ContentCost, Cost, Money
from delta_agents.values import define_value

NO_MONEY = Decimal(0)


@define_value
class CacheTotals:
    input_tokens: int
    cached_tokens: int = 0
    saved: Mapping[str, Decimal] = frozendict()
    """Negative while cache writes have cost more than reads have saved."""

    def plus(self, other: CacheTotals) -> CacheTotals:
        return CacheTotals(
            self.input_tokens + other.input_tokens,
            self.cached_tokens + other.cached_tokens,
            _add_money(self.saved, other.saved) if other.saved else self.saved,
        )

    def to_stored(self) -> list[Any]:
        if self.cached_tokens or self.saved:
            return [self.input_tokens, self.cached_tokens, _encode_money(self.saved)]
        return [self.input_tokens]

    @staticmethod
    def from_stored(data: list[Any]) -> CacheTotals:
        return (
            CacheTotals(data[0], data[1], _decode_money(data[2]))
            if data[1:]
            else CacheTotals(*data)
        )

    def as_usage(self) -> CacheUsage:
        saved = tuple(as_money(value, code) for code, value in self.saved.items())
        share = self.cached_tokens / self.input_tokens
        return CacheUsage(self.input_tokens, self.cached_tokens, share, saved)


@define_value
class Amount:
    """The additive axes. Duration is excluded: it is never held, split or summed."""

    tokens: int = 0
    latency_ms: int = 0
    memory: int = 0
    money: Mapping[str, Decimal] = frozendict()
    content: ContentCost | None = None
    cache: CacheTotals | None = None

    def plus(self, other: Amount) -> Amount:
        """Add two amounts.

        Args:
            other: The amount to add.

        Returns:
            The sum on each axis and in each currency.
        """
        if other is ZERO:
            return self
        if self is ZERO:
            return other
        cache = self.cache
        return Amount(
            self.tokens + other.tokens,
            self.latency_ms + other.latency_ms,
            self.memory + other.memory,
            _add_money(self.money, other.money) if other.money else self.money,
            merge_content(self.content, other.content) if other.content else self.content,
            cache.plus(other.cache) if cache and other.cache else cache or other.cache,
        )

    def replace_latency(self, latency_ms: int) -> Amount:
        """Return this amount with `latency_ms` on the latency axis."""
        if latency_ms == self.latency_ms:
            return self
        return Amount(self.tokens, latency_ms, self.memory, self.money, self.content, self.cache)

    def minus(self, other: Amount) -> Amount:
        """Subtract an amount. The content cost is unchanged.

        Args:
            other: The amount to subtract.

        Returns:
            The difference, which may be negative.
        """
        money = {currency: -value for currency, value in other.money.items()}
        return self.plus(Amount(-other.tokens, -other.latency_ms, -other.memory, money))

    def get_excess_over(self, other: Amount) -> Amount:
        """Compute how far this amount exceeds another.

        Args:
            other: The amount to compare with.

        Returns:
            The difference on each axis where it is positive, and zero elsewhere.
        """
        over = self.minus(other)
        money = {currency: value for currency, value in over.money.items() if value > 0}
        return Amount(max(over.tokens, 0), max(over.latency_ms, 0), max(over.memory, 0), money)

    def to_stored(self) -> dict[str, Any]:
        if self is ZERO:
            return {}
        data: dict[str, Any] = {"tokens": self.tokens} if self.tokens else {}
        if self.latency_ms:
            data["latency_ms"] = self.latency_ms
        if self.memory:
            data["memory"] = self.memory
        if self.money:
            data["money"] = _encode_money(self.money)
        if content := self.content:
            data["content"] = [content.count, content.bytes, content.unit_type, content.item_size]
        if self.cache:
            data["cache"] = self.cache.to_stored()
        return data

    @staticmethod
    def from_stored(data: Mapping[str, Any] | None) -> Amount:
        if not data:
            return ZERO
        return Amount(
            data.get("tokens", 0),
            data.get("latency_ms", 0),
            data.get("memory", 0),
            _decode_money(data["money"]) if "money" in data else {},
            ContentCost(*data["content"]) if "content" in data else None,
            CacheTotals.from_stored(data["cache"]) if "cache" in data else None,
        )

    @staticmethod
    def from_cost(cost: Cost | Budget) -> Amount:
        money = {cost.money.currency: cost.money.value} if cost.money else {}
        content = cost.content if isinstance(cost, Cost) else None
        amount = Amount(cost.tokens or 0, cost.latency_ms or 0, cost.memory or 0, money, content)
        return ZERO if amount == ZERO else amount

    def as_cost(self, duration_ms: int = 0, currency: str | None = None) -> Cost:
        """Convert to the public type, clamping each axis to its valid range.

        Args:
            duration_ms: The duration, which an amount does not track.
            currency: The currency of `Cost.money`. Others go in `Cost.other_money`.

        Returns:
            The equivalent `Cost`.
        """
        money = {currency: NO_MONEY, **self.money} if currency else self.money
        amounts = [as_money(value, code) for code, value in money.items()]
        return Cost(
            _clamp_to_range(self.tokens),
            duration_ms,
            _clamp_to_range(self.latency_ms),
            _clamp_to_range(self.memory),
            amounts[0] if amounts else None,
            self.content,
            tuple(amounts[1:]),
            self.cache.as_usage() if self.cache else None,
        )


ZERO = Amount()


def as_money(total: Decimal | int, currency: str) -> Money:
    """Convert a total to `Money`. Overruns and corrections can take a total out of range.

    Args:
        total: The sum of charges.
        currency: Its ISO 4217 code.

    Returns:
        `total`, clamped between 0 and `MAX_AMOUNT`.
    """
    return Money(min(max(total, NO_MONEY), MAX_AMOUNT), currency)


def _add_money(first: Mapping[str, Decimal], second: Mapping[str, Decimal]) -> dict[str, Decimal]:
    total = dict(first)
    for currency, value in second.items():
        total[currency] = total.get(currency, NO_MONEY) + value
    return total


def _encode_money(money: Mapping[str, Decimal]) -> dict[str, str]:
    return {currency: f"{value:f}" for currency, value in money.items()}


def _decode_money(data: Mapping[str, str]) -> dict[str, Decimal]:
    return {currency: Decimal(value) for currency, value in data.items()}


def _clamp_to_range(total: int) -> int:
    return total if 0 <= total <= MAX_AMOUNT else min(max(total, 0), MAX_AMOUNT)


def merge_content(first: ContentCost | None, second: ContentCost | None) -> ContentCost | None:
    """Add two optional content costs.

    Args:
        first: A content cost, or None.
        second: A content cost, or None.

    Returns:
        Their sum, or None if both are None.
    """
    if first is None or second is None:
        return first or second
    return ContentCost(
        _clamp_to_range(first.count + second.count),
        _clamp_to_range(first.bytes + second.bytes),
        first.unit_type if first.unit_type == second.unit_type else "bytes",
        first.item_size if first.item_size == second.item_size else None,
    )
