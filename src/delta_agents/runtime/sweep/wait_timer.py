"""Ending the stored waits that are due or notified, with one timer on the earliest."""

import asyncio
from contextlib import suppress
from functools import partial

from delta_agents.errors import StoreError
from delta_agents.runtime.operations.scheduled_goals import enqueue_scheduled_goal
from delta_agents.runtime.sweep.schedules import start_occurrence
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.worker.worker_context import WorkerContext
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks import schedule_rows, wait_rows
from delta_agents.store.tasks.wait_rows import WaitRow

_JOB_GRACE_MS = 3000
"""The delay after which the sweep treats a scheduled job as lost."""


class WaitTimer:
    """Any number of engines may run one: a wait ends under its key's lock, if it still exists."""

    def __init__(self, worker: WorkerContext) -> None:
        self._worker, self._services = worker, worker.services
        self._transactions = worker.transactions
        self._expired = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._needs_job = True

    def set_timer(self, due_at: int) -> None:
        """Look for due waits at `due_at` in epoch milliseconds, unless an earlier time is set."""
        loop = asyncio.get_running_loop()
        when = loop.time() + (due_at - self._services.clock.now()) / 1000
        if self._timer and self._timer.when() <= when + 0.001:
            return
        if self._timer:
            self._timer.cancel()
        self._timer = loop.call_at(when, self._handle_timeout)

    def handle_scheduled_job(self) -> None:
        self._needs_job = True
        self._expired.set()

    def observe_next_due(self, due_at: int | None) -> None:
        """Apply the result of `read_next_due`, which covers the commits of other processes."""
        if due_at is None:
            return
        if not self._services.driver.has_scheduled_jobs or due_at == 0:
            self.set_timer(due_at)
        elif due_at < self._services.clock.now() - _JOB_GRACE_MS:
            self.handle_scheduled_job()

    async def run_forever(self) -> None:
        await self._worker.ready.wait()
        try:
            while True:
                self._expired.clear()
                try:
                    with suppress(StoreError):  # The sweep sets the timer again.
                        await self._end_due_waits()
                except Exception as error:
                    self._services.errors.report_error(error, "the engine's timer")
                await self._expired.wait()
        finally:
            if self._timer:
                self._timer.cancel()

    def _handle_timeout(self) -> None:
        self._timer = None
        self._expired.set()

    async def _end_due_waits(self) -> None:
        run_transaction = self._transactions.run_transaction
        while True:
            rows, finished, next_due = await self._transactions.run_query(_read_batch)
            if finished:
                await run_transaction("", partial(_delete_notifications, finished))
            elif not rows:
                break
            outcomes = await asyncio.gather(
                *(run_transaction(row.key, partial(_end_stored_wait, row)) for row in rows),
                return_exceptions=True,
            )
            if error := next(filter(None, outcomes), None):
                raise error
        if next_due is not None:
            self.set_timer(next_due)
            if self._needs_job and self._services.driver.has_scheduled_jobs:
                await run_transaction(
                    "", lambda unit_of_work: unit_of_work.schedule_timer(next_due)
                )
        self._needs_job = False


def _read_batch(session: TaskSession) -> tuple[list[WaitRow], list[int], int | None]:
    notified, finished = wait_rows.list_notified(session.tx)
    rows = list(dict.fromkeys(notified + wait_rows.list_due(session.tx, session.now)))
    return rows, finished, wait_rows.read_next_due(session.tx)


def _delete_notifications(numbers: list[int], unit_of_work: UnitOfWork) -> None:
    wait_rows.delete_notifications(unit_of_work.tx, numbers)


def _end_stored_wait(row: WaitRow, unit_of_work: UnitOfWork) -> None:
    if not wait_rows.is_current(unit_of_work.tx, row):
        return
    task = unit_of_work.find_task(row.target_id)
    if task and task.wait and wait_rows.is_indexed(task.wait):
        unit_of_work.end_wait(task, task.wait.reason)
    else:
        wait_rows.delete_wait(unit_of_work.tx, row.target_id)
        is_schedule = row.target_id.startswith(schedule_rows.ID_PREFIX)
        (start_occurrence if is_schedule else enqueue_scheduled_goal)(unit_of_work, row.target_id)
