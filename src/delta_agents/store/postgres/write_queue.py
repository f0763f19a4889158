"""The writes that wait for a batch, in order within each key."""

from collections import deque
from collections.abc import Iterable
from itertools import cycle

_BATCH_SIZE = 64
"""Each key takes a slot in the server's lock table, which by default has 64 per connection."""


class WriteQueue[Write]:
    """A key is in one batch at a time, so its writes commit and are reported in order."""

    def __init__(self) -> None:
        self._writes_by_key: dict[str, deque[Write]] = {}
        self._urgent_keys: deque[str] = deque()
        self._routine_keys: deque[str] = deque()
        """A key that has writes is in exactly one of these two, unless it is in a batch."""
        self._prefers_urgent = cycle((True, True, False))  # No routine key may starve.
        self.write_count = 0

    def add_write(self, key: str, write: Write, urgent: bool) -> None:
        if key not in self._writes_by_key:
            self._writes_by_key[key] = deque()
            (self._urgent_keys if urgent else self._routine_keys).append(key)
        self._writes_by_key[key].append(write)
        self.write_count += 1

    def count_ready_keys(self) -> int:
        return len(self._urgent_keys) + len(self._routine_keys)

    def take_batch(self) -> list[Write]:
        """Remove the next writes. Their keys are withheld until `release_keys`."""
        urgent, routine = self._urgent_keys, self._routine_keys
        batch: list[Write] = []
        while (urgent or routine) and len(batch) < _BATCH_SIZE:
            prefers_urgent = next(self._prefers_urgent)
            keys = urgent if urgent and (prefers_urgent or not routine) else routine
            writes = self._writes_by_key[keys.popleft()]
            while writes and len(batch) < _BATCH_SIZE:
                batch.append(writes.popleft())
        self.write_count -= len(batch)
        return batch

    def release_keys(self, keys: Iterable[str]) -> None:
        for key in keys:
            if self._writes_by_key[key]:
                self._urgent_keys.append(key)  # Its next write has already waited for a batch.
            else:
                del self._writes_by_key[key]
