"""The checks that come before routing: host, token and cross-site requests."""

import hmac
import ipaddress
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from delta_agents.errors import DeltaError
from delta_agents.server.access.auth import Authenticator
from delta_agents.server.access.caller import Caller
from delta_agents.server.problems import ProblemError
from delta_agents.text import truncate_text

CALLER = "delta_agents.caller"
"""Where the ASGI scope keeps the caller."""
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; font-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_COMMON_HEADERS = [(b"x-content-type-options", b"nosniff")]
_DATA_HEADERS = [*_COMMON_HEADERS, (b"cache-control", b"no-store")]
_ASSET_HEADERS = [*_COMMON_HEADERS, (b"cache-control", b"no-cache")]
_PAGE_HEADERS = [
    *_DATA_HEADERS,
    (b"content-security-policy", _CONTENT_SECURITY_POLICY.encode()),
    (b"referrer-policy", b"same-origin"),
    (b"x-frame-options", b"DENY"),
]
_HOST = re.compile(
    r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::(?P<port>\d{1,5}))?", re.ASCII
)


def get_local_path(scope: Scope) -> str:
    """The path below wherever the app is mounted."""
    path: str = scope["path"]
    prefix = scope.get("root_path", "")
    return path[len(prefix) :] if f"{path}/".startswith(f"{prefix}/") else path


def get_path_prefix(request: Request) -> str:
    """Where the app is mounted, to start its own URLs with."""
    return quote(request.scope.get("root_path", "").rstrip("/"))


def is_api(path: str) -> bool:
    return path.startswith("/v1/") or path in ("/v1", "/metrics", "/openapi.json", "/healthz")


def get_cookie_name(request: Request) -> str:
    """Browsers share cookies between ports, and two consoles should not sign each other out."""
    host = _HOST.fullmatch(request.headers.get("host", "").lower())
    return f"delta_session_{host['port']}" if host and host["port"] else "delta_session"


class AuthMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        authenticator: Authenticator,
        allowed_hosts: Sequence[str] | None,
        refuse: Callable[[Request, Exception], Response],
    ) -> None:
        self._app, self._authenticator, self._render_error = app, authenticator, refuse
        self._hosts = ("localhost", *(allowed_host.lower() for allowed_host in allowed_hosts or ()))
        # A bearer token is not exposed to DNS rebinding, so an API that is mounted in
        # another app needs no list of that app's host names.
        self._checks_api_host = allowed_hosts is not None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request, path = Request(scope), get_local_path(scope)
        api, asset = is_api(path), path.startswith("/static/")
        added = _DATA_HEADERS if api else _ASSET_HEADERS if asset else _PAGE_HEADERS

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *added]
            await send(message)

        try:
            if path != "/healthz" and not asset:
                await self._check_request(request, path, api)
        except (ProblemError, DeltaError) as error:
            await self._render_error(request, error)(scope, receive, send_with_headers)
        else:
            await self._app(scope, receive, send_with_headers)

    async def _check_request(self, request: Request, path: str, api: bool) -> None:
        host = request.headers.get("host", "")
        if (self._checks_api_host or not api) and not _is_allowed(host.lower(), self._hosts):
            raise ProblemError(
                400,
                "unknown_host",
                f"this server does not answer to {truncate_text(host, 100)!r}; add the name to "
                "allowed_hosts",
            )
        changes = not api and request.method not in ("GET", "HEAD")
        if path != "/login":
            caller = request.scope[CALLER] = await self._identify_caller(request, api)
            if changes and caller.session:
                csrf_token = request.headers.get("x-csrf-token", "")
                if not hmac.compare_digest(csrf_token.encode(), caller.session.csrf.encode()):
                    raise ProblemError(
                        403, "csrf", "the page is out of date; reload it and try again"
                    )
        if changes and _is_cross_site(request, host):
            raise ProblemError(403, "csrf", "the console takes no requests from other sites")

    async def _identify_caller(self, request: Request, api: bool) -> Caller:
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        caller = None
        if scheme.lower() == "bearer":
            caller = await self._authenticator.authenticate_bearer(secret.strip())
        elif not api and (cookie := request.cookies.get(get_cookie_name(request))):
            caller = await self._authenticator.authenticate_cookie(cookie)
        if caller is None:
            raise ProblemError(
                401,
                "unauthorized",
                "send a valid token, as `Authorization: Bearer TOKEN`",
                {"WWW-Authenticate": "Bearer"},
            )
        return caller


@lru_cache(maxsize=64)
def _is_allowed(host: str, names: tuple[str, ...]) -> bool:
    if not (parts := _HOST.fullmatch(host)):
        return False
    name = parts["ipv6"] or parts["name"]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return any(
            pattern == name or (pattern[:1] == "*" and name.endswith(pattern[1:]))
            for pattern in names
        )
    return True  # DNS rebinding needs a host name.


def _is_cross_site(request: Request, host: str) -> bool:
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != host.lower()
