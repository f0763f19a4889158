"""Procrastinate's worker, on the store's connections."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, LiteralString

import procrastinate
from procrastinate.connector import BaseAsyncConnector, Notify
from psycopg.rows import dict_row

from delta_agents.errors import StoreError
from delta_agents.store.driver import Listener
from delta_agents.store.postgres.database import Database
from delta_agents.store.postgres.notifications import NotificationListener
from delta_agents.store.postgres.transaction import JOB, TIMER_JOB, WRITE, PostgresTx
from delta_agents.text import dump_json

_CLAIM_CONCURRENCY = 32
_POLL_SECONDS = 0.5
"""Nothing notifies a worker when a scheduled job becomes due."""


class _Connector(BaseAsyncConnector):
    """Runs Procrastinate's queries on the store's connections, and so in the store's schema."""

    def __init__(self, database: Database, notifications: NotificationListener) -> None:
        self._database = database
        self._notifications = notifications

    async def execute_query_all_async(
        self, query: LiteralString, **arguments: Any
    ) -> list[dict[str, Any]]:
        def run_query(tx: PostgresTx) -> list[dict[str, Any]]:
            tx.set_parameter(
                "synchronous_commit", "off"
            )  # Losing a job's progress only repeats a hint.
            tx.send_statements()
            cursor = tx.connection.cursor(row_factory=dict_row).execute(query, arguments)
            rows = cursor.fetchall() if cursor.description else []
            tx.commit()
            return rows

        return await self._database.run_in_thread(
            self._database.background_threads, WRITE, run_query
        )

    async def execute_query_one_async(
        self, query: LiteralString, **arguments: Any
    ) -> dict[str, Any]:
        return (await self.execute_query_all_async(query, **arguments))[0]

    async def execute_query_async(self, query: LiteralString, **arguments: Any) -> None:
        # These are heartbeats and the ends of jobs. One that failed would stop the worker.
        with suppress(StoreError):
            await self.execute_query_all_async(query, **arguments)

    async def listen_notify(self, on_notification: Notify, channels: Iterable[str]) -> None:
        notified = asyncio.Event()
        for channel in channels:
            self._notifications.add_callback(channel, notified.set)
        while await notified.wait():
            notified.clear()
            await on_notification(
                channel="", payload=dump_json({"type": "job_inserted", "job_id": 0})
            )


async def run_job_worker(
    database: Database, notifications: NotificationListener, listener: Listener, queues: list[str]
) -> None:
    """A job ends once its task is claimed, so draining and leases never depend on Procrastinate."""
    app = procrastinate.App(connector=_Connector(database, notifications))

    @app.task(name=JOB)
    async def offer_task(task_id: str) -> None:
        with suppress(StoreError):  # The engine's sweep finds the task later.
            await listener.offer_task(task_id)

    @app.task(name=TIMER_JOB)
    async def end_due_waits() -> None:
        listener.handle_scheduled_job()

    await app.run_worker_async(
        queues=queues,
        concurrency=_CLAIM_CONCURRENCY,
        fetch_job_polling_interval=_POLL_SECONDS,
        delete_jobs="always",
        install_signal_handlers=False,
    )
