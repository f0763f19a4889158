"""The parts of model requests that the journal does not have, stored once by digest."""

from delta_agents.store.driver import Tx
from delta_agents.store.tasks.task import Task


def save_prompt(tx: Tx, digest: str, body: str, key: str = "", tree: str = "") -> None:
    tx.execute(
        "INSERT INTO prompts (key, tree, digest, body) VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING",
        (key, tree, digest, body),
    )


def find_prompt(tx: Tx, task: Task, digest: str) -> str | None:
    row = tx.fetch_one(
        "SELECT body FROM prompts WHERE key IN ('', ?) AND tree IN ('', ?) AND digest = ? LIMIT 1",
        (task.key, task.tree, digest),
    )
    return row[0] if row else None


def delete_private_prompts(tx: Tx, key: str, tree: str) -> None:
    """Delete the private prompts of a pruned tree, and of its key if that has no tasks left."""
    tx.execute("DELETE FROM prompts WHERE key = ? AND tree = ?", (key, tree))
    if key:
        sql = "DELETE FROM prompts WHERE key = ? AND NOT EXISTS (SELECT 1 FROM tasks WHERE key = ?)"
        tx.execute(sql, (key, key))
