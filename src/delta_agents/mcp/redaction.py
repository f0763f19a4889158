"""Keeping a server's credentials out of results, errors, logs and spans."""

import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from anyio.abc import ObjectReceiveStream
from mcp.shared.message import SessionMessage
from mcp.types import JSONRPCError

_SECRET_NAME = re.compile(
    "auth(?!or(?!i))|cookie|credential|keys?(?![a-z])|(?<!by)pass|_pat$|secret|(?<!max.)token(?!i)",
    re.IGNORECASE,
)
"""It leaves out such as `GIT_AUTHOR_NAME` and `MAX_TOKENS`, whose values results may hold."""
_PASSWORD_IN_URL = re.compile("://[^/:@]*:([^/@]+)@")
_MIN_SECRET_LENGTH = 6
_REMEMBERED_TOKENS = 64
_SDK_LOGGERS = ("httpx2", "mcp.client.stdio", "mcp.client.streamable_http")
"""These log each request's URL, and quote what a server sent that they could not read."""


class SecretRedactor:
    """Redacts the `settings`, and those of the named `parts` that look secret."""

    def __init__(self, settings: Mapping[str, str], parts: Iterable[tuple[str, str]]) -> None:
        self._configured = _find_secrets([*settings.items(), *parts])
        self._settings = set(settings.values())
        self._runtime_credentials: deque[str] = deque(maxlen=_REMEMBERED_TOKENS)
        self._sort_secrets()

    def add_obtained(self, parts: Iterable[tuple[str, str]]) -> None:
        """Also hide the credentials among a request's `parts`, such as a token from `auth=`."""
        if added := _find_secrets(list(parts)).difference(
            self._configured, self._runtime_credentials
        ):
            self._runtime_credentials.extend(added)
            self._sort_secrets()

    def _sort_secrets(self) -> None:
        self._known_secrets = _sort_longest_first({*self._configured, *self._runtime_credentials})
        self._possible_secrets = _sort_longest_first({*self._known_secrets, *self._settings})

    def redact_error(self, text: str) -> str:
        return _redact_secrets(self._possible_secrets, text)

    def redact_result(self, text: str) -> str:
        """Redact secrets only, since a result may legitimately contain a path or a time zone."""
        return _redact_secrets(self._known_secrets, text)

    @contextmanager
    def redact_logs(self, url: str = "") -> Iterator[None]:
        """Covers the SDK's own log. Some hosts put the key in the path, so all of `url` goes."""

        def redact_record(record: logging.LogRecord) -> bool:
            text = record.getMessage()
            if record.exc_info:  # Its text quotes a secret cut short, which nothing would match.
                text, record.exc_info = f"{text} ({type(record.exc_info[1]).__name__})", None
            record.msg, record.args = (
                self.redact_result(_redact_secrets([url] if url else [], text)),
                (),
            )
            return True

        with ExitStack() as stack:
            for logger in map(logging.getLogger, _SDK_LOGGERS):
                logger.addFilter(redact_record)
                stack.callback(logger.removeFilter, redact_record)
            yield


class RedactedErrors(ObjectReceiveStream[SessionMessage | Exception]):
    """A server's messages, redacted before the SDK copies an error's text into its span."""

    def __init__(self, messages: Any, secrets: SecretRedactor) -> None:
        self._messages, self._secrets = messages, secrets

    async def receive(self) -> SessionMessage | Exception:
        item: SessionMessage | Exception = await self._messages.receive()
        if isinstance(item, SessionMessage) and isinstance(item.message, JSONRPCError):
            item.message.error.message = self._secrets.redact_error(item.message.error.message)
        return item

    async def aclose(self) -> None:
        await self._messages.aclose()


def _find_secrets(parts: list[tuple[str, str]]) -> set[str]:
    named = {value for name, value in parts if _SECRET_NAME.search(name)}
    named |= {value.partition(" ")[2] for value in named}  # What follows "Bearer".
    return named | {password for _, value in parts for password in _PASSWORD_IN_URL.findall(value)}


def _sort_longest_first(values: set[str]) -> list[str]:
    return sorted(
        (value for value in values if len(value) >= _MIN_SECRET_LENGTH), key=len, reverse=True
    )


def _redact_secrets(secrets: list[str], text: str) -> str:
    for secret in secrets:
        text = text.replace(secret, "[hidden]")
    return text
