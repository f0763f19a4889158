"""The journal and the models' text, as server-sent events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import Header, Query, Request, Response

from delta_agents.engine.streams.cursor import parse_cursor
from delta_agents.errors import InvalidArgumentError
from delta_agents.records import Event, PartialOutput, Result, TextDelta
from delta_agents.server.api.schemas import GoalBody
from delta_agents.server.api.tasks import IdempotencyKey
from delta_agents.server.web.routing import GOAL_BODY_BYTES, CurrentCaller, Routes
from delta_agents.server.web.streams import (
    KEEP_ALIVE,
    MEDIA_TYPE,
    build_stream_response,
    encode_frame,
)

_FIELDS = {
    "id": "The position to resume from, as `Last-Event-ID`.",
    "event": "The event's kind, or `text`, `partial_output` or `result`.",
    "data": "The event, the piece of text, the partial answer or the result, as JSON.",
}
_FRAME = {
    "type": "object",
    "properties": {name: {"type": "string", "description": text} for name, text in _FIELDS.items()},
}
_STREAM: dict[int, Any] = {
    200: {"content": {MEDIA_TYPE: {"schema": _FRAME}}},
    204: {"description": "The task has ended, and no event is left to resume from."},
}
routes = Routes(tags=["events"], response_class=Response, responses=_STREAM)
AfterId = Annotated[int | None, Query(ge=0, lt=10**18, description="The last event not wanted.")]
LastEventId = Annotated[int | None, Header(ge=0, lt=10**18, description="Overrides `after`.")]
LastCursor = Annotated[str | None, Header(description="The id of the last frame received.")]
_END_ID = "end"
"""The id of a final `result`. An EventSource that reconnects with it is told to stop."""


@routes("GET", "/v1/events", "read", name="follow_events")
async def follow_events(
    request: Request,
    caller: CurrentCaller,
    task_id: str | None = None,
    key: str | None = None,
    after: AfterId = None,
    follow: bool = True,
    last_event_id: LastEventId = None,
    live_only: bool = False,
) -> Response:
    """Stored events, then live ones unless `follow=false`. `live_only` skips the stored ones."""
    delta = caller.delta
    key = caller.resolve_key(key) if task_id is None else caller.resolve_listing_key(key)
    after = after if last_event_id is None else last_event_id
    opening = KEEP_ALIVE
    if live_only and after is None:
        after = await delta.last_event_id()
        opening = b"id: %d\n\n" % after  # For a client that disconnects before its first event.
    if task_id is not None:
        task = await delta.inspect(await caller.require_own_id("task", task_id), detail=False)
        if task.status.ended and after:
            # An EventSource reconnects indefinitely unless it receives this status.
            async with aclosing(
                delta.events(task_id, after=after, follow=False)
            ) as remaining_events:
                if await anext(remaining_events, None) is None:
                    return Response(status_code=204)
    events = delta.events(task_id, after=after, key=key, follow=follow)
    return build_stream_response(request, _iter_frames(events, opening))


@routes("GET", "/v1/tasks/{task_id}/events", "read", name="follow_task")
async def follow_task(
    request: Request,
    caller: CurrentCaller,
    task_id: str,
    after: AfterId = None,
    follow: bool = True,
    last_event_id: LastEventId = None,
) -> Response:
    """The events of a task and its descendants, until it ends."""
    return await follow_events(request, caller, task_id, None, after, follow, last_event_id)


@routes("GET", "/v1/tasks/{task_id}/stream", "read", name="attach_stream")
async def attach_stream(
    request: Request,
    caller: CurrentCaller,
    task_id: str,
    after: Annotated[str | None, Query(description="The id of the last frame received.")] = None,
    until_ended: bool = False,
    last_event_id: LastCursor = None,
) -> Response:
    """The `text`, `partial_output` and events of a task or queued goal, then its `result`."""
    target_id, cursor = await caller.require_own_goal(task_id), last_event_id or after
    await caller.delta.wait(target_id, timeout_ms=0)  # Raises while the status can still be 404.
    if cursor == _END_ID:
        return Response(status_code=204)
    items = caller.delta.attach_stream(target_id, after=cursor, until_ended=until_ended)
    return build_stream_response(request, _iter_frames(items, KEEP_ALIVE, _END_ID))


@routes(
    "POST",
    "/v1/stream",
    "send",
    name="stream_goal",
    body_bytes=GOAL_BODY_BYTES,
    responses={200: _STREAM[200]},
)
async def stream_goal(
    request: Request,
    caller: CurrentCaller,
    body: GoalBody,
    idempotency_key: IdempotencyKey = None,
    last_event_id: LastCursor = None,
) -> Response:
    """Give an agent a goal, and get its tree's `text` and events as they come, then `result`."""
    delta, options = caller.delta, await caller.restrict_goal(body.to_goal_options(idempotency_key))
    if not last_event_id:
        return build_stream_response(request, _iter_frames(delta.stream(body.goal, **options)))
    if not idempotency_key:
        raise InvalidArgumentError(
            "without the first request's Idempotency-Key, Last-Event-ID would start the goal "
            "again; send both, or resume with GET /v1/tasks/{task_id}/stream"
        )
    parse_cursor(last_event_id)  # Raises before the goal is stored.
    items = delta.attach_stream(await delta.submit(body.goal, **options), after=last_event_id)
    return build_stream_response(request, _iter_frames(items, KEEP_ALIVE))


async def _iter_frames(
    items: AsyncGenerator[Any], opening: bytes | None = None, end_id: str | None = None
) -> AsyncGenerator[bytes]:
    async with aclosing(items):
        if opening:
            yield opening
        async for item in items:
            yield _encode_item(item, end_id)


def _encode_item(item: TextDelta | PartialOutput | Event | Result, end_id: str | None) -> bytes:
    match item:
        case Event():
            return encode_frame(item.kind, item, item.cursor or item.id)
        case TextDelta():
            return encode_frame("text", item, item.cursor)
        case PartialOutput():
            return encode_frame("partial_output", item, item.cursor)
    return encode_frame("result", item, end_id if item.status.ended else None)
