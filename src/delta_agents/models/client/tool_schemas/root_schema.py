"""Rewrite a tool's schema as a plain object, the only root that every API accepts.

The result accepts whatever the original does. What it can't express moves into the tool's
description, and the gateway still validates against the original.
"""

from functools import lru_cache
from typing import Any

from delta_agents.models.messages import ToolSpec
from delta_agents.text import dump_json

type Schema = dict[str, Any]

_ALTERNATIVES = {"anyOf": "at least one", "oneOf": "exactly one"}
_DESCRIBED = ("const", "else", "enum", "if", "not", "then")
_COMBINATORS = ("$ref", "allOf", *_ALTERNATIVES)
_ORIGINAL_ROOT = "OriginalRoot"
_MAX_SUBSCHEMAS = 1000


@lru_cache(maxsize=4096)
def flatten_root(tool: ToolSpec) -> ToolSpec:
    """Return `tool` with an object schema that has no combinator at its root."""
    root = tool.parameters
    moved = {key: root[key] for key in (*_COMBINATORS, *_DESCRIBED) if key in root}
    if not moved and root.get("type") == "object":
        return tool
    flattener = _Flattener(root)
    try:
        properties, required = flattener.merge_schema(root, ())
    except TypeError, AttributeError, RecursionError:
        # An MCP server's schema can be malformed. The gateway reports that when the tool is called.
        properties, required = {}, []
    schema = {key: value for key, value in root.items() if key not in moved}
    schema |= {"type": "object", "properties": properties, "required": required}
    prefixes = tuple(f"#/{key}/" for key in moved)
    if (redirected := _redirect_references(schema, prefixes)) != schema:
        original = {_ORIGINAL_ROOT: _redirect_references(moved, prefixes)}
        schema = redirected | {"$defs": redirected.get("$defs", {}) | original}
    description = "\n".join(filter(None, [tool.description, *flattener.notes]))
    return ToolSpec(tool.name, description, schema)


class _Flattener:
    def __init__(self, root: Schema) -> None:
        self.notes: list[str] = []
        self._root = root
        self._visited_count = 0

    def merge_schema(self, schema: Any, references: tuple[str, ...]) -> tuple[Schema, list[str]]:
        """Return the properties that `schema` mentions, and the names that it always requires."""
        # References can repeat a subschema exponentially often.
        self._visited_count += 1
        if not isinstance(schema, dict) or self._visited_count > _MAX_SUBSCHEMAS:
            return {}, []
        parts = [(schema.get("properties") or {}, schema.get("required") or [])]
        if (reference := schema.get("$ref")) and reference not in references:
            parts.append(
                self.merge_schema(self._resolve_reference(reference), (*references, reference))
            )
        parts += [self.merge_schema(member, references) for member in schema.get("allOf") or ()]
        for key, quantifier in _ALTERNATIVES.items():
            if members := [
                self.merge_schema(member, references) for member in schema.get(key) or ()
            ]:
                required_by_all = [
                    name for name in members[0][1] if all(name in m[1] for m in members)
                ]
                parts.append(
                    (_combine_schemas([member[0] for member in members], "anyOf"), required_by_all)
                )
                forms = "; ".join(_describe_form(*member) for member in members)
                self.notes.append(f"The arguments must match {quantifier} of: {forms}.")
        if described := {key: schema[key] for key in _DESCRIBED if key in schema}:
            self.notes.append(f"The arguments must also match this schema: {dump_json(described)}")
        required = dict.fromkeys(name for part in parts for name in part[1])
        return _combine_schemas([part[0] for part in parts], "allOf"), list(required)

    def _resolve_reference(self, reference: str) -> Any:
        """Return the subschema at a local JSON pointer, or None."""
        if not reference.startswith("#/"):
            return None
        target: Any = self._root
        for segment in reference.split("/")[1:]:
            key = segment.replace("~1", "/").replace("~0", "~")
            try:
                target = target[int(key) if isinstance(target, list) else key]
            except LookupError, TypeError, ValueError:
                return None
        return target


def _combine_schemas(property_sets: list[Schema], combinator: str) -> Schema:
    """Merge `property_sets`, joining different schemas of one name with `combinator`."""
    variants: dict[str, list[Any]] = {}
    for properties in property_sets:
        for name, schema in properties.items():
            if schema not in variants.setdefault(name, []):
                variants[name].append(schema)
    return {
        name: schemas[0] if len(schemas) == 1 else {combinator: schemas}
        for name, schemas in variants.items()
    }


def _describe_form(properties: Schema, required: list[str]) -> str:
    """Return a signature such as `(kind="card", number, optional expires)`."""
    parameters = []
    for name in dict.fromkeys([*properties, *required]):
        match properties.get(name):
            case {"const": value} | {"enum": [value]}:
                label = f"{name}={dump_json(value)}"
            case _:
                label = name
        parameters.append(label if name in required else f"optional {label}")
    return f"({', '.join(parameters)})"


def _redirect_references(value: Any, prefixes: tuple[str, ...]) -> Any:
    """Point each `$ref` into a keyword that left the root at its copy in `$defs`."""
    if isinstance(value, list):
        return [_redirect_references(item, prefixes) for item in value]
    if not isinstance(value, dict):
        return value
    copy = {key: _redirect_references(item, prefixes) for key, item in value.items()}
    if isinstance(reference := copy.get("$ref"), str) and reference.startswith(prefixes):
        copy["$ref"] = f"#/$defs/{_ORIGINAL_ROOT}{reference[1:]}"
    return copy
