"""Per-key statistics of each action's cost and failures."""

from delta_agents.governance.cost_statistics import WINDOW_SIZE, CostStatistics, Observation
from delta_agents.store.driver import Row, Tx
from delta_agents.text import dump_json, load_json


def read_statistics(tx: Tx, key: str, name: str) -> CostStatistics:
    row = tx.fetch_one("SELECT data FROM key_experience WHERE key = ? AND name = ?", (key, name))
    return CostStatistics(*load_json(row[0])) if row else CostStatistics()


def read_samples(tx: Tx, name: str) -> dict[str, Observation]:
    """One sample for each of the keys that called `name` most recently, oldest first."""
    rows = tx.fetch_all(
        "SELECT key, sample FROM key_experience WHERE name = ?"
        " ORDER BY updated_at DESC, key DESC LIMIT ?",
        (name, WINDOW_SIZE),
    )
    return {key: load_json(sample) or {} for key, sample in reversed(rows)}


def count_observations(tx: Tx, key: str | None, name: str) -> int:
    """The calls of one key, or of every key if `key` is None."""
    sql = "SELECT sum(observations) FROM key_experience WHERE name = ?"
    row = (
        tx.fetch_one(sql, (name,))
        if key is None
        else tx.fetch_one(f"{sql} AND key = ?", (name, key))
    )
    return int((row and row[0]) or 0)


def write_statistics(
    tx: Tx, key: str, name: str, new_observations: int, statistics: CostStatistics, now: int
) -> None:
    """Save the cost statistics of an action. The caller must hold the lock of `key`."""
    data, sample = dump_json(statistics.to_stored()), dump_json(statistics.get_sample())
    tx.execute(
        "INSERT INTO key_experience (key, name, observations, updated_at, data, sample)"
        " VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (key, name) DO UPDATE SET"
        " observations = key_experience.observations + excluded.observations,"
        " updated_at = excluded.updated_at, data = excluded.data, sample = excluded.sample",
        (key, name, new_observations, now, data, sample),
    )


def find_stale_keys(tx: Tx, cutoff: int, after: str, limit: int) -> list[Row]:
    """Keys after `after` that have a row last updated by `cutoff`."""
    sql = "SELECT DISTINCT key FROM key_experience WHERE key > ? AND updated_at <= ? ORDER BY key"
    return tx.fetch_all(f"{sql} LIMIT ?", (after, cutoff, limit))


def remove_stale_rows(tx: Tx, cutoff: int, key: str) -> None:
    tx.execute("DELETE FROM key_experience WHERE key = ? AND updated_at <= ?", (key, cutoff))
