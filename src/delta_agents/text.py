"""Normalization of text and JSON to a form that every store and provider accepts."""

import hashlib
import json
import re
from typing import Any

import orjson
import pydantic_core

from delta_agents.json_numbers import encode_json, parse_number, parse_number_or_quote
from delta_agents.limits import JSON_DEPTH

_CODE_FENCE = re.compile(r"\A```(?:json)?|```\Z", re.IGNORECASE)


def replace_surrogates(text: str) -> str:
    """Combine surrogate pairs, and replace lone surrogates with U+FFFD: UTF-8 has neither."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return text


def strip_code_fence(text: str) -> str:
    """Remove a BOM, whitespace and a Markdown code fence from around JSON."""
    return _CODE_FENCE.sub("", text.removeprefix("\ufeff").strip()).strip()


def count_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-8", "surrogatepass"))


def truncate_text(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def dump_json(value: Any) -> str:
    """Compact JSON for plain values."""
    try:
        return orjson.dumps(value).decode()
    except orjson.JSONEncodeError:
        # orjson rejects lone surrogates, integers past 64 bits and `ExactFloat`.
        return replace_surrogates(encode_json(value))


load_json = orjson.loads
"""For the engine's own JSON. It rounds integers past 64 bits."""


def load_exact_json(text: str | bytes, *, allow_inf_nan: bool = True) -> Any:
    """Parse users' or models' JSON so that `dump_json` writes each number back with all its digits.

    Raises:
        ValueError: `text` is malformed, has a lone surrogate, or is nested over 200 deep.
    """
    pydantic_core.from_json(text, allow_inf_nan=allow_inf_nan)  # `json` has none of these checks.
    return json.loads(text, parse_float=parse_number)


def loads_for_display(text: str) -> Any:
    """Like `load_exact_json`, but a number that a float would round becomes a string."""
    pydantic_core.from_json(text)
    return json.loads(text, parse_float=parse_number_or_quote)


def canonicalize_json(text: str) -> str:
    """Normalize the whitespace and key order of JSON. Other text is returned unchanged."""
    try:
        return json.dumps(loads_for_display(text), sort_keys=True)
    except ValueError:
        return text


def compute_digest(*values: Any) -> str:
    """Return a hash of `values` as 20 hexadecimal digits."""
    return hashlib.blake2b(dump_json(values).encode(), digest_size=10).hexdigest()


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(JSON_DEPTH + 1):
        level = [
            inner
            for container in level
            if isinstance(container, dict | list | tuple)
            for inner in (container.values() if isinstance(container, dict) else container)
        ]
        if not level:
            return False
    return True


def nests_too_deep(text: str) -> bool:
    """`is_too_deep` for valid JSON, which is parsed only if it has enough brackets."""
    if text.count("[") + text.count("{") <= JSON_DEPTH:
        return False
    try:
        return is_too_deep(pydantic_core.from_json(text))
    except ValueError:  # Past the parser's own limit.
        return True
