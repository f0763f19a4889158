"""The console's task, decision and token pages. None of them changes anything."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict
from datetime import UTC, datetime

from fastapi import Request, Response

from delta_agents.engine import Delta
from delta_agents.governance.status import Status
from delta_agents.records import Event
from delta_agents.server import storage, tokens
from delta_agents.server.console import charts, timeline
from delta_agents.server.console.page_queries import (
    CurrentSearch,
    list_agent_names,
    resolve_typed_key,
)
from delta_agents.server.console.rendering import redirect_to_first_page, render_page
from delta_agents.server.web.routing import CurrentCaller, Routes
from delta_agents.server.web.streams import build_stream_response, encode_frame

routes = Routes(include_in_schema=False)
_CARDS = 20
_EVENTS = 500
_BADGE_EVENT_KINDS = ("approval_requested", "approval_decided", "call_lost", "call_resolved")
_DEBOUNCE_SECONDS = 0.4
"""However busy the engine is, a page is told to refresh no more often than this."""


@routes("GET", "/", "read")
async def tasks_page(request: Request, caller: CurrentCaller, search: CurrentSearch) -> Response:
    delta, only_key = caller.delta, await resolve_typed_key(caller, search.key)
    tasks = await search.list_tasks(caller)
    if search.after and not tasks:
        return redirect_to_first_page(request)
    return await render_page(
        request,
        "tasks.html",
        tasks=tasks,
        statuses=[choice for choice in Status if choice is not Status.QUEUED],
        agents=await list_agent_names(delta),
        health=None if caller.token.key else await delta.health(),
        today=charts.sum_spend(
            await delta.spend("day", key=only_key, since=datetime.now(UTC).date())
        ),
        chosen=asdict(search),
    )


@routes("GET", "/tasks/{task_id}/requests/{turn}", "read_prompts")
async def request_page(
    request: Request, caller: CurrentCaller, task_id: str, turn: int
) -> Response:
    caller.require_every_key()
    task_id = await caller.require_own_id("task", task_id)
    sent = await caller.delta.get_request(task_id, turn)
    return await render_page(request, "request.html", task_id=task_id, turn=turn, sent=sent)


@routes("GET", "/tasks/{task_id}", "read")
async def task_page(
    request: Request, caller: CurrentCaller, task_id: str, after: int = 0
) -> Response:
    task = await caller.delta.inspect(await caller.require_own_id("task", task_id))
    events: list[Event] = []
    more = False
    async with aclosing(caller.delta.events(task.id, after=after, follow=False)) as stored:
        async for event in stored:
            if more := len(events) == _EVENTS:
                break
            events.append(event)
    return await render_page(
        request,
        "task.html",
        task=task,
        lines=timeline.build_lines(events),
        lanes=timeline.build_lanes(events, events[-1].at if more else datetime.now(UTC)),
        after=after,
        later=events[-1].id if more else None,
    )


@routes("GET", "/approvals", "read")
async def approvals_page(
    request: Request, caller: CurrentCaller, after: str | None = None
) -> Response:
    approvals = await caller.delta.approvals(key=caller.resolve_key(), limit=_CARDS, after=after)
    if after and not approvals:
        return redirect_to_first_page(request)
    goals = await _read_goals(caller.delta, {approval.task_id for approval in approvals})
    return await render_page(
        request, "approvals.html", approvals=approvals, goals=goals, after=after
    )


@routes("GET", "/unresolved", "read")
async def unresolved_page(
    request: Request, caller: CurrentCaller, after: str | None = None
) -> Response:
    calls = await caller.delta.unresolved(key=caller.resolve_key(), limit=_CARDS, after=after)
    if after and not calls:
        return redirect_to_first_page(request)
    goals = await _read_goals(caller.delta, {call.task_id for call in calls})
    return await render_page(request, "unresolved.html", calls=calls, goals=goals, after=after)


@routes("GET", "/send", "send")
async def send_page(request: Request, caller: CurrentCaller) -> Response:
    delta = caller.delta
    return await render_page(
        request,
        "send.html",
        roster=await delta.roster(),
        workflows=storage.list_workflows(delta),
        accounts=await delta.accounts() if caller.has_permission("manage") else [],
        once=f"console-{secrets.token_hex(10)}",
    )


@routes("GET", "/tokens", "manage")
async def tokens_page(request: Request, caller: CurrentCaller) -> Response:
    return await render_page(
        request,
        "tokens.html",
        tokens=(await tokens.list(caller.delta))[::-1],
        roles=tokens.ROLES,
        accounts=await caller.delta.accounts(),
    )


@routes("GET", "/live", "read")
async def stream_changes(request: Request, caller: CurrentCaller, root: str = "") -> Response:
    """A task's page is expensive to render, so it watches only its own tree and the badges."""
    return build_stream_response(
        request, _iter_change_frames(caller.delta, caller.resolve_key(), root)
    )


async def _iter_change_frames(delta: Delta, key: str | None, root: str) -> AsyncGenerator[bytes]:
    seen = await delta.last_event_id()
    yield encode_frame("change", seen)  # The page may be older than the stream.
    async with aclosing(delta.events(after=seen, key=key)) as events:
        async for event in events:
            if event.id > seen and (
                root in ("", event.root_id) or event.kind in _BADGE_EVENT_KINDS
            ):
                seen = await delta.last_event_id()
                yield encode_frame("change", seen)
                await asyncio.sleep(_DEBOUNCE_SECONDS)


async def _read_goals(delta: Delta, task_ids: set[str]) -> dict[str, str]:
    return {task_id: (await delta.inspect(task_id, detail=False)).goal for task_id in task_ids}
