"""The roster, mailboxes and memories."""

from fastapi import Response

from delta_agents.records import Memory, Message, Overload, RosterEntry
from delta_agents.server.api.schemas import (
    After,
    Limit,
    Listing,
    MessageBody,
    build_listing_response,
    build_response,
)
from delta_agents.server.web.routing import CurrentCaller, Routes

routes = Routes(tags=["team"])


@routes("GET", "/v1/roster", "read", name="get_roster", response_model=Listing[RosterEntry])
async def get_roster(
    caller: CurrentCaller, team: str | None = None, key: str | None = None
) -> Response:
    """Each agent's present load."""
    return build_listing_response(await caller.delta.roster(team=team, key=caller.resolve_key(key)))


@routes("GET", "/v1/overloads", "read", name="list_overloads", response_model=Listing[Overload])
async def list_overloads(
    caller: CurrentCaller, key: str | None = None, limit: Limit = 100
) -> Response:
    """Overloaded agents under every key, longest queue first."""
    return build_listing_response(
        await caller.delta.list_overloads(key=caller.resolve_key(key), limit=limit)
    )


@routes("GET", "/v1/outbox", "read", name="get_external_outbox", response_model=Listing[Message])
async def get_external_outbox(
    caller: CurrentCaller, key: str | None = None, limit: Limit = 100, after: After = None
) -> Response:
    """Mail and queued goals from outside the team, newest first, with receipts."""
    return build_listing_response(
        await caller.delta.outbox(key=caller.resolve_key(key), limit=limit, after=after)
    )


@routes(
    "POST", "/v1/messages", "send", name="send_message", response_model=Message, status_code=201
)
async def send_message(caller: CurrentCaller, body: MessageBody) -> Response:
    """Mail text or JSON to an agent, who reads it on its next turn."""
    sent = await caller.send_message(body.payload, body.to, body.key, body.sender, body.task_id)
    return build_response(sent, 201)


@routes(
    "POST",
    "/v1/messages/{message_id}/unsend",
    "send",
    name="unsend_message",
    response_model=Message,
)
async def unsend_message(caller: CurrentCaller, message_id: str) -> Response:
    """Withdraw an unread message or a queued goal."""
    return build_response(await caller.unsend_message(message_id))


@routes(
    "GET", "/v1/agents/{agent}/inbox", "read", name="get_inbox", response_model=Listing[Message]
)
async def get_inbox(
    caller: CurrentCaller,
    agent: str,
    key: str | None = None,
    limit: Limit = 100,
    after: After = None,
) -> Response:
    """Unread first, then oldest first. Listing does not mark them as read."""
    return build_listing_response(
        await caller.delta.inbox(agent, key=caller.resolve_key(key), limit=limit, after=after)
    )


@routes(
    "GET", "/v1/agents/{agent}/outbox", "read", name="get_outbox", response_model=Listing[Message]
)
async def get_outbox(
    caller: CurrentCaller,
    agent: str,
    key: str | None = None,
    limit: Limit = 100,
    after: After = None,
) -> Response:
    """What an agent has sent, newest first, with receipts."""
    return build_listing_response(
        await caller.delta.outbox(agent, key=caller.resolve_key(key), limit=limit, after=after)
    )


@routes(
    "GET",
    "/v1/agents/{agent}/memories",
    "read",
    name="list_memories",
    response_model=Listing[Memory],
)
async def list_memories(
    caller: CurrentCaller,
    agent: str,
    key: str | None = None,
    query: str | None = None,
    limit: Limit = 100,
    after: After = None,
) -> Response:
    """Newest first, or those that best match `query`."""
    key = caller.resolve_key(key)
    page = await caller.delta.memories(agent, key=key, query=query, limit=limit, after=after)
    return build_listing_response(page)


@routes("DELETE", "/v1/memories/{memory_id}", "manage", name="forget_memory", status_code=204)
async def forget_memory(caller: CurrentCaller, memory_id: str) -> Response:
    """Delete a memory."""
    await caller.delta.forget(memory_id)
    return Response(status_code=204)
