"""A model turn: holds budget for one request, and settles it on the reply or the error."""

from dataclasses import replace

from delta_agents import limits
from delta_agents.errors import ConfigurationError, InvalidArgumentError
from delta_agents.governance.amount import ZERO, Amount, CacheTotals
from delta_agents.governance.cost import MAX_AMOUNT
from delta_agents.governance.ledger import Hold
from delta_agents.governance.sizing import Rates, compute_worst_case
from delta_agents.governance.status import Status
from delta_agents.models.base import Model
from delta_agents.models.messages import Reply, Usage
from delta_agents.models.reasoning_blocks import strip_reasoning
from delta_agents.runtime.billing.funds import hold_funds, hold_model_funds
from delta_agents.runtime.journal import entries, model_text
from delta_agents.runtime.journal.compaction_state import Position
from delta_agents.runtime.journal.projection import REPEATS_TO_STOP
from delta_agents.runtime.lifecycle.resolution_notices import select_notices
from delta_agents.runtime.lifecycle.settlement import (
    MODEL_HOLD,
    record_lost_model_call,
    settle_hold,
)
from delta_agents.runtime.planner import replies
from delta_agents.runtime.prompts import notice_builder
from delta_agents.runtime.prompts.context_access import get_view
from delta_agents.runtime.prompts.context_fitting import (
    compact_if_needed,
    restore_if_affordable,
    undo_futile_compaction,
)
from delta_agents.runtime.prompts.input_bounds import learn_from_usage
from delta_agents.runtime.prompts.request_builder import RequestBuilder, get_rates
from delta_agents.runtime.prompts.request_records import record_prompt
from delta_agents.runtime.prompts.summaries import build_summary_request, record_summary
from delta_agents.runtime.registry.prompt import Prompt
from delta_agents.runtime.transaction.commands import (
    AcquirePermit,
    CountTokens,
    RequestModel,
    Sleep,
)
from delta_agents.runtime.transaction.step import (
    StepContext,
    TaskEnded,
    build_budget_failure,
    build_failure,
    format_exhaustion,
)
from delta_agents.runtime.waits.provider_admission import (
    admit_request,
    check_capacity,
    check_provider_deadline,
    select_model,
)
from delta_agents.runtime.waits.provider_outcomes import record_outcome
from delta_agents.store.history.notices import delete_notices
from delta_agents.text import replace_surrogates, strip_code_fence, truncate_text

_MAX_BACKOFF_SECONDS = 30
_IDLE_TIMEOUT_RANGE_MS = (2000, 300_000)


def take_turn(step: StepContext) -> None:
    projection, models = step.projection, step.agent.models
    _check_progress(step)
    try:
        if not projection.steps or not models:
            step.agent.check_models(step.task.currency)
        if projection.failures:
            _check_retries(step)
        if (model := select_model(step)) is None:
            return
        attempt_key = (projection.steps, projection.failures, projection.context_overflow_count)
        if projection.failures and _start_backoff(step, model, attempt_key):
            return
        if model.max_concurrency and step.permit is not model:
            step.commands.append(AcquirePermit(("queue",), model))
            return
        builder = RequestBuilder(step, model)
    except (ConfigurationError, InvalidArgumentError) as error:
        raise build_failure("model_unusable", f"The model cannot be called: {error}.") from None
    if step.task.currency and builder.rates is None:
        raise build_failure(
            "model_unusable", f"Model {model.name!r} has no price to hold money by."
        )
    if projection.is_starting and restore_if_affordable(builder):
        return
    texts, notices = select_notices(step.unit_of_work, step.task) if step.task.guarded else ((), ())
    for text in texts:
        builder.notice.add_paragraph(text)
    if builder.may_need_fitting() and not _fit_request(step, builder, attempt_key):
        return
    unread = step.task.merging, step.task.has_mail
    if not projection.truncated_reply:
        builder.add_notices()
    caps, bound, cap = _choose_output_caps(step, builder), builder.bound, None
    if check_capacity(step, model, bound + caps[-1]):
        cap = hold_model_funds(step.unit_of_work, step.task, MODEL_HOLD, bound, caps, builder.rates)
    if cap is None:
        step.task.merging, step.task.has_mail = unread
        return
    _request_model(step, builder, cap)
    if notices:
        delete_notices(step.unit_of_work.tx, step.task.key, notices)


