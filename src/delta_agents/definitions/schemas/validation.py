"""Validation of JSON against a type, with exact decimals and unambiguous unions."""

import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

import pydantic
from pydantic_core import SchemaValidator, core_schema

from delta_agents.json_numbers import ExactFloat, contains_exact_float, parse_number
from delta_agents.text import load_exact_json

type CoreSchema = dict[str, Any]

_RECORD_TYPES = ("model", "dataclass", "typed-dict")
_NUMERIC_ERRORS = ("greater_than", "less_than", "multiple_of", "decimal_")
_NON_SCHEMA_KEYS = ("default", "expected", "members", "metadata", "serialization")
_MAX_SAFE_INTEGER = 2**53
_MAYBE_UNSAFE_INTEGER = re.compile(r"(?<![\d.\"])\d{16}")


class JsonValidator:
    """Validates like `adapter.validate_json`, with two differences.

    A JSON number reaches a `Decimal` with all its digits, and a union selects its `Decimal` over
    a member that would round the number. The members of a union of records reject unknown fields,
    since otherwise an invalid value of one member is a valid value of any member with fewer fields.

    Args:
        adapter: The type to validate against.
        keeps_untyped_numbers: Whether a number in an `Any` field stays an `ExactFloat`, for a
            value that is validated again later.
    """

    def __init__(
        self, adapter: pydantic.TypeAdapter[Any], *, keeps_untyped_numbers: bool = False
    ) -> None:
        schema = _copy_schema(adapter.core_schema)
        nodes = list(_iter_nodes(schema, {}))
        self._keeps_untyped_numbers = keeps_untyped_numbers
        self._needs_literals = keeps_untyped_numbers or any(
            node["type"] == "decimal" for node in nodes
        )
        self._validator: Any = adapter.validator
        if records := _find_union_records(nodes):
            for record in records:
                _forbid_unknown_fields(record)
            # A prebuilt validator is the class's own, which ignores the modified schema.
            self._validator = SchemaValidator(schema, _use_prebuilt=False)
        self._exact_validator = self._validator
        self._has_decimal_union = _prefer_decimals_in_unions(nodes)
        if self._has_decimal_union:
            self._exact_validator = SchemaValidator(schema, _use_prebuilt=False)

    def validate_json(self, text: str, /) -> Any:
        """Return the typed value of `text`. Raises `pydantic.ValidationError`."""
        data = None
        if self._needs_literals:
            with suppress(ValueError):  # The validator reports malformed JSON.
                data = load_exact_json(text)
        if data is None or not (
            contains_exact_float(data)
            or (self._has_decimal_union and _MAYBE_UNSAFE_INTEGER.search(text))
        ):
            return self._validator.validate_json(text)
        # pydantic's JSON parser rounds to a float, so the parsed data is validated instead.
        try:
            value = self._exact_validator.validate_python(data)
        except pydantic.ValidationError:
            self._check_json_types(text)
            value = self._exact_validator.validate_python(load_exact_json(text), strict=False)
        return value if self._keeps_untyped_numbers else _replace_exact_floats(value, set())

    def validate_partial_json(self, text: str, /) -> Any:
        """Like `validate_json`, for the start of a document. Numbers are parsed as floats."""
        return self._validator.validate_json(text, allow_partial="trailing-strings")

    def _check_json_types(self, text: str) -> None:
        """Apply the rules of strict types, which accept their JSON form in JSON mode only."""
        try:
            self._validator.validate_json(text)
        except pydantic.ValidationError as error:
            # Numeric constraints saw rounded values here; the caller checks the exact ones.
            if not all(detail["type"].startswith(_NUMERIC_ERRORS) for detail in error.errors()):
                raise


