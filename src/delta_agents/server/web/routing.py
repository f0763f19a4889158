"""Routes that name their permission and check it before they read a body of bounded size."""

import string
from collections.abc import AsyncGenerator, Callable, Coroutine
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from fastapi.routing import APIRoute

from delta_agents import limits
from delta_agents.server.access.caller import PERMISSIONS, Caller
from delta_agents.server.problems import ProblemError
from delta_agents.server.web.middleware import CALLER
from delta_agents.text import load_exact_json

BODY_BYTES = 4_000_000
GOAL_BODY_BYTES = 32_000_000
"""Leaves room for the largest attachment, in base64."""
_BASE64 = (string.ascii_letters + string.digits + "+/").encode()


async def _get_caller(request: Request) -> Caller:
    caller: Caller = request.scope[CALLER]
    return caller


CurrentCaller = Annotated[Caller, Depends(_get_caller)]


@dataclass(frozen=True, slots=True)
class RouteRules:
    permission: str | None
    """None only for a route that the gate lets through without a token."""
    every_key: bool
    body_bytes: int


class GuardedRoute(APIRoute):
    def __init__[Endpoint: Callable[..., Any]](
        self, path: str, endpoint: Endpoint, rules: RouteRules, **options: Any
    ) -> None:
        self.rules = rules
        roles = {"x-roles": PERMISSIONS[rules.permission]} if rules.permission else {"security": ()}
        super().__init__(
            path, endpoint, openapi_extra=roles, operation_id=options.get("name"), **options
        )

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle, rules = super().get_route_handler(), self.rules

        async def handle_guarded(request: Request) -> Response:
            if rules.permission:
                caller = await _get_caller(request)
                caller.require_permission(rules.permission)
                if rules.every_key:
                    caller.require_every_key()
                for key in request.query_params.getlist("key"):
                    await caller.require_own_key(key)
            return await handle(_BoundedRequest(request, rules.body_bytes))

        return handle_guarded


class Routes(list[GuardedRoute]):
    """`@routes("GET", path, permission)` adds one. Other options are FastAPI's.

    `name` is the route's OpenAPI operation id.
    """

    def __init__(self, **shared: Any) -> None:
        super().__init__()
        self._shared = shared

    def __call__[Endpoint: Callable[..., Any]](
        self,
        method: str,
        path: str,
        permission: str | None,
        *,
        every_key: bool = False,
        body_bytes: int = BODY_BYTES,
        **options: Any,
    ) -> Callable[[Endpoint], Endpoint]:
        def add_route(endpoint: Endpoint) -> Endpoint:
            rules = RouteRules(permission, every_key, body_bytes)
            self.append(
                GuardedRoute(path, endpoint, rules, methods=[method], **self._shared | options)
            )
            return endpoint

        return add_route


class _BoundedRequest(Request):
    def __init__(self, request: Request, max_bytes: int) -> None:
        super().__init__(request.scope, request.receive)
        self._max_bytes = max_bytes

    async def stream(self) -> AsyncGenerator[bytes]:
        declared, size = self.headers.get("content-length", ""), 0
        if declared.isdecimal():
            self._check_size(int(declared[:18]))
        async for chunk in super().stream():
            size += len(chunk)
            self._check_size(size)
            yield chunk

    async def body(self) -> bytes:
        """FastAPI reads only JSON this way, and forms as a stream."""
        body = await super().body()
        media_type = self.headers.get("content-type", "").partition(";")[0].strip().lower()
        if body and media_type != "application/json":
            raise ProblemError(415, "not_json", "send the body as `Content-Type: application/json`")
        # Megabytes of brackets would take seconds to parse, and a gigabyte.
        if len(body) > BODY_BYTES and len(body.translate(None, _BASE64)) > BODY_BYTES:
            raise _build_too_large_error(f"{BODY_BYTES:,} bytes besides its attachments")
        return body

    async def json(self) -> Any:
        return parse_json(await self.body(), "the body")

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise _build_too_large_error(f"{self._max_bytes:,} bytes")


def _build_too_large_error(limit: str) -> ProblemError:
    return ProblemError(413, "limit", f"the body is over {limit}; send less")


def parse_json(text: bytes, subject: str) -> Any:
    """The parser stops at twice the engine's limit on nesting. The engine checks the rest."""
    try:
        return load_exact_json(text, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            too_nested = f"{subject} is nested more than {limits.JSON_DEPTH} deep; flatten it"
            raise ProblemError(413, "limit", too_nested) from None
        raise ProblemError(400, "invalid_json", f"{subject} is not JSON: {error}") from None
