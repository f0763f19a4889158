"""Updates an endpoint's state from the outcome of a model request."""

from delta_agents.governance.providers.rate_limits import NO_LIMITS
from delta_agents.models.base import ModelError
from delta_agents.models.messages import Reply
from delta_agents.runtime.transaction.commands import RequestModel
from delta_agents.runtime.transaction.services import Services
from delta_agents.runtime.transaction.step import StepContext
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.waits.endpoint_state import is_tracked, lock_model_state, save_state
from delta_agents.store.billing import endpoints
from delta_agents.text import replace_surrogates, truncate_text

_OUTAGE_FAULTS = ("overloaded", "transient")
_MAX_ERROR_LENGTH = 300


def record_outcome(step: StepContext, command: RequestModel) -> bool:
    """Update the endpoint's circuit breaker and rate window.

    Returns:
        True if the request failed at no cost because the endpoint is unavailable. Such a failure
        is bounded by `provider_wait_ms`, and any other by `model_retries`.
    """
    unit_of_work, task = step.unit_of_work, step.task
    if task.unavailable_since is not None and not _is_failure(*_get_outcome(command)):
        task.unavailable_since = None
    if not must_record(unit_of_work.services, command):
        return False
    is_outage = record_request(unit_of_work, task.id, command)
    if is_outage and task.unavailable_since is None:
        task.unavailable_since = unit_of_work.services.clock.now()
    return is_outage


def must_record(services: Services, command: RequestModel) -> bool:
    """Whether the outcome needs `record_request`. Also marks an endpoint that has responded."""
    error, reply = _get_outcome(command)
    if reply or (error and error.connected):
        services.endpoints.answered.add(services.endpoints.get_id(command.model))
    reported = reply.rate_limits if reply else error and error.rate_limits
    return bool(
        _is_failure(error, reply)
        or (reported and reported.needs_metering())
        or command.admitted_at is not None
        or is_tracked(services, command.model)
    )


def record_request(unit_of_work: UnitOfWork, request_id: str, command: RequestModel) -> bool:
    """`record_outcome` for any request. `request_id` is the one that it was admitted under."""
    model, (error, reply) = command.model, _get_outcome(command)
    has_failed = _is_failure(error, reply)
    if not _has_answered(unit_of_work, unit_of_work.services.endpoints.get_id(model)):
        return False  # A wrong address is more likely than an outage.
    reported = reply.rate_limits if reply else error and error.rate_limits
    is_near_limit = bool(reported and reported.needs_metering())
    endpoint, state, now = lock_model_state(unit_of_work, model)
    was_open = state.breaker.is_open
    if has_failed:
        message = truncate_text(
            replace_surrogates(str(error or "the request timed out")), _MAX_ERROR_LENGTH
        )
        retry_after_ms = round(1000 * min((error and error.retry_after) or 0, 10**9))
        backoff_ms = unit_of_work.services.settings.backoff_ms
        state.breaker.record_failure(request_id, message, retry_after_ms, backoff_ms, now)
    else:
        state.breaker.record_success(request_id)
    was_counted = command.admitted_at is not None and state.limits != NO_LIMITS
    if reported and (is_near_limit or state.learned != NO_LIMITS):
        state.learned, state.learned_at = reported.fill_from(state.learned), now
    if state.limits != NO_LIMITS:
        sent_at, held = command.admitted_at or now - command.elapsed_ms, command.held.tokens
        if not was_counted:
            state.window.add_request(state.limits, held, sent_at)
        state.window.settle_request(state.limits, sent_at, held, _count_used_tokens(command), now)
        if reported:
            state.window.reconcile_usage(reported, sent_at)
    save_state(unit_of_work, endpoint, state)

    if not (has_failed and error) or error.billed:
        return False
    # An HTTP 500 from an endpoint that serves other requests may be caused by this request.
    return error.fault == "overloaded" or was_open or bool(error.retry_after)


def _get_outcome(command: RequestModel) -> tuple[ModelError | None, Reply | None]:
    return (None, None) if command.timed_out else (command.error, command.reply)


def _is_failure(error: ModelError | None, reply: Reply | None) -> bool:
    return reply is None and (error is None or error.fault in _OUTAGE_FAULTS)


def _has_answered(unit_of_work: UnitOfWork, endpoint: str) -> bool:
    return endpoint in unit_of_work.services.endpoints.answered or any(
        row[:2] == (endpoint, 1) for row in endpoints.list_flags(unit_of_work.tx)
    )


def _count_used_tokens(command: RequestModel) -> int:
    if command.error and not command.error.billed:
        return 0
    if not (command.reply and (usage := command.reply.usage)):
        return command.held.tokens
    exempt_tokens = 0 if command.model.limits_cached_tokens else usage.cached_tokens
    return min(max(usage.input_tokens + usage.output_tokens - exempt_tokens, 0), 2**40)
