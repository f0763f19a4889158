"""An MCP server's tools as actions behind the gateway."""

import os
import re
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Unpack

import httpx2
from mcp.client.session import ElicitationFnT
from mcp.types import Tool

from delta_agents.definitions import action
from delta_agents.definitions.action import VALID_NAME, Action, get_action_name
from delta_agents.errors import ConfigurationError, format_unknown_name
from delta_agents.mcp.calling import call_tool
from delta_agents.mcp.connection import Connection, UnreachableError
from delta_agents.mcp.results import ToolOutput
from delta_agents.mcp.schema import SchemaSignature
from delta_agents.mcp.transport import Target, create_transport
from delta_agents.text import compute_digest, replace_surrogates

_CALL_TIMEOUT_MS = 60_000
_CONTEXT = "\0context"
"""No tool has a parameter of this name."""


class ToolOptions(action.ActionOptions, action.ToolOptions, total=False):
    """What `@action` takes. With `read_only`, it is a tool and takes what `@tool` does too."""

    read_only: bool


class MCPServer:
    """A server whose tools an agent may call: `Agent(..., actions=[MCPServer(...)])`.

    Each tool is an action that is not idempotent, whatever the server says of it, and its
    results are untrusted unless `untrusted=False`.

    Args:
        target: A command that speaks on stdio, or the URL of a Streamable HTTP server.
        env: A command gets these, and of this process's variables only a few such as `PATH`.
        cwd: The folder that a command runs in.
        headers: Sent with every request to a URL.
        auth: Signs requests to a URL, such as one of the SDK's OAuth providers.
        include: The only tools to offer, by the server's names.
        exclude: Tools to leave out.
        prefix: Goes before each tool's name.
        tools: Options for single tools, by the server's names.
        connect_timeout_ms: For starting or reaching the server, and listing its tools.
        elicitation_callback: Answers the server's questions during a call, as the SDK's `Client`
            takes it. Without it, a call that needs an answer fails.
        **options: Options for all its tools. `timeout_ms` is 60,000 by default.
    """

    def __init__(
        self,
        target: Target,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        auth: httpx2.Auth | None = None,
        include: Collection[str] | None = None,
        exclude: Collection[str] = (),
        prefix: str = "",
        tools: Mapping[str, ToolOptions] | None = None,
        connect_timeout_ms: int = 30_000,
        elicitation_callback: ElicitationFnT | None = None,
        **options: Unpack[ToolOptions],
    ) -> None:
        self._transport = create_transport(target, env, cwd, headers, auth)
        if isinstance(include, str) or isinstance(exclude, str):
            raise ConfigurationError("include= and exclude= must be lists of names")
        if not isinstance(tools, Mapping | None):
            raise ConfigurationError("tools= maps names to options; choose tools with include=")
        if not (isinstance(prefix, str) and VALID_NAME.fullmatch(f"{prefix}x")):
            raise ConfigurationError(f"prefix {prefix!r} cannot start a name; try 'git_'")
        if "name" in options:
            raise ConfigurationError("name= is for one tool, in tools=; for all, use prefix=")
        if elicitation_callback is not None and not callable(elicitation_callback):
            raise ConfigurationError("elicitation_callback= must be `async def (context, params)`")
        self._elicitation_callback = elicitation_callback
        _check_timeout(connect_timeout_ms, "connect_timeout_ms")
        self._include, self._exclude, self._prefix = include, exclude, prefix
        self._connect_timeout_ms = connect_timeout_ms
        self._shared = _validate_options(options)
        self._tool_options = {
            name: _validate_options(tool_options) for name, tool_options in (tools or {}).items()
        }

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Sequence[Action]]:
        """Start or connect to the server. Each engine calls this when it opens.

        Yields:
            The selected tools of the server, as actions.
        """
        connection = Connection(
            self._transport, self._connect_timeout_ms, self._elicitation_callback
        )
        try:
            yield [
                self._as_action(connection, tool) for tool in await self._select_tools(connection)
            ]
        finally:
            await connection.close_sessions()

    async def _select_tools(self, connection: Connection) -> list[Tool]:
        server = f"MCP server {self._transport.name!r}"
        try:
            async with connection.acquire_checked_client() as (_, listed):
                pass
        except UnreachableError as error:
            raise ConfigurationError(
                f"{server} cannot be reached: {error} Check its command or URL, and credentials."
            ) from None
        # A misspelt name would leave the real tool without the approval that was meant for it.
        if unknown := {*(self._include or ()), *self._exclude, *self._tool_options} - listed.keys():
            raise ConfigurationError(
                f"{server} has {format_unknown_name('tool', min(unknown), listed)}"
            )
        selected_names = set(listed if self._include is None else self._include) - set(
            self._exclude
        )
        return [listed[name] for name in sorted(selected_names)]

    def _as_action(self, connection: Connection, tool: Tool) -> Action:
        options: dict[str, Any] = {
            "name": _sanitize_name(self._prefix + tool.name),
            "description": self._transport.secrets.redact_result(
                replace_surrogates(tool.description or "")
            ),
            "untrusted": True,
            **self._shared,
            **self._tool_options.get(tool.name, {}),
        }
        if options.get("read_only"):
            options["idempotent"] = True
        elif limit := options.keys() & {"budget", "max_calls"}:
            raise ConfigurationError(f"{tool.name!r}: {min(limit)} needs read_only=True")
        options["requires"] = tuple(map(get_action_name, options.get("requires", ())))
        # The engine's timeout would also cover reconnecting, when nothing has been sent yet.
        timeout_ms = options.pop("timeout_ms", _CALL_TIMEOUT_MS)

        async def call_remote_tool(**arguments: Any) -> ToolOutput:
            key = arguments.pop(_CONTEXT).idempotency_key
            return await call_tool(connection, self._transport, tool, arguments, key, timeout_ms)

        signature = SchemaSignature(tool.input_schema)
        return Action(
            function=call_remote_tool, signature=signature, context_parameter=_CONTEXT, **options
        )

    def __repr__(self) -> str:
        return f"MCPServer({self._transport.name!r})"


def _validate_options(options: ToolOptions) -> dict[str, Any]:
    if not isinstance(options, Mapping):
        raise ConfigurationError("a tool's options are a dict, such as {'approval': True}")
    if unknown := options.keys() - ToolOptions.__annotations__.keys():
        raise ConfigurationError(
            format_unknown_name("option", min(unknown), ToolOptions.__annotations__)
        )
    explicit_options = {option: value for option, value in options.items() if value is not None}
    _check_timeout(explicit_options.get("timeout_ms", _CALL_TIMEOUT_MS), "timeout_ms")
    for flag in ("idempotent", "read_only"):
        # A list of names is truthy, and would declare every tool idempotent.
        if not isinstance(explicit_options.get(flag, False), bool):
            raise ConfigurationError(f"{flag} is True or False; set it for single tools in tools=")
    if not isinstance(explicit_options.get("requires", ()), list | tuple):
        raise ConfigurationError("requires must be a list, such as ['git_status']")
    return explicit_options


def _check_timeout(value: object, option: str) -> None:
    if not (isinstance(value, int | float) and 0 < value < 1e15):
        raise ConfigurationError(f"{option} must be a positive number, not {value!r}")


def _sanitize_name(name: str) -> str:
    """MCP allows longer names, and more characters in them, than model providers do."""
    name = re.sub("[^A-Za-z0-9_-]|^(?![A-Za-z_])", "_", name)
    return name if VALID_NAME.fullmatch(name) else f"{name[:55]}_{compute_digest(name)[:8]}"
