"""Encode each message of a growing conversation once."""

from collections.abc import Callable, Sequence
from functools import reduce

from delta_agents.models.messages import Message, Transcript


class IncrementalFold[T]:
    """Folds a conversation into a value, resuming from the previous request."""

    def __init__(self, start: Callable[[], T], add: Callable[[T, Message], T]) -> None:
        self._start = start
        self._add = add

    def fold_messages(self, messages: Sequence[Message]) -> T:
        if not isinstance(messages, Transcript):
            return reduce(self._add, messages, self._start())
        # Removed during the update, so that a failure leaves no partial state.
        done, value = messages.folds.pop(self, (0, None))
        folded: T = value
        if not 0 < done <= len(messages):
            done, folded = 0, self._start()
        for message in messages[done:]:
            folded = self._add(folded, message)
        messages.folds[self] = (len(messages), folded)
        return folded
