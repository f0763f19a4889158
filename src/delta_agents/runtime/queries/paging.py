"""Pagination of listings: limits, cursors and pages."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from delta_agents import limits
from delta_agents.errors import InvalidArgumentError
from delta_agents.records import Page

T = TypeVar("T")
Item = TypeVar("Item")


def check_limit(limit: int) -> None:
    if type(limit) is not int or not 1 <= limit <= limits.PAGE_SIZE:
        raise InvalidArgumentError(f"limit must be from 1 to {limits.PAGE_SIZE:,}, not {limit!r}")


def parse_cursor(after: str | int | None, default: int) -> int:
    """Return the position that a cursor encodes."""
    if after is None:
        return default
    if not (str(after).isascii() and str(after).isdigit() and len(str(after)) <= 18):
        raise InvalidArgumentError("after= must be the `next` of a page, or the `id` of an event")
    return int(after)


def format_name_cursor(name: str) -> str:
    """Encode a name as a cursor that needs no quoting in a URL or a shell."""
    return name.encode().hex()


def parse_name_cursor(after: str | None) -> str:
    """Decode the result of `format_name_cursor`. None gives '', which sorts first."""
    with suppress(TypeError, ValueError):
        if "\0" not in (name := bytes.fromhex("" if after is None else after).decode()):
            return name
    raise InvalidArgumentError("after= must be the `next` of a page")


def build_page[T, Item](
    rows: Sequence[T], limit: int, public: Callable[[T], Item], cursor: Callable[[T], object]
) -> Page[Item]:
    """`rows` has `limit + 1` items if there is a next page."""
    items = Page(map(public, rows[:limit]))
    if len(rows) > limit:
        items.next = str(cursor(rows[limit - 1]))
    return items
