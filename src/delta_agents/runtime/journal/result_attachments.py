"""Images and PDFs in results: the journal has a reference, and `attachments` has the bytes."""

from collections.abc import Sequence
from dataclasses import replace

from delta_agents.models.messages import Media
from delta_agents.runtime.journal import entries
from delta_agents.store.driver import Tx
from delta_agents.store.tasks import attachments
from delta_agents.store.tasks.task import Task
from delta_agents.text import dump_json


def build_result_attachment(media: Media, digest: str) -> entries.ResultAttachment:
    return entries.ResultAttachment(
        name=media.name,
        media_type=media.media_type,
        size=len(media.data),
        digest=digest,
        media=media,
    )


def format_reference(position: int, media: Media) -> str:
    """Return the text that replaces `media` in a result. `position` counts from 1."""
    return f"[Attachment {position}: {media.name} ({media.media_type})]"


def get_result_media(result: entries.CallResult) -> Sequence[Media]:
    """Return the media of a result that is new or has been through `load_result_attachments`."""
    return (
        [attachment.media for attachment in result.attachments if attachment.media]
        if result.attachments
        else ()
    )


def select_referenced_media(media: Sequence[Media], text: str) -> Sequence[Media]:
    """Return those of `media` whose reference is in `text`, which may be JSON."""
    return [
        attachment
        for attachment in dict.fromkeys(media)
        if any(
            f": {name} ({attachment.media_type})]" in text
            for name in (attachment.name, dump_json(attachment.name)[1:-1])
        )
    ]


def store_result_attachments(tx: Tx, task: Task, result: entries.CallResult) -> None:
    """Store each file of `result` once per key, until the task's tree is pruned."""
    if references := result.attachments:
        for reference, media in zip(references, get_result_media(result), strict=True):
            attachments.store_attachment(tx, task.key, reference.digest, media.data)
        attachments.record_uses(
            tx, task.key, [other_reference.digest for other_reference in references], task.root_id
        )


def load_result_attachments(tx: Tx, key: str, entry: entries.Entry) -> entries.Entry:
    """Return the decoded `entry` with the bytes of each attachment in its result."""
    match entry:
        case entries.CallFinished(result=result) if result.attachments:
            return replace(entry, result=_load_media(tx, key, result))
        case entries.CallResolved(resolution=resolution) if resolution.result:
            loaded = _load_media(tx, key, resolution.result)
            return replace(entry, resolution=replace(resolution, result=loaded))
    return entry


def _load_media(tx: Tx, key: str, result: entries.CallResult) -> entries.CallResult:
    loaded = []
    for attachment in result.attachments:
        data = attachments.read_attachment(tx, key, attachment.digest)
        loaded.append(
            replace(attachment, media=Media(attachment.name, attachment.media_type, data))
        )
    return replace(result, attachments=loaded)
