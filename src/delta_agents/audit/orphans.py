"""Orphaned rows, and rows whose key differs from their task's."""

from collections.abc import Iterator

from delta_agents.audit.problem import Problem
from delta_agents.store.driver import Tx

_MAX_ROWS_PER_QUERY = 100
_NOT_LIVE = "NOT EXISTS (SELECT 1 FROM tasks t WHERE t.ended_at IS NULL AND {})"


def _build_key_mismatch_query(table: str, column: str, subject: str = "id") -> tuple[str, str, str]:
    return (
        "key",
        f"A row of {table} has another key than its task.",
        f"SELECT x.{subject} FROM {table} x JOIN tasks t ON t.id = x.{column} WHERE t.key <> x.key",
    )


_QUERIES = (
    (
        "queue",
        "The goal is queued for an agent that has no active task, so it will never start.",
        "SELECT id FROM messages m WHERE is_goal = 1 AND read_at IS NULL AND unsent_at IS NULL AND "
        + _NOT_LIVE.format("t.key = m.key AND t.agent = m.recipient"),
    ),
    (
        "queue",
        "The goal was read, but names no task that took it up.",
        "SELECT id FROM messages WHERE is_goal = 1 AND read_at IS NOT NULL AND became IS NULL",
    ),
    (
        "approval",
        "The approval is pending, but its task is not active.",
        "SELECT id FROM approvals a WHERE state = 'pending' AND "
        + _NOT_LIVE.format("t.id = a.task_id"),
    ),
    (
        "funding",
        "A delegation of this task is open, but the task is not active.",
        "SELECT parent_id FROM delegations d WHERE " + _NOT_LIVE.format("t.id = d.parent_id"),
    ),
    (
        "journal",
        "The journal has entries for this task number, but there is no such task.",
        (
            "SELECT DISTINCT task FROM journal j"
            # Pruning keeps the last entry, emptied, under the number 0.
            " WHERE task <> 0 AND NOT EXISTS (SELECT 1 FROM tasks t WHERE t.n = j.task)"
        ),
    ),
    (
        "slots",
        "The agent has more than one active task for a key.",
        # Format 1 has no `slot` column.
        (
            "SELECT agent FROM tasks WHERE ended_at IS NULL"
            """ AND replace(facts, '"slot":', '') = facts GROUP BY key, agent HAVING count(*) > 1"""
        ),
    ),
    _build_key_mismatch_query("messages", "task_id"),
    _build_key_mismatch_query("messages", "became"),
    _build_key_mismatch_query("approvals", "task_id"),
    _build_key_mismatch_query("unknown_outcomes", "task_id"),
    _build_key_mismatch_query("delegations", "parent_id", "parent_id"),
    _build_key_mismatch_query("idempotency_keys", "target", "target"),
)


def find_orphans(tx: Tx) -> Iterator[Problem]:
    for name, detail, sql in _QUERIES:
        for (subject,) in tx.fetch_all(f"{sql} LIMIT {_MAX_ROWS_PER_QUERY}"):
            yield Problem(name, str(subject), detail)
