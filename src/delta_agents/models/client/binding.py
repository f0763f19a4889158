"""Send a thinking block only after the prefix that it was produced under.

Claude refuses a block if the instructions, the tools or any earlier message changed, or if a block
between two others is missing. So an echo records a digest of its prefix, and goes back only where
the digest is the same. The digest covers which earlier echoes were sent, so the blocks that follow
an omitted one are omitted too, and those produced after the change are kept. This needs no field
in the request, and gives the same answer in every process.
"""

import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from delta_agents.models.base import ModelError
from delta_agents.models.messages import Message, Reply, Request, ToolSpec, Transcript
from delta_agents.text import dump_json

_MISMATCH_MESSAGE = "bound to a different conversation"
_DIGEST_BYTES = 16


class _Prefix:
    """A conversation without its stale echoes, and the digest of all of it."""

    def __init__(self, preamble_digest: bytes) -> None:
        self.preamble_digest = preamble_digest
        self.messages: list[Message] = []
        self.folds: dict[object, Any] = {}
        self._hash = hashlib.blake2b(preamble_digest, digest_size=_DIGEST_BYTES)

    def get_digest(self) -> str:
        return self._hash.hexdigest()

    def append_part(self, message: Message) -> None:
        echo = message.echo
        is_valid = isinstance(echo, dict) and echo.get("prefix") == self.get_digest()
        self.messages.append(message if is_valid or echo is None else replace(message, echo=None))
        calls = [(call.id, call.name, call.arguments) for call in message.calls]
        media = [(media.media_type, len(media.data)) for media in message.media]
        call_id = message.call and message.call.id
        fields = [message.role, message.text, calls, call_id, message.is_error, media, is_valid]
        self._hash.update(dump_json(fields).encode())
        for attachment in message.media:
            self._hash.update(attachment.data)


class ThinkingBinder:
    """Filters the requests of the model that `author` names, and marks its replies."""

    def __init__(self, author: str) -> None:
        self._author = author
        self._digest_preamble = lru_cache(maxsize=256)(self._compute_preamble_digest)

    def omit_stale_echoes(self, request: Request) -> tuple[Request, str]:
        """Return the request as the API accepts it, and the digest for its reply's echo."""
        preamble_digest = self._digest_preamble(request.instructions, request.tools)
        messages = request.messages
        folds = messages.folds if isinstance(messages, Transcript) else {}
        prefix: _Prefix | None = folds.pop(self, None)
        if (
            prefix is None
            or prefix.preamble_digest != preamble_digest
            or len(prefix.messages) > len(messages)
        ):
            prefix = _Prefix(preamble_digest)
        for message in messages[len(prefix.messages) :]:
            prefix.append_part(message)
        folds[self] = prefix
        filtered = Transcript(prefix.messages, prefix.folds)
        return replace(request, messages=filtered), prefix.get_digest()

    async def send_request(
        self, request: Request, send: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        """Call `send` without the stale echoes, and record the prefix in the reply's echo."""
        filtered, digest = self.omit_stale_echoes(request)
        try:
            reply = await send(filtered)
        except ModelError as error:
            has_echoes = any(message.echo for message in filtered.messages)
            if error.billed or not has_echoes or _MISMATCH_MESSAGE not in str(error):
                raise
            # A gateway or a library upgrade can change a prefix where the digest doesn't see it.
            # The refused request was not billed, so the same hold covers this one.
            messages = [replace(message, echo=None) for message in request.messages]
            return await self.send_request(replace(request, messages=messages), send)
        if reply.echo is not None:
            reply.echo["prefix"] = digest
        return reply

    def _compute_preamble_digest(self, instructions: str, tools: tuple[ToolSpec, ...]) -> bytes:
        listed = [(tool.name, tool.description, tool.parameters) for tool in tools]
        return hashlib.blake2b(dump_json([self._author, instructions, listed]).encode()).digest()
