"""The Model Context Protocol both ways: use a server's tools, or offer a team as a server."""

from importlib.util import find_spec

from delta_agents.errors import build_missing_extra_error

if find_spec("mcp") is None:
    raise build_missing_extra_error("MCP", "mcp")

from delta_agents.mcp.client import MCPServer, ToolOptions
from delta_agents.mcp.server import as_server, serve

__all__ = ["MCPServer", "ToolOptions", "as_server", "serve"]
