"""Starting a queued batch item as a task."""

import base64

from delta_agents.governance.ledger import decode_budget
from delta_agents.runtime.lifecycle.start import start_or_queue_goal
from delta_agents.runtime.operations.operator_actions import retry_task
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.tasks import attachments, batch_rows
from delta_agents.text import load_json


def start_item(batch_id: str, index: int, unit_of_work: UnitOfWork) -> None:
    """Start an item if it is still queued, its batch has a free slot, and its key is idle.

    An item never joins its agent's queue, so every other goal of its key has priority.
    """
    tx = unit_of_work.tx
    batch = batch_rows.lock_batch(tx, batch_id)
    if not batch or batch.state != "running" or batch.running >= batch.concurrency:
        return
    item = batch_rows.find_item(tx, batch_id, index)
    if not item or item.state != "queued":
        return
    # After a handoff, the active agent differs from the batch's agent, and must be idle too.
    if not all(task.slot for task in unit_of_work.active.values()):
        return
    if item.task_id:
        task = unit_of_work.find_task(item.task_id)
        if task and not task.retried_by:
            budget = decode_budget(load_json(item.task_spec)) if item.task_spec else None
            retry_task(unit_of_work, task, budget, None)
        else:  # Its journal was pruned, and a new start could repeat its effects.
            batch_rows.set_item_state(tx, batch, item, "failed", item.task_id)
            batch_rows.save_batch(tx, batch)
        return
    task_spec = load_json(item.task_spec or "")
    task_spec["batch_index"] = index
    if "attachments" in task_spec:
        for digest, data in load_json(batch_rows.read_files(tx, batch_id, index)).items():
            attachments.store_attachment(tx, item.key, digest, base64.b64decode(data))
    start_or_queue_goal(unit_of_work, task_spec)
