"""Routes for pending decisions. Each is recorded under the name of the deciding token."""

from fastapi import Response

from delta_agents.records import Approval, Unresolved
from delta_agents.server.api.schemas import (
    After,
    ApproveBody,
    Limit,
    Listing,
    ReasonBody,
    ResolveBody,
    build_listing_response,
    build_response,
)
from delta_agents.server.web.routing import CurrentCaller, Routes

routes = Routes(tags=["oversight"])


@routes("GET", "/v1/approvals", "read", name="list_approvals", response_model=Listing[Approval])
async def list_approvals(
    caller: CurrentCaller,
    task_id: str | None = None,
    key: str | None = None,
    limit: Limit = 100,
    after: After = None,
) -> Response:
    """Pending approvals, oldest first."""
    task_id, key = await caller.require_own_optional_task(task_id), caller.resolve_listing_key(key)
    page = await caller.delta.approvals(task_id=task_id, key=key, limit=limit, after=after)
    return build_listing_response(await caller.filter_page("approval", page))


@routes(
    "POST", "/v1/approvals/{approval_id}/approve", "decide", name="approve", response_model=Approval
)
async def approve(
    caller: CurrentCaller, approval_id: str, body: ApproveBody | None = None
) -> Response:
    """Let one call run, once."""
    return build_response(await caller.approve_call(approval_id, body.arguments if body else None))


@routes(
    "POST", "/v1/approvals/{approval_id}/reject", "decide", name="reject", response_model=Approval
)
async def reject(
    caller: CurrentCaller, approval_id: str, body: ReasonBody | None = None
) -> Response:
    """Refuse a call. The model gets the reason."""
    return build_response(await caller.reject_call(approval_id, body.reason if body else None))


@routes("GET", "/v1/unresolved", "read", name="list_unresolved", response_model=Listing[Unresolved])
async def list_unresolved(
    caller: CurrentCaller,
    task_id: str | None = None,
    key: str | None = None,
    limit: Limit = 100,
    after: After = None,
) -> Response:
    """Calls that may or may not have happened, oldest first."""
    task_id, key = await caller.require_own_optional_task(task_id), caller.resolve_listing_key(key)
    page = await caller.delta.unresolved(task_id=task_id, key=key, limit=limit, after=after)
    return build_listing_response(await caller.filter_page("call", page))


@routes(
    "POST", "/v1/unresolved/{call_id}/resolve", "decide", name="resolve", response_model=Unresolved
)
async def resolve(caller: CurrentCaller, call_id: str, body: ResolveBody) -> Response:
    """Record a call's outcome: it happened with this result, or else it runs again."""
    return build_response(await caller.resolve_call(call_id, body.happened, body.result))
