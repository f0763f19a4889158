"""The index of waits that a time or a topic ends. The wait itself is in its task's row."""

from typing import NamedTuple

from delta_agents.governance.waits import Wait
from delta_agents.store.driver import Tx

BATCH_SIZE = 256
_SELECT = "SELECT n, key, target_id FROM waits w"
_IS_NOTIFIED = (
    "EXISTS (SELECT 1 FROM topic_notifications t"
    " WHERE t.topic = w.topic AND t.last_wait >= w.n AND t.first_wait <= w.n)"
)
_INSERT_NOTIFICATION = (
    "INSERT INTO topic_notifications (topic, first_wait, last_wait) VALUES (?, ?, ?)"
)


class WaitRow(NamedTuple):
    n: int
    key: str
    target_id: str


def is_indexed(wait: Wait) -> bool:
    return wait.topic is not None or wait.due_at is not None


def insert_wait(tx: Tx, key: str, target_id: str, wait: Wait) -> None:
    tx.execute(
        "INSERT INTO waits (target_id, key, topic, topic_rank, due_at) VALUES (?, ?, ?, ?, ?)",
        (target_id, key, wait.topic, wait.rank, wait.due_at),
    )


def delete_wait(tx: Tx, target_id: str) -> None:
    tx.execute("DELETE FROM waits WHERE target_id = ?", (target_id,))


def is_current(tx: Tx, row: WaitRow) -> bool:
    return tx.fetch_one("SELECT 1 FROM waits WHERE n = ?", (row.n,)) is not None


def read_trigger(tx: Tx, target_id: str) -> tuple[str | None, int | None]:
    """The `topic` and `due_at` in the index."""
    row = tx.fetch_one("SELECT topic, due_at FROM waits WHERE target_id = ?", (target_id,))
    return (row[0], row[1]) if row else (None, None)


def list_waiters(tx: Tx, topic: str, limit: int) -> list[WaitRow]:
    """The first `limit` waits on `topic`, including those that are notified but have not ended."""
    sql = f"{_SELECT} WHERE topic = ? ORDER BY topic_rank, n LIMIT ?"
    return [WaitRow(*row) for row in tx.fetch_all(sql, (topic, limit))]


def insert_notifications(tx: Tx, topic: str, limit: int | None) -> bool:
    """Mark waits on `topic` as due. Returns False if there were none.

    It only inserts, since updating the rows of other keys could deadlock on PostgreSQL.
    """
    if limit is None:
        [(last,)] = tx.fetch_all("SELECT max(n) FROM waits WHERE topic = ?", (topic,))
        ranges = [(topic, 0, last)] if last else []
    else:
        sql = f"{_SELECT} WHERE topic = ? AND NOT {_IS_NOTIFIED} ORDER BY topic_rank, n LIMIT ?"
        ranges = [(topic, n, n) for n, _, _ in tx.fetch_all(sql, (topic, limit))]
    tx.execute_many(_INSERT_NOTIFICATION, ranges)
    return bool(ranges)


def list_notified(tx: Tx) -> tuple[list[WaitRow], list[int]]:
    """One batch of notified waits in order, and the notifications that have no wait left."""
    rows: list[WaitRow] = []
    finished: list[int] = []
    for n, topic, first, last in tx.fetch_all(
        "SELECT n, topic, first_wait, last_wait FROM topic_notifications ORDER BY n LIMIT ?",
        (BATCH_SIZE,),
    ):
        if len(rows) == BATCH_SIZE:
            break
        found = tx.fetch_all(
            f"{_SELECT} WHERE topic = ? AND n BETWEEN ? AND ? ORDER BY topic_rank, n LIMIT ?",
            (topic, first, last, BATCH_SIZE - len(rows)),
        )
        rows += [WaitRow(*row) for row in found]
        if not found:
            finished.append(n)
    return rows, finished


def delete_notifications(tx: Tx, numbers: list[int]) -> None:
    tx.execute_many("DELETE FROM topic_notifications WHERE n = ?", [(n,) for n in numbers])


def list_due(tx: Tx, now: int) -> list[WaitRow]:
    sql = f"{_SELECT} WHERE due_at <= ? ORDER BY due_at, n LIMIT ?"
    return [WaitRow(*row) for row in tx.fetch_all(sql, (now, BATCH_SIZE))]


def read_next_due(tx: Tx) -> int | None:
    """The earliest `due_at`, or 0 if a topic has been notified."""
    [(due_at, notification)] = tx.fetch_all(
        "SELECT (SELECT min(due_at) FROM waits WHERE due_at IS NOT NULL),"
        " (SELECT min(n) FROM topic_notifications)"
    )
    return 0 if notification else due_at
