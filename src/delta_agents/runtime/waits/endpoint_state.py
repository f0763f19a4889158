"""Reading and writing an endpoint's shared state within a transaction."""

from functools import partial

from delta_agents.governance.providers.endpoints import EndpointState
from delta_agents.governance.providers.rate_limits import NO_LIMITS, RateLimits
from delta_agents.models.base import Model
from delta_agents.runtime.lifecycle.settlement import MODEL_HOLD
from delta_agents.runtime.transaction.services import Services
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.billing import endpoints
from delta_agents.store.session import TaskSession

WAKE_TIMEOUT_MS = 2000
"""How long capacity is kept for a woken task that has not sent its request."""
_CALLBACK_REQUEST_TIMEOUT_MS = 30_000


def format_topic(task_id: str) -> str:
    return f"endpoint turn {task_id}"


def format_callback_request_id(unit_of_work: UnitOfWork, now: int) -> str:
    return f"{unit_of_work.services.clock.new_id('hook')}@{now}"


def drop_lost_requests(session: TaskSession, state: EndpointState, now: int) -> None:
    """Drop requests with no outcome to record, because their task was aborted or engine died."""

    def is_in_flight(request_id: str) -> bool:
        if admitted_at := request_id.partition("@")[2]:
            return abs(now - int(admitted_at)) < _CALLBACK_REQUEST_TIMEOUT_MS
        task = session.find_task(request_id)
        return task is not None and MODEL_HOLD in task.ledger.holds

    state.breaker.in_flight = list(filter(is_in_flight, state.breaker.in_flight))


def is_tracked(services: Services, model: Model) -> bool:
    """False for a healthy endpoint with no known limit. It does not read the store."""
    if model.requests_per_minute or model.tokens_per_minute:
        return True
    cache = services.endpoints
    return bool(cache.restricted) and cache.get_id(model) in cache.restricted


def lock_state(unit_of_work: UnitOfWork, endpoint: str) -> tuple[EndpointState, int]:
    """The endpoint's current state, and the time after any wait for its lock."""
    endpoints.lock_endpoints(unit_of_work.tx)
    state = endpoints.read_state(unit_of_work.tx, endpoint)
    now = unit_of_work.services.clock.now()
    state.advance_time(now)
    return state, now


def lock_model_state(unit_of_work: UnitOfWork, model: Model) -> tuple[str, EndpointState, int]:
    """Like `lock_state`, with the endpoint's id and the limits that `model` declares."""
    endpoint = unit_of_work.services.endpoints.get_id(model)
    state, now = lock_state(unit_of_work, endpoint)
    if (declared := RateLimits(model.requests_per_minute, model.tokens_per_minute)) != NO_LIMITS:
        state.declared, state.declared_at = declared, now
    return endpoint, state, now


def save_state(unit_of_work: UnitOfWork, endpoint: str, state: EndpointState) -> None:
    endpoints.save_state(unit_of_work.tx, endpoint, state)
    cache = unit_of_work.services.endpoints
    unit_of_work.after_commit(partial(cache.record_change, endpoint, state.is_restricted))
    if state.is_restricted and endpoint not in cache.restricted:
        unit_of_work.tx.announce_commit()
