"""Typed arguments as a JSON Schema, and the parsing of a call against it."""

import dataclasses
import json
import math
import re
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Annotated, Any, Protocol

import pydantic
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json, to_jsonable_python

from delta_agents import limits
from delta_agents.definitions.schemas.validation import JsonValidator
from delta_agents.errors import ConfigurationError, InvalidArgumentError
from delta_agents.json_numbers import ExactFloat, contains_exact_float
from delta_agents.text import count_bytes, dump_json, nests_too_deep, truncate_text

_ERRORS_SHOWN = 5
_MAYBE_NOT_FINITE = re.compile(r"nan|inf|[\d.]e\+?[\d_]{3}|(?<!\d)\d{200}|\\u00", re.IGNORECASE)
_FINITE_TYPES = frozenset({str, int, bool, type(None)})
_CONFIG = pydantic.ConfigDict(extra="forbid", protected_namespaces=())


class Signature(Protocol):
    """Describes and checks the arguments of something that a model can call."""

    @property
    def schema(self) -> dict[str, Any]: ...

    def parse(self, arguments: str) -> dict[str, Any]:
        """Typed values by name. Raises `InvalidArgumentError` with text meant for the model."""


class _PlainSchema(GenerateJsonSchema):
    """Omits schema keywords that cost tokens and give a model no information."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> dict[str, Any]:
        described = super().model_schema(schema)
        described.pop("title", None)
        return described

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        # The default adds a string branch, with a look-ahead pattern that strict hosts refuse.
        described = super().decimal_schema(schema)
        return dict(described.get("anyOf", [described])[0])


def build_json_schema(adapter: pydantic.TypeAdapter[Any]) -> dict[str, Any]:
    return adapter.json_schema(schema_generator=_PlainSchema)


def validate_json(
    validator: JsonValidator | pydantic.TypeAdapter[Any], text: str, subject: str
) -> Any:
    """Validate a model's JSON, with an error that the model can act on."""
    if count_bytes(text) > limits.ARGUMENT_BYTES:
        raise InvalidArgumentError(f"{subject} are over {limits.ARGUMENT_BYTES:,} bytes.")
    try:
        value = validator.validate_json(text)
    except pydantic.ValidationError as error:
        problems = [
            f"{'.'.join(map(str, detail['loc'])) or 'value'}: {detail['msg']}"
            for detail in error.errors(include_url=False, include_input=False)[:_ERRORS_SHOWN]
        ]
        raise InvalidArgumentError(
            truncate_text(f"invalid {subject}. {'; '.join(problems)}", 600)
        ) from None
    except Exception as error:  # A user's validator can raise anything, and its text may be secret.
        raise InvalidArgumentError(f"invalid {subject} ({type(error).__name__}).") from None
    if nests_too_deep(text):
        raise InvalidArgumentError(f"{subject} are nested more than {limits.JSON_DEPTH} deep.")
    if not _is_finite(value) and _MAYBE_NOT_FINITE.search(text):
        raise InvalidArgumentError(f"invalid {subject}. Every number must be finite.")
    return value


def _is_finite(value: Any) -> bool:
    """NaN compares false with everything, so it would bypass an `amount > 50` predicate."""
    if type(value) in _FINITE_TYPES:
        return True
    if isinstance(value, pydantic.BaseModel):
        fields = value.__dict__ | (value.__pydantic_extra__ or {})
        value = [fields.get(name) for name in value.__pydantic_fields_set__]
    elif isinstance(value, float):
        return math.isfinite(value)
    elif isinstance(value, Decimal):
        return value.is_finite()
    elif isinstance(value, Mapping):
        value = [*value, *value.values()]
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif not isinstance(value, (list, tuple, set, frozenset, deque)):
        return True
    return _FINITE_TYPES.issuperset(map(type, value)) or all(map(_is_finite, value))


def as_json(value: Any) -> Any:
    """Return `value` as plain JSON data, with the name of its type for an unknown object."""
    return _to_json_data(value, lambda unknown: f"<{type(unknown).__name__}>")


def to_json_text(value: Any) -> str:
    """Any value that pydantic can serialise, as JSON. Raises `ValueError`."""
    if not contains_exact_float(value):
        with suppress(ValueError):  # `dump_json` also accepts text with a lone surrogate.
            return to_json(value, inf_nan_mode="strings", bytes_mode="base64").decode()
    return dump_json(_to_json_data(value, None))


def _to_json_data(value: Any, fallback: Callable[[Any], str] | None) -> Any:
    data = to_jsonable_python(value, bytes_mode="base64", fallback=fallback)
    return _restore_numbers(value, data)


def _restore_numbers(original: Any, data: Any) -> Any:
    """Put back each `ExactFloat` that pydantic rounded, and quote NaN and infinity."""
    if isinstance(original, ExactFloat):
        return original
    if isinstance(data, float) and not math.isfinite(data):
        return json.dumps(data)
    if isinstance(data, dict):
        originals = original if isinstance(original, dict) else {}
        return {key: _restore_numbers(originals.get(key), item) for key, item in data.items()}
    if isinstance(data, list):
        items = original if isinstance(original, list | tuple) else [None] * len(data)
        return list(map(_restore_numbers, items, data, strict=True))
    return data


class Parameters:
    """A signature made of named, typed fields."""

    def __init__(self, owner: str, fields: Mapping[str, tuple[Any, Any]]) -> None:
        self._names = tuple(fields)
        # Aliases let a parameter be called `schema`, `copy` or anything else that a model has.
        aliased: dict[str, Any] = {
            f"field{index}": (Annotated[annotation, pydantic.Field(alias=name)], default)
            for index, (name, (annotation, default)) in enumerate(fields.items())
        }
        try:
            model = pydantic.create_model("Arguments", __config__=_CONFIG, **aliased)
            adapter = pydantic.TypeAdapter(model)
            self.schema = build_json_schema(adapter)
        except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
            raise ConfigurationError(
                f"the parameters of {owner!r} have no JSON schema: "
                f"{str(error).splitlines()[0].split('. ')[0]}. Use JSON types or pydantic models, "
                "and reach other objects through ctx.resources."
            ) from None
        self._validator = JsonValidator(adapter)

    def parse(self, arguments: str) -> dict[str, Any]:
        values = validate_json(self._validator, arguments or "{}", "arguments").__dict__.values()
        return dict(zip(self._names, values, strict=True))
