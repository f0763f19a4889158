"""Guards: calls that a tree may not repeat without a check."""

from collections.abc import Sequence
from typing import NamedTuple

from delta_agents.store.driver import Tx, format_placeholders
from delta_agents.store.tasks.task import Task
from delta_agents.text import compute_digest, dump_json, load_exact_json


class Guard(NamedTuple):
    action: str
    arguments: str | None
    """None guards every call of the action."""
    idempotency_key: str | None
    """The key of an idempotent call, for reuse by an equal call. If None, that needs approval."""


def get_conversation_scope(root: Task) -> str:
    """Return the `tree` column value that covers every task of the root's agent and key."""
    return f"conversation_{compute_digest(root.key, root.conversation_agent)}"


def add_guards(tx: Tx, scope: str, task: Task, guards: Sequence[Guard]) -> None:
    """`scope` is a tree or a conversation."""
    tx.execute_many(
        "INSERT INTO guards (tree, task_id, action, arguments, idempotency_key)"
        " VALUES (?, ?, ?, ?, ?)",
        [
            (scope, task.id, name, arguments and dump_json(arguments), key)
            for name, arguments, key in guards
        ],
    )


def list_guards(tx: Tx, tree: str, action_names: Sequence[str]) -> list[Guard]:
    """Return the guards, oldest first."""
    sql = (
        "SELECT action, arguments, idempotency_key FROM guards"
        f" WHERE tree = ? AND action IN ({format_placeholders(action_names)}) ORDER BY n"
    )
    rows = dict.fromkeys(tx.fetch_all(sql, (tree, *action_names)))
    return [
        Guard(name, arguments and load_exact_json(arguments), key) for name, arguments, key in rows
    ]


def delete_guard(tx: Tx, scope: str, guard: Guard) -> None:
    sql = "DELETE FROM guards WHERE tree = ? AND action = ? AND arguments = ?"
    tx.execute(sql, (scope, guard.action, dump_json(guard.arguments)))


def delete_conversation_guards(tx: Tx, root: Task) -> None:
    sql = "DELETE FROM guards WHERE tree = ? AND task_id = ?"
    tx.execute(sql, (get_conversation_scope(root), root.id))


def use_key(tx: Tx, tree: str, idempotency_key: str) -> None:
    tx.execute("DELETE FROM guards WHERE tree = ? AND idempotency_key = ?", (tree, idempotency_key))


def withdraw_keys(tx: Tx, task: Task) -> None:
    """A task that is resumed repeats nothing, so its next equal call is a new one."""
    sql = "DELETE FROM guards WHERE tree = ? AND task_id = ? AND idempotency_key IS NOT NULL"
    tx.execute(sql, (task.tree, task.id))
