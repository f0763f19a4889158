"""One SDK client per event loop, and bounded reading of what it receives."""

import asyncio
import os
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import cache, partial
from typing import Any

lazy import httpx2

from delta_agents.models.base import ModelError
from delta_agents.models.client.endpoint import Endpoint
from delta_agents.models.client.errors import build_status_error, redact_secrets
from delta_agents.models.client.events import DONE, BodyDecoder, parse_json
from delta_agents.models.client.sdk_import import Sdk, import_sdk

# A stream spends a few hundred bytes on each token, and may repeat the request's tools.
REPLY_BYTES = 4 * 1024 * 1024
REPLY_BYTES_PER_TOKEN = 1024
_ERROR_BODY_LIMIT = 64 * 1024
_CONNECT_SECONDS = 10
# Below the five seconds after which common servers close an idle connection. A request that
# raced the close would be charged as lost.
_KEEP_ALIVE_SECONDS = 4


class Connection:
    """Sends bytes encoded already, with an SDK's HTTP client and headers, in exactly one request.

    The SDK's own `post` would build the same URL and headers for each request, which takes more
    CPU time than sending it.
    """

    def __init__(self, sdk_name: Sdk, endpoint: Endpoint) -> None:
        sdk = import_sdk(sdk_name)
        self._endpoint = endpoint
        # The engine times a call out by cancelling it.
        timeout = httpx2.Timeout(None, connect=_CONNECT_SECONDS)
        self._http_client = sdk.DefaultAioHttpClient(
            timeout=timeout,
            limits=httpx2.Limits(max_connections=0, keepalive_expiry=_KEEP_ALIVE_SECONDS),
            follow_redirects=False,
            event_hooks={"response": [self._raise_for_status]},
        )
        headers = {**_get_omitted_headers(sdk_name, endpoint, sdk.omit), **endpoint.headers}
        # The engine makes the span for each call; the SDK's would count it twice.
        client_class = (
            sdk.AsyncOpenAI
            if sdk_name == "openai"
            else partial(sdk.AsyncAnthropic, open_telemetry=False)
        )
        client = client_class(
            # Given no key, the SDK would look for one of its vendor's.
            api_key=endpoint.get_api_key() or "none",
            base_url=endpoint.url,
            http_client=self._http_client,
            default_headers=headers,
        )
        self._headers = httpx2.Headers(self._http_client.headers)
        for name, value in (client.auth_headers | client.default_headers).items():
            if isinstance(value, str):
                self._headers[name] = value
            else:
                self._headers.pop(name, None)
        self._extensions = {"timeout": timeout.as_dict()}
        self._parse_url = cache(partial(_parse_url, endpoint.query))

    async def send_request(self, url: str, body: bytes | None) -> Any:
        """POST `body`, or GET if it is None. The caller reads the response and closes it."""
        request = httpx2.Request(
            "GET" if body is None else "POST",
            self._parse_url(url),
            # With `content=`, httpx would add Host and Content-Length, which aiohttp does too.
            stream=httpx2.ByteStream(body or b""),
            extensions=self._extensions,
        )
        request.read()
        request.headers = self._headers.copy()  # Unlike `headers=`, it keeps their encoding.
        if cookies := self._http_client.cookies:
            cookies.set_cookie_header(request)
        return await self._http_client.send(request, stream=True)

    async def close_client(self) -> None:
        await self._http_client.aclose()

    async def _raise_for_status(self, response: Any) -> None:
        if response.status_code < 300:
            return
        body: Any = "(no readable body)"
        # The status alone says whether it was billed, whatever happens to the body.
        with suppress(Exception):
            content = await read_body(response, _ERROR_BODY_LIMIT)
            body = redact_secrets(content.decode(errors="replace"), self._endpoint.get_secrets())
            body = parse_json(body)
        raise build_status_error(
            response.status_code, body, response.headers, self._endpoint.key_remedy
        )


def _parse_url(query: dict[str, str], url: str) -> Any:
    return httpx2.URL(url).copy_merge_params(query) if query else httpx2.URL(url)


def _get_omitted_headers(sdk_name: Sdk, endpoint: Endpoint, omit: object) -> dict[str, object]:
    """Headers that the SDK takes from the environment for its vendor, and no one else may see."""
    prefix = sdk_name.upper()
    own_url = os.environ.get(f"{prefix}_BASE_URL", "").rstrip("/")
    if endpoint.host.name == sdk_name or endpoint.url == own_url:
        return {}
    lines = os.environ.get(f"{prefix}_CUSTOM_HEADERS", "").splitlines()
    names = [line.partition(":")[0].strip() for line in lines if ":" in line]
    return dict.fromkeys([*names, "OpenAI-Organization", "OpenAI-Project"], omit)


class SharedConnections:
    """Shares a connection among the engines and requests of a loop, by reference counting."""

    def __init__(self, connect: Callable[[], Connection]) -> None:
        self._connect = connect
        self._users: dict[asyncio.AbstractEventLoop, int] = {}
        self._open: dict[asyncio.AbstractEventLoop, Connection] = {}

    def add_user(self) -> None:
        loop = asyncio.get_running_loop()
        self._users[loop] = self._users.get(loop, 0) + 1

    def get_connection(self) -> Connection:
        loop = asyncio.get_running_loop()
        if loop not in self._open:
            self._open[loop] = self._connect()
        return self._open[loop]

    async def remove_user(self) -> None:
        loop = asyncio.get_running_loop()
        if (users := self._users.pop(loop, 1) - 1) > 0:
            self._users[loop] = users
        elif connection := self._open.pop(loop, None):
            await connection.close_client()


async def read_body(response: Any, limit: int) -> bytes:
    chunks = []
    size = 0
    async with aclosing(response.aiter_bytes()) as stream:
        async for chunk in stream:
            size = validate_size(size + len(chunk), limit)
            chunks.append(chunk)
    return b"".join(chunks)


async def read_reply(
    response: Any, limit: int, on_event: Callable[[Any], None], on_activity: Callable[[], None]
) -> Any:
    """Return the body's JSON, or pass each server-sent event to `on_event` and return `DONE`.

    `on_activity` is called for the headers and each chunk of a stream, keep-alives included.
    """
    if "event-stream" in response.headers.get("content-type", ""):
        on_activity()
    size, decoder = 0, BodyDecoder()
    async with aclosing(response.aiter_bytes()) as stream:
        async for chunk in stream:
            size = validate_size(size + len(chunk), limit)
            for event in decoder.feed_chunk(chunk):
                on_event(event)
            if decoder.is_stream:
                on_activity()
    if not decoder.is_stream:
        return decoder.parse_document()
    for event in decoder.flush_events():
        on_event(event)
    return DONE


def get_reply_limit(cap: int) -> int:
    return REPLY_BYTES + REPLY_BYTES_PER_TOKEN * cap


def validate_size(size: int, limit: int) -> int:
    if size > limit:
        raise ModelError(
            f"the reply passed {limit:,} bytes, more than its output cap can account for; "
            "check that the host honours the cap",
            fault="permanent",
        )
    return size
