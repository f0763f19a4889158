"""Repair of tool calls whose malformed name or arguments have exactly one interpretation.

No repair adds a closing quote or bracket, so truncated arguments stay invalid.
"""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import orjson

from delta_agents import limits
from delta_agents.models.messages import Reply, ToolCall, ToolSpec
from delta_agents.text import replace_surrogates, strip_code_fence, truncate_text

_MAX_ENCODING_DEPTH = 3
_STRING_OR_TRAILING_COMMA = re.compile(r'("(?:[^"\\]|\\.)*+"?)|,(?=\s*+[}\]])', re.DOTALL)
_TEMPLATE_NAME_AFFIX = re.compile(r"\A(functions?|tools?|default_api)[.:/]|<\|.*|\(\)\Z", re.DOTALL)
_UNPARSED_CALL = re.compile(
    r"\s*(<tool_call>|<function=|\[TOOL_CALLS\]|<\|(python_tag|tool_calls?_)|<\uff5ctool\u2581call)"
)
_WHITESPACE = re.compile(r"\s*")


class _Number(str):
    """A JSON number in its original spelling, so that encoding it again loses no digit."""

    __slots__ = ()


class _ConflictingKeyError(Exception):
    """An object gives one key two different values."""


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if values[key] != value:
                raise _ConflictingKeyError(key)
    return values


def _create_decoder(*, strict: bool) -> json.JSONDecoder:
    return json.JSONDecoder(
        object_pairs_hook=_build_object,
        parse_float=_Number,
        parse_int=_Number,
        parse_constant=_Number,
        strict=strict,
    )


_STRICT = _create_decoder(strict=True)
_LENIENT = _create_decoder(strict=False)


def repair_calls(reply: Reply, tools: Sequence[ToolSpec]) -> None:
    """Repair `reply.calls` in place, or set `reply.invalid` if the reply is ambiguous."""
    if reply.stop != "end" or not tools:
        return
    if not reply.calls:
        if _UNPARSED_CALL.match(reply.text):
            reply.invalid = "the call arrived as plain text. Send it as a tool call, or answer."
        return
    schemas = {tool.name: tool.parameters for tool in tools}
    try:
        reply.calls = [_repair_call(call, schemas) for call in reply.calls]
    except _ConflictingKeyError as error:
        key = truncate_text(replace_surrogates(str(error)), 100)
        reply.invalid = f"the arguments give {key!r} two different values. Give it once."


def _repair_call(call: ToolCall, schemas: dict[str, dict[str, Any]]) -> ToolCall:
    name, arguments = call.name, call.arguments
    if name not in schemas and (bare := _TEMPLATE_NAME_AFFIX.sub("", name.strip())) in schemas:
        name = bare
    if len(arguments) <= limits.ARGUMENT_BYTES:
        # The gateway reports what is still malformed to the model.
        with suppress(ValueError, RecursionError, orjson.JSONEncodeError):
            arguments = _repair_arguments(arguments, schemas.get(name, {}))
    return ToolCall(name, arguments, call.id)


def _repair_arguments(text: str, schema: dict[str, Any]) -> str:
    original = None
    with suppress(ValueError):
        original = _STRICT.decode(text)
    values = original if isinstance(original, dict) else _decode_object(text)
    properties = schema.get("properties", {})
    values = {
        key: _decode_container(value, properties.get(key), schema) for key, value in values.items()
    }
    if values == original:
        return text
    return orjson.dumps(
        values, lambda number: orjson.Fragment(str(number)), orjson.OPT_PASSTHROUGH_SUBCLASS
    ).decode()


def _decode_object(text: str) -> dict[str, Any]:
    """Raises `ValueError` unless `text` encodes exactly one object."""
    for _ in range(_MAX_ENCODING_DEPTH):
        values = _decode_values(strip_code_fence(text))
        # Hosts send `{}` as a placeholder, and send complete arguments again.
        value, *others = [item for item in values if item not in ({}, None, [], "")] or [{}]
        if any(item != value for item in others):
            break
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
            return value[0]
        if isinstance(value, dict):
            return value
        if type(value) is not str:
            break
        text = value
    raise ValueError("the arguments are not one JSON object")


def _decode_values(text: str) -> list[Any]:
    """The concatenated JSON values in `text`, or the dict that it is the `repr` of."""
    if text.startswith("{'") and "\\" not in text:
        with suppress(SyntaxError, TypeError, MemoryError):
            value = ast.literal_eval(text)
            # The comparison rejects syntax that loses data, such as a repeated key.
            if "".join(repr(value).split()) == "".join(text.split()):
                text = json.dumps(value)
    text = _STRING_OR_TRAILING_COMMA.sub(r"\1", text)
    values, index = [], 0
    while index < len(text):
        value, index = _LENIENT.raw_decode(text, index)
        values.append(value)
        index = whitespace.end() if (whitespace := _WHITESPACE.match(text, index)) else index
    return values


def _decode_container(value: Any, schema: Any, root: dict[str, Any]) -> Any:
    """Decode an array or object that was sent as a string, if `schema` allows no string."""
    if type(value) is str and value.lstrip().startswith(("[", "{")):
        types = set(_iterate_types(schema, root))
        if "string" not in types and types & {"array", "object"}:
            with suppress(ValueError):
                return _LENIENT.decode(value)
    return value


def _iterate_types(schema: Any, root: dict[str, Any], depth: int = 0) -> Iterator[str]:
    """The JSON types that `schema` allows. An unrestricted schema counts as a string."""
    match schema if depth <= _MAX_ENCODING_DEPTH else None:
        case {"type": str(name)}:
            yield name
        case {"type": list(names)}:
            yield from map(str, names)
        case {"$ref": str(reference)}:
            target = root.get("$defs", {}).get(reference.removeprefix("#/$defs/"))
            yield from _iterate_types(target, root, depth + 1)
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            for option in options:
                yield from _iterate_types(option, root, depth + 1)
        case _:
            yield "string"
