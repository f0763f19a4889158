"""Construction of the ASGI app."""

import logging
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from delta_agents.engine import Delta
from delta_agents.errors import DeltaError, StoreError
from delta_agents.governance.cost import Budget
from delta_agents.runtime.validation import validate_budget
from delta_agents.server import api, console
from delta_agents.server.access.auth import Authenticator
from delta_agents.server.access.caller import SenderLimits
from delta_agents.server.console.rendering import render_error_page
from delta_agents.server.problems import to_problem_error
from delta_agents.server.tokens import validate_names
from delta_agents.server.web.middleware import AuthMiddleware, get_local_path, is_api
from delta_agents.server.web.streams import Streams

log = logging.getLogger("delta_agents.server")
_STATIC = Path(console.__file__).with_name("static")


def create_app(
    delta: Delta,
    *,
    token: str | None = None,
    allowed_hosts: Sequence[str] | None = None,
    max_budget: Budget | None = None,
    allow: Sequence[str] | None = None,
) -> FastAPI:
    """The API and the console, to run or to mount under any prefix.

    Run by itself, the app opens and closes `delta`. Mounted, it leaves that to its host.

    Args:
        token: The admin's. By default `$DELTA_TOKEN`; with neither, only stored tokens work.
        allowed_hosts: Names that it is reached by, besides `localhost` and IP addresses.
        max_budget: The most that any sender may ask for.
        allow: The widest scope that any sender may ask for.
    """
    limits = SenderLimits(
        validate_budget(max_budget), None if allow is None else validate_names(allow, "allow")
    )
    hosts = None if allowed_hosts is None else validate_names(allowed_hosts, "allowed_hosts")
    authenticator = Authenticator(delta, token or os.environ.get("DELTA_TOKEN"), limits)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with nullcontext() if delta.is_open else delta:
            yield

    app = FastAPI(
        routes=[*api.ROUTES, *console.ROUTES, Mount("/static", StaticFiles(directory=_STATIC))],
        middleware=[Middleware(AuthMiddleware, authenticator, hosts, _render_error)],
        exception_handlers=dict.fromkeys(
            (HTTPException, RequestValidationError, DeltaError, Exception), _handle_exception
        ),
        lifespan=lifespan,
        openapi_url=None,
    )
    app.state.delta = delta
    app.state.authenticator = authenticator
    app.state.streams = Streams(authenticator)
    return app


def _render_error(request: Request, error: Exception) -> Response:
    if isinstance(error, StoreError):
        log.warning("a request failed: %s", error)
    problem = to_problem_error(error)
    return (
        problem.as_json()
        if is_api(get_local_path(request.scope))
        else render_error_page(request, problem)
    )


async def _handle_exception(request: Request, error: Exception) -> Response:
    return _render_error(request, error)
