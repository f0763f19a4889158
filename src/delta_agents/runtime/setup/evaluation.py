"""Running an agent's per-task functions, outside any transaction."""

import asyncio
import inspect
from collections.abc import Callable, Collection, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from dataclasses import dataclass
from typing import Any

from delta_agents.definitions.action import Action
from delta_agents.definitions.callback import Callback
from delta_agents.definitions.toolset import TaskToolset, Toolset
from delta_agents.errors import ConfigurationError
from delta_agents.runtime.journal import entries
from delta_agents.runtime.registry.agents import ResolvedAgent
from delta_agents.runtime.validation import check_size
from delta_agents.runtime.worker.callbacks import CallbackContext, run_callback
from delta_agents.runtime.worker.worker_context import RunnerHandle
from delta_agents.text import replace_surrogates


@dataclass(frozen=True, slots=True)
class TaskSetup:
    agent: ResolvedAgent
    """A copy that also has the actions of the per-task toolsets."""
    configuration: entries.TaskConfigured


class SetupEvaluator:
    """Builds one `TaskSetup`. Every context that it opens is closed by `stack`."""

    def __init__(self, runner: RunnerHandle, stack: AsyncExitStack) -> None:
        self.subject = "the setup"
        """The name of the callback that ran last, for the reason of a failure."""
        self._runner, self._worker, self._stack = runner, runner.worker, stack
        self._agent = runner.worker.services.agents[runner.task.agent]
        self._condition_results: dict[Callback, bool] = {}

    async def evaluate_setup(
        self, scope: Collection[str], recorded: entries.TaskConfigured | None
    ) -> TaskSetup:
        """Open resources and toolsets. With `recorded`, reuse its text and its choice."""
        definition = self._agent.agent
        if definition.resources:
            await self._open_resources(definition.resources)
        actions: dict[str, list[Action]] = {}
        for name, toolset in definition.task_toolsets.items():
            if recorded:
                if chosen := set((recorded.toolset_actions or {}).get(name, ())):
                    opened = await self._open_toolset(toolset)
                    actions[name] = [
                        opened_toolset
                        for opened_toolset in opened
                        if not chosen.isdisjoint(opened_toolset.names)
                    ]
            elif name in scope and await self._check_conditions(toolset.conditions):
                opened = await self._open_toolset(toolset)
                actions[name] = [
                    opened_toolset
                    for opened_toolset in opened
                    if await self._is_selected(opened_toolset)
                ]
        agent = self._agent.copy_for_task(
            [other_action for group in actions.values() for other_action in group]
        )
        configuration = recorded or entries.TaskConfigured(
            excluded_actions=[
                name
                for name, action in self._agent.actions.items()
                if any(alias in scope for alias in action.names)
                and not await self._is_selected(action)
            ],
            toolset_actions={
                name: [other_action.name for other_action in group]
                for name, group in actions.items()
            }
            or None,
            instructions=await self._evaluate_instructions(),
        )
        return TaskSetup(agent, configuration)

    async def _evaluate_instructions(self) -> str:
        if "workflow" in self._runner.task_spec:
            return ""  # No model reads them.
        parts = []
        for callback in self._agent.agent.instruction_functions:
            part = await self._run_callback(callback)
            if not isinstance(part, str | None):
                raise ConfigurationError(f"it returned a {type(part).__name__}, not text or None")
            parts += [replace_surrogates(part)] if part and part.strip() else []
        text = "\n\n".join(parts)
        check_size(text, "the text", self._worker.services.settings.max_payload_bytes)
        return text

    async def _is_selected(self, action: Action) -> bool:
        if not await self._check_conditions(action.conditions):
            return False
        for predicate in action.filters:
            if not await self._run_callback(predicate, action):
                return False
        return True

    async def _check_conditions(self, conditions: Sequence[Callback]) -> bool:
        for condition in conditions:
            if condition not in self._condition_results:
                self._condition_results[condition] = bool(await self._run_callback(condition))
            if not self._condition_results[condition]:
                return False
        return True

    async def _open_toolset(self, toolset: TaskToolset) -> Sequence[Action]:
        members = await self._open_value(toolset.factory)
        built = Toolset([] if members is None else [members] if callable(members) else members)
        if built.task_toolsets:
            raise ConfigurationError("it returned another per-task toolset; return its actions")
        actions = list(built.actions)
        for source in built.sources:
            actions += await self._stack.enter_async_context(source.connect())
        return toolset.modify_actions(actions)

    async def _open_resources(self, factory: Callback) -> None:
        # `factory` must see the engine's value, even if the previous runner has not closed its own.
        by_task, task_id = self._worker.task_resources, self._runner.task.id
        slot = by_task[task_id] = [self._worker.resources]

        def remove_resources() -> None:
            if by_task.get(task_id) is slot:  # The task's next runner may have replaced it.
                del by_task[task_id]

        self._stack.callback(remove_resources)
        slot[0] = await self._open_value(factory)

    async def _open_value(self, callback: Callback) -> Any:
        """Return the value of `callback`. A context manager or a generator is entered first."""
        value = await self._run_callback(callback)
        if inspect.isasyncgen(value):
            value = asynccontextmanager(lambda generator=value: generator)()
        elif inspect.isgenerator(value):
            value = contextmanager(lambda generator=value: generator)()
        if isinstance(value, AbstractAsyncContextManager):
            return await self._stack.enter_async_context(value)
        if not isinstance(value, AbstractContextManager):
            return value
        entering = self._run_in_thread(value.__enter__)

        async def exit_context() -> None:
            await asyncio.wait([entering])  # A thread continues after its task is cancelled.
            if entering.exception() is None:
                await self._run_in_thread(value.__exit__, None, None, None)

        self._stack.push_async_callback(exit_context)
        return await asyncio.shield(entering)

    def _run_in_thread(self, function: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        return loop.run_in_executor(self._worker.threads, function, *arguments)

    async def _run_callback(self, callback: Callback, *arguments: Any) -> Any:
        self.subject, task = callback.name, self._runner.task
        context = CallbackContext(self._worker, callback, task.id, task.key, self._runner.task_spec)
        return await run_callback(self._worker, callback, context, *arguments)