def _fit_request(step: StepContext, builder: RequestBuilder, attempt_key: tuple[int, ...]) -> bool:
    """Returns False if a token count, a compaction or a summary must come first."""
    projection, model = step.projection, builder.model
    if model.counts_tokens and builder.is_worth_counting():
        count_key = ("count", builder.sent.shape, *attempt_key)
        count = step.finished_waits.get(count_key)
        if not isinstance(count, CountTokens):
            step.commands.append(CountTokens(count_key, model, builder.build_preview()))
            return False
        if count.tokens is not None:
            builder.apply_count(count.tokens)
    builder.estimate_if_needed()
    if compact_if_needed(builder):
        return False
    if projection.overflowed:
        undo_futile_compaction(step)
        reason = f"The conversation does not fit the model: {projection.error.message}"
        raise build_failure("context_full", reason)
    if projection.summarize_from is not None:
        _request_summary(step, builder, projection.summarize_from)
        return False
    builder.truncate_results()
    return True


def _check_progress(step: StepContext) -> None:
    projection, max_steps = step.projection, step.unit_of_work.services.settings.max_steps
    if projection.invalid_turns >= limits.INVALID_TURNS:
        last = projection.turn[-1].result if projection.turn else projection.correction
        reason = f"The model did nothing valid for {projection.invalid_turns} turns running. {last}"
        raise build_failure("invalid_calls", reason)
    if projection.stale_turns and max(projection.repeat_counts.values()) >= REPEATS_TO_STOP:
        reason = "The model kept repeating calls that gave the same results, despite a warning."
        raise build_failure("no_progress", reason)
    if projection.steps >= max_steps:
        reason = f"The task made {max_steps:,} model calls, which is the engine's max_steps."
        raise build_failure("step_limit", reason)


def _check_retries(step: StepContext) -> None:
    projection, error = step.projection, step.projection.error
    if error.fault == "permanent":
        raise build_failure("model_error", f"The model call failed: {error.message}")
    rounds = (projection.failures - projection.outage_failures) // len(step.agent.models)
    if rounds > step.unit_of_work.services.settings.model_retries:
        tries = projection.failures
        raise build_failure("model_error", f"The model call failed {tries} times: {error.message}")


