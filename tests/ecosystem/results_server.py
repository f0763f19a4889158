"""An MCP server on the official SDK, with one tool for each kind of result."""

from typing import Annotated

from mcp import types
from mcp.server.mcpserver import Context, Elicit, Image, MCPServer, Resolve
from pydantic import BaseModel

server = MCPServer("results")


class Named(BaseModel):
    name: str


@server.tool()
def get_summary() -> types.CallToolResult:
    content = [types.TextContent(text="Found 1 project.")]
    return types.CallToolResult(content=content, structured_content={"projects": ["apollo"]})


@server.tool()
def get_text() -> str:
    return "apollo"


@server.tool()
def get_number() -> int:
    return 7


@server.tool()
def get_list() -> list[str]:
    return ["apollo", "gemini"]


@server.tool()
def get_empty_list() -> list[str]:
    return []


@server.tool()
def get_object() -> Named:
    return Named(name="apollo")


@server.tool()
def get_chart():
    return ["Sales", Image(data=b"\x89PNG\r\n\x1a\nchart", format="png")]


@server.tool()
def poll_twice(ctx: Context) -> str | types.InputRequiredResult:
    count = int(ctx.request_state or 0)
    if count == 2:
        return "done after 2"
    return types.InputRequiredResult(request_state=str(count + 1))


@server.tool()
def poll_forever() -> str | types.InputRequiredResult:
    return types.InputRequiredResult(request_state="working")


def choose_warehouse() -> Elicit[Named]:
    return Elicit("Which warehouse?", Named)


@server.tool()
def ask_warehouse(warehouse: Annotated[Named, Resolve(choose_warehouse)]) -> str:
    return warehouse.name


def build_question(message):
    schema = Named.model_json_schema()
    params = types.ElicitRequestFormParams(message=message, requested_schema=schema)
    return types.InputRequiredResult(input_requests={"name": types.ElicitRequest(params=params)})


@server.tool()
def ask_forever() -> str | types.InputRequiredResult:
    return build_question("Again?")


@server.tool()
def ask_crash() -> str | types.InputRequiredResult:
    return build_question("Crash?")


if __name__ == "__main__":
    server.run()
