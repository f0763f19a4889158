"""Stream readers in other processes, and the unfinished replies that workers publish for them.

Every write takes the lock of the tree's key, so no reply row outlives the tree's last reader.
"""

from typing import NamedTuple

from delta_agents.store.driver import Tx
from delta_agents.text import dump_json, load_json


class ReaderRow(NamedTuple):
    id: str
    key: str
    root_id: str
    engine_id: str
    expires_at: int


class ReplyRow(NamedTuple):
    task_id: str
    seq: int
    """The `seq` of the request's `model_call` entry."""
    text: str
    answer: str
    """The arguments of the reply's `final_answer` call."""


def list_readers(tx: Tx) -> list[ReaderRow]:
    sql = "SELECT id, key, root_id, engine_id, expires_at FROM stream_readers"
    return [ReaderRow(*row) for row in tx.fetch_all(sql)]


def save_reader(tx: Tx, reader: ReaderRow) -> None:
    tx.execute(
        "INSERT INTO stream_readers (id, key, root_id, engine_id, expires_at)"
        " VALUES (?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at",
        reader,
    )
    tx.announce_commit()


def delete_reader(tx: Tx, reader: ReaderRow) -> None:
    """Has no effect on a reader that has been renewed beyond `reader.expires_at`."""
    tx.execute(
        "DELETE FROM stream_readers WHERE id = ? AND expires_at <= ?",
        (reader.id, reader.expires_at),
    )
    tx.execute(
        "DELETE FROM stream_replies WHERE root_id = ?"
        " AND NOT EXISTS (SELECT 1 FROM stream_readers WHERE root_id = ?)",
        (reader.root_id, reader.root_id),
    )
    tx.announce_commit()


def save_reply(tx: Tx, root_id: str, reply: ReplyRow) -> None:
    """Replace the task's row, unless the tree has no reader or the row is of a later request."""
    size, content = len(reply.text) + len(reply.answer), dump_json([reply.text, reply.answer])
    tx.execute(
        "INSERT INTO stream_replies (root_id, task_id, seq, size, content)"
        " SELECT ?, ?, ?, ?, ? WHERE EXISTS (SELECT 1 FROM stream_readers WHERE root_id = ?)"
        " ON CONFLICT (root_id, task_id) DO UPDATE"
        " SET seq = excluded.seq, size = excluded.size, content = excluded.content"
        " WHERE stream_replies.seq <= excluded.seq",
        (root_id, reply.task_id, reply.seq, size, content, root_id),
    )


def read_reply(tx: Tx, root_id: str, task_id: str, seq: int, known_size: int) -> ReplyRow | None:
    """Return the reply if it has more than `known_size` characters."""
    row = tx.fetch_one(
        "SELECT content FROM stream_replies"
        " WHERE root_id = ? AND task_id = ? AND seq = ? AND size > ?",
        (root_id, task_id, seq, known_size),
    )
    return ReplyRow(task_id, seq, *load_json(row[0])) if row else None
