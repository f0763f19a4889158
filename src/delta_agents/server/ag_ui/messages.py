"""Conversion between AG-UI messages and the engine's goals and history."""

import base64
from collections.abc import Iterable, Iterator, Sequence

from ag_ui import core

from delta_agents.definitions.attachment import Attachment
from delta_agents.errors import InvalidArgumentError
from delta_agents.models.messages import Message

ID_PREFIX = "delta:"
"""Marks the messages that came from the store, so that a client's copy is never a new goal."""


def find_goal(messages: Sequence[core.Message]) -> tuple[str, list[Attachment]] | None:
    """Return the text and attachments of the last message, if it is a new one from the user."""
    last = messages[-1] if messages else None
    if not isinstance(last, core.UserMessage) or last.id.startswith(ID_PREFIX):
        return None
    if isinstance(last.content, str):
        return last.content, []
    texts = [part.text for part in last.content if isinstance(part, core.TextPart)]
    sources = [part.source for part in last.content if not isinstance(part, core.TextPart)]
    return "\n".join(texts), list(map(_decode_attachment, sources))


def _decode_attachment(source: object) -> Attachment:
    if not isinstance(source, core.DataSource):
        raise InvalidArgumentError(
            "the server fetches no URL or file; send each attachment as a `data` source"
        )
    try:
        return Attachment(base64.b64decode(source.value, validate=True), "attachment")
    except ValueError:
        raise InvalidArgumentError("the `value` of a `data` source must be base64") from None


def build_tool_call(call_id: str, name: str, arguments: str) -> core.ToolCall:
    return core.ToolCall(id=call_id, function=core.FunctionCall(name=name, arguments=arguments))


def convert_turn(ordinal: int, messages: Iterable[Message]) -> Iterator[core.Message]:
    """Ids depend only on the turn and the index, so they are the same in every snapshot."""
    prefix = f"{ID_PREFIX}{ordinal}:"
    for index, message in enumerate(messages):
        message_id = f"{prefix}{index}"
        if message.call:
            call_id = f"{prefix}{message.call.id}"
            yield core.ToolMessage(id=message_id, content=message.text, tool_call_id=call_id)
        elif message.role == "user":
            yield core.UserMessage(id=message_id, content=message.text)
        else:
            calls = [build_tool_call(prefix + c.id, c.name, c.arguments) for c in message.calls]
            yield core.AssistantMessage(
                id=message_id, content=message.text or None, tool_calls=calls or None
            )
