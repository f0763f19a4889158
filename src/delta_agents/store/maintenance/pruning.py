"""Deletes finished work. Spend totals, accounts and memories are kept."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from operator import add
from typing import Self

from delta_agents.store.driver import Row, Tx
from delta_agents.store.history import conversations
from delta_agents.store.tasks import prompts, task_rows, text_rows
from delta_agents.store.tasks.decision_rows import unknowns
from delta_agents.store.tasks.guards import delete_conversation_guards
from delta_agents.store.tasks.task import Task

# Mail stays while the task that it belongs to is stored, or the one that read it is live.
_PRUNABLE_MAIL = (
    "coalesce(m.read_at, m.unsent_at) <= ?"
    " AND NOT EXISTS (SELECT 1 FROM tasks t WHERE t.id = coalesce(m.became, m.task_id))"
    " AND NOT EXISTS (SELECT 1 FROM tasks t WHERE t.key = m.key AND t.agent = m.recipient"
    " AND t.ended_at IS NULL AND t.created_at <= m.read_at)"
)
_LAST_ENTRY = "(SELECT max(id) FROM journal)"


@dataclass(frozen=True, slots=True)
class Pruned:
    """How much `prune` removed. `trees` counts root tasks, and `tasks` their subtasks as well."""

    trees: int = 0
    tasks: int = 0
    events: int = 0
    messages: int = 0
    attachments: int = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(add, astuple(self), astuple(other), strict=False))


def find_old_roots(tx: Tx, cutoff: int, after: int, limit: int) -> list[Row]:
    """Return the `n`, key and id of each root task that ended by `cutoff`."""
    return tx.fetch_all(
        "SELECT n, key, id FROM tasks WHERE n > ? AND parent_id IS NULL AND ended_at <= ?"
        " ORDER BY n LIMIT ?",
        (after, cutoff, limit),
    )


def find_old_mail(tx: Tx, cutoff: int, after: int, limit: int) -> list[Row]:
    """Return the `n`, key and id of each message that is old enough to delete."""
    sql = f"SELECT n, key, id FROM messages m WHERE n > ? AND {_PRUNABLE_MAIL} ORDER BY n LIMIT ?"
    return tx.fetch_all(sql, (after, cutoff, limit))


def remove_tree(tx: Tx, cutoff: int, root_id: str, turn_limits: Mapping[str, int]) -> Pruned:
    """Delete a task and its retries atomically, since each retry reads the earlier journals."""
    roots = _read_finished_chain(tx, cutoff, root_id)
    turn_limit = turn_limits.get(roots[-1].conversation_agent) if roots and roots[-1].key else None
    if turn_limit and not conversations.release_turn(tx, roots[-1], turn_limit, cutoff):
        return Pruned()
    removed = Pruned(trees=len(roots))
    for root in roots:
        for task in (root, *task_rows.list_subtasks(tx, root.id)):
            removed += _remove_task(tx, task)
        tx.execute("DELETE FROM approvals WHERE root_id = ?", (root.id,))
        tx.execute("DELETE FROM unknown_outcomes WHERE root_id = ?", (root.id,))
        delete_conversation_guards(tx, root)
        removed += _release_references(tx, root.id)
    if roots:
        prompts.delete_private_prompts(tx, roots[0].key, root_id)
        tx.execute("DELETE FROM guards WHERE tree = ?", (root_id,))
        tx.execute("DELETE FROM resolution_notices WHERE tree = ?", (root_id,))
    return removed


def remove_mail(tx: Tx, cutoff: int, message_id: str) -> Pruned:
    if tx.fetch_one(
        f"SELECT 1 FROM messages m WHERE id = ? AND {_PRUNABLE_MAIL}", (message_id, cutoff)
    ):
        return _remove_messages(tx, "id", message_id)
    return Pruned()


def _read_finished_chain(tx: Tx, cutoff: int, root_id: str) -> Sequence[Task]:
    """Return the root and each retry of it, or nothing if any of them must be kept."""
    chain: list[Task] = []
    next_id: str | None = root_id
    while next_id:
        row = tx.fetch_one(f"{task_rows.SELECT} WHERE id = ? AND ended_at <= ?", (next_id, cutoff))
        if row is None:
            return ()
        root = task_rows.from_row(row)
        retry_is_queued = root.retried_by and not root.successor
        if root.tree != root_id or retry_is_queued or unknowns.list_open_in_tree(tx, root.id):
            return ()
        chain.append(root)
        next_id = root.successor
    return chain


def reserve_last_entry_id(tx: Tx, task_numbers: Sequence[int]) -> None:
    """Keep the journal's last entry, emptied, if its task is about to be deleted.

    SQLite would reuse the highest id, and readers past it would miss the new entry.
    """
    tx.execute_many(
        "UPDATE journal SET task = 0, seq = id, kind = 'pruned', data = '{}'"
        f" WHERE id = {_LAST_ENTRY} AND task + 0 = ?",
        [(n,) for n in task_numbers],
    )
    tx.execute(f"DELETE FROM journal WHERE task = 0 AND seq < {_LAST_ENTRY}")


def _remove_task(tx: Tx, task: Task) -> Pruned:
    text_rows.lock_texts(tx)
    reserve_last_entry_id(tx, [task.n])
    tx.execute("DELETE FROM journal WHERE task = ?", (task.n,))
    tx.execute("DELETE FROM task_texts WHERE task = ?", (task.n,))
    tx.change_one("DELETE FROM tasks WHERE n = ? AND ended_at IS NOT NULL", (task.n,))
    return Pruned(tasks=1, events=task.seq) + _remove_messages(tx, "became", task.id)


def _remove_messages(tx: Tx, column: str, value: str) -> Pruned:
    deleted_rows = tx.fetch_all(f"DELETE FROM messages WHERE {column} = ? RETURNING id", (value,))
    return sum(
        (_release_references(tx, message_id) for (message_id,) in deleted_rows),
        Pruned(messages=len(deleted_rows)),
    )


def _release_references(tx: Tx, owner_id: str) -> Pruned:
    """Remove a root's or a message's idempotency key, and the attachments that only it used."""
    tx.execute("DELETE FROM idempotency_keys WHERE target = ?", (owner_id,))
    tx.execute("DELETE FROM signals WHERE tree = ?", (owner_id,))
    used = tx.fetch_all(
        "DELETE FROM attachment_uses WHERE user_id = ? RETURNING key, digest", (owner_id,)
    )
    unused = (
        "DELETE FROM attachments WHERE key = ? AND digest = ? AND NOT EXISTS"
        " (SELECT 1 FROM attachment_uses WHERE key = ? AND digest = ?) RETURNING 1"
    )
    return Pruned(
        attachments=sum(len(tx.fetch_all(unused, (*reference, *reference))) for reference in used)
    )
