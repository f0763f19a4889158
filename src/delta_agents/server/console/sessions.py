"""Signing in and out."""

import re
from typing import Annotated

from fastapi import Form, Request, Response
from fastapi.responses import RedirectResponse

from delta_agents.server.access.auth import SESSION_SECONDS, Authenticator
from delta_agents.server.console.rendering import redirect_to, render_sign_in_page
from delta_agents.server.web.middleware import get_cookie_name, get_path_prefix
from delta_agents.server.web.routing import CurrentCaller, Routes

routes = Routes(include_in_schema=False)
_OWN_PAGE = re.compile(r"/(?:tasks/\w+|(?!login|logout|live)[a-z]*)(?:\?[\w%&=+.~-]*)?", re.ASCII)


@routes("GET", "/login", None)
async def sign_in_form(request: Request) -> Response:
    return RedirectResponse(f"{get_path_prefix(request)}/", 303)


@routes("POST", "/login", None, body_bytes=4096)
async def sign_in(
    request: Request, token: Annotated[str, Form()] = "", then: Annotated[str, Form()] = "/"
) -> Response:
    authenticator: Authenticator = request.app.state.authenticator
    then = then if len(then) < 1000 and _OWN_PAGE.fullmatch(then) else "/"
    if (caller := await authenticator.authenticate_bearer(token.strip())) is None:
        return render_sign_in_page(request, then, failed=True)
    previous = await authenticator.authenticate_cookie(
        request.cookies.get(get_cookie_name(request), "")
    )
    if previous and previous.session:
        await authenticator.close_session(previous.session)
    response = RedirectResponse(get_path_prefix(request) + then, 303)
    _set_cookie(request, response, await authenticator.open_session(caller.token), SESSION_SECONDS)
    return response


@routes("POST", "/logout", "read")
async def sign_out(request: Request, caller: CurrentCaller) -> Response:
    if caller.session:
        await request.app.state.authenticator.close_session(caller.session)
    response = redirect_to(request, "/")
    _set_cookie(request, response, "", 0)
    return response


def _set_cookie(request: Request, response: Response, value: str, seconds: int) -> None:
    response.set_cookie(
        get_cookie_name(request),
        value,
        max_age=seconds,
        path=get_path_prefix(request) or "/",
        secure=request.url.scheme == "https",
        httponly=True,
        # Strict would send external links to the sign-in page. No GET has side effects.
        samesite="lax",
    )
