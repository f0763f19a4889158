"""Reading, replacing and clearing conversations."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from delta_agents.definitions.agent import AgentReference
from delta_agents.engine.base import EngineBase
from delta_agents.engine.guarded_texts import CallerTextGuard
from delta_agents.engine.submission import find_agent
from delta_agents.errors import AgentBusyError, InvalidArgumentError
from delta_agents.models.messages import Message
from delta_agents.runtime.history.history_format import parse_turns
from delta_agents.runtime.history.turn_loader import get_turn_limit, load_last_turns
from delta_agents.runtime.lifecycle import routing
from delta_agents.runtime.lifecycle.start import start_next_goal
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.validation import validate_name
from delta_agents.store.history import conversations


class HistoryMixin(EngineBase):
    async def get_history(
        self, agent: AgentReference | None = None, *, key: str, turns: int | None = None
    ) -> list[Message]:
        """Read the ended turns of a conversation, including those removed by compaction.

        Args:
            agent: The agent's name. Optional if there is only one agent.
            key: The key that owns the conversation.
            turns: The number of most recent turns to return. None returns all.

        Returns:
            `delta_agents.models.Message`s, oldest first, which `set_history` accepts.

        Raises:
            NotFoundError: No agent has that name.
            InvalidArgumentError: `key` is empty, or `turns` is not a count.
        """
        name = await self._validate_conversation(agent, key)
        if turns is not None and (type(turns) is not int or turns < 0):
            raise InvalidArgumentError(f"turns must be a whole number, 0 or more; got {turns!r}")
        limit = get_turn_limit(True if turns is None else turns)
        logs = await self._runtime.run_query(
            lambda session: load_last_turns(session, key, name, limit), slow=True
        )
        return [
            _export_message(logged.message)
            for log in logs
            for logged in log.messages
            if not logged.is_notice
        ]

    async def set_history(
        self,
        agent: AgentReference | None = None,
        messages: Sequence[Message | Mapping[str, Any]] | None = None,
        *,
        key: str,
    ) -> None:
        """Replace a conversation, such as with one from another system. No call in it runs.

        Args:
            agent: The agent's name. Optional if there is only one agent.
            messages: `Message`s, or dicts in the Chat Completions format. System messages are
                omitted, since the agent's instructions replace them.
            key: The key that owns the conversation.

        Raises:
            AgentBusyError: A turn of the conversation is in progress.
            InvalidArgumentError: A message is malformed, or a guardrail refused it. Nothing was
                changed.
            ConfigurationError: The agent has an `on_goal` guardrail that this engine lacks.
            LimitError: The messages are too large.
        """
        name = await self._validate_conversation(agent, key)
        turns = parse_turns(messages)
        await CallerTextGuard(self._runtime, self.default_budget, key, name).guard_history(turns)
        revision = self._runtime.clock.new_id("history")

        def replace_turns(unit_of_work: UnitOfWork) -> None:
            for task in unit_of_work.active.values():
                if task.conversation_agent == name and not (task.parent_id or task.slot):
                    raise AgentBusyError(
                        f"agent {task.agent!r} is in a turn of this conversation, task {task.id}; "
                        "wait for it or abort it first"
                    )
            active_agent = routing.get_active_agent(
                unit_of_work.tx, unit_of_work.directory, key, name
            )
            conversations.replace_turns(
                unit_of_work.tx, key, name, turns, revision, unit_of_work.now
            )
            if active_agent != name:
                routing.switch_active_agent(unit_of_work, name, active_agent, name)
                start_next_goal(unit_of_work, name)

        await self._runtime.run_transaction(key, replace_turns)

    async def clear_history(self, agent: AgentReference | None = None, *, key: str) -> None:
        """Clear a conversation. Its tasks stay in the store until they are pruned.

        Args:
            agent: The agent's name. Optional if there is only one agent.
            key: The key that owns the conversation.

        Raises:
            AgentBusyError: A turn of the conversation is in progress.
        """
        await self.set_history(agent, [], key=key)

    async def get_active_agent(self, agent: AgentReference | None = None, *, key: str) -> str:
        """Find the agent that answers the next goal of a conversation.

        Args:
            agent: The agent that goals are sent to. Optional if there is only one agent.
            key: The key that owns the conversation.

        Returns:
            The name of the agent that it was handed off to, or else of `agent`.

        Raises:
            NotFoundError: No agent has that name.
            InvalidArgumentError: `key` is empty.
        """
        name, runtime = await self._validate_conversation(agent, key), self._runtime
        return await runtime.run_query(
            lambda session: routing.get_active_agent(session.tx, runtime.directory, key, name)
        )

    async def _validate_conversation(self, agent: AgentReference | None, key: str) -> str:
        """Validate `key` and `agent`, and return the agent's name."""
        if not validate_name(key, "key"):
            raise InvalidArgumentError("key is None, but only a key has a conversation; name one")
        return (await find_agent(self._runtime, agent)).name


def _export_message(message: Message) -> Message:
    """Copy `message` without its reasoning, which is valid only in its original requests."""
    return replace(message, calls=tuple(message.calls), media=tuple(message.media), echo=None)
