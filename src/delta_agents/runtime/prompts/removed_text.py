"""Reads content that is omitted from requests: a result, a goal, mail or removed messages."""

from collections.abc import Iterator

from delta_agents.errors import NotFoundError
from delta_agents.models.messages import Message
from delta_agents.runtime.history.turn_loader import load_last_turns
from delta_agents.runtime.journal import model_text
from delta_agents.runtime.journal.compaction_state import START, Position
from delta_agents.runtime.journal.turn_log import TurnLog
from delta_agents.runtime.prompts.context_access import get_task_turn_limit, get_view
from delta_agents.runtime.transaction.step import StepContext
from delta_agents.text import truncate_text


def find_message(step: StepContext, ref: str) -> Message:
    """Return the full content for `ref`. Raises `NotFoundError` with text for the model."""
    view = get_view(step)
    if ref == model_text.REMOVED_MESSAGES_REF and view.compaction.kept_from != START:
        if view.removed_text is None:
            view.removed_text = "\n".join(iter_removed_messages(step, START))
        return Message("tool", view.removed_text)
    for turn in _iter_turns(step):
        if ref in turn.mail_texts:
            return Message("tool", turn.mail_texts[ref])
        for logged in turn.messages:
            if logged.ref and view.qualify_ref(turn, logged.ref) == ref:
                return logged.message
    raise NotFoundError(f"nothing has the ref {truncate_text(ref, 80)!r}; copy one from a notice.")


def iter_removed_messages(step: StepContext, since: Position) -> Iterator[str]:
    """Each message from `since` on that compaction has removed, as a line of a transcript."""
    view = get_view(step)
    kept_from = view.compaction.kept_from
    for turn in _load_all_turns(step):
        for index, logged in enumerate(turn.messages):
            if since <= (turn.ordinal, index) < kept_from and not logged.is_notice:
                line = model_text.transcribe_message(logged.message)
                if logged.ref and logged.message.media:
                    line += model_text.format_media_reference(view.qualify_ref(turn, logged.ref))
                yield line


def _iter_turns(step: StepContext) -> Iterator[TurnLog]:
    """Yields the cached turns first."""
    view = get_view(step)
    yield from reversed(view.turns)
    if view.has_removed_turns:
        yield from _load_all_turns(step)


def _load_all_turns(step: StepContext) -> list[TurnLog]:
    view, task = get_view(step), step.task
    if not view.has_removed_turns:
        return view.turns
    limit = get_task_turn_limit(step)
    return [
        *load_last_turns(step.unit_of_work, task.key, task.conversation_agent, limit, view.turns),
        view.turns[-1],
    ]