def _replace_exact_floats(value: Any, visited: set[int]) -> Any:
    """Give users' code plain floats, because some serializers reject a subclass of `float`."""
    if type(value) is ExactFloat:
        return float(value)
    if type(value) is tuple:
        return tuple(_replace_exact_floats(item, visited) for item in value)
    if id(value) in visited:
        return value
    visited.add(id(value))
    if type(value) is list:
        value[:] = [_replace_exact_floats(item, visited) for item in value]
    elif type(value) is dict:
        value.update({key: _replace_exact_floats(item, visited) for key, item in value.items()})
    elif isinstance(value, pydantic.BaseModel) or hasattr(value, "__dataclass_fields__"):
        for attribute in ("__dict__", "__pydantic_extra__"):
            _replace_exact_floats(getattr(value, attribute, None), visited)
    return value


def _is_node(value: Any) -> bool:
    return type(value) is dict and isinstance(value.get("type"), str)


def _copy_schema(value: Any) -> Any:
    if type(value) is dict:
        shared_keys = _NON_SCHEMA_KEYS if _is_node(value) else ()
        return {
            key: item if key in shared_keys else _copy_schema(item) for key, item in value.items()
        }
    return type(value)(map(_copy_schema, value)) if type(value) in (list, tuple) else value


def _iter_nodes(root: Any, definitions: dict[str, CoreSchema]) -> Iterator[CoreSchema]:
    """Yield each schema under `root` once, following references into `definitions`."""
    pending, visited = [root], set()
    while pending:
        value = pending.pop()
        if id(value) in visited:
            continue
        visited.add(id(value))
        if _is_node(value):
            yield value
            pending += [item for key, item in value.items() if key not in _NON_SCHEMA_KEYS]
            pending.append(definitions.get(value.get("schema_ref")))
        elif type(value) in (dict, list, tuple):
            pending += value.values() if type(value) is dict else value


def _find_union_records(nodes: list[CoreSchema]) -> list[CoreSchema]:
    """Return the records inside each untagged union that has several members with records."""
    definitions = {node["ref"]: node for node in nodes if "ref" in node}
    records = []
    for union in (node for node in nodes if node["type"] == "union"):
        records_by_member = [
            [node for node in _iter_nodes(member, definitions) if node["type"] in _RECORD_TYPES]
            for member in union["choices"]
        ]
        if sum(map(bool, records_by_member)) > 1:
            records += [record for member in records_by_member for record in member]
    return records


def _prefer_decimals_in_unions(nodes: list[CoreSchema]) -> bool:
    """Make each `Decimal` in a union the exact match of a number that a `float` would round.

    Returns:
        Whether there is such a `Decimal`.
    """
    definitions = {node["ref"]: node for node in nodes if "ref" in node}

    def list_nodes(root: Any, kind: str) -> list[CoreSchema]:
        return [node for node in _iter_nodes(root, definitions) if node["type"] == kind]

    def is_rounding(member: Any) -> bool:
        return bool(list_nodes(member, "float")) and not list_nodes(member, "decimal")

    decimals: dict[int, CoreSchema] = {}
    for union in (node for node in nodes if node["type"] == "union"):
        if found := list_nodes(union, "decimal"):
            decimals |= {id(node): node for node in found}
            if union.get("mode") != "left_to_right":
                union["choices"].sort(key=is_rounding)  # The first of two equal matches wins.
    for node in decimals.values():
        ref = node.pop("ref", None)
        wrapper = core_schema.no_info_before_validator_function(_to_decimal, dict(node), ref=ref)
        node.clear()
        node.update(wrapper)
    return bool(decimals)


def _to_decimal(value: Any) -> Any:
    if type(value) is str:  # An approver's edit has its digits in a string.
        with suppress(ValueError, ArithmeticError):
            if type(parse_number(value)) is ExactFloat:
                return Decimal(value)
    elif type(value) is ExactFloat or (type(value) is int and abs(value) > _MAX_SAFE_INTEGER):
        return Decimal(str(value))
    return value


def _forbid_unknown_fields(record: CoreSchema) -> None:
    config = record.setdefault("config", {})
    if "allow" not in (config.get("extra_fields_behavior"), record.get("extra_behavior")):
        config["extra_fields_behavior"] = "forbid"
        record.pop("extra_behavior", None)
