"""Conversations: the root tasks of one agent and key, after any imported turns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from delta_agents.store.driver import Row, Tx, format_placeholders
from delta_agents.store.history import handoff_rows
from delta_agents.store.tasks import task_rows
from delta_agents.store.tasks.task import Task
from delta_agents.text import dump_json, load_json

_ROOTS = "key = ? AND coalesce(conversation, agent) = ? AND parent_id IS NULL AND slot = ''"
_RETRIED = '%"successor":%'
_UPSERT = (
    "INSERT INTO conversations"
    " (key, agent, start_after, revision, updated_at, imported_count, compaction, imported)"
    " VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (key, agent) DO UPDATE SET"
    " compaction = excluded.compaction"
)


class ConversationRow(NamedTuple):
    key: str
    agent: str
    start_after: int = 0
    revision: str = ""
    imported_count: int = 0
    compaction: list[Any] | None = None


def get_conversation(tx: Tx, key: str, agent: str) -> ConversationRow:
    row = tx.fetch_one(
        "SELECT start_after, revision, imported_count, compaction FROM conversations"
        " WHERE key = ? AND agent = ?",
        (key, agent),
    )
    if row is None:
        return ConversationRow(key, agent)
    return ConversationRow(key, agent, row[0], row[1], row[2], load_json(row[3]))


def list_ordinals(tx: Tx, conversation: ConversationRow, since: int, limit: int) -> list[int]:
    """The last `limit` ended turns from ordinal `since` on, oldest first.

    A retried task is not a separate turn: its retry continues it.
    """
    after = max(conversation.start_after, since - 1)
    rows = tx.fetch_all(
        f"SELECT n FROM tasks WHERE {_ROOTS} AND n > ? AND ended_at + 0 >= 0"
        " AND facts NOT LIKE ? ORDER BY n DESC LIMIT ?",
        (conversation.key, conversation.agent, after, _RETRIED, limit),
    )
    imported = range(max(-conversation.imported_count, since, len(rows) - limit), 0)
    return [*imported, *(n for (n,) in reversed(rows))]


def list_turns_before(tx: Tx, task: Task, first_ordinal: int) -> list[int]:
    """The turns from `first_ordinal` on that preceded `task` when it ran, oldest first."""
    rows = tx.fetch_all(
        f"{task_rows.SELECT} WHERE {_ROOTS} AND n >= ? AND n <= ? ORDER BY n",
        (task.key, task.conversation_agent, first_ordinal, task.n),
    )
    roots = list(map(task_rows.from_row, rows))
    retried_ids = {root.retry_of for root in roots}
    return [root.n for root in roots[:-1] if root.id not in retried_ids]


def get_tasks(tx: Tx, ordinals: Sequence[int]) -> list[Task]:
    rows = tx.fetch_all(
        f"{task_rows.SELECT} WHERE n IN ({format_placeholders(ordinals)})", ordinals
    )
    return [task_rows.from_row(row) for row in rows]


def get_imported_turns(tx: Tx, conversation: ConversationRow) -> list[Any]:
    sql = "SELECT imported FROM conversations WHERE key = ? AND agent = ?"
    turns: list[Any] = load_json(tx.fetch_all(sql, conversation[:2])[0][0])
    return turns


def save_compaction(tx: Tx, key: str, agent: str, compaction: list[Any]) -> None:
    tx.execute(_UPSERT, (key, agent, 0, "", 0, 0, dump_json(compaction), "[]"))


def replace_turns(
    tx: Tx, key: str, agent: str, turns: Sequence[Any], revision: str, now: int
) -> None:
    """Replace the conversation with `turns`. The tasks of its earlier turns are kept."""
    newest = _find_newest_root(tx, key, agent)
    start_after = newest[0] if newest else 0
    handoff_rows.set_active_agent(tx, key, agent, agent)
    tx.execute(
        f"{_UPSERT}, start_after = excluded.start_after, revision = excluded.revision,"
        " updated_at = excluded.updated_at, imported_count = excluded.imported_count,"
        " imported = excluded.imported",
        (key, agent, start_after, revision, now, len(turns), "null", dump_json(turns)),
    )


def release_turn(tx: Tx, root: Task, turn_limit: int, cutoff: int) -> bool:
    """Whether `root` may be pruned, because no retained conversation includes it.

    A conversation that ended by `cutoff` is cleared here, so that it never continues from a partial
    history.
    """
    conversation = get_conversation(tx, root.key, root.conversation_agent)
    if root.n <= conversation.start_after:
        return True
    newest = _find_newest_root(tx, root.key, root.conversation_agent)
    if newest is None:  # It made a deferred call that ended after every turn.
        return True
    if newest[1] is not None and newest[1] <= cutoff and not _is_pending(tx, root):
        replace_turns(tx, root.key, root.conversation_agent, (), f"pruned {newest[0]}", cutoff)
        return True
    # The first condition avoids listing a long conversation once for each of its turns.
    may_be_outside = newest[0] - root.n >= turn_limit
    return (
        may_be_outside
        and len(list_ordinals(tx, conversation, root.n + 1, turn_limit)) == turn_limit
    )


def list_expired(tx: Tx, cutoff: int) -> list[Row]:
    """The key and agent of each conversation that has no task and no import since `cutoff`."""
    return tx.fetch_all(f"SELECT key, agent FROM conversations WHERE {_EXPIRED}", (cutoff,))


def remove_expired(tx: Tx, key: str, agent: str, cutoff: int) -> None:
    sql = f"DELETE FROM conversations WHERE key = ? AND agent = ? AND {_EXPIRED}"
    tx.execute(sql, (key, agent, cutoff))


_EXPIRED = (
    "updated_at <= ? AND NOT EXISTS (SELECT 1 FROM tasks t WHERE t.key = conversations.key"
    " AND coalesce(t.conversation, t.agent) = conversations.agent AND t.parent_id IS NULL)"
)


def _find_newest_root(tx: Tx, key: str, agent: str) -> Row | None:
    """Return the `n` and `ended_at` of the conversation's newest root task."""
    return tx.fetch_one(
        f"SELECT n, ended_at FROM tasks WHERE {_ROOTS} ORDER BY n DESC LIMIT 1", (key, agent)
    )


def _is_pending(tx: Tx, root: Task) -> bool:
    """Whether a turn has an unresolved call, which keeps it from being pruned."""
    sql = (
        "SELECT 1 FROM unknown_outcomes u JOIN tasks t ON t.id = u.root_id"
        " WHERE u.state = 'unknown' AND u.key = ? AND coalesce(t.conversation, t.agent) = ? LIMIT 1"
    )
    return tx.fetch_one(sql, (root.key, root.conversation_agent)) is not None
