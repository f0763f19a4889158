"""Where a server is, and how to reach it."""

import logging
import os
import re
import shlex
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import parse_qsl, urlsplit

import anyio.to_thread
import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from delta_agents import limits
from delta_agents.errors import ConfigurationError
from delta_agents.mcp.redaction import RedactedErrors, SecretRedactor
from delta_agents.text import load_json, truncate_text

type Target = str | Sequence[str | os.PathLike[str]]

log = logging.getLogger("delta_agents.mcp")
_HEADER_VALUE = re.compile("[!-~]([ -~]*[!-~])?")
_WINDOWS_PATH = re.compile(r"\b[A-Za-z]:\\|\\[\w.]")
"""A drive, or a backslash before a character that no shell needs escaped."""
_MAX_LINE_LENGTH = 100_000
_REJECTION_STATUSES = {401, 402, 403, 413, 429}
"""Statuses that a request gets instead of being carried out."""


class RequestRejectedError(httpx2.RequestError):
    """The SDK would report such a status as it does a 504, after which a call may have run."""


class Transport(Protocol):
    name: str
    secrets: SecretRedactor

    def open_streams(self) -> AbstractAsyncContextManager[Any]:
        """The SDK's pair of streams."""

    def get_failure_detail(self) -> str:
        """Return the latest connection's diagnostic output that may explain a failure."""


class StdioTransport:
    def __init__(self, command: list[str], env: Mapping[str, str], cwd: str | None) -> None:
        self.name = Path(command[0]).name
        self.secrets = SecretRedactor(env, _extract_options(command))
        self._parameters = StdioServerParameters(
            command=command[0], args=command[1:], env=dict(env), cwd=cwd
        )
        self._stderr: deque[str] = deque()

    @asynccontextmanager
    async def open_streams(self) -> AsyncIterator[Any]:
        read_fd, write_fd = os.pipe()
        self._stderr = deque(maxlen=3)
        relay = threading.Thread(
            target=self._relay_stderr, args=(read_fd, self._stderr), daemon=True
        )
        relay.start()
        try:
            with os.fdopen(write_fd, "w") as errlog, self.secrets.redact_logs():
                async with stdio_client(self._parameters, errlog) as (incoming, outgoing):
                    yield RedactedErrors(incoming, self.secrets), outgoing
        except Exception:
            await anyio.to_thread.run_sync(relay.join, 2)  # Wait for its final stderr output.
            raise

    def get_failure_detail(self) -> str:
        return f" Its last output: {' '.join(list(self._stderr))!r}." if self._stderr else ""

    def _relay_stderr(self, descriptor: int, latest: deque[str]) -> None:
        with os.fdopen(descriptor, encoding="utf-8", errors="replace") as stderr:
            while line := stderr.readline(_MAX_LINE_LENGTH):
                latest.append(truncate_text(self.secrets.redact_error(line).strip(), 500))
                log.info("MCP server %r wrote %r", self.name, latest[-1])


class HttpTransport:
    def __init__(self, url: str, headers: Mapping[str, str], auth: httpx2.Auth | None) -> None:
        for name, value in headers.items():
            if not _HEADER_VALUE.fullmatch(value):
                raise ConfigurationError(
                    f"header {name!r} must be printable ASCII, with no space or newline at its ends"
                )
        if not isinstance(auth, httpx2.Auth | None):
            raise ConfigurationError("auth= must be an httpx2.Auth; send a token in headers=")
        try:
            self._url, parts = str(httpx2.URL(url)), urlsplit(url)
        except httpx2.InvalidURL, ValueError:
            raise ConfigurationError("the MCP server's URL is malformed") from None
        self.name = parts.netloc.rpartition("@")[2]
        self.secrets = SecretRedactor({**headers, "": self._url}, parse_qsl(parts.query))
        self._headers, self._auth = dict(headers), auth
        self._status = 0

    @asynccontextmanager
    async def open_streams(self) -> AsyncIterator[Any]:
        self._status = 0
        http = httpx2.AsyncClient(
            headers=self._headers,
            auth=self._auth,
            timeout=None,  # Every request has a deadline of its own.
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"request": [self._hide_credentials], "response": [self._record_status]},
        )
        connection = streamable_http_client(
            self._url,
            http_client=http,
            max_sse_event_size=limits.RESULT_BYTES,
            keep_open_on_network_error=True,
        )
        with self.secrets.redact_logs(self._url):
            async with http, connection as (incoming, outgoing):
                yield RedactedErrors(incoming, self.secrets), outgoing

    def get_failure_detail(self) -> str:
        return f" It answered with HTTP {self._status}." if self._status >= 300 else ""

    async def _hide_credentials(self, request: httpx2.Request) -> None:
        # `Mcp-Param-*` headers repeat a call's arguments, which results may rightly hold.
        headers = [
            header_value
            for header_value in request.headers.items()
            if not header_value[0].startswith("mcp-")
        ]
        self.secrets.add_obtained([*headers, *request.url.params.multi_items()])

    async def _record_status(self, response: httpx2.Response) -> None:
        status = self._status = response.status_code
        is_for_auth = self._auth and status in (401, 403)  # It may get a token and try again.
        if status in _REJECTION_STATUSES and not is_for_auth and _is_call(response.request):
            raise RequestRejectedError(f"HTTP {status}")


def create_transport(
    target: Target,
    env: Mapping[str, str] | None,
    cwd: str | os.PathLike[str] | None,
    headers: Mapping[str, str] | None,
    auth: httpx2.Auth | None,
) -> Transport:
    for name, value in {**(env or {}), **(headers or {})}.items():
        if not isinstance(value, str):
            raise ConfigurationError(f"{name!r} must be text, not {type(value).__name__}")
    if isinstance(target, str) and re.match("https?://", target, re.IGNORECASE):
        if env or cwd:
            raise ConfigurationError("env= and cwd= are for a command; a URL takes headers=")
        return HttpTransport(target, headers or {}, auth)
    try:
        command = _split_command(target) if isinstance(target, str) else target
    except ValueError:
        raise ConfigurationError("the command has an unclosed quote; pass it as a list") from None
    if not isinstance(command, list | tuple) or not command or "://" in str(command[0]):
        raise ConfigurationError(
            "an MCP server is an http(s) URL, or a command such as ['uvx', 'mcp-server-time']"
        )
    if headers or auth:
        raise ConfigurationError("headers= and auth= are for a URL; a command takes env=")
    return StdioTransport(list(map(str, command)), env or {}, os.fspath(cwd) if cwd else None)


def _split_command(command: str) -> list[str]:
    """Split as a POSIX shell does, except that the backslashes of Windows paths are kept."""
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if _WINDOWS_PATH.search(command):
        lexer.escape = ""
    return list(lexer)


def _extract_options(command: list[str]) -> Iterator[tuple[str, str]]:
    """Each argument read both ways: as `--name value`, and as `name=value`."""
    for before, argument in pairwise(command):
        yield before if re.fullmatch("--[^=]+", before) else "", argument
        name, _, value = argument.partition("=")
        yield name, value


def _is_call(request: httpx2.Request) -> bool:
    is_message = request.headers.get("content-type") == "application/json"
    return is_message and load_json(request.content).get("method") == "tools/call"