def _start_backoff(step: StepContext, model: Model, attempt_key: tuple[int, ...]) -> bool:
    """After an error the next model is tried immediately. A new cycle of models needs a backoff."""
    services, projection, error = step.unit_of_work.services, step.projection, step.projection.error
    if (
        step.agent.models.index(model) > projection.failed_model_index
        or step.task.queued_at is not None
        or ("sleep", *attempt_key) in step.finished_waits
    ):
        return False
    check_provider_deadline(step)
    rounds = max(projection.failures // len(step.agent.models), 1)
    seconds = min(
        services.settings.backoff_ms / 1000 * 2 ** min(rounds - 1, 30), _MAX_BACKOFF_SECONDS
    )
    seconds *= services.clock.random.uniform(0.5, 1)
    if seconds * 1000 >= step.remaining_ms:
        subject = f"waiting to call {model.name} again ({error.message})"
        raise build_budget_failure(
            step.task, step.get_time_shortfall(round(seconds * 1000)), subject
        )
    step.commands.append(Sleep(("sleep", *attempt_key), seconds))
    return True


def _choose_output_caps(step: StepContext, builder: RequestBuilder) -> range:
    """The useful output caps that the task's budget allows."""
    cap, cut = builder.choose_output_cap(), step.projection.truncated_reply
    least = max(builder.floor, cut[0] + 1) if cut else builder.floor
    if cap >= least:
        return range(least, cap + 1)
    if cut and cut[0] >= builder.model.max_output_tokens:
        shortfall = None
    else:
        shortfall = step.task.ledger.find_shortfall(builder.compute_worst_case(least))
    if shortfall:
        subject = (
            f"finishing a reply that was cut off at {cut[0]:,} tokens" if cut else "a model call"
        )
        raise build_budget_failure(step.task, shortfall, subject, cut and cut[1])
    reason = (
        f"The reply was cut off at {least - 1:,} tokens, the most that the model's "
        "max_output_tokens and context window allow."
    )
    raise build_failure("output_limit", reason, cut and cut[1])


def _request_model(step: StepContext, builder: RequestBuilder, cap: int) -> None:
    notice = builder.notice
    timeout_ms = _get_timeout_ms(step)
    held = _hold_request(step, builder.model, builder.bound, cap, builder.rates)
    entry = builder.build_entry(cap, _encode_money(held))
    if notice.messages:
        notice_builder.mark_messages_read(step, notice)
    step.append_entry(entry)
    request = builder.build_request(cap)
    _send_request(step, RequestModel(builder.model, request, held, step.task.seq), timeout_ms)


def _request_summary(step: StepContext, builder: RequestBuilder, since: Position) -> None:
    built = build_summary_request(builder, since)
    if built is None:
        record_summary(step, "")
        return
    (request, bound), model, timeout_ms = built, builder.model, _get_timeout_ms(step)
    rates = get_rates(model, bound)
    holds = {MODEL_HOLD: compute_worst_case(bound, request.max_output_tokens, rates)}
    if not check_capacity(step, model, holds[MODEL_HOLD].tokens):
        return
    if not hold_funds(step.unit_of_work, step.task, holds, "a summary"):
        return
    held = _hold_request(step, model, bound, request.max_output_tokens, rates)
    entry = entries.ModelCall(
        model=model.name,
        purpose="summary",
        prompt=record_prompt(
            step, Prompt(request.instructions, (), request.messages[0].text, is_private=True)
        ),
        input_bound=bound,
        output_cap=request.max_output_tokens,
        held_money=_encode_money(held),
    )
    step.append_entry(entry)
    _send_request(step, RequestModel(model, request, held, step.task.seq, "summary"), timeout_ms)


def _send_request(step: StepContext, command: RequestModel, timeout_ms: int | None) -> None:
    command.timeout_ms = timeout_ms
    admit_request(step, command)
    # Half of the remaining time is left for a retry or a fallback model.
    shortest_ms, longest_ms = _IDLE_TIMEOUT_RANGE_MS
    command.request.idle_timeout_ms = command.model.stream_idle_timeout_ms or min(
        max(step.remaining_ms // 2, shortest_ms), longest_ms
    )
    step.commands.append(command)


def _get_timeout_ms(step: StepContext) -> int | None:
    """Return None if the task's own deadline is earlier."""
    task, timeout_ms = step.task, step.unit_of_work.services.settings.model_timeout_ms
    if task.ledger.budget.latency_ms is not None:
        if shortfall := task.ledger.find_shortfall(Amount(latency_ms=1)):
            raise build_budget_failure(task, shortfall, "a model call")
        timeout_ms = min(timeout_ms, task.ledger.get_available().latency_ms or 0)
    return timeout_ms if timeout_ms < step.remaining_ms else None


def _hold_request(
    step: StepContext, model: Model, bound: int, cap: int, rates: Rates | None
) -> Amount:
    held = compute_worst_case(bound, cap, rates)
    step.task.ledger.add_hold(MODEL_HOLD, Hold("model", model.name, held))
    return held


def _encode_money(held: Amount) -> dict[str, str] | None:
    return held.to_stored()["money"] if held.money else None


def compute_actual_cost(command: RequestModel, latency_ms: int) -> Amount | None:
    """Return the billed cost of a finished request, if it is known."""
    if (
        command.started is None
        or command.is_skipped
        or (command.error and not command.error.billed)
    ):
        return ZERO
    usage = _get_usage(command)
    if usage is None:
        return None
    tokens, pricing = usage.input_tokens + usage.output_tokens, command.model.pricing()
    cache = CacheTotals(usage.input_tokens, usage.cached_tokens)
    if pricing is None:
        return Amount(tokens, latency_ms, 0, ZERO.money, None, cache)
    cost = pricing.cost(usage)
    if usage.cached_tokens or usage.cache_write_tokens:
        uncached = pricing.cost(replace(usage, cached_tokens=0, cache_write_tokens=0))
        cache = CacheTotals(
            usage.input_tokens, usage.cached_tokens, {pricing.currency: uncached - cost}
        )
    return Amount(tokens, latency_ms, 0, {pricing.currency: cost}, None, cache)


def _get_usage(command: RequestModel) -> Usage | None:
    usage = command.reply.usage if command.reply else None
    # No request is free, so zero usage means that the host does not report usage.
    if not (usage and usage.input_tokens > 0 and usage.output_tokens >= 0):
        return None
    if usage.input_tokens + usage.output_tokens > MAX_AMOUNT:
        return Usage(min(usage.input_tokens, MAX_AMOUNT), min(usage.output_tokens, MAX_AMOUNT))
    return usage


def settle_turn(step: StepContext, command: RequestModel) -> None:
    unit_of_work, task, reply = step.unit_of_work, step.task, command.reply
    latency_ms = command.get_latency_ms()
    error = None if command.timed_out else command.error
    if error and error.fault == "invalid":
        reply = Reply(invalid=str(error))
    is_outage = not command.is_skipped and record_outcome(step, command)
    if command.timed_out or reply is None:
        failure = replace(replies.describe_error(step, error), is_outage=is_outage)
        record_lost_model_call(
            unit_of_work, task, failure, error is None or error.billed, latency_ms
        )
        if command.purpose:
            record_summary(step, "")
        return

    usage = _get_usage(command)
    cost = compute_actual_cost(command, latency_ms) or command.held.replace_latency(latency_ms)
    settle_hold(unit_of_work, task, MODEL_HOLD, cost, ZERO if usage else cost)
    task.recoveries = 0
    token_counts = [usage.input_tokens, usage.output_tokens] if usage else None
    if command.purpose:
        step.append_entry(
            entries.ModelReply(
                cost=cost, usage=token_counts, is_unconfirmed=not (usage or command.is_skipped)
            )
        )
        record_summary(
            step, "" if reply.stop == "refusal" else replace_surrogates(reply.text).strip()
        )
        return
    if usage and not command.is_changed:
        learn_from_usage(step, get_view(step), command.model, usage.input_tokens)
    entry = replies.build_reply_entry(step, reply, cost, token_counts)
    if command.is_changed or command.is_skipped:
        entry = replace(entry, is_changed=True, is_unconfirmed=not (usage or command.is_skipped))
    step.append_entry(entry)


def complete_with_answer(step: StepContext, answer: str) -> None:
    """End the task with the model's answer, or refuse one that is not of the output type."""
    projection, task, output = step.projection, step.task, step.agent.agent.output
    if projection.declined:
        raise build_failure(
            "model_refused", f"The model declined. {truncate_text(answer, 500)}".strip()
        )
    answer = strip_reasoning(answer, is_json=output is not None)
    if not answer:
        step.append_entry(entries.AnswerRefused(text=model_text.EMPTY_REPLY))
        return
    stripped = answer.lstrip("*_# \n")
    if projection.low_budget_axis and stripped.startswith(model_text.PARTIAL):
        balance = task.ledger.get_axis_balance(projection.low_budget_axis).format_overrun()
        reason = format_exhaustion(
            task, projection.low_budget_axis, f"the model stopped short of the goal. {balance}"
        )
        raise build_failure(
            "budget_exhausted", reason, stripped[len(model_text.PARTIAL) :].lstrip("*_ \n")
        )
    if output is None:
        raise TaskEnded(Status.COMPLETED, entries.TaskOutcome(output=answer))
    text = strip_code_fence(answer)
    try:
        output.load_value(text)
    except InvalidArgumentError as error:
        step.append_entry(
            entries.AnswerRefused(text=f"Answer by calling final_answer. As JSON: {error}")
        )
        return
    raise TaskEnded(Status.COMPLETED, entries.TaskOutcome(output=text, is_json=True))
