"""The messages that a hook gets. They are copies, since the originals are the conversation."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, overload

from delta_agents.models.messages import Message


def copy_message(message: Message) -> Message:
    calls, call = (
        [replace(other_call) for other_call in message.calls],
        message.call and replace(message.call),
    )
    return replace(message, calls=calls, call=call, media=tuple(message.media))


class MessageCopies(Sequence[Message]):
    """Copies each message on first access, so that unread messages are not copied."""

    __slots__ = ("_copies", "_originals")

    def __init__(self, originals: Sequence[Message]) -> None:
        self._originals = originals
        self._copies: dict[int, Message] = {}

    def __len__(self) -> int:
        return len(self._originals)

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> list[Message]: ...
    def __getitem__(self, index: int | slice) -> Any:
        selected = range(len(self))[index]
        if isinstance(selected, range):
            return [self[selected_notice] for selected_notice in selected]
        if selected not in self._copies:
            self._copies[selected] = copy_message(self._originals[selected])
        return self._copies[selected]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, MessageCopies) and other._originals is self._originals:
            return all(self[index] == other[index] for index in {*self._copies, *other._copies})
        return isinstance(other, Sequence) and list(self) == list(other)

    def __add__(self, other: Iterable[Message]) -> list[Message]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Message]) -> list[Message]:
        return [*other, *self]

    def __repr__(self) -> str:
        return repr(list(self))
