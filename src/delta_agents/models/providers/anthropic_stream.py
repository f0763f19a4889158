"""Assembly of a Messages stream, from Anthropic or from a host that translates to its format."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from delta_agents.models.client.errors import build_stream_error
from delta_agents.models.client.http import StreamAssembler
from delta_agents.models.client.reasoning import Json
from delta_agents.text import replace_surrogates

_BLOCK_TYPES_BY_FIELD = {
    "text": "text",
    "thinking": "thinking",
    "signature": "thinking",
    "partial_json": "tool_use",
}


@dataclass(slots=True)
class _StreamedBlock:
    start: Json
    fragments: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def join_fragments(self) -> Json:
        return self.start | {
            key: replace_surrogates((self.start.get(key) or "") + "".join(fragments))
            for key, fragments in self.fragments.items()
        }


class MessagesAssembler(StreamAssembler):
    def __init__(self, on_text: Callable[[str], None] | None) -> None:
        super().__init__(on_text)
        self._blocks: list[_StreamedBlock] = []
        # Keyed by type too: some hosts give every block one index, or open none before a delta.
        self._open_blocks: dict[tuple[int | None, str], _StreamedBlock] = {}
        self._usage: Json = {}
        self._stop_reason: str | None = None
        self._has_ended = False

    def add_event(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                for key, value in event["delta"].items():
                    if value and key in _BLOCK_TYPES_BY_FIELD:
                        self._add_fragment(event.get("index"), key, value)
            case "content_block_start":
                self._start_block(event.get("index"), event["content_block"])
            case "message_start":
                # The output count here is a placeholder, which must not stand in for a missing one.
                self._usage = (event["message"].get("usage") or {}) | {"output_tokens": None}
            case "message_delta":
                delta = event.get("delta") or {}
                self._stop_reason = delta.get("stop_reason") or self._stop_reason
                self._usage |= {key: n for key, n in (event.get("usage") or {}).items() if n}
            case "message_stop":
                self._has_ended = True

    def _start_block(self, index: int | None, start: Json) -> _StreamedBlock:
        key = (index, start["type"])
        block = self._open_blocks.get(key)
        # Some hosts repeat the start of a call before each of its fragments.
        if block is None or not start.get("id") or start != block.start:
            block = self._open_blocks[key] = _StreamedBlock(start)
            self._blocks.append(block)
            self.emit_text(start.get("text") or "")
        return block

    def _add_fragment(self, index: int | None, key: str, fragment: str) -> None:
        block_type = _BLOCK_TYPES_BY_FIELD[key]
        block = self._open_blocks.get((index, block_type))
        block = block or self._start_block(index, {"type": block_type})
        block.fragments[key].append(fragment)
        if key == "text":
            self.emit_text(fragment)
        elif key == "partial_json":
            self.emit_arguments(block.start.get("name"), fragment)

    def build_body(self) -> Json:
        # Without a stop reason, only the output count shows whether the cap ended the reply.
        if not (self._stop_reason or (self._has_ended and self._usage.get("output_tokens"))):
            raise build_stream_error()
        content = [block.join_fragments() for block in self._blocks]
        return {"content": content, "stop_reason": self._stop_reason, "usage": self._usage}
