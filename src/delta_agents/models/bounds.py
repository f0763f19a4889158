"""Upper bounds on input tokens that need no tokenizer: a token is never less than a byte."""

import json
import unicodedata
from collections.abc import Iterable

import orjson

from delta_agents.models.messages import Message, ToolSpec

UNKNOWN_HIDDEN_PROMPT = 1024
# What a chat template may put around each part: role markers, tags and field names.
PER_MESSAGE = 16
PER_CALL = 32
PER_TOOL = 48


def compute_text_bound(text: str) -> int:
    """Bytes of the text as a JSON string, since some templates quote it, and after NFKC."""
    size = len(orjson.dumps(text))
    if text.isascii():
        return size
    return max(size, len(orjson.dumps(unicodedata.normalize("NFKC", text))))


def compute_tool_bound(tool: ToolSpec) -> int:
    # Templates write schemas out again with spaces, so compact JSON would undercount.
    spaced = json.dumps([tool.name, tool.description, tool.parameters], ensure_ascii=False)
    normalized = unicodedata.normalize("NFKC", spaced)
    return PER_TOOL + max(len(spaced.encode()), len(normalized.encode()))


def compute_preamble_bound(instructions: str, tools: Iterable[ToolSpec]) -> int:
    return PER_MESSAGE + compute_text_bound(instructions) + sum(map(compute_tool_bound, tools))


def compute_message_bound(message: Message) -> int:
    """Bound a message, apart from its media and echoed reasoning."""
    bound = PER_MESSAGE + compute_text_bound(message.text)
    for call in message.calls:
        arguments = call.arguments
        spaces = arguments.count(",") + arguments.count(":")
        # The name counts twice: the result's message repeats it.
        bound += (
            PER_CALL + compute_text_bound(arguments) + spaces + 2 * len(call.name) + len(call.id)
        )
    return bound
