"""Starting the items of batches in the capacity that other goals leave free."""

import asyncio
from functools import partial

from delta_agents.runtime.operations.batch_items import start_item
from delta_agents.runtime.operations.operator_actions import abort_task
from delta_agents.runtime.transaction.transactions import Transactions
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.worker.dispatcher import Dispatcher
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks import batch_rows, task_rows

_ABORT_SLICE_SIZE = 200


class BatchScheduler:
    """Any number of engines may run one: each start is checked under the batch's lock."""

    def __init__(self, transactions: Transactions, dispatcher: Dispatcher) -> None:
        self.has_work = False
        """While it is false, `start_items` reads nothing. Each tick sets it from the store."""
        self._transactions, self._dispatcher = transactions, dispatcher

    async def start_items(self) -> None:
        if not (self.has_work and (slot_count := self._dispatcher.count_free_slots())):
            return
        starts, aborted_ids = await self._transactions.run_query(
            partial(self._select_items, slot_count)
        )
        await asyncio.gather(
            *(
                self._transactions.run_transaction(key, partial(start_item, batch_id, index))
                for batch_id, key, index in starts
            )
        )
        for batch_id in aborted_ids:  # The process that aborted it may have died meanwhile.
            await self.abort_slice(batch_id)

    async def abort_slice(self, batch_id: str) -> bool:
        """Abort the running items and some queued ones. Returns whether queued items remain."""
        run_transaction = self._transactions.run_transaction
        tasks = await self._transactions.run_query(
            lambda session: batch_rows.list_running_tasks(session.tx, batch_id)
        )
        await asyncio.gather(
            *(run_transaction(key, partial(_abort_item, task_id)) for task_id, key, *_ in tasks)
        )
        return await run_transaction("", partial(_abort_queued_items, batch_id))

    def _select_items(
        self, slot_count: int, session: TaskSession
    ) -> tuple[list[tuple[str, str, int]], list[str]]:
        tx, agents = session.tx, self._dispatcher.agents
        batches = batch_rows.list_unfinished(tx)
        slot_count -= len(task_rows.list_runnable(tx, agents, slot_count))
        starts: list[tuple[str, str, int]] = []
        # The batch with the fewest running items has priority, so that none starves.
        for batch in sorted(batches, key=lambda each: (each.running, each.last_end_order)):
            limit = min(batch.concurrency - batch.running, batch.queued, slot_count - len(starts))
            if limit > 0 and batch.state == "running" and batch.agent in agents:
                starts += [
                    (batch.id, *item) for item in batch_rows.list_startable(tx, batch, limit)
                ]
        return starts, [batch.id for batch in batches if batch.state == "aborted"]


def _abort_item(task_id: str, unit_of_work: UnitOfWork) -> None:
    if (task := unit_of_work.find_task(task_id)) and not task.is_compensating:
        abort_task(unit_of_work, task, "Its batch was aborted.")


def _abort_queued_items(batch_id: str, unit_of_work: UnitOfWork) -> bool:
    tx = unit_of_work.tx
    if not (batch := batch_rows.lock_batch(tx, batch_id)):
        return False
    for item in batch_rows.list_items(tx, batch_id, -1, _ABORT_SLICE_SIZE, "queued"):
        # An item that was queued for a retry keeps the result of its failed task.
        state = "failed" if item.task_id else "aborted"
        batch_rows.set_item_state(tx, batch, item, state, item.task_id)
    batch_rows.save_batch(tx, batch)
    return batch.queued > 0
