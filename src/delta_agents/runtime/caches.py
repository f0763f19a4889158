"""A cache for mutable values that transactions build."""

import threading
from collections import OrderedDict
from collections.abc import Hashable


class CheckoutCache[V]:
    """A transaction checks a value out, and returns it to the cache after its commit.

    A transaction that rolls back therefore cannot leave a value that is inconsistent with the
    store. The least recently used values are evicted above `max_bytes`.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._values: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()
        self._size_bytes = 0
        self._lock = threading.Lock()  # Transactions may run on other threads.

    def take_value(self, key: Hashable) -> V | None:
        with self._lock:
            value, size_bytes = self._values.pop(key, (None, 0))
            self._size_bytes -= size_bytes
            return value

    def clear_values(self) -> None:
        with self._lock:
            self._values.clear()
            self._size_bytes = 0

    def put_value(self, key: Hashable, value: V, size_bytes: int) -> None:
        with self._lock:
            self._size_bytes += size_bytes - self._values.pop(key, (None, 0))[1]
            self._values[key] = (value, size_bytes)
            while self._size_bytes > self._max_bytes and len(self._values) > 1:
                self._size_bytes -= self._values.popitem(last=False)[1][1]
