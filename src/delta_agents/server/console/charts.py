"""Spend reports as bars."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal

from delta_agents.governance.amount import as_money
from delta_agents.governance.cost import Money
from delta_agents.records import Spend
from delta_agents.server.console import formats

TOKENS = "tokens"


@dataclass(frozen=True, slots=True)
class Bar:
    name: str | None
    amount: str
    spend: Spend
    share: float
    """A percentage of the longest bar."""


def sum_spend(report: Sequence[Spend]) -> Spend:
    return Spend(
        None,
        sum(line.tokens for line in report),
        sum(line.model_calls for line in report),
        _sum_money(amount for line in report for amount in line.money),
        sum(line.unconfirmed_tokens for line in report),
        _sum_money(amount for line in report for amount in line.unconfirmed_money),
        sum(line.unpriced_tokens for line in report),
    )


def _sum_money(amounts: Iterable[Money]) -> tuple[Money, ...]:
    totals: dict[str, Decimal] = {}
    for amount in amounts:
        totals[amount.currency] = totals.get(amount.currency, Decimal(0)) + amount.value
    return tuple(as_money(value, currency) for currency, value in sorted(totals.items()))


def build_ranked_bars(report: Sequence[Spend], unit: str) -> list[Bar]:
    """`unit` is `TOKENS` or a currency."""
    return _build_bars(sorted(report, key=lambda line: -_get_value(line, unit)), unit)


def build_daily_bars(report: Sequence[Spend], unit: str, since: date, days: int) -> list[Bar]:
    """One bar for every day, with or without spend."""
    by_day = {line.name: line for line in report}
    names = [(since + timedelta(n)).isoformat() for n in range(days)]
    return _build_bars([by_day.get(name) or Spend(name, 0, 0, ()) for name in names], unit)


def _build_bars(report: Sequence[Spend], unit: str) -> list[Bar]:
    values = [_get_value(line, unit) for line in report]
    max_value = float(max(values, default=0))
    return [
        Bar(
            line.name,
            formats.format_count(int(value)) if unit == TOKENS else str(Money(value, unit)),
            line,
            formats.compute_percentage(float(value), max_value),
        )
        for line, value in zip(report, values, strict=True)
    ]


def _get_value(line: Spend, unit: str) -> Decimal:
    if unit == TOKENS:
        return Decimal(line.tokens)
    return next((money.value for money in line.money if money.currency == unit), Decimal(0))
