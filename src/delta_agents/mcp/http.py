"""Serving Streamable HTTP, to clients that send the bearer token."""

import hmac
from typing import Any

from mcp.server.mcpserver import MCPServer
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
lazy import uvicorn

from delta_agents.errors import ConfigurationError

_MIN_TOKEN_LENGTH = 16


async def serve_http(server: MCPServer[Any], host: str, port: int, token: str | None) -> None:
    if not isinstance(token, str) or len(token) < _MIN_TOKEN_LENGTH:
        raise ConfigurationError(
            f"serving over HTTP needs a token= of {_MIN_TOKEN_LENGTH} characters or more, such as "
            "secrets.token_urlsafe(); clients send it as `Authorization: Bearer ...`"
        )
    app = _require_bearer_token(server.streamable_http_app(host=host, stateless_http=True), token)
    config = uvicorn.Config(app, host=host, port=port, log_config=None, timeout_graceful_shutdown=1)
    listener = uvicorn.Server(config)
    try:
        await listener.serve()
    except SystemExit:  # How uvicorn reports that it could not start.
        raise ConfigurationError(f"cannot listen on {host}:{port}; choose another port") from None
    finally:
        # When it is cancelled, uvicorn leaves its sockets open.
        if listener.started and not listener.should_exit:
            await listener.shutdown()


def _require_bearer_token(app: ASGIApp, token: str) -> ASGIApp:
    expected = f"Bearer {token}".encode()
    refusal = PlainTextResponse("A bearer token is needed.", 401, {"WWW-Authenticate": "Bearer"})

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        admitted = scope["type"] == "lifespan" or hmac.compare_digest(
            Headers(scope=scope).get("authorization", "").encode("latin-1"), expected
        )
        await (app if admitted else refusal)(scope, receive, send)

    return handle_request
