"""A position in a stream: the last event, and how much of each unfinished reply was delivered."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from zlib import crc32

from delta_agents.errors import InvalidArgumentError
from delta_agents.text import truncate_text

_CURSOR = re.compile(r"[0-9]{1,18}(-[0-9]{1,18}(\.[0-9]{1,10}){3})*")


@dataclass(slots=True)
class ReplyPosition:
    text_length: int = 0
    text_checksum: int = 0
    answer_length: int = 0

    def advance_text(self, text: str) -> None:
        self.text_length += len(text)
        self.text_checksum = _compute_checksum(text, self.text_checksum)

    def get_undelivered_text(self, text: str) -> str:
        """Return nothing if `text` does not start with what was delivered, as after a hook."""
        is_extension = _compute_checksum(text[: self.text_length], 0) == self.text_checksum
        return text[self.text_length :] if is_extension else ""


def format_cursor(event_id: int, positions: Mapping[int, ReplyPosition]) -> str:
    """`positions` is keyed by the id of each request's `model_call` event."""
    cursor = str(event_id)
    for request_id, position in positions.items():
        if position.text_length or position.answer_length:
            cursor += f"-{request_id}.{position.text_length}.{position.text_checksum}"
            cursor += f".{position.answer_length}"
    return cursor


def parse_cursor(cursor: str | int | None) -> tuple[int, dict[int, ReplyPosition]]:
    """The inverse of `format_cursor`. None is the start, and an event's id is a cursor too."""
    text = "0" if cursor is None else str(cursor)
    if not _CURSOR.fullmatch(text):
        raise InvalidArgumentError(
            f"{truncate_text(text, 80)!r} is not a stream cursor; pass the `cursor` of the last "
            "item that you received"
        )
    event_id, *replies = text.split("-")
    fields = (map(int, reply.split(".")) for reply in replies)
    return int(event_id), {request_id: ReplyPosition(*rest) for request_id, *rest in fields}


def _compute_checksum(text: str, initial: int) -> int:
    return crc32(text.encode(errors="surrogatepass"), initial)
