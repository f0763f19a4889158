"""Which messages and results of a conversation are omitted from requests."""

from collections.abc import Sequence
from typing import Any, NamedTuple

type Position = tuple[int, int]
"""A turn's ordinal, and the index of a message in that turn."""

START: Position = (-(2**62), 0)


class Compaction(NamedTuple):
    """The part of a conversation that is omitted from its requests."""

    results_before: Position = START
    """Results before this are references, as are the long goals of the turns before its own."""
    kept_from: Position = START
    """Messages before this position are removed, except for the goal of its own turn."""
    summary: str = ""
    removed_tokens: int | None = 0
    """The estimated total of removed tokens. None if the messages must not be restored."""
    removed_turns: bool = False
    token_ratio: float = 1
    """The last known ratio of reported tokens to estimated tokens."""

    def to_stored(self) -> list[Any]:
        return list(self)

    @staticmethod
    def from_stored(data: Sequence[Any] | None) -> Compaction:
        return Compaction(tuple(data[0]), tuple(data[1]), *data[2:]) if data else NO_COMPACTION


NO_COMPACTION = Compaction()


class ViewLayout(NamedTuple):
    """The inputs, besides the task's journal, that determine the messages of a request."""

    compaction: Compaction = NO_COMPACTION
    revision: str | None = None
    has_removed_turns: bool = False
    first_ordinal: int = 0
    turn_count: int = 0
    """The number of earlier turns."""
    hidden_media: Sequence[str] = ()
    """The names of the attachments that the model could not read."""

    def to_stored(self) -> list[Any]:
        return [None if self.compaction == NO_COMPACTION else list(self.compaction), *self[1:]]

    @staticmethod
    def from_stored(data: Sequence[Any]) -> ViewLayout:
        compaction, revision, has_removed_turns, first_ordinal, turn_count, hidden_media = data
        return ViewLayout(
            Compaction.from_stored(compaction),
            revision,
            has_removed_turns,
            first_ordinal,
            turn_count,
            tuple(hidden_media),
        )


PLAIN_LAYOUT = ViewLayout()
