"""Queries that several pages and forms share."""

from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal

from fastapi import Depends

from delta_agents.engine import Delta
from delta_agents.records import Page, TaskSummary
from delta_agents.server.access.caller import Caller

ROWS_PER_PAGE = 50
Day = date | Literal[""]
"""A form sends an empty date field as an empty string."""


@dataclass
class SearchParameters:
    """The query parameters of the Tasks page."""

    status: str = ""
    agent: str = ""
    key: str = ""
    subtasks: bool = False
    text: str = ""
    since: Day = ""
    until: Day = ""
    code: str = ""
    account: str = ""
    after: str | None = None

    async def list_tasks(self, caller: Caller) -> Page[TaskSummary]:
        return await caller.delta.tasks(
            agent=self.agent or None,
            key=await resolve_typed_key(caller, self.key),
            status=self.status or None,
            # An agent that only takes delegations would otherwise seem to have done nothing.
            roots_only=not (self.subtasks or self.agent or self.text.strip()),
            text=self.text,
            since=self.since or None,
            until=self.until or None,
            code=self.code.strip() or None,
            account=self.account.strip() or None,
            limit=ROWS_PER_PAGE,
            after=self.after,
        )


CurrentSearch = Annotated[SearchParameters, Depends()]


async def resolve_typed_key(caller: Caller, text: str) -> str | None:
    """Return the key that a form field names, or the token's own if the field is blank.

    Surrounding whitespace is invisible in a field, so it counts only if that exact key has tasks.
    """
    key = text.strip()
    if key and key != text:
        is_visible = caller.token.key in (None, text)
        if is_visible and await caller.delta.tasks(key=text, limit=1):
            key = text
    return caller.resolve_key(key or None)


async def list_agent_names(delta: Delta) -> list[str]:
    return [entry.agent for entry in await delta.roster()]


async def list_recent_keys(caller: Caller) -> list[str]:
    tasks = [] if caller.token.key else await caller.delta.tasks(limit=ROWS_PER_PAGE)
    return list(dict.fromkeys(task.key for task in tasks if task.key))
