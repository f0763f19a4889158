"""Delegations that have no outcome yet: waiting for a slot, queued for a busy agent, or running."""

from collections.abc import Sequence
from typing import NamedTuple

from delta_agents.store.driver import Tx
from delta_agents.store.tasks.task import Task


class Delegation(NamedTuple):
    ref: str
    agent: str
    funded: int
    message_id: str | None
    task_spec: str


def add_delegation(tx: Tx, parent: Task, ref: str, agent: str, assignment: str) -> None:
    tx.execute(
        "INSERT INTO delegations (key, parent_id, parent_agent, ref, agent, assignment)"
        " VALUES (?, ?, ?, ?, ?, ?)",
        (parent.key, parent.id, parent.agent, ref, agent, assignment),
    )


def list_delegations(tx: Tx, parent: Task, funded: bool, limit: int) -> list[Delegation]:
    """Return the delegations, oldest first."""
    rows = tx.fetch_all(
        "SELECT ref, agent, funded, message_id, assignment FROM delegations"
        " WHERE parent_id = ? AND funded = ? ORDER BY n LIMIT ?",
        (parent.id, int(funded), limit),
    )
    return [Delegation(*row) for row in rows]


def mark_funded(tx: Tx, parent: Task, ref: str, message_id: str | None) -> None:
    tx.change_one(
        "UPDATE delegations SET funded = 1, message_id = ?, assignment = ''"
        " WHERE parent_id = ? AND ref = ? AND funded = 0",
        (message_id, parent.id, ref),
    )


def remove_delegation(tx: Tx, parent: Task, ref: str) -> None:
    tx.execute("DELETE FROM delegations WHERE parent_id = ? AND ref = ?", (parent.id, ref))


def remove_all(tx: Tx, parent: Task, kept_refs: Sequence[str] = ()) -> None:
    condition = " AND ref <> ?" * len(kept_refs)
    tx.execute(f"DELETE FROM delegations WHERE parent_id = ?{condition}", (parent.id, *kept_refs))


def list_wait_edges(tx: Tx, key: str, funded_only: bool = False) -> list[tuple[str, str]]:
    """Return the edges of the wait-for graph between agents."""
    sql = "SELECT DISTINCT parent_agent, agent FROM delegations WHERE key = ? AND funded >= ?"
    return [(waiter, target) for waiter, target in tx.fetch_all(sql, (key, int(funded_only)))]
