"""Calling a user's callback outside any transaction, with its `TaskContext`."""

import asyncio
import contextvars
import inspect
from functools import cached_property, partial
from typing import Any

from delta_agents.definitions.callback import Callback
from delta_agents.definitions.task_context import TaskContext
from delta_agents.errors import ConfigurationError
from delta_agents.runtime.journal.deps import decode_deps
from delta_agents.runtime.journal.task_spec import TaskSpec
from delta_agents.runtime.worker.worker_context import WorkerContext
from delta_agents.store.history import state_rows


class CallbackContext(TaskContext[Any]):
    """The context of one call of `callback`."""

    _decode_state: partial[Any] | None = None

    def __init__(
        self,
        worker: WorkerContext,
        callback: Callback,
        task_id: str | None,
        key: str,
        task_spec: TaskSpec,
    ) -> None:
        self._worker, self._callback = worker, callback
        self._task_id, self._key, self._task_spec = task_id, key, task_spec

    @property
    def task_id(self) -> str | None:
        return self._task_id

    @property
    def agent(self) -> str:
        return self._task_spec["agent"]

    @property
    def key(self) -> str | None:
        return self._key or None

    @property
    def is_replay(self) -> bool:
        return self._worker.services.is_replay

    @property
    def resources(self) -> Any:
        return self._worker.get_resources(self._task_id)

    async def load_state(self) -> None:
        agent = self._worker.services.agents.get(self.agent)
        if agent and (state_type := agent.agent.state):
            read_fields = partial(state_rows.read_fields, key=self._key)
            fields = await self._worker.services.driver.run_query(read_fields)
            self._decode_state = partial(state_type.decode_fields, fields)

    @cached_property
    def state(self) -> Any:
        if self._decode_state is None:
            raise ConfigurationError(f"ctx.state needs Agent({self.agent!r}, state_type=...)")
        return self._decode_state()

    @cached_property
    def deps(self) -> Any:
        spec = self._task_spec
        if "deps" not in spec:
            return None
        return decode_deps(spec["deps"], spec["deps_type"], self._callback.deps_type)


async def run_callback(
    worker: WorkerContext, callback: Callback, context: CallbackContext, *arguments: Any
) -> Any:
    """Return the value of `callback`, or raise its exception.

    A sync function runs in a thread, so that it cannot block the event loop or the deadline.
    """
    if callback.takes_context:
        await context.load_state()
        arguments = (context, *arguments)
    if callback.is_async:
        return await callback.function(*arguments)
    value, error = await asyncio.get_running_loop().run_in_executor(
        worker.threads, contextvars.copy_context().run, _call_in_thread, callback, arguments
    )
    if error:
        raise error
    return await value if inspect.isawaitable(value) else value


def _call_in_thread(
    callback: Callback, arguments: tuple[Any, ...]
) -> tuple[Any, BaseException | None]:
    # Returned rather than raised: a future cannot carry StopIteration.
    try:
        return callback.function(*arguments), None
    except BaseException as error:
        return None, error
