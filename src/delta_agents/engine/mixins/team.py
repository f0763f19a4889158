"""The roster, mailboxes and memories. Each belongs to one key."""

from typing import Any

from delta_agents.definitions.agent import AgentReference, get_agent_name
from delta_agents.engine.base import EngineBase
from delta_agents.engine.guarded_texts import CallerTextGuard
from delta_agents.engine.ids import accept_short_id
from delta_agents.engine.submission import find_agent
from delta_agents.errors import InvalidArgumentError, NotFoundError, format_unknown_name
from delta_agents.governance.sizing import UNLIMITED
from delta_agents.records import Memory, Message, Overload, Page, RosterEntry, to_optional_datetime
from delta_agents.runtime.operations import messaging
from delta_agents.runtime.queries import paging
from delta_agents.runtime.registry.directory import Profile
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.validation import encode_payload, validate_name
from delta_agents.store.session import TaskSession
from delta_agents.store.teams import mail, memories, roster
from delta_agents.store.teams.mail import MessageRow
from delta_agents.store.teams.roster import Load
from delta_agents.text import replace_surrogates

_READ = "r"
"""The prefix of an inbox cursor that is past the unread messages."""


class TeamMixin(EngineBase):
    async def roster(self, *, team: str | None = None, key: str | None = None) -> list[RosterEntry]:
        """Report each agent's current load.

        Args:
            team: Include only this team's agents.
            key: The team instance. None is the shared instance.

        Returns:
            One entry per agent.

        Raises:
            NotFoundError: No agent is in `team`.
        """
        runtime, instance = self._runtime, validate_name(key, "key")
        if not runtime.agents:
            await runtime.sweeper.refresh_directory()
        profiles = runtime.directory.profiles.values()
        teams = {profile.team for profile in profiles if profile.team}
        if team is not None and team not in teams:
            raise NotFoundError(format_unknown_name("team", team, teams))
        busy = await runtime.run_query(
            lambda session: roster.read_loads_by_agent(session.tx, instance)
        )
        return [
            _build_roster_entry(profile, busy.get(profile.name))
            for profile in profiles
            if team in (None, profile.team)
        ]

    async def list_overloads(self, *, key: str | None = None, limit: int = 1000) -> list[Overload]:
        """List the agents whose work is queued or whose subtask slots are full, across keys.

        Args:
            key: Include only this key. None includes every key.
            limit: The maximum number of items.

        Returns:
            One item per agent and key, longest queue first.

        Raises:
            InvalidArgumentError: `key` or `limit` is invalid.
        """
        paging.check_limit(limit)
        only_key = validate_name(key, "key") or None
        return await self._runtime.run_query(
            lambda session: roster.list_overloads(session.tx, only_key, limit), slow=True
        )

    @accept_short_id("task_id", "task")
    async def message(
        self,
        payload: Any,
        *,
        to: AgentReference,
        sender: AgentReference | None = None,
        key: str | None = None,
        task_id: str | None = None,
    ) -> Message:
        """Send a message, which the recipient reads on its next turn.

        Args:
            payload: Text or a JSON value.
            to: The recipient agent's name.
            sender: A teammate's name, or None for a message from outside the team.
            key: The team instance. None is the shared instance.
            task_id: The task that the message is attributed to. By default, the task that reads it.

        Returns:
            The stored message.

        Raises:
            NotFoundError: `to`, `sender` or `task_id` does not exist.
            LimitError: `payload` exceeds `max_payload_bytes`.
            InvalidArgumentError: An `on_goal` guardrail of the recipient refused `payload`.
            ConfigurationError: The recipient has such a guardrail, and this engine lacks its code.
        """
        runtime, instance = self._runtime, validate_name(key, "key")
        text = encode_payload(payload, "the payload", self.settings.max_payload_bytes)
        to, sender = get_agent_name(to), get_agent_name(sender)
        await find_agent(runtime, str(to))
        if sender is not None:
            try:
                await find_agent(runtime, sender)
            except NotFoundError as error:
                raise NotFoundError(f"{error} Leave sender= out for mail from outside.") from None
        if task_id is not None:
            own_key = await self._find_key("task", task_id)
            if key is not None and own_key != instance:
                raise NotFoundError(f"no task of key {key!r} has the id {task_id!r}")
            instance = own_key
        guard = CallerTextGuard(runtime, self.default_budget, instance, str(to))
        text, guard_marker = await guard.guard_mail(text)
        message_id = runtime.clock.new_id("msg")
        return await runtime.run_transaction(
            instance,
            lambda unit_of_work: messaging.send_mail(
                unit_of_work, message_id, text, sender, to, task_id, guard_marker
            ),
        )

    @accept_short_id("message_id", "msg")
    async def unsend(self, message_id: str) -> Message:
        """Withdraw an unread message or a queued goal.

        Args:
            message_id: The id of the message or goal.

        Returns:
            The withdrawn message.

        Raises:
            NotFoundError: No message has the id `message_id`.
        """
        return await self._write_by_id(
            "msg", message_id, lambda c: messaging.unsend_message(c, message_id)
        )

    async def inbox(
        self,
        agent: AgentReference,
        *,
        key: str | None = None,
        limit: int = 1000,
        after: str | None = None,
    ) -> Page[Message]:
        """List an agent's messages, unread first, then oldest first. It marks none as read.

        Args:
            agent: The agent, or its name.
            key: The team instance. None is the shared instance.
            limit: The maximum number of items.
            after: The `next` cursor of the previous page.

        Returns:
            A page of messages.

        Raises:
            NotFoundError: No agent has the name `agent`.
            InvalidArgumentError: `limit` or `after` is invalid.
        """
        agent = get_agent_name(agent)
        instance = await self._validate_listing(agent, key, limit)
        past_unread = after is not None and str(after).startswith(_READ)
        start = paging.parse_cursor(after and str(after).removeprefix(_READ), 0)

        def read_page(session: TaskSession) -> Page[Message]:
            rows: list[MessageRow] = []
            for is_goal in (
                () if past_unread else (mail.MAIL, mail.QUEUED_GOAL, mail.SCHEDULED_GOAL)
            ):
                rows += mail.list_unread(session.tx, instance, agent, is_goal, limit + 1, start)
            rows.sort()
            if (remaining_count := limit + 1 - len(rows)) > 0:
                rows += mail.list_read(
                    session.tx, instance, agent, remaining_count, start * past_unread
                )
            return paging.build_page(
                rows,
                limit,
                MessageRow.to_message,
                lambda row: f"{_READ * bool(row.read_at)}{row.n}",
            )

        return await self._runtime.run_query(read_page)

    async def outbox(
        self,
        agent: AgentReference | None = None,
        *,
        key: str | None = None,
        limit: int = 1000,
        after: str | None = None,
    ) -> Page[Message]:
        """List the messages that an agent sent, newest first, including unsent ones.

        Args:
            agent: The agent's name, or None for the mail and queued goals from outside the team.
            key: The team instance. None is the shared instance.
            limit: The maximum number of items.
            after: The `next` cursor of the previous page.

        Returns:
            A page of messages with their read receipts.

        Raises:
            NotFoundError: No agent has the name `agent`.
            InvalidArgumentError: `limit` or `after` is invalid.
        """
        paging.check_limit(limit)
        sender = (
            None if agent is None else (await find_agent(self._runtime, get_agent_name(agent))).name
        )
        instance, before = validate_name(key, "key"), paging.parse_cursor(after, UNLIMITED)
        rows = await self._runtime.run_query(
            lambda s: mail.list_sent(s.tx, instance, sender, limit + 1, before)
        )
        return paging.build_page(rows, limit, MessageRow.to_message, lambda row: row.n)

    async def memories(
        self,
        agent: AgentReference,
        *,
        key: str | None = None,
        query: str | None = None,
        limit: int = 100,
        after: str | None = None,
    ) -> Page[Memory]:
        """List or search an agent's memories.

        Args:
            agent: The agent, or its name.
            key: The team instance. None is the shared instance.
            query: Text to search for.
            limit: The maximum number of items.
            after: The `next` cursor of the previous page.

        Returns:
            The best matches of `query`, or without it a page of memories, newest first.

        Raises:
            NotFoundError: No agent has the name `agent`.
            InvalidArgumentError: `query`, `limit` or `after` is invalid.
        """
        agent = get_agent_name(agent)
        instance, before = (
            await self._validate_listing(agent, key, limit),
            paging.parse_cursor(after, UNLIMITED),
        )
        if not isinstance(query, str | None):
            raise InvalidArgumentError("query must be text")

        def read_page(session: TaskSession) -> Page[Memory]:
            if query is not None:
                return Page(
                    memories.search_memories(
                        session.tx, instance, agent, replace_surrogates(query), limit
                    )
                )
            rows = memories.list_newest(session.tx, instance, agent, before, limit + 1)
            return paging.build_page(list(rows.items()), limit, lambda e: e[1], lambda e: e[0])

        return await self._runtime.run_query(read_page)

    @accept_short_id("memory_id", "memory")
    async def forget(self, memory_id: str) -> None:
        """Delete a memory. Journals of tasks that stored or recalled it keep it until pruned.

        Args:
            memory_id: The memory's id.

        Raises:
            NotFoundError: No memory has the id `memory_id`.
        """

        def delete_memory(unit_of_work: UnitOfWork) -> None:
            memories.remove_memory(unit_of_work.tx, memory_id)

        await self._write_by_id("memory", memory_id, delete_memory)

    async def _validate_listing(self, agent: str, key: str | None, limit: int) -> str:
        paging.check_limit(limit)
        await find_agent(self._runtime, str(agent))
        return validate_name(key, "key")


def _build_roster_entry(profile: Profile, load: Load | None) -> RosterEntry:
    identity = (profile.name, profile.team, profile.description)
    if load is None:
        return RosterEntry(*identity, "idle", None, None, None, 0, 0, False)
    status: Any = load.status
    return RosterEntry(
        *identity, status, load.task_id, load.goal, load.phase, load.active_subtasks, load.queued,
        load.overloaded, load.code, load.reason, to_optional_datetime(load.waiting_until),
    )  # fmt: skip
