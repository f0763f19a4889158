"""Validated items in a temporary database, so that a batch of any size needs constant memory."""

import hashlib
import sqlite3
from collections.abc import Iterator

from delta_agents.store.tasks.batch_rows import WITHHELD_PREFIX, NewItem

_SLICE_BYTES = 4_000_000
_INSERT = (
    "INSERT INTO items SELECT ?1, ?2, ?3, ?4, ?5, coalesce(max(occurrence), 0) + 1"
    " FROM items WHERE digest = ?2"
)


def format_withheld_fingerprint(item: NewItem) -> str:
    """For the placeholder of an item that a guardrail withheld, so that it can be added later."""
    return WITHHELD_PREFIX + item.fingerprint


class ItemSpool:
    def __init__(self) -> None:
        self.item_count = 0
        self._hash = hashlib.sha256()
        # SQLite unlinks an unnamed database at once, so not even a crash leaves its file.
        self._connection = sqlite3.connect("", check_same_thread=False)
        self._connection.execute("CREATE TABLE items (key, digest, label, spec, files, occurrence)")
        self._connection.execute("CREATE INDEX by_digest ON items (digest, occurrence)")

    def add_item(self, item: NewItem) -> None:
        self._connection.execute(_INSERT, item)
        self._hash.update(item.fingerprint.encode())
        self.item_count += 1

    def get_digest(self) -> str:
        """A digest of all items in order."""
        return self._hash.hexdigest()

    def iter_slices(self, size: int) -> Iterator[list[NewItem]]:
        """The items in order. Equal items get distinct fingerprints, by their occurrence."""
        items: list[NewItem] = []
        size_bytes = 0
        for row in self._connection.execute(
            "SELECT key, digest || '.' || occurrence, label, spec, files FROM items ORDER BY rowid"
        ):
            items.append(item := NewItem(*row))
            size_bytes += len(item.task_spec) + len(item.files or "")
            if len(items) == size or size_bytes > _SLICE_BYTES:
                yield items
                items, size_bytes = [], 0
        if items:
            yield items

    def close(self) -> None:
        self._connection.close()
