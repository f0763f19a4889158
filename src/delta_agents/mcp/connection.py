"""One engine's connection to one server, which reconnects after a failure."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import Context

import anyio
from mcp import Client, MCPError
from mcp.client.session import ElicitationFnT
from mcp.types import Tool

from delta_agents.mcp.transport import Transport, log
from delta_agents.text import truncate_text

_MAX_TOOLS = 10_000
_MAX_PAGES = 1000
_SUSPECT_MS = 2000
"""How long a server that has left a call unanswered gets to show that it is alive."""


class UnreachableError(Exception):
    """The server did not list its tools, so no call was sent. The text holds no secret."""


class _Session:
    """One session. The SDK must be entered and left in one task, so it has a task of its own."""

    def __init__(self, transport: Transport, elicitation_callback: ElicitationFnT | None) -> None:
        self._elicitation_callback = elicitation_callback
        self.users = 0
        self.is_suspect = False
        self._client: Client | None = None
        self._failure: BaseException = ConnectionError()
        self._settled = asyncio.Event()
        self._scope = anyio.CancelScope()
        # A blank context, since it outlives the call that needed it, and that call's span.
        self.session_task = asyncio.create_task(self._run_session(transport), context=Context())

    async def get_client(self) -> Client:
        await self._settled.wait()
        if self._client is None:
            raise self._failure
        return self._client

    def request_close(self) -> None:
        self._scope.cancel()  # Unlike `Task.cancel`, this lets the SDK stop the server's process.

    async def _run_session(self, transport: Transport) -> None:
        try:
            with self._scope:
                # A result that violates its schema still shows that the call happened.
                client = Client(
                    transport.open_streams(),
                    cache=None,
                    validate_tool_results=False,
                    elicitation_callback=self._elicitation_callback,
                )
                async with client as self._client:
                    self._settled.set()
                    await anyio.sleep_forever()
        except Exception as error:
            self._failure = error
        finally:
            self._client = None
            self._settled.set()


class Connection:
    def __init__(
        self, transport: Transport, timeout_ms: float, elicitation_callback: ElicitationFnT | None
    ) -> None:
        self._elicitation_callback = elicitation_callback
        self._transport = transport
        self._timeout_ms = timeout_ms
        self._current: _Session | None = None
        self._sessions: set[_Session] = set()
        self._closed = False

    @asynccontextmanager
    async def acquire_checked_client(self) -> AsyncIterator[tuple[Client, dict[str, Tool]]]:
        """A client whose server has just listed these tools. Raises `UnreachableError`.

        Asking first shows a dead server or a changed tool while nothing is at stake yet.
        """
        for is_last_try in (self._current is None, True):
            async with self._acquire_session() as link:
                is_hurried = link.is_suspect and not is_last_try
                timeout_ms = min(self._timeout_ms, _SUSPECT_MS) if is_hurried else self._timeout_ms
                try:
                    async with asyncio.timeout(timeout_ms / 1000):
                        client = await link.get_client()
                        tools = await _list_tools(client)
                except Exception as error:
                    if self._current is link:
                        self._current = None
                    reason = self._describe_error(error, timeout_ms)
                    if is_last_try:
                        raise UnreachableError(reason) from None
                    log.warning("reconnecting to MCP server %r: %s", self._transport.name, reason)
                else:
                    link.is_suspect = False
                    yield client, tools
                    return

    async def close_sessions(self) -> None:
        self._closed = True
        for link in self._sessions:
            link.request_close()
        if self._sessions:
            await asyncio.wait([link.session_task for link in self._sessions])

    @asynccontextmanager
    async def _acquire_session(self) -> AsyncIterator[_Session]:
        if self._closed:
            raise UnreachableError("the engine has closed.")
        link = self._current
        if link is None:
            link = self._current = _Session(self._transport, self._elicitation_callback)
            self._sessions.add(link)
            link.session_task.add_done_callback(lambda _: self._sessions.discard(link))
        link.users += 1
        try:
            yield link
        except asyncio.CancelledError:
            link.is_suspect = True
            raise
        finally:
            link.users -= 1
            # A replaced session stays open for calls in flight, whose results may still arrive.
            if not link.users and link is not self._current:
                link.request_close()

    def _describe_error(self, error: BaseException, timeout_ms: float) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TimeoutError):
            reason = f"no answer in {timeout_ms:,} ms"
        elif isinstance(error, OSError) and error.strerror:
            reason = error.strerror
        else:
            reason = error.message if isinstance(error, MCPError) else type(error).__name__
        return f"{truncate_text(reason, 500)}.{self._transport.get_failure_detail()}"


async def _list_tools(client: Client) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    cursor = None
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools |= {tool.name: tool for tool in page.tools}
        if len(tools) > _MAX_TOOLS:
            break
        if not (cursor := page.next_cursor):
            return tools
    raise MCPError(0, f"it lists over {_MAX_TOOLS:,} tools, or over {_MAX_PAGES:,} pages of them")
