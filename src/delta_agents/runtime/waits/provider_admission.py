"""Selects a model whose endpoint has capacity, or else queues the task for one."""

from collections.abc import Sequence
from typing import NamedTuple

from delta_agents.governance.providers.endpoints import (
    BACKGROUND_WAIT_MS,
    INTERACTIVE_WAIT_MS,
    EndpointState,
    QueuedRequest,
)
from delta_agents.governance.waits import Wait, WaitReason
from delta_agents.models.base import Model
from delta_agents.runtime.transaction.commands import RequestModel
from delta_agents.runtime.transaction.step import StepContext, TaskEnded, build_failure
from delta_agents.runtime.waits.endpoint_state import (
    WAKE_TIMEOUT_MS,
    format_topic,
    is_tracked,
    lock_model_state,
    save_state,
)
from delta_agents.store.billing import endpoints

_MIN_RECHECK_MS = 10_000
"""The minimum interval at which a rate-limited task checks whether an outage has begun."""


class _Candidate(NamedTuple):
    model: Model
    endpoint: str
    state: EndpointState
    now: int
    tokens: int
    is_available: bool


def select_model(step: StepContext) -> Model | None:
    """Return the first available model, starting after the one that failed last.

    An endpoint that is open or resuming is skipped. One that is at its rate limit is waited for.

    Returns:
        The model, or None if the task now waits.

    Raises:
        TaskEnded: No model has been available for the task's `provider_wait_ms`.
    """
    models, projection = step.agent.models, step.projection
    first = projection.failed_model_index + 1 if projection.failures else 0
    unavailable: list[_Candidate] = []
    for offset in range(len(models)):
        model = models[(first + offset) % len(models)]
        if not _must_read_state(step, model):
            return model
        candidate = _check_endpoint(step, model, None)
        if candidate.is_available:
            return model
        unavailable.append(candidate)
        if not candidate.state.breaker.concurrency:
            break
    _queue_task(step, unavailable)
    return None


def check_capacity(step: StepContext, model: Model, tokens: int) -> bool:
    """Whether a request that holds `tokens` can start. If not, the task now waits."""
    if not _must_read_state(step, model):
        return True
    candidate = _check_endpoint(step, model, tokens)
    if not candidate.is_available:
        _queue_task(step, [candidate])
    return candidate.is_available


def admit_request(step: StepContext, command: RequestModel) -> None:
    """Count a request that passed `check_capacity` against its endpoint's limits."""
    unit_of_work, task = step.unit_of_work, step.task
    if not _must_read_state(step, command.model):
        return
    endpoint, state, command.admitted_at = lock_model_state(unit_of_work, command.model)
    state.breaker.remove_request(task.id)
    state.add_request(task.id, command.held.tokens, command.admitted_at)
    save_state(unit_of_work, endpoint, state)
    if task.queued_at is not None:
        endpoints.dequeue_tasks(unit_of_work.tx, [task.id])
        task.queued_at = None


def check_provider_deadline(step: StepContext) -> None:
    """Raise `TaskEnded` if the task's requests have been refused for `provider_wait_ms`."""
    since = step.task.unavailable_since
    if since is not None and step.unit_of_work.now >= since + _get_wait_ms(step):
        raise _build_unavailable_failure(step, step.projection.error.message)


def _must_read_state(step: StepContext, model: Model) -> bool:
    """A task that has queued may have seen an outage that its engine's cache has not."""
    return step.task.queued_at is not None or is_tracked(step.unit_of_work.services, model)


def _check_endpoint(step: StepContext, model: Model, tokens: int | None) -> _Candidate:
    tx, task = step.unit_of_work.tx, step.task
    endpoint, state, now = lock_model_state(step.unit_of_work, model)
    state.breaker.remove_request(task.id)  # The entry remains if its engine died.
    queued = None if task.queued_at is None else endpoints.find_request(tx, endpoint, task.id)
    tokens = tokens or (queued.tokens if queued else 0)
    is_available = state.compute_start_time(tokens, now) == now and (
        not state.is_restricted
        or (queued is not None and queued.woken_at is not None)
        or not endpoints.has_queue(tx, endpoint, now - WAKE_TIMEOUT_MS)
    )
    return _Candidate(model, endpoint, state, now, tokens, is_available)


def _queue_task(step: StepContext, candidates: Sequence[_Candidate]) -> None:
    unit_of_work, task, last = step.unit_of_work, step.task, candidates[-1]
    if task.queued_at is None:
        task.queued_at = last.now
    if all(candidate.state.breaker.is_open for candidate in candidates):
        wait = _build_outage_wait(step, candidates, task.queued_at)
    else:
        task.unavailable_since = None
        interval_ms = max(_get_wait_ms(step), _MIN_RECHECK_MS)
        due_at = last.now + interval_ms - (last.now - task.queued_at) % interval_ms
        message = f"Waits for its turn within the rate limit of model {last.model.name!r}."
        wait = Wait(WaitReason.RATE_LIMIT, message, format_topic(task.id), due_at)
    for candidate in candidates:
        request = QueuedRequest(task.id, task.is_interactive, candidate.tokens, None)
        endpoints.enqueue_request(unit_of_work.tx, candidate.endpoint, task.key, request)
        save_state(unit_of_work, candidate.endpoint, candidate.state)
    unit_of_work.start_wait(task, wait)


def _build_outage_wait(step: StepContext, candidates: Sequence[_Candidate], queued_at: int) -> Wait:
    task, now = step.task, candidates[-1].now
    breakers = [candidate.state.breaker for candidate in candidates]
    if task.unavailable_since is None:
        task.unavailable_since = max(queued_at, *(breaker.opened_at for breaker in breakers))
    deadline, error = task.unavailable_since + _get_wait_ms(step), breakers[0].error
    if now >= deadline:
        raise _build_unavailable_failure(step, error)
    if (retry_at := min(breaker.retry_at for breaker in breakers)) > deadline:
        cause = f"Retry-After is {(retry_at - now) / 1000:,.0f} s. {error}"
        raise _build_unavailable_failure(step, cause)
    names = " or ".join(repr(candidate.model.name) for candidate in candidates)
    message = f"Waits for model {names} to be available again. The error was: {error}"
    return Wait(WaitReason.PROVIDER_OUTAGE, message, format_topic(task.id), deadline)


def _get_wait_ms(step: StepContext) -> int:
    task, settings = step.task, step.unit_of_work.services.settings
    for wait_ms in (task.provider_wait_ms, settings.provider_wait_ms):
        if wait_ms is not None:
            return wait_ms
    return INTERACTIVE_WAIT_MS if task.is_interactive else BACKGROUND_WAIT_MS


def _build_unavailable_failure(step: StepContext, error: str) -> TaskEnded:
    return build_failure(
        "provider_unavailable",
        f"No model was available within provider_wait_ms ({_get_wait_ms(step):,} ms); retry "
        f"continues the task. The error was: {error}",
    )
