"""Handlers for model requests and context compaction."""

from delta_agents.models.messages import Message
from delta_agents.runtime.journal import entries, model_text
from delta_agents.runtime.journal.call_state import (
    Call,
    normalize_tool_call,
)
from delta_agents.runtime.journal.projection import TaskProjection
from delta_agents.runtime.journal.turn_log import LoggedMessage
from delta_agents.runtime.journal.wrapped_calls import unwrap_call


def apply_compaction(projection: TaskProjection, entry: entries.CompactionEntry) -> None:
    projection.compaction, projection.is_starting = entry.compaction, False


def apply_compacted(projection: TaskProjection, entry: entries.Compacted) -> None:
    projection.overflowed = False
    if entry.summarize_from and projection.summarize_from is None:
        turn_ordinal, message_index = entry.summarize_from
        projection.summarize_from = turn_ordinal, message_index
    if entry.message_count:
        projection.roster.clear()


def apply_summarized(projection: TaskProjection, entry: entries.Summarized) -> None:
    projection.summarize_from = None


def apply_model_call(projection: TaskProjection, entry: entries.ModelCall) -> None:
    log, projection.request, projection.is_starting = projection.log, entry, False
    if entry.purpose:
        return
    if entry.shape is not None:
        log.shape = entry.shape
    projection.prompt_digest = entry.prompt or projection.prompt_digest
    projection.layout = entry.layout or projection.layout
    if entry.previous_turn is not None:
        log.previous_ordinal = entry.previous_turn.ordinal
    results = projection.get_turn_results()
    if entry.cut_lengths:
        for logged in results:
            logged.cut_length = entry.cut_lengths.get(logged.ref)
    log.messages += results
    projection.turn, projection.turn_results = [], None
    projection.correction, projection.overflowed = None, False
    if entry.notice is not None:
        notice, has_mail = Message("user", entry.notice), bool(entry.read_message_ids)
        log.messages.append(
            LoggedMessage(notice, pinned=entry.has_merged_goals, is_notice=not has_mail)
        )
        log.mail_texts.update(entry.mail_texts or {})
        projection.roster.update(entry.roster or {})
        projection.low_budget_axis = entry.low_budget_axis or projection.low_budget_axis
        log.warned_of_budget = bool(projection.low_budget_axis)
        if has_mail:
            projection.stale_turns, projection.has_read_mail = 0, True
            projection.repeat_counts.clear()
            projection.measurements_before_mail = log.measurements.copy()
    if not entry.is_estimated:
        # A counted bound may be far below the byte bound, so a retry reuses it.
        log.record_measurement(entry.model_index, entry.input_bound, reported=False)


def apply_model_reply(projection: TaskProjection, entry: entries.ModelReply) -> None:
    request = projection.request
    if request.purpose:
        return
    input_tokens, output_tokens = entry.usage or (request.input_bound, request.output_cap)
    if entry.usage and not entry.is_changed:
        projection.log.record_measurement(request.model_index, input_tokens, reported=True)
    projection.last_usage, projection.last_output = input_tokens + output_tokens, output_tokens
    projection.steps += 1
    projection.failures = projection.outage_failures = projection.context_overflow_count = 0
    projection.truncated_reply = (request.output_cap, entry.text) if entry.stop == "cut" else None
    if projection.truncated_reply:
        return
    if entry.invalid_reason is not None:
        apply_answer_refused(projection, entries.AnswerRefused(text=entry.invalid_reason))
        return
    tool_calls = []
    for call_id, name, arguments in entry.calls:
        index = len(projection.calls)
        tool_call = normalize_tool_call(index, call_id, name, arguments, projection.tool_call_ids)
        call = Call(index, name, arguments, tool_call, tool_call.arguments)
        if entry.has_wrapped_calls and (unwrapped := unwrap_call(tool_call)):
            call.name, call.arguments = unwrapped
            call.proposed_arguments = call.arguments
        tool_calls.append(tool_call)
        projection.calls.append(call)
        projection.turn.append(call)
    projection.unfinished, projection.turn_results = len(tool_calls), None
    if entry.text or tool_calls:
        message = Message("assistant", entry.text, tool_calls)
        message.echo = entry.echo
        reasoning_tokens = 0 if entry.echo is None else output_tokens
        projection.log.messages.append(LoggedMessage(message, None, None, reasoning_tokens))
    if not tool_calls:
        projection.answer, projection.declined = entry.text, entry.stop == "refusal"


def apply_model_failed(projection: TaskProjection, entry: entries.ModelFailed) -> None:
    if projection.request.purpose:
        return
    if entry.unread_message_ids:
        _remove_last_mail(projection)
    failure = projection.error = entry.failure
    if failure.fault == "context":
        projection.context_overflow_count += 1
        projection.overflowed = True
    elif failure.fault != "interrupted":
        projection.failed_model_index = projection.request.model_index
        projection.outage_failures += failure.is_outage
        projection.failures += 1


def _remove_last_mail(projection: TaskProjection) -> None:
    """Remove the mail paragraph from the latest request's notice, and keep its other paragraphs."""
    log, request = projection.log, projection.request
    notice = f"\n\n{log.messages.pop().message.text}"
    text = notice.rpartition(f"\n\n{model_text.MAIL}")[0]
    if request.low_budget_axis and notice.endswith(model_text.LOW_BUDGET_WARNING):
        text += f"\n\n{model_text.LOW_BUDGET_WARNING}"
    if text:
        is_goal = request.has_merged_goals
        message = Message("user", text.removeprefix("\n\n"))
        log.messages.append(LoggedMessage(message, pinned=is_goal, is_notice=not is_goal))
    for message_id in request.mail_texts or ():
        del log.mail_texts[message_id]
    # Both describe a prefix that the next request does not have.
    log.measurements, projection.view = projection.measurements_before_mail, None


def apply_answer_refused(projection: TaskProjection, entry: entries.AnswerRefused) -> None:
    projection.answer, projection.correction = None, entry.text
    projection.invalid_turns += 1
