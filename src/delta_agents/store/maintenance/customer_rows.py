"""Finding the keys, tasks, messages, schedules and tokens of a customer."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from delta_agents.store.driver import Tx
from delta_agents.store.maintenance.customer_tables import Scope, Selection
from delta_agents.store.tasks import task_rows
from delta_agents.store.tasks.task import Task
from delta_agents.text import load_json

_MESSAGE_PARTITIONS = ("sender IS NULL", "sender IS NOT NULL")
"""Each has an index by key, and no index covers both."""
_NO_LIMIT = 2**62


class PendingGoal(NamedTuple):
    """A queued goal, a goal with a start time, or a schedule."""

    id: str
    account: str | None


def list_account_keys(tx: Tx, account: str) -> list[str]:
    return [
        k for (k,) in tx.fetch_all("SELECT key FROM account_keys WHERE account = ?", (account,))
    ]


def is_key_exclusive(tx: Tx, key: str, accounts: Collection[str]) -> bool:
    """Whether every known goal of `key` named one of `accounts`."""
    return bool(key) and all(name in accounts for name in _iter_key_accounts(tx, key))


def _iter_key_accounts(tx: Tx, key: str) -> Iterator[str | None]:
    for table in ("account_keys", "spend_by_key"):
        for (name,) in tx.fetch_all(f"SELECT DISTINCT account FROM {table} WHERE key = ?", (key,)):
            yield name
    yield from (goal.account for goal in list_pending_goals(tx, key))
    yield from (account for _, account in _iter_root_accounts(tx, key))


def list_trees(tx: Tx, key: str, accounts: Collection[str]) -> list[str]:
    """The first root of each chain of retries of `key` that named one of `accounts`."""
    trees = (tree for tree, account in _iter_root_accounts(tx, key) if account in accounts)
    return list(dict.fromkeys(trees))


def _iter_root_accounts(tx: Tx, key: str) -> Iterator[tuple[str, str | None]]:
    sql = "SELECT n, facts FROM tasks WHERE key = ? AND n > ? AND parent_id IS NULL ORDER BY n"
    after = 0
    while rows := tx.fetch_all(f"{sql} LIMIT 1000", (key, after)):
        for _, text in rows:
            facts = load_json(text)
            yield facts["tree"], facts.get("account")
        after = rows[-1][0]


def list_oldest_trees(tx: Tx, key: str, limit: int) -> list[str]:
    sql = "SELECT facts FROM tasks WHERE key = ? ORDER BY n LIMIT ?"
    trees = (load_json(facts)["tree"] for (facts,) in tx.fetch_all(sql, (key, limit)))
    return list(dict.fromkeys(trees))


def read_tree(tx: Tx, tree: str) -> list[Task]:
    """The root `tree`, each retry of it, and the subtasks of all of them."""
    tasks: list[Task] = []
    next_id: str | None = tree
    while next_id and (row := tx.fetch_one(f"{task_rows.SELECT} WHERE id = ?", (next_id,))):
        root = task_rows.from_row(row)
        tasks += [root, *task_rows.list_subtasks(tx, root.id)]
        next_id = root.successor
    return tasks


def list_pending_goals(tx: Tx, key: str) -> list[PendingGoal]:
    """Delegated goals are omitted: aborting their parent withdraws them."""
    rows = tx.fetch_all(
        "SELECT id, assignment FROM messages WHERE key = ? AND recipient >= '' AND is_goal > 0"
        " AND read_at IS NULL AND unsent_at IS NULL"
        " UNION ALL SELECT id, task_spec FROM schedules WHERE key = ?",
        (key, key),
    )
    specs = ((goal_id, load_json(text)) for goal_id, text in rows)
    return [PendingGoal(id_, spec.get("account")) for id_, spec in specs if "parent_id" not in spec]


def list_message_ids(tx: Tx, key: str, limit: int = _NO_LIMIT) -> list[str]:
    return [
        message_id
        for partition in _MESSAGE_PARTITIONS
        for (message_id,) in tx.fetch_all(
            f"SELECT id FROM messages WHERE key = ? AND {partition} LIMIT ?", (key, limit)
        )
    ]


def list_started_goals(tx: Tx, task_ids: Sequence[str]) -> list[str]:
    """List the messages that the tasks used as their goal, or merged into it."""
    sql = "SELECT id FROM messages WHERE became = ?"
    return [item for task_id in task_ids for (item,) in tx.fetch_all(sql, (task_id,))]


def list_orphaned_messages(tx: Tx, key: str, task_ids: Collection[str]) -> list[str]:
    """The mail that `task_ids` sent or read, and unsent goals, whose account is not stored."""
    columns = "id, is_goal, task_id, unsent_at"
    return [
        message_id
        for partition in _MESSAGE_PARTITIONS
        for message_id, is_goal, task_id, unsent_at in tx.fetch_all(
            f"SELECT {columns} FROM messages WHERE key = ? AND {partition}", (key,)
        )
        if (unsent_at is not None if is_goal else task_id in task_ids)
    ]


def list_bound_tokens(tx: Tx, field: str, values: Collection[str]) -> list[str]:
    """The ids of the tokens whose `key` or `account` is in `values`, and of their sessions."""
    rows = tx.fetch_all("SELECT id, details FROM access_tokens")
    token_ids = [item for item, details in rows if load_json(details).get(field) in values]
    session_ids = [item for item, details in rows if any(id_ in details for id_ in token_ids)]
    return token_ids + session_ids


def select_tasks(tasks: Sequence[Task], other_ids: Sequence[str] = ()) -> Selection:
    """Select `tasks`, and the messages or schedules `other_ids`, with their dependent rows."""
    task_ids = [task.id for task in tasks]
    return {
        Scope.TASK_NUMBER: [task.n for task in tasks],
        Scope.TASK_ID: task_ids,
        Scope.TARGET_ID: [*task_ids, *other_ids],
    }


def list_attachment_digests(tx: Tx, user_id: str) -> list[str]:
    sql = "SELECT digest FROM attachment_uses WHERE user_id = ?"
    return [digest for (digest,) in tx.fetch_all(sql, (user_id,))]
