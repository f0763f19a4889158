"""A type that JSON is validated against: an agent's answer, or a workflow's input."""

from typing import Any

import pydantic
from pydantic_core import from_json

from delta_agents.definitions.schemas.signature import (
    build_json_schema,
    to_json_text,
    validate_json,
)
from delta_agents.definitions.schemas.validation import JsonValidator
from delta_agents.errors import ConfigurationError
from delta_agents.text import load_exact_json


def parse_partial_json(text: str) -> Any:
    """Parse the start of a JSON document. Raises `ValueError` if `text` is no such start."""
    return from_json(text, allow_partial="trailing-strings", allow_inf_nan=False)


class TypedValue:
    """A signature whose one value is of the given type.

    Providers take only objects as arguments, so any other type travels inside one.
    """

    def __init__(
        self,
        value_type: Any,
        owner: str,
        wrapper: str,
        default: Any = ...,
        *,
        keeps_untyped_numbers: bool = False,
    ) -> None:
        try:
            adapter = pydantic.TypeAdapter(value_type)
            self.schema = build_json_schema(adapter)
        except pydantic.PydanticUserError as error:
            raise ConfigurationError(
                f"{owner} has no JSON schema: {str(error).splitlines()[0].split('. ')[0]}. Use a "
                "pydantic model, a dataclass, a TypedDict or a JSON type."
            ) from None
        self._wrapper = None if "properties" in self.schema else wrapper
        self.validator = JsonValidator(adapter, keeps_untyped_numbers=keeps_untyped_numbers)
        self._arguments, self._default = self.validator, default
        if self._wrapper:
            field: dict[str, Any] = {wrapper: (value_type, default)}
            adapter = pydantic.TypeAdapter(pydantic.create_model("Wrapped", **field))
            self._arguments, self.schema = JsonValidator(adapter), build_json_schema(adapter)

    def parse(self, arguments: str) -> dict[str, Any]:
        parsed = validate_json(self._arguments, arguments or "{}", "arguments")
        return {"value": getattr(parsed, self._wrapper) if self._wrapper else parsed}

    def load_value(self, text: str, subject: str = "values") -> Any:
        return validate_json(self.validator, text, subject)

    def load_partial(self, text: str, data: Any) -> tuple[Any, Any]:
        """Return the value's data and its typed form, which is None if it is invalid so far.

        `text` is the start of the value or of the arguments that wrap it, and `data` is its parse.
        """
        is_wrapped = self._wrapper and isinstance(data, dict) and data.keys() <= {self._wrapper}
        try:
            value = (self._arguments if is_wrapped else self.validator).validate_partial_json(text)
        except Exception:  # Users' validators may raise anything for an incomplete value.
            value = None
        if is_wrapped and self._wrapper:
            return data.get(self._wrapper), getattr(value, self._wrapper, None)
        return data, value

    def unwrap_json(self, arguments: str) -> str:
        """The value's JSON as it was written. That is stored, since validators run on reading."""
        if not self._wrapper:
            return arguments
        return to_json_text(load_exact_json(arguments).get(self._wrapper, self._default))
