"""Conversion of a tool's result into text and attachments for the model."""

import base64
from contextlib import suppress
from typing import Any

from mcp import types

from delta_agents.definitions.attachment import Attachment
from delta_agents.models.client.media import IMAGE_TYPES, PDF
from delta_agents.text import dump_json, load_exact_json

type ToolOutput = str | list[str | Attachment]


def split_result(result: types.CallToolResult) -> tuple[str, list[Attachment]]:
    """The result's text, with any structured content that the text lacks, and its attachments."""
    texts, attachments = [], []
    for index, block in enumerate(result.content, 1):
        if not result.is_error and (attachment := _decode_attachment(block, index)):
            attachments.append(attachment)
        else:
            texts.append(_get_text(block))
    structured = result.structured_content
    if structured is not None and not _is_duplicate(structured, texts):
        texts.append(dump_json(structured))
    return "\n".join(filter(None, texts)), attachments


def _is_duplicate(structured: Any, texts: list[str]) -> bool:
    """Whether `texts` already encode `structured`, which would then cost its tokens twice."""
    values = [structured]
    if isinstance(structured, dict) and structured.keys() == {"result"}:
        # The official SDK wraps a value that is not an object, and gives each list item a block.
        value = structured["result"]
        values.append(value)
        is_itemized = isinstance(value, list) and len(value) == len(texts) > 0
        if is_itemized and all(map(_encodes_value, texts, value, strict=True)):
            return True
    return any(_encodes_value(text, value) for text in texts for value in values)


def _encodes_value(text: str, value: Any) -> bool:
    with suppress(ValueError):
        return bool(text == value or load_exact_json(text) == value)
    return False


def _decode_attachment(block: types.ContentBlock, index: int) -> Attachment | None:
    match block:
        case types.ImageContent(data=encoded, mime_type=media_type):
            pass
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            encoded, media_type = resource.blob, resource.mime_type or ""
        case _:
            return None
    media_type = media_type.lower().replace("/jpg", "/jpeg")
    if media_type in (*IMAGE_TYPES, PDF):
        with suppress(ValueError):
            if data := base64.b64decode(encoded):
                return Attachment(data, f"content-{index}.{media_type.partition('/')[2]}")
    return None


def _get_text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return resource.text
        case types.EmbeddedResource():
            return f"[The file {block.resource.uri}, which is not shown.]"
        case types.ResourceLink():
            return f"[A link to {block.uri}]"
        case _:
            return f"[Content of type {block.mime_type}, which is not shown.]"
