"""Batches and their items. Every write follows `lock_batch`, and ends with `save_batch`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Literal, NamedTuple

from delta_agents.errors import NotFoundError
from delta_agents.store.driver import Row, Tx, format_placeholders

ERASED_TASK_ID = "erased"
"""Replaces the id of an erased task. NULL would mean that the item never started."""
WITHHELD_PREFIX = "withheld "
"""Starts the fingerprint of the placeholder of an item that a guardrail refused."""
ITEM_STATES = ("queued", "running", "completed", "failed", "aborted")
"""Each is also the name of the column of `batches` that counts it."""
_LOOKAHEAD_ITEMS = 1000
"""The maximum number of queued items that are searched for an idle key."""


@dataclass(slots=True)
class BatchRow:
    n: int
    id: str
    name: str
    key: str
    account: str
    agent: str
    created_by: str | None
    created_at: int
    concurrency: int
    state: Literal["running", "paused", "blocked", "aborted"] = "running"
    code: str | None = None
    is_loading: int = 1
    next_index: int = 0
    last_end_order: int = 0
    completed_spent: str = "{}"
    queued: int = 0
    running: int = 0
    completed: int = 0
    failed: int = 0
    aborted: int = 0

    def add_count(self, state: str, count: int) -> None:
        setattr(self, state, getattr(self, state) + count)


class ItemRow(NamedTuple):
    item_index: int
    key: str
    label: str | None
    state: str
    task_id: str | None
    end_order: int | None
    task_spec: str | None
    """With a `task_id`, the item is queued for a retry and this is its new budget, if any."""


class NewItem(NamedTuple):
    key: str
    fingerprint: str
    label: str | None
    task_spec: str
    files: str | None


_COLUMNS = [field_info.name for field_info in fields(BatchRow)]
_MUTABLE_COLUMNS = _COLUMNS[_COLUMNS.index("concurrency") :]
_SELECT = f"SELECT {', '.join(_COLUMNS)} FROM batches"
_UPDATE = f"UPDATE batches SET {', '.join(f'{name} = ?' for name in _MUTABLE_COLUMNS)} WHERE n = ?"
_SELECT_ITEMS = f"SELECT {', '.join(ItemRow._fields)} FROM batch_items WHERE account = ?"
_WHERE_ITEM = "WHERE account = ? AND item_index = ?"


def find_batch(tx: Tx, batch_id: str) -> BatchRow | None:
    row = tx.fetch_one(f"{_SELECT} WHERE id = ?", (batch_id,))
    return BatchRow(*row) if row else None


def get_batch(tx: Tx, batch_id: str) -> BatchRow:
    return require_batch(find_batch(tx, batch_id), batch_id)


def require_batch(batch: BatchRow | None, batch_id: str) -> BatchRow:
    if batch is None:
        raise NotFoundError(f"no batch has the id {batch_id!r}")
    return batch


def lock_batch(tx: Tx, batch_id: str) -> BatchRow | None:
    tx.acquire_lock(batch_id)
    return find_batch(tx, batch_id)


def insert_batch(tx: Tx, batch: BatchRow) -> None:
    columns = _COLUMNS[1:]
    tx.execute(
        f"INSERT INTO batches ({', '.join(columns)}) VALUES ({format_placeholders(columns)})",
        attrgetter(*columns)(batch),
    )


def save_batch(tx: Tx, batch: BatchRow) -> None:
    tx.execute(_UPDATE, attrgetter(*_MUTABLE_COLUMNS, "n")(batch))


def list_batches(
    tx: Tx, key: str | None, account: str | None, before: int, limit: int
) -> list[BatchRow]:
    rows = tx.fetch_all(
        f"{_SELECT} WHERE n < ? AND key = coalesce(?, key) AND account = coalesce(?, account)"
        " ORDER BY n DESC LIMIT ?",
        (before, key, account, limit),
    )
    return [BatchRow(*row) for row in rows]


def list_unfinished(tx: Tx) -> list[BatchRow]:
    rows = tx.fetch_all(f"{_SELECT} WHERE queued + running > 0 ORDER BY n")
    return [BatchRow(*row) for row in rows]


def find_indexes(tx: Tx, batch_id: str, fingerprints: Sequence[str]) -> dict[str, int]:
    """The item index for each of `fingerprints` that the batch has."""
    rows = tx.fetch_all(
        "SELECT fingerprint, item_index FROM batch_items"
        f" WHERE account = ? AND fingerprint IN ({format_placeholders(fingerprints)})",
        (batch_id, *fingerprints),
    )
    return {row[0]: row[1] for row in rows}


def list_occurrences(tx: Tx, fingerprints: Sequence[str]) -> list[Row]:
    """The fingerprint and batch id of each stored item that has one of `fingerprints`.

    An item that an abort of its batch kept from starting is omitted, since it had no effect.
    """
    return tx.fetch_all(
        "SELECT fingerprint, account FROM batch_items"
        f" WHERE fingerprint IN ({format_placeholders(fingerprints)})"
        " AND NOT (state = 'aborted' AND task_id IS NULL AND key <> '')",
        fingerprints,
    )


def append_items(tx: Tx, batch: BatchRow, items: Sequence[NewItem]) -> None:
    """An item with no key gets its own, since an agent runs one task at a time per key."""
    tx.execute_many(
        "INSERT INTO batch_items (account, item_index, state, key, fingerprint, label, task_spec,"
        " files) VALUES (?, ?, 'queued', ?, ?, ?, ?, ?)",
        [
            (batch.id, index, item.key or f"{batch.id}:{index}", *item[1:])
            for index, item in enumerate(items, batch.next_index)
        ],
    )
    batch.next_index += len(items)
    batch.queued += len(items)


def find_item(tx: Tx, batch_id: str, index: int) -> ItemRow | None:
    row = tx.fetch_one(f"{_SELECT_ITEMS} AND item_index = ?", (batch_id, index))
    return ItemRow(*row) if row else None


def read_files(tx: Tx, batch_id: str, index: int) -> str:
    files: str = tx.fetch_all(f"SELECT files FROM batch_items {_WHERE_ITEM}", (batch_id, index))[0][
        0
    ]
    return files


def set_item_state(tx: Tx, batch: BatchRow, item: ItemRow, state: str, task_id: str | None) -> None:
    """Move `item` to `state`, which is not `queued`, and delete its stored goal."""
    end_order = None
    if state != "running":
        end_order = batch.last_end_order = batch.last_end_order + 1
    tx.execute(
        "UPDATE batch_items SET state = ?, task_id = ?, end_order = ?, task_spec = NULL,"
        f" files = NULL {_WHERE_ITEM}",
        (state, task_id, end_order, batch.id, item.item_index),
    )
    batch.add_count(item.state, -1)
    batch.add_count(state, 1)


def requeue_items(tx: Tx, batch: BatchRow, items: Sequence[ItemRow], budget: str | None) -> None:
    tx.execute_many(
        f"UPDATE batch_items SET state = 'queued', end_order = NULL, task_spec = ? {_WHERE_ITEM}",
        [(budget, batch.id, item.item_index) for item in items],
    )
    batch.failed -= len(items)
    batch.queued += len(items)


def list_items(
    tx: Tx, batch_id: str, after: int, limit: int, state: str | None = None
) -> list[ItemRow]:
    """Items in order of index, after the index `after`."""
    condition, values = (" AND state = ?", (state,)) if state else ("", ())
    sql = f"{_SELECT_ITEMS}{condition} AND item_index > ? ORDER BY item_index LIMIT ?"
    return [ItemRow(*row) for row in tx.fetch_all(sql, (batch_id, *values, after, limit))]


def list_ended_items(tx: Tx, batch_id: str, after: int, limit: int) -> list[ItemRow]:
    """Items in the order in which they ended, after the `end_order` `after`."""
    sql = f"{_SELECT_ITEMS} AND end_order > ? ORDER BY end_order LIMIT ?"
    return [ItemRow(*row) for row in tx.fetch_all(sql, (batch_id, after, limit))]


def list_startable(tx: Tx, batch: BatchRow, limit: int) -> list[tuple[str, int]]:
    """The key and index of the first queued item of up to `limit` idle keys."""
    index_by_key: dict[str, int] = {}
    for window in (limit, limit + _LOOKAHEAD_ITEMS):
        for key, index in tx.fetch_all(
            "SELECT key, item_index FROM (SELECT key, item_index FROM batch_items"
            " WHERE account = ? AND state = 'queued' ORDER BY item_index LIMIT ?) AS i"
            " WHERE NOT EXISTS (SELECT 1 FROM tasks t WHERE t.key = i.key AND t.agent >= ''"
            " AND t.slot = '' AND t.ended_at IS NULL) ORDER BY item_index",
            (batch.id, window),
        ):
            index_by_key.setdefault(key, index)
        if len(index_by_key) >= min(limit, batch.queued):
            break
    return list(index_by_key.items())[:limit]


def list_running_tasks(tx: Tx, batch_id: str) -> list[Row]:
    """The id, key, status and facts of the task of each running item."""
    return tx.fetch_all(
        "SELECT t.id, t.key, t.status, t.facts FROM batch_items i JOIN tasks t ON t.id = i.task_id"
        " WHERE i.account = ? AND i.state = 'running'",
        (batch_id,),
    )
