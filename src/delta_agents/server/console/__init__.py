"""The web console: pages rendered on the server, which htmx keeps up to date."""

from delta_agents.server.console import (
    actions,
    batch_pages,
    erasure_pages,
    pages,
    replay_pages,
    sessions,
    spend_pages,
    team_pages,
)

ROUTES = [
    *pages.routes,
    *team_pages.routes,
    *spend_pages.routes,
    *batch_pages.routes,
    *erasure_pages.routes,
    *replay_pages.routes,
    *actions.routes,
    *sessions.routes,
]
