"""Long-lived responses: long polls and server-sent events."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, nullcontext, suppress
from functools import partial
from typing import Any

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from delta_agents.engine import Delta
from delta_agents.errors import DeltaError
from delta_agents.records import Result
from delta_agents.server.access.auth import Authenticator
from delta_agents.server.access.caller import Caller
from delta_agents.server.tokens import ADMIN
from delta_agents.server.web.middleware import CALLER

MEDIA_TYPE = "text/event-stream"
KEEP_ALIVE = b": keep-alive\n\n"
_HEARTBEAT_SECONDS = 15
_RECHECK_SECONDS = 1
_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"x-accel-buffering", b"no")]
_FRAMES_PER_YIELD = 100


def encode_frame(kind: str, data: Any, event_id: int | str | None = None) -> bytes:
    # JSON has no raw line break, so no text can inject a field or an event.
    start = b"" if event_id is None else f"id: {event_id}\n".encode()
    return b"%bevent: %b\ndata: %b\n\n" % (start, kind.encode(), to_json(data, inf_nan_mode="null"))


def build_stream_response(request: Request, frames: AsyncGenerator[bytes]) -> Response:
    """Send headers with the first frame, so that an earlier error keeps its status code."""
    streams: Streams = request.app.state.streams
    return _StreamResponse(partial(streams.run_stream, request.scope[CALLER], frames))


async def long_poll(request: Request, target: Result | str, wait_ms: int) -> Result:
    """`Delta.wait`, which also returns when the server stops."""
    streams: Streams = request.app.state.streams
    return await streams.wait_for_result(request.app.state.delta, target, wait_ms)


class Streams:
    """An app's open streams. Each ends with its reader, its token or the server.

    One query a second at most checks the tokens of them all.
    """

    def __init__(self, authenticator: Authenticator) -> None:
        self._authenticator = authenticator
        self._in_use: Counter[str] = Counter()
        self._revoked: set[str] = set()
        self._checked_at = 0.0
        self._checking = asyncio.Lock()
        self._closed = asyncio.Event()
        self._deadlines: set[asyncio.Timeout] = set()

    def close_all(self) -> None:
        self._closed.set()
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)

    async def wait_for_result(self, delta: Delta, target: Result | str, wait_ms: int) -> Result:
        if wait_ms and not self._closed.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_ms / 1000) as deadline:
                    self._deadlines.add(deadline)
                    try:
                        return await delta.wait(target)
                    finally:
                        self._deadlines.remove(deadline)
        return await delta.wait(target, timeout_ms=0)

    async def run_stream(
        self, caller: Caller, frames: AsyncGenerator[bytes], receive: Receive, send: Send
    ) -> None:
        ids = Counter({caller.token.id, caller.session.id if caller.session else ""})
        del ids[ADMIN.id], ids[""]
        started = False

        async def write_body(chunk: bytes, more_body: bool) -> None:
            nonlocal started
            if not started:
                started = True
                await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            await send({"type": "http.response.body", "body": chunk, "more_body": more_body})

        async def send_frame(chunk: bytes) -> bool:
            if caller.session and time.time() >= caller.session.expires_at:
                return False
            if ids and not (await self._get_revoked_ids()).isdisjoint(ids):
                return False
            await write_body(chunk, more_body=True)
            return True

        async def forward_frames() -> None:
            sent = 0
            async for chunk in frames:
                if not await send_frame(chunk):
                    return
                if (sent := sent + 1) % _FRAMES_PER_YIELD == 0:
                    await asyncio.sleep(0)  # A fast reader of a long history must share the loop.

        async def send_heartbeats() -> None:
            while True:
                await asyncio.sleep(_HEARTBEAT_SECONDS)
                if not await send_frame(KEEP_ALIVE):
                    return

        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async with aclosing(frames):
            self._in_use.update(ids)
            parts: list[asyncio.Task[Any]] = [
                asyncio.create_task(coroutine_function())
                for coroutine_function in (
                    send_heartbeats,
                    forward_frames,
                    hang_up,
                    self._closed.wait,
                )
            ]
            try:
                done, _ = await asyncio.wait(parts, return_when=asyncio.FIRST_COMPLETED)
            finally:
                self._in_use.subtract(ids)
                for part in parts:
                    part.cancel()
                await asyncio.gather(*parts, return_exceptions=True)
        # After a fault of the store or the connection, the reader resumes from its last id.
        with suppress(DeltaError, OSError) if started else nullcontext():
            for part in done:
                part.result()
        with suppress(OSError):
            await write_body(b"", more_body=False)

    async def _get_revoked_ids(self) -> set[str]:
        async with self._checking:
            if time.monotonic() - self._checked_at >= _RECHECK_SECONDS:
                self._in_use = +self._in_use
                ids = list(self._in_use)
                self._revoked = set(ids) - await self._authenticator.filter_valid_ids(ids)
                self._checked_at = time.monotonic()
        return self._revoked


class _StreamResponse(Response):
    def __init__(self, run: Callable[[Receive, Send], Awaitable[None]]) -> None:
        super().__init__(media_type=MEDIA_TYPE)
        self._run = run

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "HEAD":
            await super().__call__(scope, receive, send)
        else:
            await self._run(receive, send)
