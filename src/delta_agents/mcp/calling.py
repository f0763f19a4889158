"""One call of a server's tool, and the classification of its outcome."""

import asyncio
from functools import partial
from typing import Any

from mcp import Client, MCPError, types
from mcp.shared.exceptions import SessionNotFoundError

from delta_agents.errors import ActionError, CallNotSentError, RemoteToolError
from delta_agents.mcp.connection import Connection, UnreachableError
from delta_agents.mcp.input_required import UnavailableInputError, continue_call
from delta_agents.mcp.results import ToolOutput, split_result
from delta_agents.mcp.transport import HttpTransport, RequestRejectedError, Transport, log

IDEMPOTENCY_KEY = "delta-agents/idempotency-key"

_NO_ANSWER = {
    types.CONNECTION_CLOSED,
    types.REQUEST_TIMEOUT,
    types.PARSE_ERROR,
    types.INVALID_REQUEST,
}
"""The SDK and proxies use these codes for a reply that never came or could not be read."""
_REJECTED = {types.INVALID_PARAMS, types.METHOD_NOT_FOUND}


async def call_tool(
    connection: Connection,
    transport: Transport,
    tool: types.Tool,
    arguments: dict[str, Any],
    idempotency_key: str,
    timeout_ms: float,
) -> ToolOutput:
    """Raises `ActionError` if the call is known to have failed, `CancelledError` if it is lost."""
    server = f"MCP server {transport.name!r}"
    try:
        async with connection.acquire_checked_client() as (client, tools):
            if change := _describe_tool_change(tool, tools.get(tool.name)):
                log.warning("%s has %s %r; reopen the engine to use it", server, change, tool.name)
                raise ActionError(f"{server} has {change} this tool, so it was not called.")
            meta: Any = {IDEMPOTENCY_KEY: idempotency_key}
            result = await _send_call(client, transport, tool.name, arguments, meta, timeout_ms)
    except UnreachableError as error:
        log.warning("%s cannot be reached: %s", server, error)
        raise CallNotSentError(
            f"{server} cannot be reached, so this attempt was not sent."
        ) from None
    text, attachments = split_result(result)
    if result.is_error:
        raise RemoteToolError(transport.secrets.redact_error(text))
    text = transport.secrets.redact_result(text)
    return [*filter(None, [text]), *attachments] if attachments else text


async def _send_call(
    client: Client,
    transport: Transport,
    name: str,
    arguments: dict[str, Any],
    meta: Any,
    timeout_ms: float,
) -> types.CallToolResult:
    # `Client.call_tool` may send a call again, which is for the gateway to decide.
    send = partial(client.session.call_tool, name, arguments, meta=meta, allow_input_required=True)
    first = None
    try:
        async with asyncio.timeout(timeout_ms / 1000):
            first = await send()
            return await continue_call(client.session, first, send)
    except UnavailableInputError as error:
        return _build_error_result(str(error))
    except Exception as error:
        if first is None and isinstance(error.__cause__, RequestRejectedError):
            raise CallNotSentError(f"the server turned the call away: {error.__cause__}.") from None
        if isinstance(error, MCPError) and _is_server_response(error, transport):
            if first is not None:  # The tool has started, so this is its failure, not a rejection.
                return _build_error_result(error.message)
            was_rejected = isinstance(error, SessionNotFoundError) or error.code in _REJECTED
            raise (CallNotSentError if was_rejected else RemoteToolError)(error.message) from None
        kind = type(error).__name__
        log.warning("the outcome of %r on MCP server %r is lost (%s)", name, transport.name, kind)
        raise asyncio.CancelledError from None


def _build_error_result(message: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=message)], is_error=True)


def _is_server_response(error: MCPError, transport: Transport) -> bool:
    if isinstance(error, SessionNotFoundError):
        return True
    # The SDK reports a gateway's 502 or 504 as an internal error of the server's.
    is_from_gateway = isinstance(transport, HttpTransport) and error.code == types.INTERNAL_ERROR
    return error.code not in _NO_ANSWER and not is_from_gateway


def _describe_tool_change(original: types.Tool, now: types.Tool | None) -> str | None:
    if now is None:
        return "withdrawn"
    is_unchanged = (original.description, original.input_schema) == (
        now.description,
        now.input_schema,
    )
    return None if is_unchanged else "changed"
