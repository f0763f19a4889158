"""`read_result`: one page of a truncated or removed message, with its images and PDFs."""

import hashlib
import re
from collections.abc import Sequence
from functools import partial

from delta_agents.governance.gateway import Arguments
from delta_agents.governance.sizing import MIN_OUTPUT, UNLIMITED, AvailableBudget
from delta_agents.models.messages import Media
from delta_agents.runtime.journal import model_text
from delta_agents.runtime.journal.call_state import Call
from delta_agents.runtime.journal.entries import CallResult, ResultAttachment
from delta_agents.runtime.journal.result_attachments import (
    build_result_attachment,
    store_result_attachments,
)
from delta_agents.runtime.prompts.removed_text import find_message
from delta_agents.runtime.prompts.request_builder import get_rates
from delta_agents.runtime.prompts.unsupported_media import can_read_media, filter_media
from delta_agents.runtime.transaction.step import StepContext

_MIN_PAGE_BYTES = 200
_MAX_PAGE_BYTES = 16_000
_LEAD_IN_LENGTH = 80


def read_result(step: StepContext, _: Call, arguments: Arguments) -> CallResult:
    """The first page has the message's media. With `find`, a page has the media of that name."""
    message = find_message(step, str(arguments["ref"]))
    text, start = message.text, arguments["offset"] or 0
    media = () if start else message.media
    if query := arguments["find"]:
        pattern = re.compile(re.escape(query), re.IGNORECASE)
        media = [attachment for attachment in message.media if pattern.search(attachment.name)]
        if match := pattern.search(text, start):
            start = max(match.start() - _LEAD_IN_LENGTH, start)
        elif not media:
            return CallResult(text=model_text.NO_MATCH)
    capacity_tokens = _get_capacity_tokens(step)
    size_bytes = min(max(capacity_tokens // 4, _MIN_PAGE_BYTES), _MAX_PAGE_BYTES)
    page = text[start : start + size_bytes].encode()[:size_bytes].decode(errors="ignore")
    attachments, notice = _select_attachments(step, media, capacity_tokens // 2)
    page_text = model_text.format_page(text, start, start + len(page)) + notice
    result = CallResult(text=page_text, attachments=attachments)
    store_result_attachments(step.unit_of_work.tx, step.task, result)
    return result


def _get_capacity_tokens(step: StepContext) -> int:
    """Split the next request's available tokens among the reply's `read_result` calls."""
    projection, model = step.projection, step.agent.models[0]
    budget = AvailableBudget(step.task.ledger, get_rates(model, projection.last_usage))
    affordable_tokens = budget.get_max_input_tokens(MIN_OUTPUT) - projection.last_usage
    call_count = sum(call.name == "read_result" for call in projection.turn)
    return min(affordable_tokens, model.context_window or UNLIMITED) // call_count


def _select_attachments(
    step: StepContext, media: Sequence[Media], capacity_tokens: int
) -> tuple[list[ResultAttachment], str]:
    """Return the `media` items that fit in `capacity_tokens`, and a notice naming the others."""
    models = step.agent.models
    media, notice = filter_media(media, partial(can_read_media, models))
    attachments, omitted_names = [], []
    for attachment in media:
        tokens = max(model.media_tokens(attachment) for model in models)
        if tokens > capacity_tokens:
            omitted_names.append(attachment.name)
            continue
        capacity_tokens -= tokens
        attachments.append(
            build_result_attachment(attachment, hashlib.sha256(attachment.data).hexdigest())
        )
    if omitted_names:
        notice += model_text.describe_omitted_media(omitted_names)
    return attachments, notice
