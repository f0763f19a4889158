"""Rewrite a tool's schema in the subset that OpenAI's strict mode takes."""

import re
from functools import lru_cache
from typing import Any

from delta_agents.models.messages import ToolSpec
from delta_agents.text import dump_json

type Schema = dict[str, Any]

# fmt: off
_SUPPORTED_KEYWORDS = {
    "const", "description", "enum", "exclusiveMaximum", "exclusiveMinimum", "maxItems", "maximum",
    "minItems", "minimum", "multipleOf", "type",
}
_DESCRIBED = {"default", "examples", "format", "maxLength", "minLength", "pattern", "uniqueItems"}
_DROPPED = {"$comment", "$schema", "additionalProperties", "discriminator", "required", "title"}
_FORMATS = {"date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uuid"}
# fmt: on
_LOOKAROUND = re.compile(r"\(\?<?[=!]")


class _NotStrictError(Exception):
    """The strict subset cannot express this schema."""


@lru_cache(maxsize=4096)
def build_strict_tool(tool: ToolSpec) -> ToolSpec | None:
    """The tool with a strict schema, or None. What that accepts, the original does too.

    The exception is a constraint that moves into a description; the gateway still checks it.
    """
    try:
        shaped = _convert_schema(tool.parameters)
    except _NotStrictError, RecursionError:
        return None
    if shaped.get("type") != "object" or "anyOf" in shaped:
        return None
    return ToolSpec(tool.name, tool.description, shaped)


def _convert_schema(schema: Any) -> Schema:
    if not isinstance(schema, dict) or not schema.keys() & {"type", "anyOf", "oneOf", "$ref"}:
        raise _NotStrictError
    shaped: Schema = {}
    notes = []
    for key, value in schema.items():
        if key in _SUPPORTED_KEYWORDS or _is_enforceable(key, value):
            shaped[key] = value
        elif key in _DESCRIBED:
            # The pattern of every Decimal looks around, and would only cost tokens as prose.
            if key != "pattern":
                notes.append(f"{key}: {dump_json(value)}")
        elif key not in _DROPPED:
            shaped.update(_convert_children(key, value))
    if notes:
        shaped["description"] = f"{schema.get('description', '')} ({', '.join(notes)})".lstrip()
    _close_object(schema, shaped)
    if "$ref" in shaped and len(shaped) > 1:
        shaped["anyOf"] = [{"$ref": shaped.pop("$ref")}]
    return shaped


def _is_enforceable(key: str, value: Any) -> bool:
    if key == "$ref":
        return value == "#" or str(value).startswith("#/$defs/")
    if key == "format":
        return value in _FORMATS
    return key == "pattern" and not _LOOKAROUND.search(value)


def _convert_children(key: str, value: Any) -> Schema:
    if key in ("properties", "$defs") and isinstance(value, dict):
        return {key: {name: _convert_schema(child) for name, child in value.items()}}
    if key in ("anyOf", "oneOf") and isinstance(value, list):
        return {"anyOf": [_convert_schema(child) for child in value]}
    if key == "items":
        return {key: _convert_schema(value)}
    raise _NotStrictError


def _close_object(schema: Schema, shaped: Schema) -> None:
    kinds = schema.get("type", ())
    if "array" in kinds and "items" not in schema:
        raise _NotStrictError
    if "object" not in kinds:
        return
    if schema.get("additionalProperties", "properties" not in schema) is not False:
        raise _NotStrictError
    properties = schema.get("properties", {})
    required = schema.get("required", ())
    # Without a default to write, the model would have to invent a value that it could omit.
    if any(name not in required and "default" not in properties[name] for name in properties):
        raise _NotStrictError
    shaped.setdefault("properties", {})
    shaped.update(required=list(properties), additionalProperties=False)
