"""Parsing and writing JSON without rounding its numbers to binary floats."""

import json
import math
from decimal import Decimal
from typing import Any, Self


class ExactFloat(float):
    """A JSON number whose digits a `float` would round, or whose trailing zeros it would drop.

    `str()` returns the literal, which is what pydantic builds a `Decimal` from.
    """

    __slots__ = ("literal",)
    literal: str

    def __new__(cls, literal: str) -> Self:
        number = super().__new__(cls, literal)
        number.literal = literal
        return number

    def __repr__(self) -> str:
        return self.literal

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.literal,)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, int | float | Decimal):
            return NotImplemented
        return _are_equal(self.literal, str(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = float.__hash__


def parse_number(literal: str) -> float:
    """Return a plain `float` if that preserves `literal` or overflows, else an `ExactFloat`."""
    number = float(literal)
    shortest = repr(number)
    if shortest == literal or math.isinf(number):
        return number
    has_trailing_zero = literal[-1] == "0" and literal[-2] != "." and "e" not in literal.lower()
    return ExactFloat(literal) if has_trailing_zero or not _are_equal(literal, shortest) else number


def parse_number_or_quote(literal: str) -> float | str:
    """Return a plain `float` if that has the value of `literal`, else `literal` itself."""
    number = float(literal)
    return number if _are_equal(literal, repr(number)) else literal


def contains_exact_float(value: Any) -> bool:
    """Search nested dicts, lists and tuples, which may be circular."""
    pending, visited = [value], set()
    while pending:
        item = pending.pop()
        if type(item) is ExactFloat:
            return True
        if isinstance(item, dict | list | tuple) and id(item) not in visited:
            visited.add(id(item))
            pending += item.values() if isinstance(item, dict) else item
    return False


def encode_json(value: Any) -> str:
    """Return compact JSON with integers of any size and the literal of each `ExactFloat`."""
    if isinstance(value, ExactFloat):
        return value.literal
    if isinstance(value, dict):
        members = (f"{encode_json(str(key))}:{encode_json(item)}" for key, item in value.items())
        return f"{{{','.join(members)}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(encode_json, value))}]"
    return json.dumps(str(value) if isinstance(value, Decimal) else value, ensure_ascii=False)


def _are_equal(first_literal: str, second_literal: str) -> bool:
    try:
        return Decimal(first_literal) == Decimal(second_literal)
    except ArithmeticError:  # The exponent is outside the range of `Decimal`.
        return first_literal == second_literal
