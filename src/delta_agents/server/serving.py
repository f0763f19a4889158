"""Running the server in a process of its own."""

import asyncio
import os
import socket
import threading
import webbrowser
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager

import uvicorn

from delta_agents.definitions.schemas.callables import check_callback
from delta_agents.engine import Delta
from delta_agents.errors import ConfigurationError
from delta_agents.governance.cost import Budget
from delta_agents.server import tokens
from delta_agents.server.app import create_app
from delta_agents.server.webhooks.webhook import Webhook
from delta_agents.signals import restore_handlers, set_stop_handler

_GRACE_SECONDS = 5


async def serve(
    delta: Delta,
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    token: str | None = None,
    allowed_hosts: Sequence[str] = (),
    max_budget: Budget | None = None,
    allow: Sequence[str] | None = None,
    webhook_url: str | None = None,
    webhook_secret: str | None = None,
    open_browser: bool = False,
    on_ready: Callable[[str], object] | None = None,
) -> None:
    """Serve an open engine until SIGINT, SIGTERM or cancellation. The engine stays open.

    Args:
        port: 0 takes a free one.
        token: The admin's. By default `$DELTA_TOKEN`, or else a new one, which is printed.
        allowed_hosts: Names that the server is reached by, besides `host` and `localhost`.
        max_budget: The most that any sender may ask for.
        allow: The widest scope that any sender may ask for.
        webhook_url: Is told when a person is needed. By default `$DELTA_WEBHOOK_URL`.
        webhook_secret: Signs what it is told. By default `$DELTA_WEBHOOK_SECRET`.
        open_browser: Opens the console, signed in if the token is a new one.
        on_ready: Gets the server's address once it listens.
    """
    if on_ready is not None:
        check_callback("on_ready", on_ready, "address")
    configured_token = token or os.environ.get("DELTA_TOKEN")
    token = configured_token or tokens.generate_secret()
    app = create_app(
        delta,
        token=token,
        allowed_hosts=[host or "localhost", *allowed_hosts],
        max_budget=max_budget,
        allow=allow,
    )
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(_open_listener(host, port))
        if url := webhook_url or os.environ.get("DELTA_WEBHOOK_URL"):
            secret = webhook_secret or os.environ.get("DELTA_WEBHOOK_SECRET", "")
            await stack.enter_async_context(Webhook(url, secret).sending(delta))
        address = _format_address(host, listener.getsockname()[1])
        # A browser never sends a fragment, so the token reaches no proxy and no log.
        link = address if configured_token else f"{address}/#token={token}"
        print(
            f"Serving on {address}",
            *([] if configured_token else [f"Sign in: {link}"]),
            sep="\n",
            flush=True,
        )
        if on_ready:
            on_ready(address)
        if open_browser:
            threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        await _Server(config, app.state.streams.close_all).run_on(listener)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, end_streams: Callable[[], None]) -> None:
        super().__init__(config)
        self._end_streams = end_streams

    async def run_on(self, listener: socket.socket) -> None:
        try:
            await self.serve([listener])
        except asyncio.CancelledError:
            if self.started:
                await self.shutdown([listener])
            raise

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._end_streams()  # uvicorn waits for open responses, and these never end by themselves.
        await super().shutdown(sockets)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn's own raises the signal again, which would kill the engine before it drains.
        previous_handlers = set_stop_handler(self.handle_exit)
        try:
            yield
        finally:
            restore_handlers(previous_handlers)


def _open_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise ConfigurationError(
            f"cannot listen on {host} port {port} ({error}); choose another host or port"
        ) from None
    # Connections inherit this. asyncio sets it only on the sockets that it makes itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _format_address(host: str, port: int) -> str:
    reachable = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{reachable}]:{port}" if ":" in reachable else f"http://{reachable}:{port}"
