"""The conversation state of each key."""

from typing import Any

from delta_agents.store.driver import Row, Tx
from delta_agents.text import dump_json, load_json

_EXPIRED = (
    "updated_at <= ? AND NOT EXISTS (SELECT 1 FROM tasks t WHERE t.key = conversation_states.key)"
)


def read_fields(tx: Tx, key: str) -> dict[str, Any]:
    row = tx.fetch_one("SELECT fields FROM conversation_states WHERE key = ?", (key,))
    return load_json(row[0]) if row else {}


def write_fields(tx: Tx, key: str, fields: dict[str, Any], now: int) -> None:
    tx.execute(
        "INSERT INTO conversation_states (key, updated_at, fields) VALUES (?, ?, ?) ON CONFLICT"
        " (key) DO UPDATE SET updated_at = excluded.updated_at, fields = excluded.fields",
        (key, now, dump_json(fields)),
    )


def delete_state(tx: Tx, key: str) -> None:
    tx.execute("DELETE FROM conversation_states WHERE key = ?", (key,))


def list_expired(tx: Tx, cutoff: int, limit: int) -> list[Row]:
    """The keys that have no task, and whose state has not changed since `cutoff`."""
    sql = f"SELECT key FROM conversation_states WHERE {_EXPIRED} LIMIT ?"
    return tx.fetch_all(sql, (cutoff, limit))


def remove_expired(tx: Tx, key: str, cutoff: int) -> None:
    tx.execute(f"DELETE FROM conversation_states WHERE key = ? AND {_EXPIRED}", (key, cutoff))
