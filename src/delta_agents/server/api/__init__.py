"""The JSON API: the engine's calls, one route each."""

from delta_agents.server.api import (
    access,
    accounts,
    ag_ui,
    approvals,
    batches,
    erasure,
    events,
    history,
    operations,
    replays,
    schedules,
    tasks,
    team,
)

ROUTES = [
    route
    for topic in (
        tasks,
        events,
        ag_ui,
        approvals,
        batches,
        team,
        history,
        accounts,
        operations,
        erasure,
        replays,
        schedules,
        access,
    )
    for route in topic.routes
]
