"""Dispatch on Procrastinate. A job is only a hint: the task's row decides who runs it."""

import asyncio
import importlib
import logging
from collections.abc import Collection
from contextlib import suppress

from delta_agents.errors import StoreError
from delta_agents.store.driver import Listener
from delta_agents.store.postgres.database import Database
from delta_agents.store.postgres.job_migrations import apply_deferred_migrations
from delta_agents.store.postgres.notifications import NotificationListener
from delta_agents.store.postgres.transaction import (
    JOB,
    READ,
    WRITE,
    PostgresTx,
    format_queue_name,
    format_timer_queue_name,
)
lazy from delta_agents.store.postgres.job_worker import run_job_worker

log = logging.getLogger("delta_agents")
_POLL_SECONDS = 1
_CLEANUP_SECONDS = 60
_ANY_JOB = "SELECT 1 FROM procrastinate_jobs WHERE status = 'todo' AND queue_name = ANY (?) LIMIT 1"
# Jobs of dead workers, and hints that no worker will consume.
_DELETE_STALE_JOBS = (
    "DELETE FROM procrastinate_jobs WHERE id IN (SELECT id FROM procrastinate_jobs j"
    " WHERE (status = 'doing' AND worker_id IS NULL)"
    f" OR (status = 'todo' AND task_name = '{JOB}' AND NOT EXISTS"
    " (SELECT 1 FROM tasks t WHERE t.id = j.args ->> 'task_id' AND t.runnable = 1))"
    " FOR UPDATE SKIP LOCKED)"
)


class Jobs:
    """Runs a worker once there are jobs for it. Until then, the engine's sweep claims tasks.

    So a script, or an engine that claims all its own tasks, never imports Procrastinate.
    """

    def __init__(
        self,
        database: Database,
        notifications: NotificationListener,
        listener: Listener,
        agents: Collection[str],
    ) -> None:
        self._database = database
        self._queues = [format_queue_name(database.address, agent) for agent in agents]
        if agents:
            self._queues.append(format_timer_queue_name(database.address))
        self._stopping = False
        self._background_tasks = [
            asyncio.create_task(coroutine)
            for coroutine in (self._run_worker(notifications, listener), self._run_cleanup())
        ]

    async def stop_workers(self) -> None:
        self._stopping = True
        for task in self._background_tasks:
            task.cancel()
        await asyncio.gather(*self._background_tasks, return_exceptions=True)

    async def _run_worker(self, notifications: NotificationListener, listener: Listener) -> None:
        database, queues = self._database, self._queues
        # A worker that fails while it is cancelled raises the failure.
        while queues and not self._stopping:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                if await database.run_in_thread(
                    database.background_threads, READ, lambda tx: tx.fetch_one(_ANY_JOB, [queues])
                ):
                    await asyncio.to_thread(importlib.import_module, "procrastinate")
                    await run_job_worker(database, notifications, listener, queues)
            except StoreError as error:
                log.info("the job worker will start again: %s", error)

    async def _run_cleanup(self) -> None:
        def commit_cleanup(tx: PostgresTx) -> None:
            apply_deferred_migrations(tx, self._database.address)
            delete_stale_rows(tx)
            tx.commit()

        while True:
            await asyncio.sleep(_CLEANUP_SECONDS)
            with suppress(StoreError):
                await self._database.run_in_thread(
                    self._database.background_threads, WRITE, commit_cleanup
                )


def delete_stale_rows(tx: PostgresTx) -> None:
    """Delete the rows of dead processes."""
    tx.execute(
        "DELETE FROM procrastinate_workers WHERE last_heartbeat < now() - make_interval(secs => ?)",
        (_CLEANUP_SECONDS,),
    )
    tx.execute(_DELETE_STALE_JOBS)
    tx.execute("DELETE FROM receipts WHERE at < now() - interval '30 days'")
