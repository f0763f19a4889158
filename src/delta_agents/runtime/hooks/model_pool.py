"""The models that hooks name at run time."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from delta_agents.models.base import Model
from delta_agents.runtime.registry.agents import resolve_models
from delta_agents.runtime.worker.worker_context import RunnerHandle, WorkerContext


class ModelPool:
    def __init__(self, worker: WorkerContext, exit_stack: AsyncExitStack) -> None:
        self._semaphores, self._exit_stack = worker.model_semaphores, exit_stack
        self._models_by_name: dict[str, Model] = {}
        self._open_models: set[Model] = set()
        self._open_lock = asyncio.Lock()

    async def open_model(self, choice: str | Model) -> Model:
        """Return the model for `choice`. It stays open until the engine closes."""
        model = resolve_models([choice], self._models_by_name)[0]
        model.check()
        async with self._open_lock:
            if model not in self._open_models:
                await model.open()
                self._open_models.add(model)
                self._exit_stack.push_async_callback(model.close)
        return model

    @asynccontextmanager
    async def limit_concurrency(
        self, model: Model, runner: RunnerHandle | None
    ) -> AsyncIterator[None]:
        """Keep a request within the `max_concurrency` of `model`."""
        if not model.max_concurrency or (runner and runner.commands.permit is model):
            yield
            return
        if runner:  # Waiting for one permit while holding another could deadlock.
            runner.commands.hold_permit(None)
        async with self._semaphores.setdefault(model, asyncio.Semaphore(model.max_concurrency)):
            yield
