"""An agent's `state_type`, and its conversion to and from stored fields."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

import pydantic

from delta_agents import limits
from delta_agents.errors import ConfigurationError, InvalidArgumentError
from delta_agents.text import dump_json, load_json

type Fields = dict[str, Any]


class StateType:
    """A view of the stored fields that `value_type` declares. It ignores any others."""

    def __init__(self, value_type: Any, agent: str) -> None:
        self.name = getattr(value_type, "__name__", repr(value_type))
        self._value_type = value_type
        is_record = isinstance(value_type, type) and (
            issubclass(value_type, pydantic.BaseModel) or is_dataclass(value_type)
        )
        problem = "is not a pydantic model or a dataclass"
        if is_record:
            try:
                self._adapter = pydantic.TypeAdapter(value_type)
                self._names = self.encode_value(self._adapter.validate_json("{}")).keys()
                return
            except pydantic.ValidationError:
                problem = "has a field with no default"
            except pydantic.PydanticUserError, InvalidArgumentError:
                problem = "has a field that does not survive JSON"
        raise ConfigurationError(
            f"the state_type of agent {agent!r}, {self.name}, {problem}; use a pydantic model or a "
            "dataclass whose fields all have defaults and can be stored as JSON"
        )

    def decode_fields(self, fields: Mapping[str, Any]) -> Any:
        """Return a new value with `fields`, and defaults for the rest.

        Raises:
            InvalidArgumentError: A field is not valid for the type.
        """
        return self._validate_json(dump_json({n: fields[n] for n in self._names if n in fields}))

    def convert_value(self, value: Any) -> Fields:
        """Return the fields of an instance of the type, or of a mapping of some of its fields.

        Raises:
            InvalidArgumentError: A field is unknown or invalid.
        """
        if not isinstance(value, Mapping):
            return self.encode_value(value)
        if unknown := sorted(value.keys() - self._names):
            raise InvalidArgumentError(
                f"{self.name} has no field {unknown[0]!r}. Valid names: {', '.join(self._names)}."
            )
        return self.encode_value(self._validate_json(self._dump_json(dict(value))))

    def encode_value(self, value: Any) -> Fields:
        """Return the fields of `value` as JSON values.

        Raises:
            InvalidArgumentError: `value` is invalid, too large, or has a secret.
        """
        if not isinstance(value, self._value_type):
            raise InvalidArgumentError(
                f"the state must be a {self.name}, not {type(value).__name__}"
            )
        text = self._dump_json(value)
        if len(text) > limits.STATE_BYTES:
            raise InvalidArgumentError(f"the state is over {limits.STATE_BYTES:,} bytes of JSON")
        if self._validate_json(text) != value and b'"**********"' in text:
            raise InvalidArgumentError("the state is stored, so pass secrets in resources= instead")
        fields: Fields = load_json(text.decode())
        return fields

    def _dump_json(self, value: Any) -> bytes:
        try:
            return self._adapter.dump_json(value, by_alias=False, round_trip=True, warnings=False)
        except ValueError, TypeError, AttributeError:
            raise InvalidArgumentError(f"the state is not a {self.name} of JSON values") from None

    def _validate_json(self, text: str | bytes) -> Any:
        try:
            return self._adapter.validate_json(text, by_alias=False, by_name=True)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            path = ".".join(map(str, (self.name, *first["loc"])))
            raise InvalidArgumentError(f"the state is invalid at {path}: {first['msg']}") from None
