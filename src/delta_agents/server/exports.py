"""The names that need the `server` extra. Importing this module checks that it is installed."""

from importlib.util import find_spec

from delta_agents.errors import build_missing_extra_error
lazy from delta_agents.server.app import create_app
lazy from delta_agents.server.serving import serve
lazy from delta_agents.server.webhooks.webhook import Webhook

__all__ = ["Webhook", "create_app", "serve"]

_REQUIRED = ("fastapi", "httpx2", "jinja2", "prometheus_client", "python_multipart", "uvicorn")

if not all(map(find_spec, _REQUIRED)):
    raise build_missing_extra_error("The HTTP server", "server")
