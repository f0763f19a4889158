"""Polls the store for other processes' commits, dead engines and expired approvals."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from delta_agents.errors import StoreError
from delta_agents.governance.waits import Wait, WaitReason
from delta_agents.runtime.lifecycle.terminate import recover_tasks
from delta_agents.runtime.operations import operator_actions
from delta_agents.runtime.queries.event_feed import EventFeed
from delta_agents.runtime.queries.watchers import find_changed_topics
from delta_agents.runtime.registry.directory import Directory, Profile
from delta_agents.runtime.sweep.batch_scheduler import BatchScheduler
from delta_agents.runtime.sweep.wait_timer import WaitTimer
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.waits.endpoint_scheduler import EndpointScheduler
from delta_agents.runtime.worker.dispatcher import Dispatcher
from delta_agents.runtime.worker.rollbacks import block_rolled_back
from delta_agents.runtime.worker.worker_context import WorkerContext
from delta_agents.store.billing import endpoints
from delta_agents.store.driver import Row, Tx
from delta_agents.store.tasks import batch_rows, decision_rows, stream_rows, task_rows, wait_rows
from delta_agents.store.tasks.stream_rows import ReaderRow
from delta_agents.store.tasks.task import Task
from delta_agents.store.teams import registry

log = logging.getLogger("delta_agents")
TICK_SECONDS = 0.5
_BATCH_SIZE = 256


class Sweeper:
    """Notifications only reduce latency: every tick detects the same changes."""

    def __init__(self, worker: WorkerContext, dispatcher: Dispatcher, feed: EventFeed) -> None:
        self.healthy = True
        self.served: set[str] = set()
        """The agents of the engines that are alive."""
        self.repairs: list[Callable[[], Awaitable[None]]] = []
        """Further work for each tick."""
        self._worker, self._services = worker, worker.services
        self._dispatcher, self._feed = dispatcher, feed
        self.wait_timer = WaitTimer(worker)
        self.endpoints = EndpointScheduler(worker.services, worker.transactions)
        self.repairs.append(self.endpoints.save_answered)
        self.batch_scheduler = BatchScheduler(worker.transactions, dispatcher)
        self._sweep_requested = worker.sweep_requested
        self._has_external_commits = True
        self._recorded: list[Profile] = []
        self._orphans: set[tuple[str, int]] = set()

    def request_sweep(self) -> None:
        self._sweep_requested.set()

    def request_batch_sweep(self) -> None:
        self.batch_scheduler.has_work = True
        self.request_sweep()

    def notify_external_commit(self) -> None:
        self._has_external_commits = True
        self.request_sweep()

    async def run_forever(self) -> None:
        loop = asyncio.get_running_loop()
        next_tick = loop.time() + TICK_SECONDS
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(next_tick):
                    await self._sweep_requested.wait()
            self._sweep_requested.clear()
            try:
                if loop.time() >= next_tick:
                    next_tick = loop.time() + TICK_SECONDS
                    await self.sweep_once()
                else:
                    await self._process_external_commits()
                self.healthy = True
            except StoreError as error:
                if self.healthy:
                    log.warning("waiting for the store: %s", error)
                self.healthy = False
            except Exception as error:
                self._services.errors.report_error(error, "the engine's sweep")

    async def sweep_once(self) -> None:
        dead = await self.refresh_directory()
        if self._dispatcher.agents:
            for engine_id in sorted(dead):
                await self._recover_dead_engine(engine_id)
            await self._recover_orphans()
            await self._flag_unserved()
            self.batch_scheduler.has_work = bool(
                await self._services.driver.run_query(batch_rows.list_unfinished)
            )
        now = self._services.clock.now()
        for approval_id, key in await self._services.driver.run_query(
            partial(decision_rows.expired_approvals, now=now)
        ):
            await self._worker.transactions.run_transaction(
                key, partial(operator_actions.expire_approval, approval_id=approval_id)
            )
        self._has_external_commits = True
        await self._process_external_commits()
        for repair in self.repairs:
            await repair()

    async def refresh_directory(self) -> set[str]:
        """Reload the agent directory. Returns the dead engines."""

        def read_engines(tx: Tx) -> tuple[list[Profile], set[str], set[str]]:
            engines = registry.read_engines(tx)
            known = engines.keys() | task_rows.list_owners(tx)
            alive = self._services.driver.filter_live_engines(tx, known)
            served = {agent for engine in alive for agent in engines.get(engine, ())}
            return (
                [Profile.from_stored(profile) for profile in registry.read_profiles(tx)],
                served,
                known - alive,
            )

        recorded, served, dead = await self._services.driver.run_query(read_engines)
        if (recorded, served) != (self._recorded, self.served):
            self._recorded, self.served = recorded, served
            self._services.registry.directory = Directory(
                self._services.registry.profiles, recorded, served
            )
        return dead - {self._services.engine_id}

    async def _process_external_commits(self) -> None:
        if self._has_external_commits:
            self._has_external_commits = False
            topics, runners = self._worker.watchers.list_topics(), dict(self._dispatcher.runners)

            def read_changes(
                tx: Tx,
            ) -> tuple[list[str], list[Row], int | None, list[Row], list[ReaderRow]]:
                owned = task_rows.list_owned_by(tx, self._services.engine_id) if runners else []
                next_due = wait_rows.read_next_due(tx) if self._dispatcher.agents else None
                flags = endpoints.list_flags(tx) if self._dispatcher.agents else []
                readers = stream_rows.list_readers(tx) if self._dispatcher.agents else []
                return find_changed_topics(tx, topics), owned, next_due, flags, readers

            change_count = self._services.endpoints.change_count
            changed, owned, next_due, flags, readers = await self._services.driver.run_query(
                read_changes
            )
            self.endpoints.observe_flags(flags, change_count)
            self.wait_timer.observe_next_due(next_due)
            self._worker.watchers.notify_topics(changed)
            self._feed.notify_commit()
            versions = {task_id: version for task_id, _, version in owned}
            for task_id, runner in runners.items():
                if task_id not in versions or versions[task_id] > runner.task.version:
                    runner.request_step()
            await self._worker.live_replies.update_remote_readers(
                readers, self._services.clock.now()
            )
        await self._dispatcher.claim_runnable()
        await self.batch_scheduler.start_items()

    async def _recover_dead_engine(self, engine_id: str) -> None:
        owned = await self._services.driver.run_query(
            partial(task_rows.list_owned_by, engine_id=engine_id)
        )

        def recover_in_transaction(unit_of_work: UnitOfWork) -> None:
            if not self._services.driver.filter_live_engines(unit_of_work.tx, [engine_id]):
                self._recover_tasks(
                    unit_of_work,
                    [task for task in unit_of_work.active.values() if task.owner == engine_id],
                )

        def delete_engine(unit_of_work: UnitOfWork) -> None:
            if not self._services.driver.filter_live_engines(unit_of_work.tx, [engine_id]):
                registry.delete_engine(unit_of_work.tx, engine_id)

        keys = list(dict.fromkeys(key for _, key, _ in owned))
        for start in range(0, len(keys), _BATCH_SIZE):
            await asyncio.gather(
                *(
                    self._worker.transactions.run_transaction(key, recover_in_transaction)
                    for key in keys[start : start + _BATCH_SIZE]
                )
            )
        await self._worker.transactions.run_transaction("", delete_engine)

    async def _recover_orphans(self) -> None:
        """Recover tasks that this engine owns with no runner, as after a lost commit response."""
        owned = await self._services.driver.run_query(
            partial(task_rows.list_owned_by, engine_id=self._services.engine_id)
        )
        unattended_tasks = {
            (task_id, v): key
            for task_id, key, v in owned
            if task_id not in self._dispatcher.runners
        }

        def recover_in_transaction(task_id: str, version: int, unit_of_work: UnitOfWork) -> None:
            task = unit_of_work.get_task(task_id)
            if task.version == version and task_id not in self._dispatcher.runners:
                self._recover_tasks(unit_of_work, [task])

        for task_version in sorted(unattended_tasks.keys() & self._orphans):
            await self._worker.transactions.run_transaction(
                unattended_tasks[task_version], partial(recover_in_transaction, *task_version)
            )
        self._orphans = set(unattended_tasks)

    def _recover_tasks(self, unit_of_work: UnitOfWork, orphans: list[Task]) -> None:
        """A row that is older than this engine's last commit to it is stale, not orphaned."""
        released = self._worker.released
        stale = [task for task in orphans if task.seq < released.get_entry_count(task.id)]
        for task in stale:
            block_rolled_back(unit_of_work, task, released.get_entry_count(task.id))

        def forget_stale() -> None:
            for task in stale:
                released.remove_task(task.id)

        unit_of_work.after_commit(forget_stale)
        recover_tasks(unit_of_work, [task for task in orphans if task not in stale])

    async def _flag_unserved(self) -> None:
        """Block, with a reason, tasks whose agent a deploy has removed. A claim unblocks them."""
        removed_agents = [
            profile.name
            for profile in self._recorded
            if profile.name not in self._services.registry.directory.profiles
            and not self._services.agents.keys().isdisjoint(profile.engine_agents)
        ]

        def block_unserved(task_id: str, unit_of_work: UnitOfWork) -> None:
            task = unit_of_work.get_task(task_id)
            if task.runnable:
                reason = (
                    f"No live engine defines agent {task.agent!r}. Start one that does, with "
                    "`delta-agents worker module:app`, or abort the task."
                )
                unit_of_work.start_wait(task, Wait(WaitReason.NO_WORKER, reason))

        if removed_agents:
            for task_id, key in await self._services.driver.run_query(
                partial(task_rows.list_unclaimed, agents=removed_agents)
            ):
                await self._worker.transactions.run_transaction(
                    key, partial(block_unserved, task_id)
                )
