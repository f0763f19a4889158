"""The task loop: commit a step, execute its commands, and pass their outcomes to the next."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, Protocol

from delta_agents.errors import StoreError
from delta_agents.governance.status import Status
from delta_agents.runtime.calls.delegation import DelegationRequest
from delta_agents.runtime.history.turn_loader import cache_view
from delta_agents.runtime.journal.call_state import SubtaskState
from delta_agents.runtime.journal.loader import load_projection
from delta_agents.runtime.journal.projection import TaskProjection
from delta_agents.runtime.journal.task_spec import TaskSpec
from delta_agents.runtime.lifecycle.settlement import MODEL_HOLD
from delta_agents.runtime.planner.advance import StepInput, advance_task
from delta_agents.runtime.planner.late_outcomes import settle_late_outcome
from delta_agents.runtime.registry.agents import ResolvedTools
from delta_agents.runtime.registry.estimator import KeyEstimator
from delta_agents.runtime.transaction.commands import Command, InvokeAction
from delta_agents.runtime.transaction.step import StepContext
from delta_agents.runtime.transaction.task_clock import TaskClock, start_clock
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.worker.command_tracker import CommandTracker, select_unsettled
from delta_agents.runtime.worker.executor import execute_command
from delta_agents.runtime.worker.rollbacks import block_rolled_back, report_lost_task
from delta_agents.runtime.worker.runner_clock import RunnerClock
from delta_agents.runtime.worker.task_tools import resolve_tools
from delta_agents.runtime.worker.worker_context import WorkerContext
from delta_agents.store.tasks.task import Task

log = logging.getLogger("delta_agents")
_LEASE_POLL_SECONDS = 0.1
_COMMANDS_PER_YIELD = 8


class RunnerHost(Protocol):
    """A runner's interface to the dispatcher."""

    runners: dict[str, TaskRunner]
    draining: bool

    def spawn_job(self, runner: TaskRunner, work: Coroutine[Any, Any, None]) -> None: ...

    def cache_projection(self, task_id: str, projection: TaskProjection) -> None: ...

    def record_step(self, runner: TaskRunner) -> None: ...

    def remove_runner(self, runner: TaskRunner) -> None: ...


