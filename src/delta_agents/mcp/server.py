"""A team offered as an MCP server."""

from typing import Any, Unpack

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

from delta_agents.engine import Delta
from delta_agents.errors import ConfigurationError, NotFoundError
from delta_agents.mcp.http import serve_http
from delta_agents.mcp.stdio import serve_stdio
from delta_agents.mcp.team_tools import ServerOptions, TeamTools

_INSTRUCTIONS = (
    "A team of agents. Give one a goal with `send`. While the goal is queued or running, follow "
    "it with `wait`. A blocked goal waits for the team's operator, who alone can approve its calls."
)


def as_server(delta: Delta, **terms: Unpack[ServerOptions]) -> MCPServer[Any]:
    """Expose a team as a server of the official MCP SDK.

    Args:
        delta: The engine that runs the goals.
        **terms: The options that `serve` takes.

    Returns:
        The SDK's server, not yet started.
    """
    tools = TeamTools(delta, terms)
    server: MCPServer[Any] = MCPServer(
        terms.get("name", "delta-agents"), instructions=_INSTRUCTIONS, log_level=None
    )
    listed = "".join(
        f"\n- {name}: {definition.description}" for name, definition in tools.agents.items()
    )
    read_only = ToolAnnotations(read_only_hint=True)
    server.add_tool(
        tools.send, name="send", description=f"{tools.send.__doc__} The agents:{listed}"
    )
    server.add_tool(tools.wait, name="wait", annotations=read_only)
    server.add_tool(tools.abort, name="abort")
    server.add_tool(tools.roster, name="roster", annotations=read_only)
    if any(agent.ask_user for agent in delta.agents):
        server.add_tool(tools.answer, name="answer")
    if any(agent.history for agent in tools.agents.values()):
        server.add_tool(tools.get_history, name="get_history", annotations=read_only)
        server.add_tool(tools.clear_history, name="clear_history")
        if terms.get("import_history"):
            server.add_tool(tools.set_history, name="set_history")
    return server


async def serve(
    delta: Delta,
    *,
    port: int | None = None,
    host: str = "127.0.0.1",
    token: str | None = None,
    **terms: Unpack[ServerOptions],
) -> None:
    """Offer an open engine's team to MCP clients, until stdin closes or this is cancelled.

    Clients send goals, follow and abort them, and read the roster. They can approve nothing.

    Args:
        delta: An open engine.
        port: Serves Streamable HTTP at `/mcp` on this port instead of stdio.
        host: The address to listen on.
        token: The bearer token that HTTP clients must send. HTTP needs one.

    Keyword Args:
        agents (list[str]): Who may be given goals. By default, all.
        key (str): The instance of the team that clients use, and all that they see (`"mcp"`).
        budget (Budget): Of each goal. A client can only lower it. By default, what `send` gives.
        account (str): Funds every goal, and so limits what clients spend in all.
        allow (list[str]): The scope of every goal.
        deps (Any): Reaches `ctx.deps` in every goal.
        import_history (bool): Whether clients get `set_history`, with which they write the
            agent's earlier answers and the results of its calls (False).
        name (str): What the server calls itself.
    """
    if not (isinstance(delta, Delta) and delta.is_open):
        raise ConfigurationError("serve needs an open engine; use `async with Delta(...) as delta`")
    server = as_server(delta, **terms)
    if (account := terms.get("account")) is not None:
        try:
            await delta.get_account(account)
        except NotFoundError as error:
            raise ConfigurationError(str(error)) from None
    if port is None:
        await serve_stdio(server)
    else:
        await serve_http(server, host, port, token)
