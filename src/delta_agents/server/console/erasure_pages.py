"""The console's page for exporting and erasing a customer."""

from typing import Annotated, Literal

from fastapi import Form, Request, Response
from pydantic_core import to_json

from delta_agents.server.console.rendering import render_notice, render_page
from delta_agents.server.problems import ProblemError
from delta_agents.server.web.routing import CurrentCaller, Routes

routes = Routes(include_in_schema=False)
Text = Annotated[str, Form()]


@routes("GET", "/erasure", "manage")
async def render_erasure_page(request: Request) -> Response:
    return await render_page(request, "erasure.html")


@routes("GET", "/export.json", "manage")
async def download_export(caller: CurrentCaller, key: str) -> Response:
    return Response(
        to_json(await caller.delta.export_key(key)),
        media_type="application/json",
        headers={"Content-Disposition": 'attachment; filename="export.json"'},
    )


@routes("POST", "/erasure", "manage")
async def erase_customer(
    request: Request,
    caller: CurrentCaller,
    kind: Annotated[Literal["key", "account"], Form()],
    name: Text,
    confirmation: Text = "",
) -> Response:
    if confirmation != name:
        raise ProblemError(422, "invalid_argument", "the two names differ, so nothing was erased")
    erased = await (
        caller.delta.erase(key=name) if kind == "key" else caller.delta.erase(account=name)
    )
    return render_notice(request, erased.format_summary())
