"""Waking queued tasks at the rate that their endpoints allow."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from delta_agents.errors import StoreError
from delta_agents.governance.providers.endpoints import (
    EndpointState,
    QueuedRequest,
    select_requests,
)
from delta_agents.governance.status import Status
from delta_agents.runtime.transaction.services import Services
from delta_agents.runtime.transaction.transactions import Transactions
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.waits.endpoint_state import (
    WAKE_TIMEOUT_MS,
    drop_lost_requests,
    format_topic,
    lock_state,
    save_state,
)
from delta_agents.store.billing import endpoints
from delta_agents.store.driver import Row
from delta_agents.store.session import TaskSession

_MIN_INTERVAL_SECONDS = 0.01
"""Bounds the passes per second, however many commits request one."""


class _Plan(NamedTuple):
    selected: list[QueuedRequest]
    stale_task_ids: list[str]
    next_start: int | None


class EndpointScheduler:
    """Any number of engines may run one: a woken task is still admitted under the lock."""

    def __init__(self, services: Services, transactions: Transactions) -> None:
        self._services, self._transactions = services, transactions
        self._cache = services.endpoints
        self._stored_answered: set[str] = set()

    def observe_flags(self, flags: list[Row], change_count: int) -> None:
        """Apply the result of `list_flags`, which covers the commits of other processes.

        Args:
            flags: The rows.
            change_count: The cache's count from before they were read.
        """
        restricted = {endpoint for endpoint, _, is_restricted, _ in flags if is_restricted}
        if change_count != self._cache.change_count:
            restricted |= self._cache.restricted
        self._cache.restricted = restricted
        self._stored_answered = {endpoint for endpoint, has_answered, *_ in flags if has_answered}
        if any(has_queue for *_, has_queue in flags):
            self._cache.changed.set()

    async def save_answered(self) -> None:
        """Record new endpoints for later processes, outside any task's step."""
        if self._cache.answered - self._stored_answered:
            await self._transactions.run_transaction("", self.mark_answered)

    def mark_answered(self, unit_of_work: UnitOfWork) -> None:
        for endpoint in sorted(self._cache.answered - self._stored_answered):
            endpoints.lock_endpoints(unit_of_work.tx)
            endpoints.mark_answered(unit_of_work.tx, endpoint)
            unit_of_work.after_commit(partial(self._stored_answered.add, endpoint))

    async def run_forever(self) -> None:
        timeout_seconds: float | None = None
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_seconds):
                    await self._cache.changed.wait()
            self._cache.changed.clear()
            next_start = None
            try:
                with suppress(StoreError):  # The next sweep requests another pass.
                    next_start = await self._advance_queues()
            except Exception as error:
                self._services.errors.report_error(error, "the queue of a model endpoint")
            await asyncio.sleep(_MIN_INTERVAL_SECONDS)
            timeout_seconds = next_start and (next_start - self._services.clock.now()) / 1000

    async def _advance_queues(self) -> int | None:
        """Returns the next time at which a queued request can start, if one is known."""
        start_times = []
        for endpoint, plan, must_write in await self._transactions.run_query(_read_plans):
            if must_write:
                wake_tasks = partial(_wake_tasks, endpoint)
                start_times.append(await self._transactions.run_transaction("", wake_tasks))
            else:
                start_times.append(plan.next_start)
        return min(filter(None, start_times), default=None)


def _read_plans(session: TaskSession) -> list[tuple[str, _Plan, bool]]:
    plans = []
    for endpoint, _, _, has_queue in endpoints.list_flags(session.tx):
        if has_queue:
            state = endpoints.read_state(session.tx, endpoint)
            has_clock_jumped = state.advance_time(session.now)
            plan = _plan_wakeups(session, endpoint, state, session.now)
            must_write = bool(plan.selected or plan.stale_task_ids or has_clock_jumped)
            plans.append((endpoint, plan, must_write))
    return plans


def _plan_wakeups(session: TaskSession, endpoint: str, state: EndpointState, now: int) -> _Plan:
    drop_lost_requests(session, state, now)
    woken = [
        request
        for request in endpoints.list_woken(session.tx, endpoint, now - WAKE_TIMEOUT_MS)
        if (request.woken_at or 0) < now + WAKE_TIMEOUT_MS
    ]
    queued = endpoints.list_queued(session.tx, endpoint)
    selected, next_start = select_requests(state, woken, queued, now)
    stale_task_ids = [
        request.task_id
        for request in selected
        if not (task := session.find_task(request.task_id))
        or task.status.ended
        or task.status is Status.PAUSED
    ]
    if stale_task_ids:
        selected = [request for request in selected if request.task_id not in stale_task_ids]
        next_start = now
    return _Plan(selected, stale_task_ids, next_start)


def _wake_tasks(endpoint: str, unit_of_work: UnitOfWork) -> int | None:
    state, now = lock_state(unit_of_work, endpoint)
    # A separate session, since the tasks belong to keys that this transaction has not locked.
    plan = _plan_wakeups(TaskSession(unit_of_work.tx, now), endpoint, state, now)
    endpoints.dequeue_tasks(unit_of_work.tx, plan.stale_task_ids)
    for request in plan.selected:
        endpoints.mark_woken(unit_of_work.tx, endpoint, request.task_id, now)
        unit_of_work.notify_topic(format_topic(request.task_id))
        state.served_interactive_last = request.is_interactive
    save_state(unit_of_work, endpoint, state)
    return plan.next_start
