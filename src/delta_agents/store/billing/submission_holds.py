"""Holds for the model requests that are made before their goal is stored. They have no text."""

from typing import Any, NamedTuple

from delta_agents.governance.allocations import AccountPeriod
from delta_agents.governance.amount import Amount
from delta_agents.store.billing.spend import SpendGroup
from delta_agents.store.driver import Row, Tx
from delta_agents.text import dump_json, load_json

_BATCH_SIZE = 256
_SELECT = "SELECT id, details, is_charged, expires_at FROM submission_holds"


class SubmissionHold(NamedTuple):
    id: str
    group: SpendGroup
    periods: tuple[AccountPeriod, ...]
    """The goal's account and each ancestor. It is empty for a goal with no account."""
    amount: Amount
    is_charged: bool = False
    expires_at: int = 0

    def to_stored(self) -> list[Any]:
        return [list(self.group), self.periods, self.amount.to_stored()]

    @staticmethod
    def from_stored(hold_id: str, data: list[Any]) -> SubmissionHold:
        group, periods, amount = data
        return SubmissionHold(
            hold_id,
            SpendGroup(*group),
            tuple((account, period) for account, period in periods),
            Amount.from_stored(amount),
        )


def insert_hold(tx: Tx, hold: SubmissionHold) -> None:
    tx.execute(
        "INSERT INTO submission_holds (id, key, account, is_charged, expires_at, details)"
        " VALUES (?, ?, ?, 0, ?, ?)",
        (hold.id, hold.group.key, hold.group.account, hold.expires_at, dump_json(hold.to_stored())),
    )


def find_hold(tx: Tx, hold_id: str) -> SubmissionHold | None:
    row = tx.fetch_one(f"{_SELECT} WHERE id = ?", (hold_id,))
    return _decode_hold(row) if row else None


def list_expired(tx: Tx, now: int) -> list[SubmissionHold]:
    sql = f"{_SELECT} WHERE expires_at <= ? ORDER BY expires_at LIMIT {_BATCH_SIZE}"
    return [_decode_hold(row) for row in tx.fetch_all(sql, (now,))]


def list_open(tx: Tx, key: str | None = None) -> list[SubmissionHold]:
    """The holds that accounts count as held, of `key` or else of every key."""
    where, values = ("", ()) if key is None else (" AND key = ?", (key,))
    rows = tx.fetch_all(f"{_SELECT} WHERE is_charged = 0{where}", values)
    return [_decode_hold(row) for row in rows]


def mark_charged(tx: Tx, hold_id: str, expires_at: int) -> None:
    sql = "UPDATE submission_holds SET is_charged = 1, expires_at = ? WHERE id = ?"
    tx.execute(sql, (expires_at, hold_id))


def delete_hold(tx: Tx, hold_id: str) -> None:
    tx.execute("DELETE FROM submission_holds WHERE id = ?", (hold_id,))


def _decode_hold(row: Row) -> SubmissionHold:
    hold_id, details, is_charged, expires_at = row
    hold = SubmissionHold.from_stored(hold_id, load_json(details))
    return hold._replace(is_charged=bool(is_charged), expires_at=expires_at)
