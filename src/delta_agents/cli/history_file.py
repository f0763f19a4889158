"""Reading a conversation from a JSON or JSON Lines file."""

import json
import re
import sys
from typing import Any

from delta_agents import InvalidArgumentError, LimitError, limits
from delta_agents.definitions.attachment import read_attachment
from delta_agents.definitions.files.plain_text import decode_text

_NON_WHITESPACE = re.compile(r"\S")


def read_messages(path: str, encoding: str | None) -> list[Any]:
    """Read an array of messages, an object with `messages`, or one message a line.

    Raises:
        InvalidArgumentError: `path` is unreadable, or is not exactly one conversation.
        LimitError: It is over `limits.HISTORY_BYTES`.
    """
    if path == "-":
        data = sys.stdin.buffer.read(limits.HISTORY_BYTES + 1)
    else:
        data = read_attachment(path, limits.HISTORY_BYTES, encoding).data
    if len(data) > limits.HISTORY_BYTES:
        raise LimitError(f"{path!r} is over {limits.HISTORY_BYTES:,} bytes; import fewer turns")
    values = _parse_values(decode_text(data, path, encoding), path)
    if not values:
        raise InvalidArgumentError(f"{path!r} is empty; to erase a conversation, use history clear")
    conversations = [
        value.get("messages") if isinstance(value, dict) else value for value in values
    ]
    if not any(isinstance(conversation, list) for conversation in conversations):
        return values
    if len(values) > 1:
        raise InvalidArgumentError(
            f"{path!r} has {len(values):,} top-level values, and a key takes one conversation; "
            "split the file, and import each under its own --key"
        )
    return list(conversations[0] or ())


def _parse_values(text: str, path: str) -> list[Any]:
    decoder, values, offset = json.JSONDecoder(), [], 0
    try:
        while start := _NON_WHITESPACE.search(text, offset):
            value, offset = decoder.raw_decode(text, start.start())
            values.append(value)
    except ValueError as error:
        raise InvalidArgumentError(f"{path!r} is not JSON or JSON Lines: {error}") from None
    except RecursionError:
        raise InvalidArgumentError(f"{path!r} is nested too deeply to be messages") from None
    return values
