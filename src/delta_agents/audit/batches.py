"""A batch's counts equal its items' states, and each item's state equals its task's."""

from collections.abc import Iterator

from delta_agents.audit.problem import Problem
from delta_agents.store.driver import Tx
from delta_agents.store.tasks import batch_rows
from delta_agents.store.tasks.task import Task

_WRONG_COUNT = " OR ".join(
    f"b.{state} <> (SELECT count(*) FROM batch_items WHERE account = b.id AND state = '{state}')"
    for state in batch_rows.ITEM_STATES
)
_QUERIES = {
    f"SELECT id FROM batches b WHERE {_WRONG_COUNT}": "Its counts differ from its items' states.",
    "SELECT id FROM batches b WHERE NOT EXISTS (SELECT 1 FROM accounts WHERE name = b.id)": (
        "The account that is its ceiling does not exist."
    ),
    "SELECT DISTINCT account FROM batch_items WHERE account NOT IN (SELECT id FROM batches)": (
        "It has items, but no row in the batches table."
    ),
    "SELECT DISTINCT account FROM batch_items i WHERE state = 'running' AND NOT EXISTS"
    " (SELECT 1 FROM tasks t WHERE t.id = i.task_id AND t.ended_at IS NULL)": (
        "It has a running item with no active task."
    ),
}


def check_batch_item(tx: Tx, task: Task) -> Iterator[Problem]:
    """An item that ran twice has two tasks, of which only one can be the item's."""
    if task.batch_index is None or task.successor:
        return
    item = batch_rows.find_item(tx, task.account or "", task.batch_index)
    expected = task.status.value if task.status.ended else "running"
    if item is None or item.task_id != task.id:
        yield Problem("batch", task.id, "Its batch item has another task, or none.")
    elif item.state != expected and (item.state, expected) != ("queued", "failed"):
        yield Problem("batch", task.id, f"It is {task.status}, but its item is {item.state}.")


def check_batches(tx: Tx) -> Iterator[Problem]:
    for sql, message in _QUERIES.items():
        for (batch_id,) in tx.fetch_all(f"{sql} LIMIT 100"):
            yield Problem("batch", batch_id, message)
