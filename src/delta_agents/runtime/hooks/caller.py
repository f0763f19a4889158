"""Calling an agent's callbacks, and mapping their exceptions to failure codes."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Any

from delta_agents.definitions.agent import Agent
from delta_agents.definitions.callback import Callback
from delta_agents.definitions.hooks.declarations import Guardrail, Hooks
from delta_agents.definitions.hooks.values import ModelRetry, Refusal
from delta_agents.errors import BudgetError, ConfigurationError
from delta_agents.models.base import ModelError
from delta_agents.runtime.hooks.context import FundedContext
from delta_agents.runtime.hooks.funding import (
    CallbackAbandonedError,
    Funds,
    TaskFunds,
    is_cancelling,
)
from delta_agents.runtime.hooks.model_pool import ModelPool
from delta_agents.runtime.journal.task_spec import TaskSpec
from delta_agents.runtime.registry.agents import ResolvedAgent
from delta_agents.runtime.worker.callbacks import run_callback
from delta_agents.runtime.worker.worker_context import RunnerHandle, WorkerContext
from delta_agents.text import dump_json, replace_surrogates, truncate_text

_MAX_REASON_LENGTH = 1000


class CallbackFailure(Exception):
    """A callback refused, raised or returned an unusable value."""

    def __init__(self, code: str, reason: str) -> None:
        self.code, self.reason = code, reason[0].upper() + reason[1:]

    @property
    def failure(self) -> tuple[str, str]:
        """The value for `Command.failure`."""
        return self.code, self.reason


def format_message(error: BaseException) -> str:
    return truncate_text(replace_surrogates(str(error)), _MAX_REASON_LENGTH) or "no reason given"


class AgentCallbacks:
    """The callbacks of one agent by point, in the order in which they run."""

    def __init__(
        self,
        worker: WorkerContext,
        models: ModelPool,
        agent: ResolvedAgent,
        engine_hooks: Sequence[Hooks],
        first_agent: Agent | None,
    ) -> None:
        self.worker, self.models, self.agent = worker, models, agent
        self._by_point: defaultdict[str, list[Callback]] = defaultdict(list)
        inherited = first_agent.guardrails if first_agent else ()
        own = [each for each in agent.agent.guardrails if each not in inherited]
        self._guarding_agents = {agent.agent.name}
        if first_agent and not any("on_goal" in each.callbacks for each in own):
            self._guarding_agents.add(first_agent.name)
        guarding_names = [agent.agent.name, first_agent and first_agent.name]
        self.mail_marker = dump_json({"guarded_for": guarding_names})
        groups: list[Hooks | Guardrail] = [
            *engine_hooks,
            *agent.agent.hooks,
            *inherited,
            *own,
        ]
        for group in groups:
            for point, callback in group.callbacks.items():
                callbacks = self._by_point[point]
                # Hooks nest: the first to run before an operation is the last to run after it.
                callbacks.insert(0 if point.startswith("after_") else len(callbacks), callback)

    def __getitem__(self, point: str) -> Sequence[Callback]:
        return self._by_point.get(point, ())

    def has_any(self, *points: str) -> bool:
        return any(point in self._by_point for point in points)

    def must_guard_goal(self, spec: TaskSpec) -> bool:
        """True for a delegated goal, and for one whose submitter did not run these guardrails."""
        return bool(self["on_goal"]) and spec.get("guarded_for") not in self._guarding_agents

    def create_caller(self, runner: RunnerHandle, funds: TaskFunds | None = None) -> Caller:
        task = runner.task
        return Caller(self, task.id, task.key, runner.task_spec, funds or TaskFunds(runner))


@dataclass(frozen=True, slots=True)
class Caller:
    """Calls callbacks for one task, or for one goal that is being submitted."""

    callbacks: AgentCallbacks
    task_id: str | None
    key: str
    task_spec: TaskSpec
    funds: Funds | None

    async def call_hook(
        self,
        callback: Callback,
        *arguments: Any,
        result_type: type | UnionType = object,
        allows_retry: bool = False,
    ) -> Any:
        """Return the value of `callback`.

        Raises:
            CallbackFailure: It raised, or its value is not a `result_type`.
            ModelRetry: It raised this, and `allows_retry` is set.
        """
        worker = self.callbacks.worker
        context = FundedContext(
            worker,
            callback,
            self.task_id,
            self.key,
            self.task_spec,
            self.callbacks.models,
            self.funds,
        )
        try:
            value = await run_callback(worker, callback, context, *arguments)
        except GeneratorExit, KeyboardInterrupt:
            raise
        except BaseException as error:
            is_cancelled = isinstance(error, asyncio.CancelledError) and is_cancelling()
            if is_cancelled or (allows_retry and isinstance(error, ModelRetry)):
                raise
            raise self.describe_exception(callback.name, error) from error
        finally:
            await context.close_context()
        if not isinstance(value, result_type):
            names = [item.__name__ for item in getattr(result_type, "__args__", [result_type])]
            expected = " or ".join(names).replace("NoneType", "None")
            reason = f"{callback.name} returned {type(value).__name__}; it must return {expected}."
            raise CallbackFailure("hook_failed", reason)
        return value

    async def guard_text(self, point: str, text: str) -> str:
        """Return `text` after each guardrail at `point`. Raises `CallbackFailure`."""
        for callback in self.callbacks[point]:
            try:
                text = replace_surrogates(await self.call_hook(callback, text, result_type=str))
            except CallbackFailure as failure:
                if failure.code != "budget_exhausted":
                    failure.code = "guardrail_tripped"
                raise
        return text

    def describe_exception(self, origin: str, error: BaseException) -> CallbackFailure:
        """An exception's text may quote the guarded input, so most keep only their type."""
        if isinstance(error, Refusal):
            return CallbackFailure("hook_refused", f"{origin} refused: {format_message(error)}")
        if isinstance(error, BudgetError):
            reason = f"Budget exhausted in {origin}: {format_message(error)}"
            return CallbackFailure("budget_exhausted", reason)
        if not isinstance(error, CallbackAbandonedError):
            self.callbacks.worker.services.errors.report_error(error, origin)
        detail = "."
        if isinstance(error, ConfigurationError):
            detail = f": {format_message(error)}"
        elif isinstance(error, ModelError):
            detail = f" ({error.fault})."
        return CallbackFailure("hook_failed", f"{origin} raised {type(error).__name__}{detail}")
