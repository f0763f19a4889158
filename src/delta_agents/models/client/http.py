"""The part of an adapter that is the same for every wire format."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any, ClassVar, Unpack

from delta_agents.errors import ConfigurationError, build_missing_extra_error
from delta_agents.models.base import ModelError
from delta_agents.models.catalog import find_nearest_listed
from delta_agents.models.client.endpoint import Endpoint
from delta_agents.models.client.errors import build_transport_error, raise_if_error, sanitize_error
from delta_agents.models.client.events import DONE, parse_json
from delta_agents.models.client.fold_cache import IncrementalFold
from delta_agents.models.client.idle_timeout import limit_idle_time
from delta_agents.models.client.ollama import find_context_length
from delta_agents.models.client.rate_headers import parse_rate_limits
from delta_agents.models.client.reasoning import Json
from delta_agents.models.client.remote_model import ModelOptions, RemoteModel, normalize_reply
from delta_agents.models.client.sdk_import import Sdk, import_sdk, is_sdk_imported
from delta_agents.models.client.transport import (
    REPLY_BYTES,
    Connection,
    SharedConnections,
    get_reply_limit,
    read_body,
    read_reply,
)
from delta_agents.models.hosts import WireFormat
from delta_agents.models.messages import Message, Reply, Request, ToolSpec
from delta_agents.text import compute_digest, dump_json, replace_surrogates

_WINDOW_TIMEOUT_SECONDS = 2


def encode_json(value: Any) -> bytes:
    return dump_json(value).encode()


def encode_members(fields: Mapping[str, Any]) -> bytes:
    """An object's members, each followed by a comma, to splice into a larger object."""
    return encode_json(fields)[1:-1] + b"," if fields else b""


class TextEmitter:
    """Passes streamed text to `on_text` in whole characters."""

    def __init__(self, on_text: Callable[[str], None] | None) -> None:
        self._on_text = on_text
        self._high_surrogate = ""
        self.on_arguments: Callable[[str, str], None] | None = None

    def emit_arguments(self, name: str | None, fragment: str | None) -> None:
        if self.on_arguments and name and fragment:
            self.on_arguments(name, replace_surrogates(fragment))

    def emit_text(self, text: str) -> None:
        if not (text and self._on_text):
            return
        text, self._high_surrogate = self._high_surrogate + text, ""
        # The low half of the pair is in the next chunk.
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self._high_surrogate = text[:-1], text[-1]
        if text:
            self._on_text(replace_surrogates(text))


class StreamAssembler(TextEmitter, ABC):
    """Assembles a stream's events into the body of a non-streaming response."""

    def mark_done(self, cap: int) -> None:
        """The host sent `[DONE]`, in reply to a request for at most `cap` output tokens."""

    @abstractmethod
    def add_event(self, event: Json) -> None: ...

    @abstractmethod
    def build_body(self) -> Json:
        """Return the assembled body. Raises `ModelError` if the stream is incomplete."""


