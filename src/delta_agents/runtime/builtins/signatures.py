"""Explicit schemas for built-in tools, which cost fewer tokens than generated ones."""

from typing import Annotated, Any

import pydantic

from delta_agents.definitions.schemas.signature import Parameters
from delta_agents.governance.cost import MAX_AMOUNT

Count = Annotated[int, pydantic.Field(ge=0, le=MAX_AMOUNT)]
TEXT = {"type": "string"}
TEXT_LIST = {"type": "array", "items": TEXT}


class CompactSignature:
    """Shows the model the properties in `shown`, and validates calls against `accepted`.

    Each value of `accepted` is a type and a default, with `...` for a required argument.
    """

    def __init__(self, name: str, shown: dict[str, Any], /, **accepted: tuple[Any, Any]) -> None:
        self._name, self._accepted = name, accepted
        self._parameters: Parameters | None = None
        self.schema = {
            "type": "object",
            "properties": shown,
            "required": [field for field, (_, default) in accepted.items() if default is ...],
        }

    def parse(self, arguments: str) -> dict[str, Any]:
        self._parameters = self._parameters or Parameters(self._name, self._accepted)
        return self._parameters.parse(arguments)


def make_nullable(schema: dict[str, Any]) -> dict[str, Any]:
    return {**schema, "type": [schema["type"], "null"]}
