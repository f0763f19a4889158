"""Resolutions of unknown outcomes that a model has not been sent yet."""

from collections.abc import Iterable
from typing import NamedTuple

from delta_agents.store.driver import Tx
from delta_agents.store.tasks.task import Task
from delta_agents.text import dump_json, load_json


class Notice(NamedTuple):
    unknown_id: str
    agent: str
    """The conversation's agent, or else `get_recipient` of a task in `tree`."""
    tree: str
    """The tree that made the call."""
    for_conversation: int
    """1 if it is for the agent's next root task, 0 if it is for the agent's task in `tree`."""
    action: str
    happened: int
    text: str


_COLUMNS = "unknown_id, agent, tree, for_conversation, action, happened, text"
"""In the order of the fields of `Notice`."""
VISIBLE = "key = ? AND (tree = ? OR for_conversation = 1)"


def get_recipient(task: Task) -> str:
    """Empty for a root, since after a handoff its first agent may also run a subtask."""
    return task.agent if task.parent_id else ""


def insert_notices(tx: Tx, key: str, notices: Iterable[Notice]) -> None:
    for notice in notices:
        tx.execute(
            f"INSERT INTO resolution_notices (key, {_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (key, *notice[:-1], dump_json(notice.text)),
        )


def list_notices(tx: Tx, task: Task) -> list[Notice]:
    """The notices for `task`, oldest first."""
    rows = tx.fetch_all(
        f"SELECT {_COLUMNS} FROM resolution_notices WHERE key = ? AND"
        " (for_conversation = 0 AND tree = ? AND agent = ? OR for_conversation = 1 AND agent = ?)"
        " ORDER BY n",
        (task.key, task.tree, get_recipient(task), task.conversation_agent),
    )
    return [
        notice._replace(text=load_json(notice.text))
        for notice in map(Notice._make, rows)
        if not (notice.for_conversation and task.parent_id)
    ]


def delete_notices(tx: Tx, key: str, notices: Iterable[Notice]) -> None:
    for notice in notices:
        tx.execute(
            "DELETE FROM resolution_notices"
            " WHERE key = ? AND agent = ? AND unknown_id = ? AND for_conversation = ?",
            (key, notice.agent, notice.unknown_id, notice.for_conversation),
        )
