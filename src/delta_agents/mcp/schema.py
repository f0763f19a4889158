"""A tool's JSON Schema as a `Signature`. The schema is the server's, so it is not trusted."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

import pydantic
from jsonschema import Draft202012Validator, ValidationError, validators
from pydantic_core import SchemaError, SchemaValidator, core_schema
from referencing import Registry

from delta_agents.definitions.schemas.signature import as_json, validate_json
from delta_agents.errors import InvalidArgumentError
from delta_agents.text import truncate_text

_ERRORS_SHOWN = 5
_BY_NAME_PATTERN = ("patternProperties", "additionalProperties", "unevaluatedProperties")
_OBJECT = pydantic.TypeAdapter(dict[str, Any])


class SchemaSignature:
    def __init__(self, schema: dict[str, Any]) -> None:
        self.schema = {"properties": {}, **schema}  # Providers refuse an object without them.
        named = {"$schema": str(self.schema.pop("$schema", ""))}
        dialect = validators.validator_for(named, Draft202012Validator)
        checker = validators.extend(dialect, {"pattern": _check_pattern})  # type: ignore[no-untyped-call]
        # The default registry would fetch any URL that a `$ref` names.
        self._validator = checker(_use_linear_patterns(self.schema), registry=Registry())

    def parse(self, arguments: str) -> dict[str, Any]:
        values: dict[str, Any] = validate_json(_OBJECT, arguments or "{}", "arguments")
        if as_json(values) != values:  # Such as 1e999, which reads as infinity.
            raise InvalidArgumentError("invalid arguments. Numbers must be finite.")
        try:
            problems = [
                f"{'.'.join(map(str, violation.absolute_path)) or 'value'}: "
                f"{truncate_text(violation.message, 200)}"
                for violation in islice(self._validator.iter_errors(values), _ERRORS_SHOWN)
            ]
        except Exception:
            raise InvalidArgumentError(
                "these arguments cannot be checked: the tool's schema is malformed, or refers to "
                "another document, which is never fetched."
            ) from None
        if problems:
            raise InvalidArgumentError(
                truncate_text(f"invalid arguments. {'; '.join(problems)}", 600)
            )
        return values


def _use_linear_patterns(part: Any) -> Any:
    """Leaves to the server the rules for which jsonschema would run a pattern through `re`."""
    if isinstance(part, list):
        return list(map(_use_linear_patterns, part))
    if not isinstance(part, dict):
        return part
    dropped = set(_BY_NAME_PATTERN) if "patternProperties" in part else set()
    if isinstance(part.get("$schema"), str):  # It would bring back the stock validator.
        dropped.add("$schema")
    return {
        key: _use_linear_patterns(subschema)
        for key, subschema in part.items()
        if key not in dropped
    }


def _check_pattern(_: Any, pattern: str, value: Any, __: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _compile_pattern(pattern).isinstance_python(value):
        yield ValidationError(f"must match {pattern!r}")


@lru_cache(maxsize=1024)
def _compile_pattern(pattern: str) -> SchemaValidator:
    """Pydantic's patterns run in linear time, where `re` could stall the whole engine."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern))
    except SchemaError:  # It has no look-around, so such a pattern is left to the server.
        return SchemaValidator(core_schema.str_schema())
