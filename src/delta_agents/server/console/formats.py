"""Amounts, times and values as a person reads them."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from pydantic_core import to_jsonable_python

from delta_agents.governance.cost import Budget, Cost, Money
from delta_agents.json_numbers import contains_exact_float, encode_json
from delta_agents.server.tokens import Token

_AXES = {
    "tokens": "Tokens",
    "money": "Money",
    "duration_ms": "Time",
    "latency_ms": "Response time",
    "memory": "Memory",
}
_TIME_UNITS = ((86_400, "d"), (3600, "h"), (60, "min"))


@dataclass(frozen=True, slots=True)
class Gauge:
    """One axis of a budget. The shares are percentages of the limit."""

    label: str
    spent: str
    held: str | None = None
    remaining: str | None = None
    limit: str | None = None
    spent_share: float = 0
    held_share: float = 0


@dataclass(frozen=True, slots=True)
class Field:
    """An argument as it is offered for editing."""

    name: str
    text: str
    is_json: bool


def build_gauges(budget: Budget, spent: Cost, held: Cost, remaining: Budget) -> list[Gauge]:
    """Each axis that has a limit, and money if there is any spend."""
    gauges = []
    for axis, label in _AXES.items():
        limit, used, held_value, remaining_value = (
            getattr(c, axis) for c in (budget, spent, held, remaining)
        )
        if limit is not None:
            spent_share = compute_percentage(used, limit)
            gauges.append(
                Gauge(
                    label,
                    _format_without_currency(axis, used),
                    _format_without_currency(axis, held_value) if _to_float(held_value) else None,
                    _format_without_currency(axis, remaining_value),
                    _format_amount(axis, limit),
                    spent_share,
                    min(compute_percentage(held_value, limit), 100 - spent_share),
                )
            )
        elif axis == "money" and _to_float(used):
            gauges.append(Gauge(label, str(used)))
    return gauges


def format_unlimited_spend(budget: Budget, spent: Cost) -> list[str]:
    """The spend that has no gauge."""
    return [
        f"{_AXES[axis]} {_format_amount(axis, getattr(spent, axis))}"
        for axis in ("tokens", "latency_ms", "memory")
        if getattr(budget, axis) is None and getattr(spent, axis)
    ] + [str(money) for money in spent.other_money]


def compute_percentage(part: Any, total: Any) -> float:
    return round(min(100 * _to_float(part) / _to_float(total), 100), 2) if _to_float(total) else 0


def format_count(number: int) -> str:
    return f"{number:,}"


def format_duration(milliseconds: float) -> str:
    seconds = milliseconds / 1000
    for size, unit in _TIME_UNITS:
        if seconds >= size:
            return f"{seconds / size:,.1f}".removesuffix(".0") + f" {unit}"
    if seconds >= 1:
        return f"{seconds:.1f}".removesuffix(".0") + " s"
    return f"{milliseconds:.0f} ms"


def format_cost(spent: Cost) -> str:
    parts = [f"{spent.tokens:,} tokens"] if spent.tokens else []
    parts += [str(money) for money in (spent.money, *spent.other_money) if money and money.value]
    return " · ".join([*parts, format_duration(spent.duration_ms)] if spent.duration_ms else parts)


def format_relative_time(when: datetime) -> str:
    seconds = (datetime.now(UTC) - when).total_seconds()
    for size, unit in _TIME_UNITS:
        if abs(seconds) >= size:
            span = f"{round(abs(seconds) / size)} {unit}"
            return f"{span} ago" if seconds > 0 else f"in {span}"
    return "just now" if seconds > -1 else "in under a minute"


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(to_jsonable_python(value, fallback=str), indent=2, ensure_ascii=False)


def build_editable_field(name: str, value: Any) -> Field:
    """Text that would hide or reorder part of itself on screen is shown as escaped JSON."""
    if isinstance(value, str) and value == value.strip() and _is_visible(value):
        return Field(name, value, False)
    text = _format_json(value)
    if not _is_visible(text):
        text = "".join(char if _is_visible(char) else json.dumps(char)[1:-1] for char in text)
    return Field(name, text, True)


def describe_token_limits(token: Token) -> list[tuple[str, str]]:
    """Return a label and a value for each limit that `token` has."""
    limits = [
        (f"{label} per goal", _format_amount(axis, limit))
        for axis, label in _AXES.items()
        if (limit := getattr(token.max_budget, axis, None)) is not None
    ]
    if token.allow is not None:
        limits.append(("Allowed actions", ", ".join(token.allow) or "none"))
    if token.account:
        limits.append(("Account", token.account))
    if token.deps:
        limits.append(("Fixed app data", encode_json(token.deps)))
    if token.open_deps:
        limits.append(("App data it may set", ", ".join(token.open_deps)))
    return limits


def _format_json(value: Any) -> str:
    # `json.dumps` would round a long decimal, and approving it would then count as an edit.
    if contains_exact_float(value):
        return encode_json(value)
    return json.dumps(value, indent=2, ensure_ascii=False)


def _is_visible(text: str) -> bool:
    return text.replace("\n", "").isprintable()


def _to_float(amount: Money | float | None) -> float:
    return float(amount.value) if isinstance(amount, Money) else amount or 0


def _format_without_currency(axis: str, amount: Money | int | None) -> str:
    """Omit the currency, which the limit beside the amount shows."""
    return _format_amount(axis, amount or 0).removesuffix(f" {getattr(amount, 'currency', '')}")


def _format_amount(axis: str, amount: Money | int) -> str:
    if isinstance(amount, Money):
        return str(amount)
    if axis.endswith("_ms"):
        return format_duration(amount)
    return f"{amount:,} B" if axis == "memory" else format_count(amount)