class TaskRunner:
    """Runs one task while it has commands in progress. All durable state is in the store.

    The coroutine that finishes a command commits the next step and executes its command, so a
    sequential task needs only one. Parallel commands and external step requests get their own
    coroutines, of which one at a time runs steps.
    """

    task_spec: TaskSpec

    def __init__(
        self,
        worker: WorkerContext,
        host: RunnerHost,
        task: Task,
        task_clock: TaskClock,
        projection: TaskProjection | None,
    ) -> None:
        self.worker = worker
        self._services = worker.services
        self._host = host
        self.task = task
        self.estimator = KeyEstimator(self._services.estimator, task.key)
        self.commands = CommandTracker(self.estimator, worker.stalls, worker.model_semaphores)
        self.idle = False
        """Whether it only waits for subtasks or for a model's queue, with its clock stopped."""
        self.abandoning = False
        self.had_input = task.status is not Status.RUNNING
        """Whether a caller that starts waiting for the task now may have missed a state change."""
        self.blocking_error: StoreError | None = None
        self._agent = self._services.agents[task.agent]
        self._model_semaphore = (
            self.worker.model_semaphores.get(self._agent.models[0]) if self._agent.models else None
        )
        self._claim = task.claims
        self._committed_seq = max(task.seq, self.worker.released.get_entry_count(task.id))
        self._rolled_back = False
        """Whether the store has lost the commits with the holds of this runner's calls."""
        self._projection = projection
        self._tools: ResolvedTools | None = None
        self._has_ownership = True
        self._is_stepping = False
        self._needs_reload = False
        """Whether the task and its projection have changes that may not have committed."""
        self._deadline_passed = False
        self._step_requested = False
        self._stopped: asyncio.Event | None = None
        self.clock = RunnerClock(worker.stalls, task_clock)
        self.pipeline = worker.get_pipeline(task)

    def await_action[T](self, command: InvokeAction, awaitable: Awaitable[T]) -> Awaitable[T]:
        """Charge the time for which the action blocks the event loop to its own tree only."""
        return self.worker.stalls.measure_action(command, awaitable, self._charge_stall)

    def _charge_stall(self, seconds: float) -> None:
        for runner in self._host.runners.values():
            if runner.task.root_id == self.task.root_id:
                runner.clock.stall_seconds += seconds

    def owns_task(self, task: Task) -> bool:
        return task.owner == self._services.engine_id and task.claims == self._claim

    def request_step(self) -> None:
        """Schedule a step, such as after a commit that changed the task."""
        self._step_requested = self.had_input = True
        self.ensure_running()

    async def run_subtask(self, ref: str, request: DelegationRequest) -> SubtaskState:
        future: asyncio.Future[SubtaskState] = asyncio.get_running_loop().create_future()
        self.commands.delegation_requests[ref] = (request, future)
        self.request_step()
        try:
            return await future
        finally:
            if self.commands.delegation_requests.get(ref) == (request, future):
                del self.commands.delegation_requests[ref]
            self.request_step()

    def spawn_job(self, work: Coroutine[Any, Any, None]) -> None:
        self._host.spawn_job(self, work)

    async def wait_until_stopped(self) -> None:
        """Return once this runner has released the task, and none of its commands is running."""
        if self._has_ownership or self.commands.in_progress:
            self._stopped = self._stopped or asyncio.Event()
            await self._stopped.wait()

    def ensure_running(self) -> None:
        if not self._is_stepping:
            self._is_stepping = True
            self._host.spawn_job(self, self._run_job(None))

    async def _run_job(self, command: Command | None) -> None:
        job, commands_until_yield = asyncio.current_task(), 0
        assert job is not None
        command = command or await self._run_steps()
        while command is not None:
            # Yield periodically, or a fast store and model would starve other tasks. A command
            # that has waited for I/O has yielded already, and another yield only adds latency.
            if not commands_until_yield:
                await asyncio.sleep(0)
                commands_until_yield = _COMMANDS_PER_YIELD
            await execute_command(self, command, job)
            commands_until_yield = (
                _COMMANDS_PER_YIELD if command.elapsed_ms else commands_until_yield - 1
            )
            self.commands.complete_command(command)
            if self._is_stepping or job.cancelling():
                self.ensure_running()
                return
            self._is_stepping = True
            command = await self._run_steps()

    async def _run_steps(self) -> Command | None:
        """Run steps until no input is pending. Returns a command for the caller to execute."""
        tracker = self.commands
        try:
            while self._has_ownership:
                if not await self._run_step():
                    self._stop_runner()
                elif self._step_requested:
                    await asyncio.sleep(0)  # A step may not have yielded to the event loop.
                elif tracker.planned and not self._services.driver.holds_lease():
                    # The step after this detects whether another engine has claimed the task.
                    while not (self._services.driver.holds_lease() or self.abandoning):
                        await asyncio.sleep(_LEASE_POLL_SECONDS)
                else:
                    commands = tracker.start_commands(self.ensure_running)
                    is_idle = not (tracker.completed_commands or tracker.late_commands)
                    own_command = commands.pop(0) if commands and is_idle else None
                    for command in commands:
                        self._host.spawn_job(self, self._run_job(command))
                    if is_idle:
                        return own_command
            while tracker.late_commands and await self._commit_with_retry(
                partial(self._record_late_outcomes, tracker.late_commands[:])
            ):
                pass
        except BaseException:
            self._stop_runner()  # The sweeper recovers a task that has no runner.
            raise
        finally:
            self._is_stepping = False
            if self._stopped and not (self._has_ownership or self.commands.in_progress):
                self._stopped.set()
        return None

    async def _commit_with_retry(self, work: Callable[[UnitOfWork], object]) -> UnitOfWork | None:
        """Retry the commit for the whole of a store outage.

        None only if the engine closes first.
        """
        # Until an action's outcome is committed, a crash would make it unknown.
        delay, urgent = 0.05, self.commands.has_outcome()
        while True:
            if not self.commands.in_progress:  # A call that is running still uses the task's time.
                self.clock.start_wait()
            try:
                return await self.worker.transactions.run_step_transaction(
                    self.task.key, work, urgent
                )
            except StoreError as error:
                if self.abandoning:
                    return None
                if error.permanent:
                    self.blocking_error = error
                    self.worker.watchers.notify_topics([self.task.id])
                log.warning("task %s is stalled: %s", self.task.id, error)
                await asyncio.sleep(delay)
                delay = min(2 * delay, 2)
            finally:
                self.clock.end_wait()

    async def _run_step(self, fault: str | None = None) -> bool:
        """Returns False once this runner no longer owns the task."""
        tracker = self.commands
        if self._model_semaphore and not tracker.permit and not self._model_semaphore.locked():
            # Acquired in case the step starts a model request, which saves a commit.
            await self._model_semaphore.acquire()
            tracker.permit = self._agent.models[0]
        self._step_requested = False
        delegation_requests = (
            {ref: request for ref, (request, _) in tracker.delegation_requests.items()}
            if tracker.delegation_requests
            else {}
        )
        step_input = StepInput(
            tracker.completed_commands[:],
            tracker.late_commands[:],
            tracker.finished_wait,
            tracker.permit,
            delegation_requests,
            self._deadline_passed,
            self._host.draining,
            self.abandoning,
            fault,
        )
        # A batch of writes runs in one caller's context, which predicates must not see.
        run_isolated = contextvars.Context().run
        try:
            unit_of_work = await self._commit_with_retry(
                lambda unit_of_work: run_isolated(
                    self._step_in_transaction, step_input, unit_of_work
                )
            )
        except Exception as error:
            self._services.errors.report_error(error, f"task {self.task.id}")
            return not fault and await self._run_step(type(error).__name__)
        if unit_of_work is None:
            return False
        del (
            tracker.completed_commands[: len(step_input.completed_commands)],
            tracker.late_commands[: len(step_input.late_commands)],
        )
        # Break the reference cycle, so that neither object waits for the garbage collector.
        step, unit_of_work.value = unit_of_work.value, None
        return step is not None and self._adopt_step(step)

    def _step_in_transaction(
        self, step_input: StepInput, unit_of_work: UnitOfWork
    ) -> StepContext | None:
        if self._needs_reload:
            task, self._projection = unit_of_work.find_task(self.task.id), None
        else:
            task = unit_of_work.refresh_task(self.task)
        self._needs_reload = True
        if task is None or task.seq < self._committed_seq:
            self._stop_rolled_back(unit_of_work, task)
            return None
        step = self._advance_task(unit_of_work, task, step_input) if self.owns_task(task) else None
        late_commands = step_input.late_commands
        if step is None or step_input.fault:
            late_commands = [*select_unsettled(step_input.completed_commands), *late_commands]
        for command in late_commands:
            settle_late_outcome(unit_of_work, task, command)
        if step is None or not self.owns_task(task):
            self._save_caches(unit_of_work, step)
        if step and unit_of_work.step_requests and not late_commands:
            unit_of_work.step_requests.pop(task.id, None)
        return step

    def _save_caches(self, unit_of_work: UnitOfWork, step: StepContext | None) -> None:
        """Keep what this runner has learned, in the commit after which it stops."""
        samples = step.cost_samples if step else ()
        self.estimator.save_samples(unit_of_work.tx, samples, unit_of_work.now)
        unit_of_work.after_commit(self.estimator.publish_samples)
        if step and step.task.status.ended and (view := step.projection.view) and view.revision:
            unit_of_work.after_commit(
                partial(cache_view, self._services.conversations, step.task, step.projection, view)
            )

    def _stop_rolled_back(self, unit_of_work: UnitOfWork, task: Task | None) -> None:
        self._rolled_back = True
        unit_of_work.after_commit(partial(self.worker.released.remove_task, self.task.id))
        if task:
            block_rolled_back(unit_of_work, task, self._committed_seq)
        else:
            report_lost_task(unit_of_work, self.task.id)

    def _advance_task(
        self, unit_of_work: UnitOfWork, task: Task, step_input: StepInput
    ) -> StepContext:
        task_clock = self.clock.task_clock
        if task.clock_running:
            # Loading the task may have waited for a lock, and the two clocks must agree.
            unit_of_work.now = self._services.clock.now()
            unit_of_work.task_time_ms = self.clock.read_task_time()
        else:
            unit_of_work.task_time_ms = unit_of_work.get_task_time(task)
            task_clock = start_clock(
                unit_of_work, task, unit_of_work.task_time_ms, self.clock.read_monotonic()
            )
        task.active_at, unit_of_work.task_time_root_id = unit_of_work.task_time_ms, task.root_id
        projection = load_projection(unit_of_work, task, self._projection)
        if self._tools is None:
            self.task_spec = projection.task_spec
            self._tools = resolve_tools(unit_of_work, task, projection, self._agent)
        remaining_ms = task_clock.deadline - unit_of_work.task_time_ms
        step = StepContext(
            unit_of_work, task, projection, self._agent, self._tools, task_clock, step_input.permit,
            self.commands.finished_waits, [], [], remaining_ms, self.estimator, self.pipeline.gates,
        )  # fmt: skip
        advance_task(step, step_input)
        return step

    def _adopt_step(self, step: StepContext) -> bool:
        task, tracker = step.task, self.commands
        self.task, self.blocking_error, self._committed_seq = task, None, task.seq
        self._projection, self._needs_reload = step.projection, False
        self._agent, self._tools = step.agent, step.tools
        for command in step.commands:
            tracker.plan_command(command)
        if not self.owns_task(task):
            self.worker.released.add_task(task)
            if task.owner is None and not task.status.ended:
                self._host.cache_projection(task.id, step.projection)
            return False
        if step.cost_samples:
            self.estimator.cost_samples += step.cost_samples
        if step.permit and MODEL_HOLD not in task.ledger.holds:
            tracker.hold_permit(None)
        if tracker.delegation_requests:
            tracker.resolve_delegations(step.projection)
        clock = self.clock
        if step.task_clock is not clock.task_clock or task.clock_running is (clock.timer is None):
            clock.cancel_timer()
            clock.task_clock, self.idle = step.task_clock, not task.clock_running
            if task.clock_running:
                clock.start_timer(self._handle_deadline)
        self._host.record_step(self)
        return True

    def _handle_deadline(self) -> None:
        # Calls are cancelled here, not after the commit, in case the store is slow or down.
        self._deadline_passed = True
        self.commands.abandon_all()
        self.request_step()

    def _stop_runner(self) -> None:
        self._has_ownership = False
        self.clock.cancel_timer()
        self.commands.abandon_for_shutdown()
        self._host.remove_runner(self)

    def _record_late_outcomes(self, late_commands: list[Command], unit_of_work: UnitOfWork) -> None:
        def remove_late_commands() -> None:
            del self.commands.late_commands[: len(late_commands)]

        unit_of_work.after_commit(remove_late_commands)
        task = unit_of_work.find_task(self.task.id)
        # If the task could not be released, the holds are still open and recovery settles them.
        if task and not (self.owns_task(task) or self._rolled_back):
            for command in late_commands:
                settle_late_outcome(unit_of_work, task, command)
