"""The transactions that stop and delete the work of one key."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from delta_agents.governance.status import Status
from delta_agents.runtime.lifecycle import compensation
from delta_agents.runtime.operations.operator_actions import abort_task
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.maintenance import batch_erasure, customer_rows, erasure
from delta_agents.store.tasks.task import Task

TASKS_PER_TRANSACTION = 64
_MESSAGES_PER_TRANSACTION = 128
_REASON = "Its data is being erased."

type AccountFilter = Collection[str] | None
"""The accounts whose work on a key is erased. None selects all of the key's work."""


class Progress(NamedTuple):
    task_count: int = 0
    message_count: int = 0
    unfinished_compensations: tuple[str, ...] = ()
    is_done: bool = False


def abort_work(unit_of_work: UnitOfWork, accounts: AccountFilter) -> Progress:
    """Delete pending goals, so that none starts, and abort the active tasks."""
    tx, key = unit_of_work.tx, unit_of_work.key
    goal_ids = [
        goal.id
        for goal in customer_rows.list_pending_goals(tx, key)
        if accounts is None or goal.account in accounts
    ]
    erasure.delete_targets(tx, key, (), goal_ids)
    unit_of_work.topics += goal_ids
    if accounts is None:
        batch_erasure.abort_queued_items(tx, key)
    for task in _list_active_tasks(unit_of_work, accounts):
        if not (task.parent_id or task.is_compensating):
            abort_task(unit_of_work, task, _REASON)
    return Progress(message_count=sum(goal_id.startswith("msg_") for goal_id in goal_ids))


def is_undoing_steps(active_tasks: Collection[Task], accounts: AccountFilter) -> bool:
    """Whether a compensation can continue without an operator."""
    return any(
        task.is_compensating and task.status in (Status.RUNNING, Status.WAITING)
        for task in active_tasks
        if accounts is None or task.account in accounts
    )


def force_stop(unit_of_work: UnitOfWork, accounts: AccountFilter) -> Progress:
    """Like `abort_work`, but abandon compensations, so that no selected task stays active."""
    message_count, abandoned_ids = abort_work(unit_of_work, accounts).message_count, []
    while remaining := _list_active_tasks(unit_of_work, accounts):
        for task in remaining:
            if task.is_compensating:
                compensation.block_compensation(unit_of_work, task, _REASON)
                abandoned_ids.append(task.id)
        for task in remaining:
            if not task.parent_id:
                abort_task(unit_of_work, task, _REASON)
    unit_of_work.prepare_commit()
    return Progress(0, message_count, tuple(abandoned_ids))


def erase_next_rows(unit_of_work: UnitOfWork) -> Progress:
    """Delete some of a key's tasks or messages, or everything else once none is left."""
    tx, key = unit_of_work.tx, unit_of_work.key
    stopped = force_stop(unit_of_work, None)  # Goals may have arrived since the last transaction.
    trees = customer_rows.list_oldest_trees(tx, key, TASKS_PER_TRANSACTION)
    tasks = [task for tree in trees for task in customer_rows.read_tree(tx, tree)]
    message_ids = customer_rows.list_message_ids(tx, key, _MESSAGES_PER_TRANSACTION)
    erasure.delete_targets(tx, key, tasks, message_ids)
    is_done = not (
        customer_rows.list_oldest_trees(tx, key, 1) or customer_rows.list_message_ids(tx, key, 1)
    )
    if is_done:
        erasure.delete_key(tx, key)
    return stopped._replace(
        task_count=len(tasks),
        message_count=stopped.message_count + len(message_ids),
        is_done=is_done,
    )


def erase_trees(
    unit_of_work: UnitOfWork, trees: Sequence[str], accounts: Collection[str]
) -> Progress:
    """Delete some trees of a key that is kept."""
    tx, key = unit_of_work.tx, unit_of_work.key
    stopped = force_stop(unit_of_work, accounts)
    tasks = [task for tree in trees for task in customer_rows.read_tree(tx, tree)]
    task_ids = [task.id for task in tasks]
    message_ids = [
        *customer_rows.list_started_goals(tx, task_ids),
        *customer_rows.list_orphaned_messages(tx, key, set(task_ids)),
    ]
    erasure.delete_derived_text(tx, key, tasks, unit_of_work.services.clock.new_id("revision"))
    erasure.delete_targets(tx, key, tasks, message_ids)
    return stopped._replace(
        task_count=len(tasks), message_count=stopped.message_count + len(message_ids)
    )


def _list_active_tasks(unit_of_work: UnitOfWork, accounts: AccountFilter) -> list[Task]:
    tasks = unit_of_work.active.values()
    return [task for task in tasks if accounts is None or task.account in accounts]
