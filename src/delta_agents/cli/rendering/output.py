"""Writing to the terminal. Results go to stdout and remarks to stderr, and all text stays text."""

import json
import re
import sys
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from decimal import Decimal
from typing import Any

from pydantic_core import to_jsonable_python
from rich.console import Console, RenderableType
from rich.text import Text

from delta_agents.text import truncate_text

_NOT_PLAIN = re.compile(r"[^\n -~]")
_INVISIBLE = {"Cc", "Cf", "Cs", "Zl", "Zp"}
_JOINERS = "\u200c\u200d"
_PIPE_WIDTH = 200


def escape_unprintable(text: str) -> str:
    """Escape terminal escape sequences, control characters and bidi marks."""
    text = text.replace("\r\n", "\n")

    def escape_match(match: re.Match[str]) -> str:
        character, before = match[0], text[max(match.start() - 1, 0) : match.start()]
        # Emoji and several scripts need joiners. After ASCII, a joiner is only invisible.
        joins = character in _JOINERS and not before.isascii()
        if joins or character == "\t" or unicodedata.category(character) not in _INVISIBLE:
            return character
        return character.encode("unicode_escape").decode()

    return _NOT_PLAIN.sub(escape_match, text)


def format_one_line(text: str, length: int | None = None) -> str:
    """Escape line breaks too, so that the text cannot forge a line of output."""
    return escape_unprintable(
        re.sub(r"\r?\n|\t", " ", truncate_text(text, length) if length else text)
    )


def create_console(*, stderr: bool = False, pipe_width: int = _PIPE_WIDTH) -> Console:
    """It reads no markup or emoji codes in any string."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else pipe_width
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


def print_result(text: str) -> None:
    print(escape_unprintable(text), flush=True)


def print_notice(text: str, style: str = "dim") -> None:
    create_console(stderr=True).print(Text(escape_unprintable(text), style), soft_wrap=True)


def print_error(text: str) -> None:
    message = Text.assemble(("error: ", "bold red"), escape_unprintable(text))
    create_console(stderr=True).print(message, soft_wrap=True)


def _to_jsonable(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return f"{value:f}" if isinstance(value, Decimal) else to_jsonable_python(value)


def format_value(value: Any, indent: int | None = None) -> str:
    """Text as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(value, default=_to_jsonable, ensure_ascii=False, indent=indent)


def print_json(value: Any) -> None:
    """Print one line of ASCII JSON, which is lossless and has no control characters."""
    print(json.dumps(value, default=_to_jsonable), flush=True)


def print_record(value: Any, as_json: bool, sentence: str) -> None:
    if as_json:
        print_json(value)
    else:
        print_result(format_one_line(sentence))


def print_listing[T](
    items: Sequence[T],
    as_json: bool,
    draw: Callable[[Sequence[T]], RenderableType],
    empty_message: str,
) -> None:
    following = getattr(items, "next", None)
    if as_json:
        print_json({"items": items, "next": following})
    elif not items:
        print_notice(empty_message)
    else:
        create_console().print(draw(items))
        if following:
            print_notice(f"There are more: add --after {following}")
