"""Breaker and rate limits for requests that running callbacks make, and that so cannot queue."""

import asyncio
from contextlib import suppress
from functools import partial

from delta_agents.errors import StoreError
from delta_agents.governance.providers.endpoints import INTERACTIVE_WAIT_MS
from delta_agents.models.base import Model, ModelError
from delta_agents.runtime.transaction.commands import RequestModel
from delta_agents.runtime.transaction.services import Services
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.waits.endpoint_state import (
    drop_lost_requests,
    format_callback_request_id,
    is_tracked,
    lock_model_state,
    save_state,
)
from delta_agents.runtime.waits.provider_outcomes import must_record, record_request
from delta_agents.runtime.worker.worker_context import WorkerContext
from delta_agents.store.session import TaskSession

_POLL_MS = 100
_MAX_SLEEP_MS = 2000


class EndpointUnavailableError(ModelError):
    """No request was sent, because the endpoint's breaker stayed open."""

    def __init__(self, model_name: str, cause: str) -> None:
        message = f"model {model_name!r} was not available within provider_wait_ms: {cause}"
        super().__init__(message, fault="overloaded", billed=False)


class DirectRequest:
    """One request and its retries.

    Args:
        worker: The engine.
        key: The key that its transactions run under.
        task_id: The callback's task, or None during submission.
        wait_ms: The goal's `provider_wait_ms`, if it has one.
    """

    def __init__(
        self, worker: WorkerContext, key: str, task_id: str | None, wait_ms: int | None
    ) -> None:
        self._services, self._transactions = worker.services, worker.transactions
        self._key, self._task_id = key, task_id
        self._request_id = ""
        self._wait_seconds = _get_wait_ms(worker.services, wait_ms) / 1000
        self._deadline: float | None = None

    def start_outage_wait(self) -> bool:
        """Return whether any of `provider_wait_ms` remains, measured from the first call."""
        now = self._services.clock.monotonic()
        if self._deadline is None:
            self._deadline = now + self._wait_seconds
        return now < self._deadline

    async def wait_for_admission(self, command: RequestModel, is_turn: bool = False) -> None:
        """Count `command` against its endpoint, once that has capacity.

        Args:
            command: The request. Its `held` tokens are counted.
            is_turn: It is the task's own request, whose outcome the task's step records.

        Raises:
            EndpointUnavailableError: The breaker is open past `provider_wait_ms`.
        """

        def admit_request(unit_of_work: UnitOfWork) -> tuple[int, int | None, str | None]:
            endpoint, state, now = lock_model_state(unit_of_work, command.model)
            drop_lost_requests(TaskSession(unit_of_work.tx, now), state, now)
            # The request that the callback runs around may be the probe, which waits for it.
            state.breaker.remove_request(self._task_id or "")
            start = state.compute_start_time(command.held.tokens, now)
            if start == now:
                name = self._task_id if is_turn else None
                self._request_id = name or format_callback_request_id(unit_of_work, now)
                state.add_request(self._request_id, command.held.tokens, now)
                save_state(unit_of_work, endpoint, state)
            return now, start, state.breaker.error if state.breaker.is_open else None

        command.admitted_at, self._request_id = None, ""
        while is_tracked(self._services, command.model):
            try:
                admission = await self._transactions.run_transaction(self._key, admit_request)
            except StoreError:
                if not self._task_id:
                    raise  # The caller that submits the goal gets the error.
                await asyncio.sleep(_POLL_MS / 1000)  # A store outage stalls a task.
                continue
            now, start, outage = admission
            if start == now:
                command.admitted_at = now
                return
            if outage is not None and not self.start_outage_wait():
                raise EndpointUnavailableError(command.model.name, outage)
            await asyncio.sleep(min(start - now if start else _POLL_MS, _MAX_SLEEP_MS) / 1000)

    async def record_outcome(self, command: RequestModel) -> bool:
        """Return True if it failed at no cost because the endpoint is unavailable."""
        if command.reply is None and command.error is None:
            if self._request_id:
                with suppress(StoreError):  # The admission expires.
                    withdraw = partial(_withdraw_request, self._request_id, command.model)
                    await self._transactions.run_transaction(self._key, withdraw)
        elif must_record(self._services, command):
            with suppress(StoreError):  # The reply is paid for, and the admission expires.
                return await self._transactions.run_transaction(
                    self._key,
                    lambda unit_of_work: record_request(unit_of_work, self._request_id, command),
                )
        return False


def _withdraw_request(request_id: str, model: Model, unit_of_work: UnitOfWork) -> None:
    """A cancelled or budget-refused request is no evidence of the endpoint's health."""
    endpoint, state, _ = lock_model_state(unit_of_work, model)
    state.breaker.remove_request(request_id)
    save_state(unit_of_work, endpoint, state)


def _get_wait_ms(services: Services, goal_wait_ms: int | None) -> int:
    choices = (goal_wait_ms, services.settings.provider_wait_ms, INTERACTIVE_WAIT_MS)
    return next(model_choice for model_choice in choices if model_choice is not None)
