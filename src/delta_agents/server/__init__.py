"""The HTTP API and the web console. All but `tokens` needs the `server` extra."""

# Lazy, so that tokens can be managed from a machine without the extra.
lazy from delta_agents.server.exports import Webhook, create_app, serve

__all__ = ["Webhook", "create_app", "serve"]
