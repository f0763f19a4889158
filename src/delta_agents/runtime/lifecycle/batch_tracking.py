"""Keeping a batch item's state equal to its task's, in the transaction that changes the task."""

from delta_agents.governance.accounts import select_account_axes
from delta_agents.governance.amount import Amount
from delta_agents.governance.status import Status
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.tasks import batch_rows
from delta_agents.store.tasks.task import Task
from delta_agents.text import dump_json, load_json

_ACCOUNT_CODES = ("budget_exhausted", "account_closed")


def update_batch_item(unit_of_work: UnitOfWork, task: Task) -> None:
    """Record that the root task of an item has started or ended."""
    assert task.account and task.batch_index is not None
    tx = unit_of_work.tx
    batch = batch_rows.lock_batch(tx, task.account)
    item = batch_rows.find_item(tx, task.account, task.batch_index)
    if batch is None or item is None:
        return
    state = task.status.value if task.status.ended else "running"
    batch_rows.set_item_state(tx, batch, item, state, task.id)
    if task.status is Status.COMPLETED:
        total = Amount.from_stored(load_json(batch.completed_spent)).plus(task.ledger.spent)
        batch.completed_spent = dump_json(select_account_axes(total).to_stored())
    elif batch.state == "running" and _is_refused_by_account(task):
        # Every later item would fail in the same way.
        batch.state, batch.code = "blocked", task.code
    batch_rows.save_batch(tx, batch)
    if task.status.ended:
        unit_of_work.left_runnable = True  # The sweep starts the next item.


def _is_refused_by_account(task: Task) -> bool:
    """An item's own budget gives the same code, with a reason that names no account."""
    return task.code in _ACCOUNT_CODES and (task.reason or "").startswith("Account ")
