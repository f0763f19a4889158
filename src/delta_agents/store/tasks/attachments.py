"""Attachments' bytes, stored once per key."""

from collections.abc import Iterable

from delta_agents.store.driver import Tx


def store_attachment(tx: Tx, key: str, digest: str, data: bytes) -> None:
    if not tx.fetch_one("SELECT 1 FROM attachments WHERE key = ? AND digest = ?", (key, digest)):
        sql = "INSERT INTO attachments (key, digest, data) VALUES (?, ?, ?)"
        tx.execute(sql, (key, digest, data))


def record_uses(tx: Tx, key: str, digests: Iterable[str], user_id: str) -> None:
    tx.execute_many(
        "INSERT INTO attachment_uses (key, digest, user_id) VALUES (?, ?, ?)"
        " ON CONFLICT DO NOTHING",
        [(key, digest, user_id) for digest in set(digests)],
    )


def read_attachment(tx: Tx, key: str, digest: str) -> bytes:
    sql = "SELECT data FROM attachments WHERE key = ? AND digest = ?"
    return bytes(tx.fetch_all(sql, (key, digest))[0][0])
