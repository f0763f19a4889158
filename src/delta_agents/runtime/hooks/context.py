"""The `HookContext` of one callback, with `ask_model`."""

import asyncio
import concurrent.futures
import threading
from typing import Any

from delta_agents.definitions.callback import Callback
from delta_agents.definitions.task_context import HookContext
from delta_agents.errors import ConfigurationError, ConflictError, InvalidArgumentError
from delta_agents.governance.amount import Amount
from delta_agents.models.base import Model, ModelError
from delta_agents.models.bounds import compute_message_bound
from delta_agents.models.messages import Message, Reply, Request
from delta_agents.models.reasoning_blocks import strip_reasoning
from delta_agents.runtime.hooks.direct_requests import DirectRequest
from delta_agents.runtime.hooks.funding import Funds
from delta_agents.runtime.hooks.model_pool import ModelPool
from delta_agents.runtime.journal.task_spec import TaskSpec
from delta_agents.runtime.planner.turns import compute_actual_cost
from delta_agents.runtime.transaction.commands import RequestModel
from delta_agents.runtime.worker.callbacks import CallbackContext
from delta_agents.runtime.worker.worker_context import WorkerContext
from delta_agents.text import replace_surrogates


class FundedContext(CallbackContext, HookContext[Any]):
    """`funds` is None if the task has ended."""

    def __init__(
        self,
        worker: WorkerContext,
        callback: Callback,
        task_id: str | None,
        key: str,
        task_spec: TaskSpec,
        models: ModelPool,
        funds: Funds | None,
    ) -> None:
        super().__init__(worker, callback, task_id, key, task_spec)
        self._models, self._funds = models, funds
        self._stored_key, self._submission_wait_ms = key, task_spec.get("provider_wait_ms")
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self._jobs: set[asyncio.Task[str]] = set()

    @property
    def resources(self) -> Any:
        # The resources of an ended task are being closed.
        return self._worker.resources if self._funds is None else super().resources

    def ask_model(
        self,
        prompt: str,
        *,
        instructions: str = "",
        model: str | Model | None = None,
        max_output_tokens: int = 256,
    ) -> Any:
        if not (isinstance(prompt, str) and isinstance(instructions, str)):
            raise InvalidArgumentError("the prompt and instructions of ask_model must be text")
        if not isinstance(max_output_tokens, int) or max_output_tokens < 1:
            raise InvalidArgumentError("max_output_tokens of ask_model must be a positive integer")
        messages = [Message("user", replace_surrogates(prompt))]
        request = Request(
            replace_surrogates(instructions), messages, (), max_output_tokens, self.agent
        )
        coroutine = self._run_job(model, request)
        if threading.get_ident() == self._loop_thread:
            return coroutine
        try:
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
        except concurrent.futures.CancelledError:
            raise asyncio.CancelledError from None

    async def close_context(self) -> None:
        """Cancel and settle the requests that outlive the callback, and refuse new ones."""
        self._funds = None
        if jobs := [job for job in self._jobs if not job.done()]:
            for job in jobs:
                job.cancel()
            await asyncio.wait(jobs)

    async def _run_job(self, choice: str | Model | None, request: Request) -> str:
        if self._funds is None:
            raise ConflictError("ask_model cannot be used once its callback or its task has ended")
        job = asyncio.create_task(self._request_text(self._funds, choice, request))
        self._jobs.add(job)
        return await job

    async def _request_text(
        self, funds: Funds, choice: str | Model | None, request: Request
    ) -> str:
        services = self._worker.services
        choice = choice or next(iter(services.agents[self.agent].models), None)
        if choice is None:
            raise ConfigurationError(f"agent {self.agent!r} has no model; pass ask_model(model=)")
        model = await self._models.open_model(choice)
        request.max_output_tokens = min(request.max_output_tokens, model.max_output_tokens)
        reply = await self._request_with_retries(funds, model, request)
        if reply.stop != "end":
            cause = (
                "was cut off; raise max_output_tokens" if reply.stop == "cut" else "is a refusal"
            )
            raise ModelError(f"the reply to ask_model {cause}", fault="permanent")
        return strip_reasoning(replace_surrogates(reply.text))

    async def _request_with_retries(self, funds: Funds, model: Model, request: Request) -> Reply:
        settings, retry_count = self._worker.services.settings, 0
        task = funds.runner.task if funds.runner else None
        wait_ms = task.provider_wait_ms if task else self._submission_wait_ms
        direct = DirectRequest(self._worker, self._stored_key, self.task_id, wait_ms)
        input_bound = model.preamble_tokens(request.instructions, ())
        input_bound += compute_message_bound(request.messages[0])
        worst_case = Amount(input_bound + request.max_output_tokens)
        while True:
            command = RequestModel(model, request, worst_case, 0)
            await direct.wait_for_admission(command)
            try:
                await self._send_request(funds, command, input_bound)
            finally:
                is_outage = await direct.record_outcome(command)
            if (error := command.error) is None:
                assert command.reply
                return command.reply
            if is_outage:
                if not direct.start_outage_wait():
                    raise error
                backoff_ms = settings.backoff_ms  # The breaker adds its own cooldown.
            else:
                is_transient = error.fault in ("overloaded", "transient")
                if not is_transient or retry_count >= settings.model_retries:
                    raise error
                backoff_ms = settings.backoff_ms * 2**retry_count
                retry_count += 1
            await asyncio.sleep(backoff_ms / 1000)

    async def _send_request(self, funds: Funds, command: RequestModel, input_bound: int) -> None:
        """Set the reply or the error of `command`."""
        hold_name, model = self._worker.services.clock.new_id("hook"), command.model
        try:
            await funds.add_hold(hold_name, model, input_bound, command.request.max_output_tokens)
            async with self._models.limit_concurrency(model, funds.runner):
                command.started = self._loop.time()
                command.reply = await model.request(command.request)
        except ModelError as error:
            command.error = error
        finally:
            await funds.settle_hold(hold_name, compute_actual_cost(command, 0))
