"""Claims and releases the tasks that run in this engine."""

import asyncio
import contextvars
import logging
from collections import OrderedDict
from collections.abc import Coroutine, Iterable
from functools import partial
from typing import Any

from delta_agents.runtime.journal.projection import TaskProjection
from delta_agents.runtime.transaction.task_clock import TaskClock
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.worker.runner import TaskRunner
from delta_agents.runtime.worker.worker_context import WorkerContext
from delta_agents.store.driver import Row, Tx
from delta_agents.store.tasks import task_rows
from delta_agents.store.tasks.task import Task

log = logging.getLogger("delta_agents")
_MAX_RESUME_WARNINGS = 10
_CACHED_TASKS = 256
_CLAIM_BATCH_SIZE = 500
_FINAL_COMMIT_SECONDS = 5
_CANCEL_GRACE_SECONDS = 0.1
"""The time that cancelled calls get to report their outcomes."""


class Dispatcher:
    def __init__(self, worker: WorkerContext, agents: list[str]) -> None:
        self.agents = agents
        """The agents whose tasks this engine claims."""
        self.runners: dict[str, TaskRunner] = {}
        self.draining = False
        self._worker = worker
        self._services = worker.services
        self._limit = self._services.settings.concurrency
        self._jobs: dict[asyncio.Task[None], TaskRunner] = {}
        self._projection_cache: OrderedDict[str, TaskProjection] = OrderedDict()
        self._claiming = 0
        self._stopped = False
        self._drain_deadline = 0.0
        self._opened_at = self._services.clock.now()
        self._resumed_count = 0
        # Tasks that crashed twice start in isolation, so that another crash does not affect other
        # tasks.
        self._crash_looping_tasks: set[str] = set()
        self._crash_loop_slots = 1

    def can_claim(self, task: Task) -> bool:
        """Whether to claim a task in the same transaction that makes it runnable."""
        return self._limit is None and task.recoveries < 2 and self._accepts_task(task)

    def read_task_clock(self, task: Task) -> int | None:
        run = self.runners.get(task.id)
        return run.clock.read_task_time() if run and run.owns_task(task) else None

    def read_monotonic_clock(self) -> float:
        return self._worker.stalls.read_clock()

    def count_free_slots(self) -> int:
        if self.draining or not (self.agents and self._worker.ready.is_set()):
            return 0
        if self._limit is None:
            return _CLAIM_BATCH_SIZE
        working = sum(not run.idle for run in self.runners.values()) + self._claiming
        return min(max(self._limit - working, 0), _CLAIM_BATCH_SIZE)

    def start_runner(self, task: Task, task_clock: TaskClock) -> None:
        if earlier := self.runners.get(task.id):
            earlier.request_step()
        run = self.runners[task.id] = TaskRunner(
            self._worker, self, task, task_clock, self._projection_cache.pop(task.id, None)
        )
        run.ensure_running()
        if task.recoveries >= 2:
            self._crash_looping_tasks.add(task.id)

    def spawn_job(self, runner: TaskRunner, work: Coroutine[Any, Any, None]) -> None:
        if self._stopped:
            work.close()
            return
        # A task must not see the context variables of the caller that opened the engine or woke it.
        job = asyncio.create_task(work, name=runner.task.id, context=contextvars.Context())
        self._jobs[job] = runner
        job.add_done_callback(self._finish_job)

    def request_step(self, task_id: str) -> None:
        if run := self.runners.get(task_id):
            run.request_step()

    def mark_input_pending(self, topics: Iterable[Any]) -> None:
        for topic in topics:
            if run := self.runners.get(topic):
                run.had_input = True

    def cache_projection(self, task_id: str, projection: TaskProjection) -> None:
        """Cache the projection of a task that resumes soon, such as a parent, to save a read."""
        self._projection_cache[task_id] = projection
        if len(self._projection_cache) > _CACHED_TASKS:
            self._projection_cache.popitem(last=False)

    def clear_projections(self) -> None:
        self._projection_cache.clear()

    def record_step(self, runner: TaskRunner) -> None:
        if self._crash_looping_tasks and (runner.idle or not runner.task.recoveries):
            self._clear_crash_looping(runner.task.id)
        if runner.idle and self._limit is not None:
            self._worker.sweep_requested.set()

    def remove_runner(self, runner: TaskRunner) -> None:
        if self.runners.get(runner.task.id) is runner:
            del self.runners[runner.task.id]
        self._clear_crash_looping(runner.task.id)
        if self._limit is not None:
            self._worker.sweep_requested.set()

    async def claim_runnable(self) -> None:
        while capacity := self.count_free_slots():
            slot_count = min(self._crash_loop_slots - len(self._crash_looping_tasks), capacity)
            found = await self._services.driver.run_query(
                partial(self._find_runnable, capacity, slot_count)
            )
            claimed = await asyncio.gather(*(self.claim_task(*item) for item in found[:capacity]))
            if len(found) < capacity or not any(claimed):
                return

    async def claim_task(self, task_id: str, key: str, is_crash_looping: bool = True) -> bool:
        def claim_in_transaction(unit_of_work: UnitOfWork) -> bool:
            task = unit_of_work.find_task(task_id)
            if task is None or not task.runnable or not self._accepts_task(task):
                return False
            if task.recoveries >= 2 and not is_crash_looping:
                return False
            if max(task.created_at, task.active_at) < self._opened_at:
                unit_of_work.after_commit(partial(self._log_resumed, task))
            unit_of_work.claim_task(task)
            return True

        if self._limit is not None and not self.count_free_slots():
            return False
        self._claiming += 1
        try:
            return await self._worker.transactions.run_transaction(key, claim_in_transaction)
        finally:
            self._claiming -= 1

    def begin_drain(self) -> float:
        """Start no more tasks or calls. Returns the loop time at which `drain_ms` expires."""
        if not self.draining:
            seconds = self._services.settings.drain_ms / 1000
            self.draining, self._drain_deadline = True, asyncio.get_running_loop().time() + seconds
        return self._drain_deadline

    async def drain_runners(self) -> bool:
        """Wait for calls in flight, then release every task. False if a thread is still running."""
        await self._wait_for_runners(self.begin_drain() - asyncio.get_running_loop().time())
        for run in self._jobs.values():
            run.abandoning = True
        await self._wait_for_runners(_FINAL_COMMIT_SECONDS, only_owners=True)
        await self._wait_for_runners(_CANCEL_GRACE_SECONDS)
        self._stopped = True
        in_threads = any(
            item.in_thread for run in self._jobs.values() for item in run.commands.in_progress
        )
        for job in self._jobs:
            job.cancel()
        if self._jobs:
            await asyncio.wait(self._jobs, timeout=1)
        return not in_threads

    async def _wait_for_runners(self, seconds: float, only_owners: bool = False) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        for run in self.runners.values():
            run.request_step()
        while self._jobs and (self.runners or not only_owners) and loop.time() < deadline:
            await asyncio.wait(self._jobs, timeout=min(deadline - loop.time(), 0.05))

    def _log_resumed(self, task: Task) -> None:
        """A warning, so that a script with no logging configured shows it."""
        self._resumed_count += 1
        level = logging.WARNING if self._resumed_count <= _MAX_RESUME_WARNINGS else logging.INFO
        log.log(level, "resuming task %s of agent %s from an earlier process", task.id, task.agent)
        if self._resumed_count == _MAX_RESUME_WARNINGS:
            log.warning("further resumed tasks are logged at level INFO")

    def _find_runnable(self, capacity: int, slot_count: int, tx: Tx) -> list[Row]:
        is_crash_looping = (
            task_rows.list_crash_looping(tx, self.agents, slot_count) if slot_count > 0 else []
        )
        return is_crash_looping + task_rows.list_runnable(tx, self.agents, capacity)

    def _accepts_task(self, task: Task) -> bool:
        return not self.draining and task.agent in self.agents and self._worker.ready.is_set()

    def _clear_crash_looping(self, task_id: str) -> None:
        if task_id in self._crash_looping_tasks:
            self._crash_looping_tasks.remove(task_id)
            self._crash_loop_slots += 1
            self._worker.sweep_requested.set()

    def _finish_job(self, job: asyncio.Task[None]) -> None:
        run = self._jobs.pop(job)
        if not job.cancelled() and (error := job.exception()):
            self._services.errors.report_error(error, f"task {run.task.id}")
