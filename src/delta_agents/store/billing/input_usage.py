"""Observed input token usage of models, shared by every key and engine."""

from delta_agents.store.driver import Tx

UNRELIABLE = -1
"""A sentinel count: a request with this prefix was billed more than the stored count allowed."""


def find_prefix_tokens(tx: Tx, digest: str) -> int | None:
    row = tx.fetch_one("SELECT input_tokens FROM prefix_usage WHERE digest = ?", (digest,))
    return row[0] if row else None


def save_prefix_tokens(tx: Tx, digest: str, input_tokens: int, now: int) -> None:
    """Keep the lowest count."""
    tx.execute_shared(
        "INSERT INTO prefix_usage (digest, input_tokens, measured_at) VALUES (?, ?, ?)"
        " ON CONFLICT (digest) DO UPDATE SET input_tokens = excluded.input_tokens,"
        " measured_at = excluded.measured_at"
        " WHERE excluded.input_tokens < prefix_usage.input_tokens",
        (digest, input_tokens, now),
    )


def remove_old_prefixes(tx: Tx, cutoff: int) -> None:
    tx.execute_shared(
        "DELETE FROM prefix_usage WHERE measured_at <= ? AND input_tokens >= 0", (cutoff,)
    )


def is_underestimated(tx: Tx, digest: str) -> bool:
    return (
        tx.fetch_one("SELECT 1 FROM underestimated_models WHERE digest = ?", (digest,)) is not None
    )


def mark_underestimated(tx: Tx, digest: str) -> None:
    sql = "INSERT INTO underestimated_models (digest) VALUES (?) ON CONFLICT (digest) DO NOTHING"
    tx.execute_shared(sql, (digest,))
