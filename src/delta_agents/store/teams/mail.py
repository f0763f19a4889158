"""Mailboxes. A goal that waits for a busy agent is a message too."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from delta_agents.records import Message, to_datetime, to_optional_datetime
from delta_agents.store.driver import Tx, format_placeholders
from delta_agents.store.tasks.task_rows import FACTS_IF_WAITING, is_stopped
from delta_agents.text import load_exact_json, load_json

MAIL, QUEUED_GOAL, SCHEDULED_GOAL = 0, 1, 2
"""The values of `is_goal`. A scheduled goal is not in its agent's queue yet."""


class MessageRow(NamedTuple):
    n: int
    id: str
    key: str
    is_goal: int
    sender: str | None
    recipient: str
    task_id: str | None
    created_at: int
    payload: str
    """JSON."""
    task_spec: str | None = None
    """JSON: the budget, scope and the rest of a goal. For mail, the guardrails that it passed."""
    read_at: int | None = None
    unsent_at: int | None = None
    started_task_id: str | None = None

    def get_start_time(self) -> datetime | None:
        """The start time of a goal that still waits for it."""
        if self.is_goal != SCHEDULED_GOAL or not self.task_spec:
            return None
        return to_datetime(load_json(self.task_spec)["start_at"])

    def to_message(self) -> Message:
        return Message(
            self.id,
            self.task_id,
            self.sender,
            self.recipient,
            self.key or None,
            "goal" if self.is_goal else "mail",
            load_exact_json(self.payload),
            to_datetime(self.created_at),
            to_optional_datetime(self.read_at),
            to_optional_datetime(self.unsent_at),
            self.get_start_time(),
        )


_COLUMNS = (
    "id, key, is_goal, sender, recipient, task_id, created_at, payload, assignment, read_at, "
    "unsent_at, became"
)
"""In the order of the fields of `MessageRow`, after `n`."""
_SELECT = f"SELECT n, {_COLUMNS} FROM messages"
_UNREAD = "read_at IS NULL AND unsent_at IS NULL"
WAITING = f"key = ? AND recipient = ? AND is_goal = ? AND {_UNREAD}"
_READ = "key = ? AND recipient = ? AND read_at IS NOT NULL AND evicted = 0"


def _select_messages(tx: Tx, where: str, *parameters: Any) -> list[MessageRow]:
    return [MessageRow(*row) for row in tx.fetch_all(f"{_SELECT} WHERE {where}", parameters)]


def add_message(tx: Tx, message: MessageRow) -> None:
    values = message[1:]
    tx.execute(f"INSERT INTO messages ({_COLUMNS}) VALUES ({format_placeholders(values)})", values)


def find_message(tx: Tx, message_id: str) -> MessageRow | None:
    return next(iter(_select_messages(tx, "id = ?", message_id)), None)


def list_unread(
    tx: Tx, key: str, agent: str, is_goal: int, limit: int, after: int = 0
) -> list[MessageRow]:
    """Return unread messages, oldest first."""
    where = f"{WAITING} AND n > ? ORDER BY n LIMIT ?"
    return _select_messages(tx, where, key, agent, int(is_goal), after, limit)


def list_read(tx: Tx, key: str, agent: str, limit: int, after: int) -> list[MessageRow]:
    return _select_messages(tx, f"{_READ} AND n > ? ORDER BY n LIMIT ?", key, agent, after, limit)


def list_sent(tx: Tx, key: str, sender: str | None, limit: int, before: int) -> list[MessageRow]:
    """Newest first. A `sender` of None selects the messages from outside the team."""
    page = "key = ? AND n < ? ORDER BY n DESC LIMIT ?"
    if sender is None:
        return _select_messages(tx, f"sender IS NULL AND {page}", key, before, limit)
    return _select_messages(tx, f"sender = ? AND {page}", sender, key, before, limit)


def queue_is_full(tx: Tx, key: str, agent: str, limit: int, is_goal: int) -> bool:
    """Counts the goals only if their numbers span enough for the queue to be full."""
    where = (key, agent, is_goal)
    ends = f"(SELECT n FROM messages WHERE {WAITING} ORDER BY n"
    span = tx.fetch_all(f"SELECT {ends} DESC LIMIT 1) - {ends} LIMIT 1) + 1", where * 2)[0][0] or 0
    count = f"SELECT count(*) FROM messages WHERE {WAITING}"
    return bool(span >= limit and tx.fetch_all(count, where)[0][0] >= limit)


def mark_read(tx: Tx, message: MessageRow, task_id: str, now: int) -> None:
    tx.change_one(
        "UPDATE messages SET read_at = ?, task_id = coalesce(task_id, ?), became = ?,"
        f" assignment = NULL WHERE n = ? AND {_UNREAD}",
        (now, task_id, task_id if message.is_goal else None, message.n),
    )


def replace_payload(tx: Tx, message: MessageRow, payload: str, marker: str) -> None:
    sql = f"UPDATE messages SET payload = ?, assignment = ? WHERE n = ? AND {_UNREAD}"
    tx.change_one(sql, (payload, marker, message.n))


def enqueue_scheduled(tx: Tx, goal_id: str) -> str | None:
    """Move a scheduled goal into its agent's queue, and return that agent."""
    row = tx.fetch_one(
        f"UPDATE messages SET is_goal = ? WHERE id = ? AND {_UNREAD} RETURNING recipient",
        (QUEUED_GOAL, goal_id),
    )
    return row[0] if row else None


def mark_unread(tx: Tx, message_id: str, reader_task_id: str) -> bool:
    """Undo `mark_read`. Return False for a goal or a pruned message, which stay as they are."""
    sql = (
        "UPDATE messages SET read_at = NULL, evicted = 0, task_id = nullif(task_id, ?)"
        " WHERE id = ? AND is_goal = 0 RETURNING id"
    )
    return bool(tx.fetch_all(sql, (reader_task_id, message_id)))


def mark_unsent(tx: Tx, message_id: str, now: int) -> None:
    sql = f"UPDATE messages SET unsent_at = ?, assignment = NULL WHERE id = ? AND {_UNREAD}"
    tx.change_one(sql, (now, message_id))


def evict_read_messages(tx: Tx, key: str, agent: str, cap: int) -> None:
    """Evict the oldest read messages from an inbox that exceeds its cap."""
    waiting = tx.fetch_all(
        "SELECT count(*) FROM (SELECT 1 FROM messages"
        f" WHERE key = ? AND recipient = ? AND {_UNREAD} LIMIT ?) AS waiting",
        (key, agent, cap),
    )[0][0]
    tx.execute(
        f"UPDATE messages SET evicted = 1 WHERE {_READ} AND n <="
        f" (SELECT n FROM messages WHERE {_READ} ORDER BY n DESC LIMIT 1 OFFSET ?)",
        (key, agent, key, agent, cap - waiting),
    )


def find_dequeued_goals(tx: Tx, ids: Sequence[str]) -> list[str]:
    """Return the queued goals that were read, unsent or erased, or wait behind a stopped task."""
    rows = tx.fetch_all(
        f"SELECT m.id, t.status, {FACTS_IF_WAITING} FROM messages m LEFT JOIN tasks t"
        " ON t.key = m.key AND t.agent = m.recipient AND t.slot = '' AND t.ended_at IS NULL"
        f" WHERE m.id IN ({format_placeholders(ids)})"
        " AND coalesce(m.read_at, m.unsent_at) IS NULL",
        ids,
    )
    queued_ids = {
        message_id
        for message_id, status, facts in rows
        if status is None or not (status == "paused" or is_stopped(status, facts))
    }
    return [message_id for message_id in ids if message_id not in queued_ids]
