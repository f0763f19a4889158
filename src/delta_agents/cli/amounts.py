"""Parsing of typed amounts. Ambiguous input is rejected with both interpretations."""

import re
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction

from delta_agents import Budget, InvalidArgumentError, Money
from delta_agents.governance.cost import MAX_AMOUNT
from delta_agents.text import truncate_text

_MAX_LENGTH = 64
_NUMBER = r"[.,]?[0-9](?:[0-9.,_' ]*[0-9])?"
_QUANTITY = re.compile(rf"({_NUMBER}) ?([a-z]*)")
_DURATION = re.compile(rf"({_NUMBER}) ?([a-z]+) ?")
_MONEY = re.compile(rf"([A-Z]{{3}})? ?([$€£])? ?({_NUMBER}) ?([$€£])? ?([A-Z]{{3}})?")
_PLAIN = re.compile(r"([0-9]*)(?:[.,]([0-9]+))?")
_GROUPED = re.compile(
    r"(?P<whole>[1-9][0-9]{0,2}(?P<mark>[.,_' ])[0-9]{3}(?:(?P=mark)[0-9]{3})*)"
    r"(?:(?!(?P=mark))[.,](?P<fraction>[0-9]+))?"
)
_GROUPED_OR_DECIMAL = re.compile(r"([1-9][0-9]{0,2})[.,]([0-9]{3})")

_SYMBOLS = {"$": "USD", "€": "EUR", "£": "GBP"}
_COUNTS = {"": 1, "k": 10**3, "m": 10**6}
_SIZES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_SIZES |= {"kib": 2**10, "mib": 2**20, "gib": 2**30}
_MILLISECONDS = {
    name: length
    for names, length in {
        "ms millisecond milliseconds": 1,
        "s sec secs second seconds": 1000,
        "m min mins minute minutes": 60_000,
        "h hr hrs hour hours": 3_600_000,
        "d day days": 86_400_000,
        "w week weeks": 604_800_000,
    }.items()
    for name in names.split()
}


class _ParseError(Exception):
    """An amount is invalid. The message, if any, is the reason."""


def parse_budget(
    tokens: str | None,
    time: str | None,
    money: str | None,
    latency: str | None = None,
    memory: str | None = None,
) -> Budget:
    """Axes that were not given stay None, so that the usual defaults apply."""
    return Budget(
        None if tokens is None else parse_count(tokens, "--tokens"),
        None if time is None else parse_duration(time, "--time"),
        None if latency is None else parse_duration(latency, "--latency"),
        None if memory is None else parse_size(memory, "--memory"),
        None if money is None else parse_money(money, "--money"),
    )


def parse_count(text: str, option: str) -> int:
    try:
        return _parse_quantity(text, _COUNTS)
    except _ParseError as why:
        raise _build_option_error(option, text, why, "20000, 20k or 1.5M") from None


def parse_size(text: str, option: str) -> int:
    try:
        return _parse_quantity(text, _SIZES)
    except _ParseError as why:
        raise _build_option_error(option, text, why, "4096, 64kB or 2MiB") from None


def parse_duration(text: str, option: str) -> int:
    """Parse a duration, and return it in milliseconds."""
    try:
        return _parse_duration_text(_normalize_text(text))
    except _ParseError as why:
        raise _build_option_error(option, text, why, "500ms, 90s, 1h30m or 30d") from None


def parse_money(text: str, option: str) -> Money:
    try:
        return _parse_money_text(_normalize_text(text).upper())
    except _ParseError as why:
        raise _build_option_error(option, text, why, "'0.50 USD'") from None


def parse_time(text: str | None, option: str) -> datetime | None:
    """An ISO 8601 time. Without an offset, it is local time."""
    try:
        return None if text is None else datetime.fromisoformat(text.strip()).astimezone()
    except ValueError, OverflowError:
        raise _build_option_error(option, text or "", _ParseError(), "2030-01-31T09:00Z") from None


