"""Images and PDFs that the agent's models do not accept, as after a change of model."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from delta_agents.errors import DeltaError
from delta_agents.models.base import Model
from delta_agents.models.messages import Media
from delta_agents.runtime.journal.call_state import Call
from delta_agents.runtime.journal.context_view import ContextView
from delta_agents.runtime.journal.turn_log import LoggedMessage


def remove_unsupported_media(
    view: ContextView, pending_calls: Sequence[Call], is_readable: Callable[[Media], bool]
) -> ContextView:
    """Replace such media with a sentence, in memory only. Returns the view to use from now on."""
    for call in pending_calls:
        media, notice = filter_media(call.media, is_readable)
        view.turns[-1].hidden_media += tuple(m.name for m in call.media if m not in media)
        call.media = media
        call.result += notice
    is_changed = bool(view.turns[-1].hidden_media)
    for turn in view.turns if view.media else ():
        for index, logged in enumerate(turn.messages):
            message = logged.message
            if turn is view.turns[-1] and not message.call:
                continue  # A task does not run without the attachments of its own goal.
            media, notice = filter_media(message.media, is_readable)
            if notice:
                turn.hidden_media += tuple(m.name for m in message.media if m not in media)
                message = replace(message, text=message.text + notice, media=media)
                turn.messages[index] = LoggedMessage(
                    message,
                    logged.ref,
                    logged.cut_length,
                    pinned=logged.pinned,
                    is_rejected=logged.is_rejected,
                )
                is_changed = True
    return view.apply_compaction(view.compaction) if is_changed else view


def can_read_media(models: Sequence[Model], media: Media) -> bool:
    try:
        for model in models:
            model.media_tokens(media)
    except DeltaError:
        return False
    return True


def filter_media(
    media: Sequence[Media], is_readable: Callable[[Media], bool]
) -> tuple[Sequence[Media], str]:
    """Return the media that is readable, and a sentence for each of the others."""
    accepted, notice = [], ""
    for attachment in media:
        if is_readable(attachment):
            accepted.append(attachment)
        else:
            notice += f"\n[Attachment {attachment.name} is not shown: this model cannot read it.]"
    return tuple(accepted), notice
