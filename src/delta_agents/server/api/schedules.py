"""Recurring goals."""

from fastapi import Response

from delta_agents.records import ScheduleState
from delta_agents.server.api.schemas import (
    After,
    Limit,
    Listing,
    build_listing_response,
    build_response,
)
from delta_agents.server.web.routing import CurrentCaller, Routes

routes = Routes(tags=["schedules"])


@routes(
    "GET", "/v1/schedules", "read", name="list_schedules", response_model=Listing[ScheduleState]
)
async def list_schedules(
    caller: CurrentCaller, key: str | None = None, limit: Limit = 100, after: After = None
) -> Response:
    """Schedules, oldest first."""
    return build_listing_response(
        await caller.delta.list_schedules(key=caller.resolve_key(key), limit=limit, after=after)
    )


@routes(
    "DELETE", "/v1/schedules/{name}", "manage", name="remove_schedule", response_model=ScheduleState
)
async def remove_schedule(caller: CurrentCaller, name: str, key: str | None = None) -> Response:
    """Stop a schedule. Goals that it has started continue."""
    return build_response(await caller.delta.remove_schedule(name, key=caller.resolve_key(key)))