class HttpModel(RemoteModel):
    """A model behind one of the official SDKs.

    Args:
        name: The model's name at its host.
        base_url: By default the host's usual environment variable, or its usual address.
        api_key: By default the host's usual environment variable.
        host: The profile to use, such as `"vllm"`. A vendor's address selects its own, and any
            other address one that assumes nothing.
        headers: Sent with each request, and kept out of errors as the key is.
    """

    _wire: ClassVar[WireFormat]
    _sdk: ClassVar[Sdk] = "openai"
    _path: ClassVar[str]
    _assembler: ClassVar[type[StreamAssembler]]
    _always_stream_above: ClassVar[float] = float("inf")

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        host: str | None = None,
        headers: Mapping[str, str] | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        endpoint = self._endpoint = Endpoint(self._sdk, host, base_url, api_key, headers or {})
        super().__init__(name, endpoint.host, endpoint.is_vendor, **options)
        self._author = f"{self._wire}:{self.provider}:{name}"
        self._connections = SharedConnections(lambda: Connection(self._sdk, endpoint))
        self._history = IncrementalFold(bytearray, self._append_message)
        self._preamble = lru_cache(maxsize=256)(self._encode_preamble)
        self._needs_window = endpoint.host.lists_context_length and not self.context_window
        self._configure_adapter()
        self._fixed = encode_members(self._build_fixed_fields())

    @property
    def origin(self) -> str:
        return self._endpoint.url

    @property
    def endpoint_id(self) -> str:
        """Includes a digest of the API key, since providers limit each customer separately."""
        api_key = ""
        with suppress(ConfigurationError):
            api_key = self._endpoint.get_api_key()
        return f"{super().endpoint_id} {compute_digest(api_key)}"

    def check(self) -> None:
        super().check()
        if not _is_installed(self._sdk):
            raise build_missing_extra_error(f"model {self.name!r}", self._sdk)
        self._endpoint.get_api_key()

    async def open(self) -> None:
        self._connections.add_user()
        # Importing the SDK takes long enough to stall the loop and use up a short task's time.
        # What is wrong with the model is reported when it is used.
        with suppress(ConfigurationError):
            self.check()
            if not is_sdk_imported(self._sdk):
                await asyncio.to_thread(import_sdk, self._sdk)
            self._connections.get_connection()

    async def close(self) -> None:
        await self._connections.remove_user()

    async def _send_request(self, request: Request) -> Reply:
        cap = request.max_output_tokens
        streaming = request.on_text is not None or cap > self._always_stream_above
        body = self._build_body(request, self._fixed + self._encode_call_fields(request, streaming))
        async with limit_idle_time(request.idle_timeout_ms) as restart_timer:
            if streaming:
                restart_timer()
            receive = partial(self._receive_reply, request, restart_timer)
            reply = await self._exchange_request(self._build_url(self._path), body, receive)
        if self._needs_window:
            await self._fetch_context_window()
        return normalize_reply(reply, request)

    async def _fetch_context_window(self) -> None:
        """After a reply, since the host chooses the window only when it loads the model."""
        url = f"{self._endpoint.url.removesuffix('/v1')}/api/ps"
        read = partial(find_context_length, model_name=self.name)
        with suppress(TimeoutError):  # The next reply tries again.
            async with asyncio.timeout(_WINDOW_TIMEOUT_SECONDS):
                with suppress(ModelError):  # A proxy may not route it, and the reply is good.
                    self.context_window = await self._post_json(url, None, REPLY_BYTES, read)
            self._needs_window = False

    async def _receive_reply(
        self, request: Request, on_activity: Callable[[], None], response: Any
    ) -> Reply:
        cap, key_remedy = request.max_output_tokens, self._endpoint.key_remedy
        assembler, is_first = self._assembler(request.on_text), True
        assembler.on_arguments = request.on_arguments

        def add_event(event: Any) -> None:
            nonlocal is_first
            if event is not DONE:
                raise_if_error(event, key_remedy, is_first=is_first)
                assembler.add_event(event)
            elif not is_first:
                assembler.mark_done(cap)
            is_first = False

        document = await read_reply(response, get_reply_limit(cap), add_event, on_activity)
        if document is DONE:
            reply = self._parse_reply(assembler.build_body())
        else:
            raise_if_error(document, key_remedy, is_first=True)
            reply = self._parse_reply(document)
            assembler.emit_text(reply.text)
        reply.rate_limits = parse_rate_limits(response.headers)
        return reply

    async def count_tokens(self, request: Request) -> int | None:
        if not self.counts_tokens:
            return None
        try:
            return await self._count_input_tokens(self._omit_stale_echoes(request))
        except ModelError:
            return None

    async def _request_token_count(
        self, url: str, body: bytes, read: Callable[[Json], Any]
    ) -> int | None:
        count = await self._post_json(url, body, REPLY_BYTES + 16 * len(body), read)
        return count if type(count) is int and count > 0 else None

    async def _post_json(
        self, url: str, body: bytes | None, limit: int, read: Callable[[Json], Any]
    ) -> Any:
        async def receive_body(response: Any) -> Any:
            return read(parse_json(await read_body(response, limit)))

        return await self._exchange_request(url, body, receive_body)

    async def _exchange_request[T](
        self, url: str, body: bytes | None, receive: Callable[[Any], Awaitable[T]]
    ) -> T:
        self._check_before_sending()
        self._connections.add_user()
        try:
            connection = self._connections.get_connection()
            response = await connection.send_request(url, body)
            try:
                return await receive(response)
            finally:
                await response.aclose()
        except Exception as error:
            failure = self._sanitize_error(build_transport_error(error))
        finally:
            await self._connections.remove_user()
        # Raised outside the handler to drop the SDK's exception, which holds the headers.
        raise failure

    def _sanitize_error(self, error: ModelError) -> ModelError:
        if self._catalog and str(error).startswith("HTTP 404"):
            error.args = (f"{error}{find_nearest_listed(self._catalog, self.name)}",)
        endpoint = self._endpoint
        return sanitize_error(
            error, f"model {self.name!r} at {endpoint.origin}", endpoint.get_secrets()
        )

    def _build_url(self, path: str) -> str:
        return self._endpoint.url + path

    def _build_body(self, request: Request, fields: bytes) -> bytes:
        preamble = self._preamble(request.instructions, request.tools)
        with memoryview(self._history.fold_messages(request.messages)) as history:
            return b"".join((b"{", fields, preamble, history[:-1], b"]}"))

    def _append_message(self, history: bytearray, message: Message) -> bytearray:
        for item in self._encode_message(message):
            history += encode_json(item)
            history += b","
        return history

    def _configure_adapter(self) -> None:
        """Adjust the settings and attributes to the wire format."""

    @abstractmethod
    def _build_fixed_fields(self) -> Json:
        """What every request for a reply carries."""

    @abstractmethod
    def _encode_call_fields(self, request: Request, streaming: bool) -> bytes:
        """The members that change from call to call, such as the cap."""

    @abstractmethod
    def _encode_preamble(self, instructions: str, tools: tuple[ToolSpec, ...]) -> bytes:
        """The model, tools and instructions, up to where the first message goes."""

    @abstractmethod
    def _encode_message(self, message: Message) -> list[Json]: ...

    @abstractmethod
    def _parse_reply(self, body: Json) -> Reply: ...

    @abstractmethod
    async def _count_input_tokens(self, request: Request) -> int | None: ...


@lru_cache
def _is_installed(sdk: Sdk) -> bool:
    return find_spec(sdk) is not None
