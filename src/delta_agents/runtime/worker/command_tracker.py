"""A runner's commands, from when they are planned until their outcomes have been committed."""

import asyncio
from collections.abc import Callable
from typing import Any

from delta_agents.governance.amount import ZERO
from delta_agents.models.base import Model
from delta_agents.runtime.calls.delegation import DelegationRequest
from delta_agents.runtime.journal.call_state import SubtaskState
from delta_agents.runtime.journal.projection import TaskProjection
from delta_agents.runtime.registry.estimator import KeyEstimator
from delta_agents.runtime.transaction.commands import (
    Command,
    InvokeAction,
    RequestModel,
    WaitCommand,
)
from delta_agents.runtime.worker.stalls import StallMonitor


def select_unsettled(completed_commands: list[Command]) -> list[Command]:
    """Omit the commands that timed out: each becomes a late command when it returns."""
    return [command for command in completed_commands if not command.timed_out]


class CommandTracker:
    def __init__(
        self,
        estimator: KeyEstimator,
        stalls: StallMonitor,
        model_semaphores: dict[Model, asyncio.Semaphore],
    ) -> None:
        self.planned: list[Command] = []
        self.in_progress: dict[Command, None] = {}
        self.completed_commands: list[Command] = []
        self.late_commands: list[Command] = []
        self.finished_wait: WaitCommand | None = None
        self.finished_waits: dict[tuple[Any, ...], WaitCommand] = {}
        self.delegation_requests: dict[
            str, tuple[DelegationRequest, asyncio.Future[SubtaskState]]
        ] = {}
        self.permit: Model | None = None
        self._stalls = stalls
        self._model_semaphores = model_semaphores
        self._estimator = estimator

    def plan_command(self, command: Command) -> None:
        self.planned.append(command)
        if isinstance(command, WaitCommand):
            self.finished_wait = command

    def start_commands(self, on_timeout: Callable[[], None]) -> list[Command]:
        """Return the planned commands, which the caller must execute."""
        commands, self.planned = self.planned, []
        for command in commands:
            self.in_progress[command] = None
            if command.timeout_ms is not None:
                self._start_timer(command, command.timeout_ms / 1000, on_timeout)
        return commands

    def complete_command(self, command: Command) -> None:
        del self.in_progress[command]
        if command.timer:
            command.timer.cancel()
        if isinstance(command, RequestModel):
            self.hold_permit(None)
        elif isinstance(command, WaitCommand):
            self.finished_wait, self.finished_waits[command.attempt_key] = None, command
        elif isinstance(command, InvokeAction) and not command.abandoned:
            self._record_cost_sample(command)
        if not command.abandoned:
            self.completed_commands.append(command)
        elif not isinstance(command, WaitCommand):
            self.late_commands.append(command)

    def has_outcome(self) -> bool:
        """Whether an action or tool completed most recently."""
        return (
            isinstance(self.completed_commands[-1], InvokeAction)
            if self.completed_commands
            else bool(self.late_commands)
        )

    def resolve_delegations(self, projection: TaskProjection) -> None:
        """Resume each action whose subtask has finished."""
        for ref, (_, future) in self.delegation_requests.items():
            if projection.is_subtask_finished(ref) and not future.done():
                future.set_result(projection.subtasks[ref])

    def hold_permit(self, model: Model | None) -> None:
        if self.permit:
            self._model_semaphores[self.permit].release()
        self.permit = model

    def abandon_all(self) -> None:
        for command in list(self.in_progress):
            self._abandon_command(command)

    def abandon_for_shutdown(self) -> None:
        """The runner no longer owns the task, so every uncommitted outcome is late."""
        self.abandon_all()
        unsettled = [*select_unsettled(self.completed_commands), *self.planned]
        self.late_commands += [
            command for command in unsettled if not isinstance(command, WaitCommand)
        ]
        self.completed_commands, self.planned = [], []
        self.hold_permit(None)

    def _record_cost_sample(self, command: InvokeAction) -> None:
        raised = command.outcome is None or command.outcome.is_error
        if raised and command.unaffordable:
            return
        cost, failed = command.reported, raised and not command.raised_action_error
        if cost and command.reserved is not ZERO:
            # Its reservation depends on its arguments, and the next call makes its own.
            cost = cost.get_excess_over(command.reserved)
        self._estimator.cost_samples.append(
            self._estimator.describe_call(
                command.action, command.elapsed_ms, cost, raised=raised, failed=failed
            )
        )

    def _start_timer(
        self, command: Command, seconds: float, on_timeout: Callable[[], None]
    ) -> None:
        """The timeout is extended by the time for which other calls block the event loop."""
        stalls = self._stalls
        baseline = stalls.total_seconds - command.stall_seconds

        def check_timeout() -> None:
            extension = stalls.total_seconds - command.stall_seconds - baseline
            if extension >= 0.001:
                self._start_timer(command, extension, on_timeout)
            else:
                self._handle_timeout(command, on_timeout)

        command.timer = asyncio.get_running_loop().call_later(seconds, check_timeout)

    def _handle_timeout(self, command: Command, on_timeout: Callable[[], None]) -> None:
        if command.abandoned:
            return
        command.timed_out, command.elapsed_ms = True, round(command.timeout_ms or 0)
        if isinstance(command, InvokeAction):
            self._record_cost_sample(command)
        self._abandon_command(command)
        self.completed_commands.append(command)
        on_timeout()

    def _abandon_command(self, command: Command) -> None:
        if command.abandoned:
            return
        command.abandoned = True
        if isinstance(command, InvokeAction):
            for request, future in self.delegation_requests.values():
                if request.call == command.call:
                    future.cancel()
        # A thread cannot be stopped, so its job continues and reports a late outcome.
        if command.job and not command.in_thread:
            command.job.cancel()
