"""A worker's health check over HTTP. It has threads of its own, so a stalled engine fails it."""

import asyncio
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from delta_agents import ConfigurationError, Delta, DeltaError

_HEALTH_TIMEOUT_SECONDS = 5


@contextmanager
def serve_health_endpoint(
    engine: Delta, host: str, port: int, draining: asyncio.Event
) -> Iterator[str]:
    """Serve the endpoint and yield its address. It is unauthenticated, so it reports one word."""
    loop = asyncio.get_running_loop()

    def get_health_state() -> str:
        if draining.is_set():
            return "draining"
        if not engine.is_open:
            return "starting"
        health_future = asyncio.run_coroutine_threadsafe(engine.health(), loop)
        try:
            return "ok" if health_future.result(_HEALTH_TIMEOUT_SECONDS).ok else "unhealthy"
        except DeltaError, TimeoutError:
            health_future.cancel()
            return "unhealthy"

    class Handler(BaseHTTPRequestHandler):
        timeout = _HEALTH_TIMEOUT_SECONDS

        def do_GET(self) -> None:
            if self.path != "/healthz":
                self.send_error(HTTPStatus.NOT_FOUND)
                return
            status = get_health_state()
            body = json.dumps({"status": status}).encode()
            self.send_response(HTTPStatus.OK if status == "ok" else HTTPStatus.SERVICE_UNAVAILABLE)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            """Log nothing, since probes would flood the worker's log."""

    try:
        server = ThreadingHTTPServer((host, port), Handler)
    except OSError as error:
        raise ConfigurationError(
            f"cannot listen on {host} port {port} ({error.strerror}); choose another "
            "--health-port or --health-host"
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}/healthz"
        finally:
            server.shutdown()
