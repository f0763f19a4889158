"""The append-only journal. Recovery, inspection and events all read it."""

from collections.abc import Mapping
from itertools import batched, groupby
from typing import Any, Protocol

from delta_agents.store.driver import Row, Tx, format_placeholders
from delta_agents.store.tasks.task import Task
from delta_agents.text import load_json

type EntryRow = tuple[str, dict[str, Any]]
INSERT = "INSERT INTO journal (task, seq, at, kind, data) VALUES (?, ?, ?, ?, ?)"

_EVENTS = (
    "SELECT j.id, t.id, j.seq, t.root_id, t.agent, t.key, j.kind, j.at, j.data,"
    " CASE WHEN t.conversation IS NOT NULL THEN t.facts END"
    " FROM journal j JOIN tasks t ON t.n = j.task"
)


class StorableEntry(Protocol):
    """The store's interface to a journal entry. `runtime.journal.entries` has the classes."""

    @property
    def kind(self) -> str: ...

    def to_stored(self) -> dict[str, Any]: ...


def read_entries(tx: Tx, task: Task, after_seq: int = 0) -> list[tuple[str, dict[str, Any], int]]:
    """Return the kind, data and time of each journal entry."""
    sql = "SELECT kind, data, at FROM journal WHERE task = ? AND seq > ? ORDER BY seq"
    return [
        (kind, load_json(data), at) for kind, data, at in tx.fetch_all(sql, (task.n, after_seq))
    ]


def read_journals(tx: Tx, task_numbers: list[int]) -> dict[int, list[EntryRow]]:
    """The whole journals of several tasks, by the `n` of each."""
    sql = (
        f"SELECT task, kind, data FROM journal WHERE task IN ({format_placeholders(task_numbers)})"
    )
    journals: dict[int, list[EntryRow]] = {n: [] for n in task_numbers}
    for n, kind, data in tx.fetch_all(f"{sql} ORDER BY task, seq", task_numbers):
        journals[n].append((kind, load_json(data)))
    return journals


def read_entries_after(tx: Tx, read_seqs: Mapping[int, int]) -> list[Row]:
    """The id, task, kind and data of each task's entries after its `read_seqs[n]`, by id."""
    rows: list[Row] = []
    for seq, numbers in groupby(sorted(read_seqs, key=read_seqs.__getitem__), read_seqs.get):
        for batch in batched(numbers, 500, strict=False):
            where = f"task IN ({format_placeholders(batch)}) AND seq > ?"
            sql = f"SELECT id, task, kind, data FROM journal WHERE {where}"
            rows += tx.fetch_all(sql, (*batch, seq))
    return sorted(rows)


def read_entry(tx: Tx, task: Task, seq: int) -> dict[str, Any]:
    rows = tx.fetch_all("SELECT data FROM journal WHERE task = ? AND seq = ?", (task.n, seq))
    data: dict[str, Any] = load_json(rows[0][0])
    return data


def read_rows_between(tx: Tx, after: int, until: int, limit: int) -> list[Row]:
    sql = f"{_EVENTS} WHERE j.id > ? AND j.id <= ? ORDER BY j.id LIMIT ?"
    return tx.fetch_all(sql, (after, until, limit))


def read_ids_within(tx: Tx, root_id: str | None, key: str | None, after: int) -> list[int]:
    """The entries of one tree, or else of one key, in order. Only indexes are read."""
    owners, parameters = "SELECT n FROM tasks WHERE key = ?", [key]
    if root_id is not None:
        owners, parameters = (
            (
                "SELECT n FROM tasks WHERE id = ? UNION ALL"
                " SELECT n FROM tasks WHERE root_id = ? AND parent_id IS NOT NULL"
            ),
            [root_id, root_id],
        )
    # The `+ 0` prevents the query planner from scanning the whole journal in id order.
    sql = f"SELECT id FROM journal WHERE task IN ({owners}) AND id + 0 > ?"
    return sorted(row[0] for row in tx.fetch_all(sql, (*parameters, after)))


def read_rows_by_id(tx: Tx, ids: list[int]) -> list[Row]:
    return tx.fetch_all(f"{_EVENTS} WHERE j.id IN ({format_placeholders(ids)}) ORDER BY j.id", ids)
