"""The words of tasks, and the journal position up to which they are complete."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from delta_agents.store.driver import Tx, format_placeholders
from delta_agents.store.tasks import task_rows
from delta_agents.store.tasks.task import Task

IS_STALE = (
    "NOT EXISTS (SELECT 1 FROM task_texts x WHERE x.task = tasks.n AND x.version = tasks.version)"
)
"""A condition on `tasks`: the task has changed since its words were saved."""
_CURSOR = "task_texts"
_ROW = "(CAST(? AS BIGINT), CAST(? AS BIGINT), ?, ?)"


class TextRow(NamedTuple):
    task: int
    version: int
    account: str
    words: str


def lock_texts(tx: Tx) -> None:
    """Call before deleting a task, so that words which were read earlier are not saved after."""
    tx.acquire_lock("task_texts")


def save_rows(tx: Tx, rows: Sequence[TextRow]) -> None:
    """Skip each row whose task was deleted, or has a newer row."""
    if rows:
        lock_texts(tx)
        # One statement, since FTS5 writes an index segment for each.
        tx.execute(
            "INSERT INTO task_texts (task, version, account, words)"
            f" SELECT * FROM (VALUES {', '.join([_ROW] * len(rows))}) AS v"
            " WHERE EXISTS (SELECT 1 FROM tasks WHERE n = v.column1)"
            " ON CONFLICT (task) DO UPDATE SET version = excluded.version, words = excluded.words"
            " WHERE excluded.version > task_texts.version",
            list(chain.from_iterable(rows)),
        )


def list_stale_tasks(tx: Tx, task_numbers: Sequence[int]) -> list[Task]:
    where = f"n IN ({format_placeholders(task_numbers)}) AND {IS_STALE}"
    rows = tx.fetch_all(f"{task_rows.SELECT} WHERE {where} ORDER BY n", task_numbers)
    return list(map(task_rows.from_row, rows))


def read_position(tx: Tx) -> int:
    """The journal id up to which every entry is reflected in `task_texts`."""
    row = tx.fetch_one("SELECT position FROM cursors WHERE name = ?", (_CURSOR,))
    return row[0] if row else 0


def save_position(tx: Tx, position: int) -> None:
    tx.execute_shared(
        "INSERT INTO cursors (name, position) VALUES (?, ?) ON CONFLICT (name)"
        " DO UPDATE SET position = excluded.position WHERE excluded.position > cursors.position",
        (_CURSOR, position),
    )


def read_last_entry_id(tx: Tx) -> int:
    return tx.fetch_all("SELECT max(id) FROM journal")[0][0] or 0


def list_changed_tasks(tx: Tx, after: int, until: int, limit: int) -> tuple[list[int], int]:
    """The `n` of the tasks of the next `limit` journal entries, and the position after those."""
    sql = "SELECT id, task FROM journal WHERE id > ? AND id <= ? ORDER BY id LIMIT ?"
    rows = tx.fetch_all(sql, (after, until, limit))
    return sorted({task for _, task in rows}), rows[-1][0] if len(rows) == limit else until
