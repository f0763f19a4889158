"""One transaction of a runner: its input state, and the commands that it has planned."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from delta_agents.definitions.action import CallTarget
from delta_agents.governance.ledger import Shortfall
from delta_agents.governance.status import Status
from delta_agents.models.base import Model
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.call_state import Call
from delta_agents.runtime.journal.projection import TaskProjection
from delta_agents.runtime.registry.agents import ResolvedAgent, ResolvedTools
from delta_agents.runtime.registry.estimator import CostSample, KeyEstimator
from delta_agents.runtime.transaction.commands import Command, RunCallback, WaitCommand
from delta_agents.runtime.transaction.task_clock import TaskClock
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.tasks.task import Task


class TaskEnded(Exception):
    """Raised within a step to end its task."""

    def __init__(self, status: Status, outcome: entries.TaskOutcome) -> None:
        self.status = status
        self.outcome = outcome


class TaskReleased(Exception):
    """Ends the step of a task that its runner no longer owns."""


def build_failure(code: str, reason: str, partial_output: str | None = None) -> TaskEnded:
    outcome = entries.TaskOutcome(code=code, reason=reason, partial_output=partial_output or None)
    return TaskEnded(Status.FAILED, outcome)


def format_exhaustion(task: Task, axis: str, sentence: str, sufficient: int | None = None) -> str:
    """`sufficient` is the limit on `axis` that would have covered the refused call."""
    reason = f"Budget exhausted: {sentence}"
    if axis in (task.defaulted or ()):
        reason += f" The default limit applied; pass budget=Budget({axis}=...) for more"
        reason += ", or Budget(money=...) to limit the bill instead." if axis == "tokens" else "."
        if sufficient:
            reason += f" Budget({axis}={sufficient:_}) would have been enough for this call."
    return reason


def build_budget_failure(
    task: Task, shortfall: Shortfall, subject: str, partial: str | None = None
) -> TaskEnded:
    sentence = shortfall.format_refusal(subject)
    if shortfall.mixes_currencies:
        return build_failure("currency_mismatch", f"Wrong currency: {sentence}")
    amounts = (shortfall.spent, shortfall.held, shortfall.required)
    sufficient = sum(amount for amount in amounts if isinstance(amount, int))
    reason = format_exhaustion(task, shortfall.axis, sentence, sufficient)
    return build_failure("budget_exhausted", reason, partial)


@dataclass(slots=True, eq=False)
class StepContext:
    unit_of_work: UnitOfWork
    task: Task
    projection: TaskProjection
    agent: ResolvedAgent
    tools: ResolvedTools
    task_clock: TaskClock
    permit: Model | None
    """The model whose `max_concurrency` permit the runner holds."""
    finished_waits: dict[tuple[Any, ...], WaitCommand]
    """By `attempt_key`."""
    commands: list[Command]
    cost_samples: list[CostSample]
    remaining_ms: int
    estimator: KeyEstimator
    gates: Sequence[StepGate]

    def get_callback(
        self, key: tuple[Any, ...], function: Callable[[Any, RunCallback], Awaitable[Any]]
    ) -> RunCallback | None:
        """Return the finished callback with `key`, or else schedule `function` and return None."""
        if isinstance(finished := self.finished_waits.get(key), RunCallback):
            return finished
        self.commands.append(RunCallback(key, function))
        return None

    def append_entry(self, entry: entries.Entry) -> None:
        self.unit_of_work.append_entry(self.task, entry)

    def get_time_shortfall(self, need_ms: int) -> Shortfall:
        limiter = self.unit_of_work.get_task(self.task_clock.limiter)
        limit = limiter.ledger.budget.duration_ms or 0
        return Shortfall("duration_ms", limit, limit - self.remaining_ms, 0, need_ms)


class StepGate:
    """Points at which a feature can defer the planner until its `RunCallback` has finished.

    The methods run inside the transaction. One that defers must append a command or an entry, or
    raise `TaskEnded`. The planner then calls it again.
    """

    def defer_planning(self, step: StepContext) -> bool:
        """Return True to defer the task's next request, call or workflow step."""
        return False

    def must_prepare_call(self, call: Call, target: CallTarget) -> bool:
        """Whether `prepare_call` must run before the gateway's verdict on `call` is applied."""
        return False

    def prepare_call(self, step: StepContext, call: Call, target: CallTarget) -> None:
        """Defer `call`, which passed the mandatory checks. It is checked again afterwards."""

    def review_completion(self, step: StepContext, completion: TaskEnded) -> TaskEnded | None:
        """Return how the task ends instead of `completion`, or None to defer its end."""
        return completion
