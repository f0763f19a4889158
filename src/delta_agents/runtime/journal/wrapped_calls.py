"""Extracts the wrapped call from a call of `call_tool`."""

from contextlib import suppress

from delta_agents.definitions.action import VALID_NAME
from delta_agents.definitions.schemas.signature import to_json_text
from delta_agents.models.messages import ToolCall
from delta_agents.text import load_exact_json

CALL_TOOL_NAME = "call_tool"


def unwrap_call(call: ToolCall) -> tuple[str, str] | None:
    """Return the name and arguments inside `call`, if it is a well-formed call of `call_tool`."""
    if call.name != CALL_TOOL_NAME:
        return None
    with suppress(ValueError):
        fields = load_exact_json(call.arguments)
        name, arguments = fields.pop("name", None), fields.pop("arguments", None) or {}
        if isinstance(arguments, str):  # Some models encode a nested object as a string.
            arguments = load_exact_json(arguments)
        is_valid_name = isinstance(name, str) and VALID_NAME.fullmatch(name)
        if is_valid_name and isinstance(arguments, dict) and not fields:
            return name, to_json_text(arguments)
    return None
