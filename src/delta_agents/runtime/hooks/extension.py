"""Connects the callbacks of each agent to the pipeline."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial

from delta_agents.definitions.agent import Agent
from delta_agents.definitions.hooks.declarations import Hooks
from delta_agents.definitions.hooks.values import TaskEnd
from delta_agents.errors import StoreError
from delta_agents.runtime.calls.pipeline import Interceptors
from delta_agents.runtime.hooks.action_calls import intercept_call
from delta_agents.runtime.hooks.caller import AgentCallbacks, CallbackFailure, Caller
from delta_agents.runtime.hooks.gate import HookGate
from delta_agents.runtime.hooks.goals import intercept_goal
from delta_agents.runtime.hooks.incoming_text import IncomingTextGuard
from delta_agents.runtime.hooks.model_pool import ModelPool
from delta_agents.runtime.hooks.model_requests import intercept_request
from delta_agents.runtime.journal import entries, reader
from delta_agents.runtime.registry.agents import ResolvedAgent
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.worker.worker_context import RunnerHandle, WorkerContext
from delta_agents.store.tasks.task import Task

_END_HOOK_TIMEOUT_SECONDS = 30


class HooksExtension:
    """`exit_stack` is unwound after the runners have stopped and before the store closes."""

    def __init__(
        self, worker: WorkerContext, engine_hooks: Sequence[Hooks], exit_stack: AsyncExitStack
    ) -> None:
        self._worker, self._engine_hooks = worker, engine_hooks
        self._models = ModelPool(worker, exit_stack)
        self._end_observers: dict[str, AgentCallbacks] = {}
        self._jobs: set[asyncio.Task[None]] = set()
        exit_stack.push_async_callback(self._wait_for_jobs)

    def build_interceptors(
        self, agent: ResolvedAgent, first_agent: Agent | None
    ) -> Interceptors[RunnerHandle]:
        callbacks = AgentCallbacks(
            self._worker, self._models, agent, self._engine_hooks, first_agent
        )
        if callbacks["after_task"]:
            if not self._end_observers:
                self._worker.transactions.commit_listeners.append(self._observe_commit)
            self._end_observers[agent.agent.name] = callbacks
        has_model_hooks = callbacks.has_any("before_model", "after_model", "on_output")
        has_call_hooks = callbacks.has_any("after_call", "on_result")
        return Interceptors(
            partial(intercept_goal, callbacks) if callbacks["on_goal"] else None,
            partial(intercept_request, callbacks) if has_model_hooks else None,
            partial(intercept_call, callbacks) if has_call_hooks else None,
            HookGate(callbacks),
            IncomingTextGuard(callbacks) if agent.agent.guardrails or first_agent else None,
        )

    def _observe_commit(self, unit_of_work: UnitOfWork) -> None:
        for task, _, entry in unit_of_work.recorded:
            is_incomplete = isinstance(entry, entries.TaskFailed | entries.TaskAborted)
            if is_incomplete and task.agent in self._end_observers:
                job = asyncio.create_task(self._report_end(task))
                self._jobs.add(job)
                job.add_done_callback(self._jobs.discard)

    async def _report_end(self, task: Task) -> None:
        """Run the `after_task` hooks of a task that failed or was aborted."""
        worker, callbacks = self._worker, self._end_observers[task.agent]
        end = TaskEnd(task.status, code=task.code, reason=task.reason)
        try:
            async with asyncio.timeout(_END_HOOK_TIMEOUT_SECONDS):
                spec = await worker.transactions.run_query(
                    lambda session: reader.read_task_spec(session.tx, task)
                )
                caller = Caller(callbacks, task.id, task.key, spec, None)
                for callback in callbacks["after_task"]:
                    with suppress(CallbackFailure):  # It has been reported.
                        await caller.call_hook(callback, end)
        except (TimeoutError, StoreError) as error:
            worker.services.errors.report_error(error, "the after_task hook")

    async def _wait_for_jobs(self) -> None:
        if self._jobs:
            await asyncio.wait(self._jobs)
