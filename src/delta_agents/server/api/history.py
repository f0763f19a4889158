"""Conversations, by agent and key."""

from typing import Annotated, Any

from fastapi import Query, Response
from pydantic_core import to_jsonable_python

from delta_agents import limits
from delta_agents.errors import InvalidArgumentError
from delta_agents.runtime.history.history_format import encode_message
from delta_agents.server.access.caller import Caller
from delta_agents.server.api.schemas import Body, build_response
from delta_agents.server.web.routing import CurrentCaller, Routes

routes = Routes(tags=["history"])
_PATH = "/v1/agents/{agent}/history"
_STATE_PATH = "/v1/agents/{agent}/state"
Key = Annotated[str | None, Query(description="Required, unless the token is bound to a key.")]


class History(Body):
    messages: list[dict[str, Any]]
    """In the Chat Completions format, oldest first."""


class StateBody(Body):
    state: dict[str, Any]


class ConversationState(StateBody):
    active_agent: str


@routes("GET", _PATH, "read", name="get_history", response_model=History)
async def get_history(
    caller: CurrentCaller,
    agent: str,
    key: Key = None,
    turns: Annotated[int | None, Query(ge=1, le=1_000_000)] = None,
) -> Response:
    """A conversation's ended turns, or the last `turns` of them."""
    messages = await caller.delta.get_history(agent, key=_require_key(caller, key), turns=turns)
    return build_response({"messages": list(map(encode_message, messages))})


@routes(
    "PUT", _PATH, "manage", name="set_history", status_code=204, body_bytes=limits.HISTORY_BYTES
)
async def set_history(
    caller: CurrentCaller, agent: str, body: History, key: Key = None
) -> Response:
    """Replace a conversation. It needs an admin, since it writes in the agent's name."""
    await caller.delta.set_history(agent, body.messages, key=_require_key(caller, key))
    return Response(status_code=204)


@routes("DELETE", _PATH, "send", name="clear_history", status_code=204)
async def clear_history(caller: CurrentCaller, agent: str, key: Key = None) -> Response:
    """Clear a conversation. Its tasks stay until they are pruned."""
    await caller.delta.clear_history(agent, key=_require_key(caller, key))
    return Response(status_code=204)


@routes("GET", _STATE_PATH, "read", name="get_state", response_model=ConversationState)
async def get_state(caller: CurrentCaller, agent: str, key: Key = None) -> Response:
    """The key's conversation state, and the agent that answers its next goal."""
    key = _require_key(caller, key)
    state = to_jsonable_python(await caller.delta.get_state(agent, key=key), by_alias=False)
    active_agent = await caller.delta.get_active_agent(agent, key=key)
    return build_response({"state": state, "active_agent": active_agent})


@routes("PUT", _STATE_PATH, "manage", name="set_state", status_code=204)
async def set_state(
    caller: CurrentCaller, agent: str, body: StateBody, key: Key = None
) -> Response:
    """Replace the fields of the agent's `state_type`. It needs an admin: actions trust them."""
    await caller.delta.set_state(agent, body.state, key=_require_key(caller, key))
    return Response(status_code=204)


def _require_key(caller: Caller, requested: str | None) -> str:
    if (key := caller.resolve_key(requested)) is None:
        raise InvalidArgumentError("only a key has a conversation; add the query parameter `key`")
    return key
