"""Assembly of a Chat Completions stream, however its host splits it into chunks."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from delta_agents.models.client.errors import build_reported_error, build_stream_error
from delta_agents.models.client.events import parse_json
from delta_agents.models.client.http import StreamAssembler
from delta_agents.models.client.reasoning import Json
from delta_agents.text import count_bytes, dump_json, replace_surrogates

POSSIBLY_TRUNCATED = "possibly_truncated"
"""The finish reason given to a stream that reported neither a finish reason nor usage."""

_STREAMED_TEXTS = ("content", "refusal", "reasoning", "reasoning_content")


@dataclass(slots=True)
class _StreamedCall:
    id: str = ""
    name: str = ""
    fragments: list[str] = field(default_factory=list)
    extra_content: Any = None

    def join_arguments(self) -> str:
        text = "".join(self.fragments)
        # Some hosts send all the arguments so far in each chunk.
        is_cumulative = len(self.fragments) > 1 and all(
            current.startswith(previous) for previous, current in pairwise(self.fragments)
        )
        return self.fragments[-1] if is_cumulative and not _is_json(text) else text

    def is_continued_by(self, call_id: str, name: str, has_index: bool) -> bool:
        """Some hosts give every call the same index or none, so the index alone is not enough."""
        if not (name and self.name):
            return True
        if call_id and self.id and call_id != self.id:
            return False
        if not self.fragments:
            return has_index or bool(call_id)
        if name != self.name:
            return False
        may_be_complete = self.fragments[-1].rstrip().endswith("}")
        return has_index or not (may_be_complete and _is_json(self.join_arguments()))


class ChatAssembler(StreamAssembler):
    def __init__(self, on_text: Callable[[str], None] | None) -> None:
        super().__init__(on_text)
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        self._message: Json = {}
        self._calls: list[_StreamedCall] = []
        self._calls_by_index: dict[int | None, _StreamedCall] = {}
        self._finish: str | None = None
        self._usage: Json | None = None

    def add_event(self, event: Json) -> None:
        usage = event.get("usage")
        self._usage = usage or (event.get("x_groq") or {}).get("usage") or self._usage
        for choice in event.get("choices") or ():
            if choice.get("error"):
                raise build_reported_error(choice)
            self._usage = usage or choice.get("usage") or self._usage
            self._finish = choice.get("finish_reason") or self._finish
            delta = choice.get("delta")
            if not (delta or self._texts or self._calls):
                delta = choice.get("message")
            for key, value in (delta or {}).items():
                if value:
                    self._add_delta(key, value)

    def mark_done(self, cap: int) -> None:
        if self._finish is not None:
            return
        # Usage shows whether the cap ended the reply. So does its size, as a token is a byte or
        # more. A call with no arguments may have lost them.
        arguments = [call.join_arguments() for call in self._calls]
        texts = [*arguments, *map("".join, self._texts.values())]
        is_complete = self._usage or (all(arguments) and sum(map(count_bytes, texts)) < cap)
        self._finish = "stop" if is_complete else POSSIBLY_TRUNCATED

    def _add_delta(self, key: str, value: Any) -> None:
        if key in _STREAMED_TEXTS:
            text = get_text(value)
            self._texts[key].append(text)
            if key == "content":
                self.emit_text(text)
        elif key == "tool_calls":
            for chunk in value:
                self._add_call(chunk)
        elif key == "function_call":
            self._add_call({"index": 0, "function": value})
        elif key == "reasoning_details":
            for chunk in value:
                _add_detail(self._message.setdefault(key, []), chunk)
        else:
            self._message[key] = value

    def _add_call(self, chunk: Json) -> None:
        index, function = chunk.get("index"), chunk.get("function") or {}
        call_id, name = str(chunk.get("id") or ""), function.get("name") or ""
        arguments = get_arguments(function)
        call = self._calls_by_index.get(index)
        if call_id and not name:
            call = self._find_call(call_id, call)
        elif call is None and not name and self._calls and arguments:
            call = self._calls[-1]  # Some hosts increment the index on every chunk.
        if call is None or not call.is_continued_by(call_id, name, index is not None):
            if not (name or arguments or call_id):
                return
            call = _StreamedCall()
            self._calls.append(call)
        self._calls_by_index[index] = call
        call.id = call.id or call_id
        call.name = name if name.startswith(call.name) else call.name + name
        call.extra_content = chunk.get("extra_content") or call.extra_content
        if arguments:
            call.fragments.append(arguments)
            self.emit_arguments(call.name, arguments)

    def _find_call(self, call_id: str, indexed: _StreamedCall | None) -> _StreamedCall | None:
        if indexed and indexed.id == call_id:
            return indexed
        return next((call for call in reversed(self._calls) if call.id == call_id), indexed)

    def build_body(self) -> Json:
        if self._finish is None:
            raise build_stream_error()
        calls = [
            {
                "id": call.id,
                "function": {"name": call.name, "arguments": call.join_arguments()},
                "extra_content": call.extra_content,
            }
            for call in self._calls
        ]
        texts = {
            key: replace_surrogates("".join(fragments)) for key, fragments in self._texts.items()
        }
        message = self._message | texts | {"tool_calls": calls}
        choice = {"message": message, "finish_reason": self._finish}
        return {"choices": [choice], "usage": self._usage}


def get_text(content: Any) -> str:
    """The text of a message's `content`, which is a string, a part, or a list of either."""
    if isinstance(content, str):
        return content
    if isinstance(content, dict):
        return str(content["text"]) if content.get("type", "text") == "text" else ""
    return "".join(map(get_text, content))


def get_arguments(function: Json) -> str:
    arguments = function.get("arguments")
    if arguments is None:
        return ""
    return arguments if isinstance(arguments, str) else dump_json(arguments)


def _is_json(text: str) -> bool:
    try:
        parse_json(text)
    except ValueError:
        return False
    return True


def _add_detail(details: list[Json], chunk: Json) -> None:
    """A block of readable reasoning arrives in chunks, and its signature covers the whole."""
    key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(chunk.get("type", ""))
    last = details[-1] if details else {}
    if key and all(last.get(name) == chunk.get(name) for name in ("type", "index")):
        text = (last.get(key) or "") + (chunk.get(key) or "")
        last.update({name: value for name, value in chunk.items() if value} | {key: text})
    else:
        details.append(chunk)
