"""The roster, mail and conversation pages."""

from typing import Annotated, Literal

from fastapi import Query, Request, Response

from delta_agents import limits
from delta_agents.records import Message, Page, TaskSummary
from delta_agents.runtime.journal import model_text
from delta_agents.server.console.page_queries import (
    ROWS_PER_PAGE,
    list_agent_names,
    list_recent_keys,
    resolve_typed_key,
)
from delta_agents.server.console.rendering import redirect_to_first_page, render_page
from delta_agents.server.web.routing import CurrentCaller, Routes

routes = Routes(include_in_schema=False)


@routes("GET", "/roster", "read")
async def roster_page(request: Request, caller: CurrentCaller, key: str = "") -> Response:
    only_key = await resolve_typed_key(caller, key)
    overloads = await caller.delta.list_overloads(key=caller.resolve_key(), limit=limits.PAGE_SIZE)
    return await render_page(
        request,
        "roster.html",
        roster=await caller.delta.roster(key=only_key),
        overloads=overloads,
        is_partial=len(overloads) == limits.PAGE_SIZE,
        key=only_key or "",
        keys=await list_recent_keys(caller),
    )


@routes("GET", "/mail", "read")
async def mail_page(
    request: Request,
    caller: CurrentCaller,
    agent: str = "",
    key: str = "",
    box: Literal["inbox", "outbox", "operator"] = "inbox",
    after: str | None = None,
) -> Response:
    delta, only_key = caller.delta, await resolve_typed_key(caller, key)
    agents = await list_agent_names(delta)
    agent = agent or next(iter(agents), "")
    messages: Page[Message] = Page()
    if box == "operator":
        messages = await delta.outbox(key=only_key, limit=ROWS_PER_PAGE, after=after)
    elif agent:
        read_mailbox = delta.inbox if box == "inbox" else delta.outbox
        messages = await read_mailbox(agent, key=only_key, limit=ROWS_PER_PAGE, after=after)
    if after and not messages:
        return redirect_to_first_page(request)
    return await render_page(
        request,
        "mail.html",
        messages=messages,
        agents=agents,
        agent=agent,
        key=only_key or "",
        keys=await list_recent_keys(caller),
        box=box,
        after=after,
    )


@routes("GET", "/conversations", "read")
async def conversation_page(
    request: Request,
    caller: CurrentCaller,
    agent: str = "",
    key: str = "",
    turns: Annotated[int, Query(ge=1, le=1_000_000)] = 20,
) -> Response:
    delta, only_key = caller.delta, await resolve_typed_key(caller, key)
    agents = await list_agent_names(delta)
    latest_tasks: list[TaskSummary] = []
    messages, has_earlier = [], False
    if only_key and agents:
        latest_tasks = await delta.tasks(
            key=only_key, agent=agent or None, roots_only=True, limit=1
        )
        agent = agent or (latest_tasks[0].agent if latest_tasks else "")
        # An imported conversation has no task that could name its agent.
        for candidate in [agent] if agent else agents:
            if messages := await delta.get_history(candidate, key=only_key, turns=turns):
                longer = await delta.get_history(candidate, key=only_key, turns=turns + 1)
                agent, has_earlier = candidate, len(longer) > len(messages)
                break
    return await render_page(
        request,
        "conversation.html",
        messages=messages,
        mail_heading=model_text.MAIL,
        latest_task=latest_tasks[0] if latest_tasks else None,
        earlier_turns=turns * 2 if has_earlier else None,
        agents=agents,
        agent=agent,
        key=only_key or "",
        keys=await list_recent_keys(caller),
    )
