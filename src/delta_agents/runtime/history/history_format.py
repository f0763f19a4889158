"""Conversations as callers import and export them: `Message`s, or Chat Completions dicts."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from delta_agents import limits
from delta_agents.definitions import attachment
from delta_agents.definitions.schemas.signature import to_json_text
from delta_agents.errors import DeltaError, InvalidArgumentError, LimitError
from delta_agents.models.messages import Media, Message, Request, ToolCall
from delta_agents.runtime.journal import model_text
from delta_agents.runtime.journal.call_state import normalize_tool_call
from delta_agents.runtime.journal.turn_log import GOAL_REF, LoggedMessage, TurnLog
from delta_agents.text import count_bytes, dump_json, replace_surrogates

type Json = dict[str, Any]

_SYSTEM_ROLES = ("system", "developer")


def encode_message(message: Message) -> Json:
    """The message in the Chat Completions format, with `is_error` on a failed result."""
    data: Json = {"role": message.role, "content": message.text}
    if message.media:
        data["content"] = [
            {"type": "text", "text": message.text},
            *map(_encode_media, message.media),
        ]
    if message.calls:
        data["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in message.calls
        ]
    if message.call:
        data["tool_call_id"] = message.call.id
    return data | {"is_error": True} if message.is_error else data


def encode_request(request: Request) -> Json:
    return {
        "agent": request.agent,
        "instructions": str(request.instructions),
        "tools": list(map(asdict, request.tools)),
        "messages": list(map(encode_message, request.messages)),
        "max_output_tokens": request.max_output_tokens,
    }


def parse_turns(messages: Sequence[Message | Mapping[str, Any]] | None) -> list[list[Json]]:
    """Validate a conversation and split it into turns, each call followed by its result.

    Raises:
        InvalidArgumentError: A message is malformed. The error gives its index.
        LimitError: The conversation is over `limits.HISTORY_BYTES`.
    """
    if not isinstance(messages, list | tuple):
        raise InvalidArgumentError(
            "messages must be a list, such as [{'role': 'user', 'content': 'Hello'}]; "
            f"got {type(messages).__name__}"
        )
    turns: list[list[Message]] = []
    open_results: dict[str, list[Message]] = {}
    call_ids: set[str] = set()
    for index, given in enumerate(messages):
        try:
            message = _decode_message(
                encode_message(given) if isinstance(given, Message) else given
            )
        except (DeltaError, LookupError, TypeError, AttributeError, ValueError) as error:
            detail = error if isinstance(error, DeltaError) else "it has a missing or invalid field"
            raise InvalidArgumentError(
                f"messages[{index}] is not a Message or a Chat Completions message: {detail}"
            ) from None
        if message is None:
            continue
        if message.call:
            if not open_results.get(message.call.id):
                raise InvalidArgumentError(
                    f"messages[{index}] answers call {message.call.id!r}, which is not an "
                    "unanswered call of the assistant message before it"
                )
            result = open_results[message.call.id].pop(0)
            result.text, result.is_error, result.media = (
                message.text,
                message.is_error,
                message.media,
            )
            continue
        if message.role == "user":
            turns.append([])
        elif not turns:  # Providers require the first message to be the user's.
            turns.append([Message("user", model_text.CONVERSATION_START)])
        turns[-1].append(message)
        open_results, given_calls, message.calls = {}, message.calls, []
        for call in given_calls:
            wire = normalize_tool_call(len(call_ids), call.id, call.name, call.arguments, call_ids)
            message.calls.append(wire)
            turns[-1].append(
                Message("tool", model_text.NO_IMPORTED_RESULT, call=wire, is_error=True)
            )
            open_results.setdefault(call.id, []).append(turns[-1][-1])
    encoded = [list(map(encode_message, turn)) for turn in turns]
    if count_bytes(dump_json(encoded)) > limits.HISTORY_BYTES:
        raise LimitError(f"messages are over {limits.HISTORY_BYTES:,} bytes; import fewer turns")
    return encoded


def decode_turn(ordinal: int, encoded: Iterable[Json]) -> TurnLog:
    """One of the turns that `parse_turns` returned."""
    turn = TurnLog(f"i{-ordinal}", ordinal)
    calls: dict[str, ToolCall] = {}
    for index, message in enumerate(filter(None, map(_decode_message, encoded))):
        calls.update((call.id, call) for call in message.calls)
        message.call = message.call and calls[message.call.id]
        ref = str(index) if message.call else None if index else GOAL_REF
        turn.messages.append(LoggedMessage(message, ref, pinned=not index))
    return turn


def _decode_message(data: Mapping[str, Any]) -> Message | None:
    """Return None for a message that is excluded from conversations."""
    role, content = data["role"], data.get("content") or ""
    if role in _SYSTEM_ROLES:
        return None
    if role not in ("user", "assistant", "tool"):
        raise InvalidArgumentError(f"role must be 'user', 'assistant' or 'tool', not {role!r}")
    if "content" not in data and not data.get("tool_calls"):
        raise InvalidArgumentError("it has no 'content'; put its text in that field")
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    message = Message(
        role, replace_surrogates("\n".join(p["text"] for p in parts if p["type"] == "text"))
    )
    message.media = tuple(_decode_media(part) for part in parts if part["type"] != "text")
    if role == "tool":
        message.call = ToolCall("", id=str(data["tool_call_id"]))
        message.is_error = data.get("is_error") is True
    elif role == "assistant":
        message.calls = [_decode_call(call) for call in data.get("tool_calls") or ()]
        if message.media:
            raise InvalidArgumentError("an assistant message takes only text and tool_calls")
    return message if role == "tool" or message.text or message.calls or message.media else None


def _decode_call(data: Mapping[str, Any]) -> ToolCall:
    name, arguments = data["function"]["name"], data["function"].get("arguments") or "{}"
    arguments = (
        replace_surrogates(arguments) if isinstance(arguments, str) else to_json_text(arguments)
    )
    return ToolCall(replace_surrogates(name), arguments, str(data.get("id") or ""))


def _encode_media(media: Media) -> Json:
    url = f"data:{media.media_type};base64,{base64.b64encode(media.data).decode()}"
    if media.media_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": url}, "name": media.name}
    return {"type": "file", "file": {"filename": media.name, "file_data": url}}


def _decode_media(part: Mapping[str, Any]) -> Media:
    if part["type"] == "image_url":
        name, url = part.get("name", "image"), part["image_url"]["url"]
    elif part["type"] == "file":
        name, url = part["file"].get("filename", "file"), part["file"]["file_data"]
    else:
        raise InvalidArgumentError(
            f"a content part is 'text', 'image_url' or 'file', not {str(part['type'])[:40]!r}"
        )
    if not url.startswith("data:"):
        raise InvalidArgumentError("an image or file must be a data: URL; nothing is downloaded")
    data = base64.b64decode(url.partition(",")[2])
    file = attachment.load_attachment(attachment.Attachment(data, name), 0, limits.HISTORY_BYTES)
    if file.media_type == attachment.TEXT:
        raise InvalidArgumentError(f"{file.name!r} is not an image or a PDF; pass it as text")
    return Media(file.name, file.media_type, file.data)
