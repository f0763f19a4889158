"""Ids, times, amounts and statuses in short, readable forms."""

from collections.abc import Iterable
from datetime import UTC, datetime
from decimal import ROUND_CEILING, Decimal

from rich.text import Text

from delta_agents import Cost, Money

_STATUS_STYLES = {
    "idle": ("○", "dim"),
    "queued": ("◌", "blue"),
    "running": ("●", "cyan"),
    "waiting": ("◔", "yellow"),
    "blocked": ("◆", "yellow"),
    "deferred": ("◆", "yellow"),
    "unknown": ("?", "yellow"),
    "paused": ("‖", "magenta"),
    "completed": ("✓", "green"),
    "succeeded": ("✓", "green"),
    "failed": ("✗", "red"),
    "refused": ("✗", "red"),
    "aborted": ("■", "red"),
}
_UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_ID_DIGITS = 8
_DECIMAL_PLACES = Decimal("0.000001")


def format_short_id(full_id: str) -> str:
    return full_id.rpartition("_")[2][:_ID_DIGITS]


def format_status_icon(status: str) -> Text:
    return Text.assemble(_STATUS_STYLES[status])


def format_status(status: str) -> Text:
    return Text.assemble((str(status), _STATUS_STYLES[status][1]))


def format_duration(milliseconds: float) -> str:
    """In at most two units."""
    if round(milliseconds) < 1000:
        return f"{milliseconds:.0f}ms"
    if (seconds := round(milliseconds / 1000, 1)) < 60:
        return f"{seconds:g}s"
    remaining_seconds, parts = round(seconds), list[str]()
    for unit, length in _UNITS.items():
        count, remaining_seconds = divmod(remaining_seconds, length)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])


def format_age(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    for unit, length in _UNITS.items():
        if seconds >= length:
            return f"{seconds // length:.0f}{unit} ago"
    return "just now"


def format_timestamp(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}Z"


def format_reason(reason: str | None, waiting_until: datetime | None) -> str:
    until = f" Until {format_timestamp(waiting_until)}." if waiting_until else ""
    return f"{reason or ''}{until}"


def format_money(amount: Money) -> str:
    """Rounded up to six places, so that spend never shows as less than it was."""
    return str(Money(amount.value.quantize(_DECIMAL_PLACES, ROUND_CEILING), amount.currency))


def format_money_list(amounts: Iterable[Money | None]) -> str:
    return " + ".join(format_money(amount) for amount in amounts if amount)


def format_money_spent(cost: Cost) -> str:
    return format_money_list((cost.money, *cost.other_money))


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