def parse_day(text: str | None, option: str) -> date | None:
    try:
        return None if text is None else date.fromisoformat(text.strip())
    except ValueError:
        raise _build_option_error(
            option, text or "", _ParseError(), "2026-01-31, year first"
        ) from None


def _build_option_error(
    option: str, text: str, error: _ParseError, examples: str
) -> InvalidArgumentError:
    cause = str(error) or "cannot be read"
    return InvalidArgumentError(
        f"{option} {truncate_text(text, _MAX_LENGTH)!r} {cause}. Write it like {examples}."
    )


def _normalize_text(text: str) -> str:
    if len(text) > _MAX_LENGTH:
        raise _ParseError("is too long")
    normalized = " ".join(text.replace("\u2019", "'").split())
    if re.search("[-\u2212][^0-9]{0,4}[0-9]", normalized):
        raise _ParseError("is negative, or a range")
    return normalized


def _parse_number(text: str, require_integer: bool) -> Decimal:
    """Parse a number. With `require_integer`, both 20,000 and 20.000 are 20000."""
    if not require_integer and (parts := _GROUPED_OR_DECIMAL.fullmatch(text)):
        integer_part, right = parts.groups()
        raise _ParseError(
            f"is ambiguous: for thousands type {integer_part}{right}, "
            f"and for a fraction {integer_part}.{right}0"
        )
    if grouped := _GROUPED.fullmatch(text):
        integer_part, right = grouped["whole"].replace(grouped["mark"], ""), grouped["fraction"]
    elif plain := _PLAIN.fullmatch(text):
        integer_part, right = plain.groups()
    else:
        raise _ParseError("has digits in groups that are not thousands")
    return Decimal(f"{integer_part or 0}.{right}" if right else integer_part)


def _apply_unit(number: str, unit: str, units: dict[str, int]) -> int:
    if unit not in units:
        raise _ParseError(f"has the unknown unit {unit!r}")
    value = Fraction(_parse_number(number, require_integer=units[unit] == 1)) * units[unit]
    if units[unit] == 1 and value.denominator != 1:
        raise _ParseError("is not a whole number")
    return int(value)  # A ceiling rounds down.


def _check_range(value: int | Decimal) -> None:
    if value > MAX_AMOUNT:
        raise _ParseError("is too large")


def _parse_quantity(text: str, units: dict[str, int]) -> int:
    if not (parts := _QUANTITY.fullmatch(_normalize_text(text).lower())):
        raise _ParseError
    value = _apply_unit(parts[1], parts[2], units)
    _check_range(value)
    return value


def _parse_duration_text(text: str) -> int:
    if re.search("[0-9] ?M(?![A-Za-z])", text):
        raise _ParseError("is ambiguous: for minutes type min, and for months count the days")
    text = text.lower()
    spans, start = [], 0
    while span := _DURATION.match(text, start):
        spans.append(span)
        start = span.end()
    if re.fullmatch(_NUMBER, text[start:]):
        raise _ParseError("needs a unit")
    if not spans or start < len(text):
        raise _ParseError
    total = sum(_apply_unit(span[1], span[2], _MILLISECONDS) for span in spans)
    lengths = [_MILLISECONDS[span[2]] for span in spans]
    if lengths != sorted(set(lengths), reverse=True):
        raise _ParseError("must name each unit once, largest first")
    _check_range(total)
    return total


def _parse_money_text(text: str) -> Money:
    if not (parts := _MONEY.fullmatch(text)):
        raise _ParseError
    codes = {code for code in (parts[1], parts[5]) if code}
    # Many currencies write $, so a code beside it decides.
    symbols = [
        symbol for symbol in (parts[2], parts[4]) if symbol and not (symbol == "$" and codes)
    ]
    codes |= {_SYMBOLS[symbol] for symbol in symbols}
    if not codes:
        raise _ParseError("needs a currency (a shell swallows $ unless it is in single quotes)")
    if len(codes) > 1:
        raise _ParseError("names two currencies")
    value = _parse_number(parts[3], require_integer=False)
    _check_range(value)
    return Money(value, codes.pop())
