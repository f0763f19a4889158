"""Signals. A consumed one keeps its row, without the payload, for its idempotency key."""

from collections.abc import Sequence
from typing import NamedTuple

from delta_agents.store.driver import Tx, format_placeholders

_PENDING = "tree = ? AND name = ? AND payload IS NOT NULL"


class SignalRow(NamedTuple):
    key: str
    tree: str
    """The `tree` of the receiving task, or the id of a goal that has not started."""
    subtask_id: str
    """Empty unless only this subtask and its descendants may consume it."""
    name: str
    payload: str
    created_at: int
    idempotency_key: str | None
    fingerprint: str


class PendingSignal(NamedTuple):
    n: int
    payload: str
    created_at: int


def insert_signal(tx: Tx, row: SignalRow) -> None:
    tx.execute(
        "INSERT INTO signals (key, tree, subtask_id, name, payload, created_at, idempotency_key,"
        f" fingerprint) VALUES ({format_placeholders(row)})",
        row,
    )


def find_fingerprint(tx: Tx, tree: str, name: str, idempotency_key: str) -> str | None:
    sql = "SELECT fingerprint FROM signals WHERE tree = ? AND name = ? AND idempotency_key = ?"
    row = tx.fetch_one(sql, (tree, name, idempotency_key))
    return row[0] if row else None


def count_pending(tx: Tx, tree: str, name: str) -> int:
    return int(tx.fetch_all(f"SELECT count(*) FROM signals WHERE {_PENDING}", (tree, name))[0][0])


def find_oldest(tx: Tx, tree: str, name: str, subtask_ids: Sequence[str]) -> PendingSignal | None:
    recipients = ["", *subtask_ids]
    row = tx.fetch_one(
        f"SELECT n, payload, created_at FROM signals WHERE {_PENDING}"
        f" AND subtask_id IN ({format_placeholders(recipients)}) ORDER BY n LIMIT 1",
        (tree, name, *recipients),
    )
    return PendingSignal(*row) if row else None


def mark_consumed(tx: Tx, signal: PendingSignal) -> None:
    sql = "UPDATE signals SET payload = NULL WHERE n = ? AND payload IS NOT NULL"
    tx.change_one(sql, (signal.n,))


def transfer_signals(tx: Tx, goal_id: str, tree: str) -> None:
    tx.execute("UPDATE signals SET tree = ? WHERE tree = ?", (tree, goal_id))
