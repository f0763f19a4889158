"""Incremental decoding of a response body: server-sent events, or one JSON document."""

import codecs
import json
from collections.abc import Iterator
from typing import Any

from delta_agents.json_numbers import parse_number

DONE = object()
"""The event `[DONE]`, with which a host ends a complete stream."""


# `strict=False` accepts raw control characters. Some hosts send a call's arguments as an object,
# whose numbers must not be rounded.
_JSON_DECODER = json.JSONDecoder(strict=False, parse_float=parse_number)


def parse_json(content: bytes | str) -> Any:
    if isinstance(content, bytes):
        content = content.removeprefix(codecs.BOM_UTF8).decode(errors="surrogatepass")
    return _JSON_DECODER.decode(content)


class BodyDecoder:
    """The first byte decides the format, since hosts ignore `stream` and mislabel the type."""

    def __init__(self) -> None:
        self.is_stream = False
        self._is_document = False
        self._buffer = bytearray()
        self._data: list[bytes] = []
        self._is_error = False
        self._ended_in_cr = False

    def feed_chunk(self, chunk: bytes) -> Iterator[Any]:
        """The events that `chunk` completes."""
        if self._ended_in_cr:
            chunk = chunk.removeprefix(b"\n")
        self._buffer += chunk
        if not (self.is_stream or self._is_document):
            if codecs.BOM_UTF8.startswith(self._buffer):
                return
            self._buffer = self._buffer.removeprefix(codecs.BOM_UTF8).lstrip()
            self._is_document = self._buffer.startswith((b"{", b"["))
            self.is_stream = bool(self._buffer) and not self._is_document
        self._ended_in_cr = self.is_stream and chunk.endswith(b"\r")
        if self.is_stream and (b"\n" in chunk or b"\r" in chunk):
            end = max(self._buffer.rfind(b"\n"), self._buffer.rfind(b"\r")) + 1
            lines = bytes(self._buffer[:end]).splitlines()
            del self._buffer[:end]
            for line in lines:
                if line.startswith(b"data:"):
                    self._data.append(line[5:])
                elif line:
                    self._read_field(line)
                else:
                    yield from self._end_event()

    def flush_events(self) -> Iterator[Any]:
        """The last event of a stream that ends without a blank line."""
        yield from self.feed_chunk(b"\n\n\n")

    def parse_document(self) -> Any:
        return parse_json(bytes(self._buffer))

    def _read_field(self, line: bytes) -> None:
        name, _, value = line.partition(b":")
        if name == b"error":
            self._data.append(value)
            self._is_error = True
        elif name == b"event":
            self._is_error = value.strip() == b"error"

    def _end_event(self) -> list[Any]:
        lines, is_error = self._data, self._is_error
        self._data, self._is_error = [], False
        if is_error and lines:
            return [_parse_error(b"\n".join(lines))]
        try:
            return _parse_payload(b"\n".join(lines))
        except ValueError:  # Some hosts omit the blank line between events.
            return [event for line in lines for event in _parse_payload(line)]


def _parse_payload(payload: bytes) -> list[Any]:
    payload = payload.strip()
    return [DONE if payload == b"[DONE]" else parse_json(payload)] if payload else []


def _parse_error(payload: bytes) -> Any:
    try:
        error = parse_json(payload)
    except ValueError:
        error = payload.decode(errors="replace").strip()
    return error if isinstance(error, dict) and "error" in error else {"error": error}
