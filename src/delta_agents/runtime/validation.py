"""Checks of the arguments that many of the engine's methods share."""

from typing import Any

from delta_agents import limits
from delta_agents.definitions.schemas.signature import to_json_text
from delta_agents.errors import InvalidArgumentError, LimitError
from delta_agents.governance.cost import Budget
from delta_agents.text import count_bytes, is_too_deep, replace_surrogates, truncate_text


def validate_name(value: object, subject: str) -> str:
    """Validate a name that is stored in its own column. Returns '' for None."""
    if value is None:
        return ""
    if not isinstance(value, str) or not value.strip():
        raise InvalidArgumentError(
            f"{subject} must be text that is not empty, or None; got {value!r}"
        )
    if len(value) > limits.NAME_LENGTH or "\0" in value or replace_surrogates(value) != value:
        raise InvalidArgumentError(
            f"{subject} must be at most {limits.NAME_LENGTH} "
            "characters of valid Unicode, without NUL"
        )
    return value


def validate_reason(reason: object) -> str | None:
    if not isinstance(reason, str | None):
        raise InvalidArgumentError(f"reason must be text, not {type(reason).__name__}")
    return truncate_text(replace_surrogates(reason), 2000) if reason else None


def validate_budget(budget: object) -> Budget | None:
    if not isinstance(budget, Budget | None):
        raise InvalidArgumentError(
            f"budget must be a Budget(tokens=...), not {type(budget).__name__}"
        )
    return budget


def check_size(text: str, subject: str, max_bytes: int) -> None:
    if count_bytes(text) > max_bytes:
        raise LimitError(
            f"{subject} is over {max_bytes:,} bytes; send less, or raise Delta(max_payload_bytes=)"
        )


def encode_payload(value: Any, subject: str, max_bytes: int) -> str:
    if isinstance(value, str):
        check_size(value, subject, max_bytes)
        return to_json_text(value)
    if is_too_deep(value):
        raise LimitError(f"{subject} is nested more than {limits.JSON_DEPTH} deep; flatten it")
    try:
        text = to_json_text(value)
    except ValueError, TypeError:
        raise InvalidArgumentError(
            f"{subject} must be text, JSON data or a pydantic model; this {type(value).__name__} "
            "holds something else"
        ) from None
    check_size(text, subject, max_bytes)
    return text
