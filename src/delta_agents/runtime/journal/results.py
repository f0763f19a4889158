"""Encoding what an action returns as the fields of its journal entry."""

import hashlib
import inspect
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import orjson

from delta_agents import limits
from delta_agents.definitions import attachment
from delta_agents.definitions.attachment import Attachment
from delta_agents.definitions.result_values import ResultConverter
from delta_agents.definitions.trust import find_untrusted_names
from delta_agents.errors import DeltaError
from delta_agents.models.base import Model
from delta_agents.models.messages import Media
from delta_agents.runtime.journal.entries import CallResult, ResultAttachment
from delta_agents.runtime.journal.result_attachments import (
    build_result_attachment,
    format_reference,
)
from delta_agents.text import dump_json, replace_surrogates, truncate_text

_SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})
_PLAIN_TYPES_ONLY = (
    orjson.OPT_PASSTHROUGH_DATACLASS
    | orjson.OPT_PASSTHROUGH_DATETIME
    | orjson.OPT_PASSTHROUGH_SUBCLASS
)


@dataclass(frozen=True, slots=True)
class _Encoded:
    outcome: CallResult


class ResultEncoder:
    """Encodes the result of one call.

    The call has happened, so no value is an error. Only the body of a generator, which is the
    action's own code, can raise.

    Args:
        max_attachment_bytes: The size limit of one file in the result.
        models: Those that may read the result. An image or PDF is kept if all of them accept it.
    """

    def __init__(self, max_attachment_bytes: int, models: Sequence[Model] = ()) -> None:
        self._max_attachment_bytes = max_attachment_bytes
        self._models = models
        self._attachment_texts: list[str] = []
        self._attachments: dict[str, ResultAttachment] = {}

    def encode_in_thread(self, value: Any) -> Any:
        """Encode in the action's thread, which may own a cursor. `encode_scalar` unwraps it."""
        is_async = inspect.isawaitable(value) or isinstance(value, AsyncIterator)
        return value if is_async else _Encoded(self.encode_result(value))

    def encode_scalar(self, value: Any) -> CallResult | None:
        """Return the outcome of a value whose encoding cannot run user code or block, else None."""
        if type(value) is _Encoded:
            return value.outcome
        return self.encode_result(value) if type(value) in _SCALAR_TYPES else None

    async def finish_encoding(self, value: Any) -> CallResult:
        """Await or iterate `value` if it is asynchronous, and return its outcome."""
        while inspect.isawaitable(value):
            value = await value
        if not isinstance(value, AsyncIterator):
            return self.encode_result(value)
        converter = ResultConverter(self._add_attachment)
        items: list[Any] = []
        async with AsyncExitStack() as stack:
            if inspect.isasyncgen(value):
                stack.push_async_callback(value.aclose)
            async for item in value:
                items += converter.convert_items([item])
                if converter.is_truncated:
                    break
        return self._build_outcome(items, converter)

    def encode_result(self, value: Any) -> CallResult:
        """Return the outcome of a value that is not asynchronous."""
        if isinstance(value, str):
            return _limit_size(CallResult(text=replace_surrogates(str.__str__(value))))
        try:
            encoded = orjson.dumps(value, option=_PLAIN_TYPES_ONLY)
        except orjson.JSONEncodeError:
            pass
        else:
            # orjson also writes NaN as null.
            if b"null" not in encoded or orjson.loads(encoded) == value:
                return _limit_size(CallResult(text=encoded.decode(), is_json=True))
        converter = ResultConverter(self._add_attachment)
        if not inspect.isgenerator(value):
            data = converter.convert_value(value)
            return self._build_outcome(data, converter, isinstance(value, Attachment))
        with closing(value):
            return self._build_outcome(list(converter.convert_items(value)), converter)

    def _build_outcome(
        self, data: Any, converter: ResultConverter, is_text: bool = False
    ) -> CallResult:
        outcome: CallResult = (
            CallResult(text=data) if is_text else CallResult(text=dump_json(data), is_json=True)
        )
        if converter.is_truncated:
            notice = "[Iteration stopped at the size limit; the remaining items were not read.]"
            outcome = CallResult(text=f"{outcome.text}\n{notice}", placeholder="unstorable")
        elif converter.has_placeholder:
            outcome = CallResult(text=outcome.text, placeholder="unstorable")
        outcome = _limit_size(outcome)
        names = frozenset[str]().union(*map(find_untrusted_names, converter.classes))
        if names or self._attachment_texts:
            outcome = replace(
                outcome, untrusted_names=names, attachment_texts=self._attachment_texts
            )
        if self._attachments:
            outcome = replace(outcome, attachments=list(self._attachments.values()))
        return outcome

    def _add_attachment(self, source: Attachment) -> str:
        """Return the text of a text file, or the reference that replaces an image or PDF."""
        name = truncate_text(replace_surrogates(source.name), 200)
        try:
            file = attachment.load_attachment(
                source, len(self._attachments) + 1, self._max_attachment_bytes
            )
            if file.media_type == attachment.TEXT:
                text = file.data.decode()
                self._attachment_texts += [] if source.trusted else [text]
                return text
            media = Media(file.name, file.media_type, file.data)
            for model in self._models:
                model.media_tokens(media)
        except DeltaError as error:
            return f"[Attachment {name} is not shown: {error}]"
        digest = hashlib.sha256(media.data).hexdigest()
        if digest not in self._attachments:
            if len(self._attachments) == limits.ATTACHMENTS_PER_RESULT:
                limit = limits.ATTACHMENTS_PER_RESULT
                return f"[Attachment {name} is not shown: a result has at most {limit}.]"
            self._attachments[digest] = build_result_attachment(media, digest)
        position = list(self._attachments).index(digest) + 1
        return format_reference(position, self._attachments[digest].media or media)


def _limit_size(outcome: CallResult) -> CallResult:
    text = outcome.text
    if len(text) > limits.RESULT_BYTES // 4 and len(encoded := text.encode()) > limits.RESULT_BYTES:
        start = encoded[: limits.RESULT_BYTES].decode(errors="ignore")
        return CallResult(
            text=f"{start}\n[Only the first {limits.RESULT_BYTES:,} bytes were kept.]",
            placeholder="unstorable",
        )
    return outcome
