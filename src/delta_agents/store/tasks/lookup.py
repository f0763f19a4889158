"""Row lookup by id, id prefix or idempotency key."""

from delta_agents.store.driver import Tx

TABLES = {
    "task": "tasks",
    "msg": "messages",
    "approval": "approvals",
    "call": "unknown_outcomes",
    "memory": "memories",
    "batch": "batches",
}
"""Table names by id prefix."""


def find_key(tx: Tx, kind: str, full_id: str) -> str | None:
    row = tx.fetch_one(f"SELECT key FROM {TABLES[kind]} WHERE id = ?", (full_id,))
    return row[0] if row else None


def find_ids_by_prefix(tx: Tx, kind: str, start: str, key: str | None, limit: int) -> list[str]:
    # Ids are a prefix and hexadecimal digits, which every collation orders identically.
    sql = (
        f"SELECT id FROM {TABLES[kind]} WHERE id >= ? AND id < ?"
        " AND key = coalesce(?, key) ORDER BY id LIMIT ?"
    )
    return [full_id for (full_id,) in tx.fetch_all(sql, (start, f"{start}g", key, limit))]


def find_earlier_request(tx: Tx, key: str, idempotency_key: str) -> tuple[str, str] | None:
    """Return the argument fingerprint and the task or message id of an idempotency key."""
    sql = "SELECT fingerprint, target FROM idempotency_keys WHERE key = ? AND idempotency_key = ?"
    row = tx.fetch_one(sql, (key, idempotency_key))
    return (row[0], row[1]) if row else None


def record_request(tx: Tx, key: str, idempotency_key: str, fingerprint: str, target: str) -> None:
    tx.execute(
        "INSERT INTO idempotency_keys (key, idempotency_key, fingerprint, target)"
        " VALUES (?, ?, ?, ?)",
        (key, idempotency_key, fingerprint, target),
    )
