"""Reading, replacing and clearing the conversation state of a key."""

from typing import Any

from delta_agents.definitions.agent import Agent, AgentReference
from delta_agents.definitions.state import StateType
from delta_agents.engine.base import EngineBase
from delta_agents.engine.submission import find_agent
from delta_agents.errors import InvalidArgumentError
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.validation import validate_name
from delta_agents.store.history import state_rows


class StateMixin(EngineBase):
    async def get_state(self, agent: AgentReference | None = None, *, key: str) -> Any:
        """Read the conversation state of a key.

        Args:
            agent: The agent whose `state_type` to read it as. Optional if there is only one.
            key: The key that owns the state.

        Returns:
            An instance of the `state_type`, or a dict of the written fields if this process has
            no such type for the agent.

        Raises:
            NotFoundError: No agent has that name.
            InvalidArgumentError: `key` is empty, or the stored state is invalid for the type.
        """
        state_type, key = await self._find_state_type(agent), _require_key(key)
        fields = await self._runtime.run_query(lambda s: state_rows.read_fields(s.tx, key))
        return state_type.decode_fields(fields) if state_type else fields

    async def set_state(
        self, agent: AgentReference | None = None, value: Any = None, *, key: str
    ) -> None:
        """Replace the fields that an agent's `state_type` declares.

        Args:
            agent: The agent. Optional if there is only one.
            value: An instance of the type, or a dict, whose missing fields take their defaults.
            key: The key that owns the state.

        Raises:
            InvalidArgumentError: `key` is empty, `value` is invalid or too large, or this process
                has no `state_type` for the agent.
        """
        state_type, key = await self._find_state_type(agent), _require_key(key)
        if state_type is None:
            raise InvalidArgumentError(
                "set_state validates the value, so it needs the agent's state_type"
            )
        fields = state_type.convert_value(value)

        def write_fields(unit_of_work: UnitOfWork) -> None:
            current = state_rows.read_fields(unit_of_work.tx, key)
            state_rows.write_fields(unit_of_work.tx, key, current | fields, unit_of_work.now)

        await self._runtime.run_transaction(key, write_fields)

    async def clear_state(self, *, key: str) -> None:
        """Delete the conversation state of a key, so that every field has its default.

        Args:
            key: The key that owns the state.

        Raises:
            InvalidArgumentError: `key` is empty.
        """
        await self._runtime.run_transaction(
            _require_key(key), lambda unit_of_work: state_rows.delete_state(unit_of_work.tx, key)
        )

    async def _find_state_type(self, agent: AgentReference | None) -> StateType | None:
        name = (await find_agent(self._runtime, agent)).name
        if isinstance(agent, Agent):
            return agent.state
        return next(
            (other_agent.state for other_agent in self.agents if other_agent.name == name), None
        )


def _require_key(key: str) -> str:
    if not (name := validate_name(key, "key")):
        raise InvalidArgumentError("key is None; pass the key whose conversation state you mean")
    return name
