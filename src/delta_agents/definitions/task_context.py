"""What a user's callback can read of the task that it runs for."""

from abc import ABC, abstractmethod
from typing import Any

from delta_agents.models.base import Model


class TaskContext[Deps = Any, State = Any](ABC):
    """The read-only view of a task that hooks, guardrails, validators and predicates get.

    Annotate a callback's first parameter as `TaskContext[Customer]` to read `deps` as that type.
    """

    @property
    @abstractmethod
    def task_id(self) -> str | None:
        """None while a goal is being submitted, because its task does not exist yet."""

    @property
    @abstractmethod
    def agent(self) -> str:
        """The agent's name."""

    @property
    @abstractmethod
    def key(self) -> str | None:
        """What the caller passed to `send(key=)`."""

    @property
    @abstractmethod
    def is_replay(self) -> bool:
        """Whether the task is a replay, in which a callback must have no side effect."""

    @property
    @abstractmethod
    def deps(self) -> Deps:
        """What the caller passed to `send(deps=)`."""

    @property
    @abstractmethod
    def state(self) -> State:
        """A copy of the key's conversation state, as the agent's `state_type`."""

    @property
    @abstractmethod
    def resources(self) -> Any:
        """The value of `Agent(resources=)` or else of `Delta(resources=)`. It is never stored."""


class HookContext[Deps = Any, State = Any](TaskContext[Deps, State]):
    """The `TaskContext` of a hook, guardrail, validator or approval predicate."""

    @abstractmethod
    def ask_model(
        self,
        prompt: str,
        *,
        instructions: str = "",
        model: str | Model | None = None,
        max_output_tokens: int = 256,
    ) -> Any:
        """Send one request on the task's budget. Only its cost is stored, and no hook sees it.

        Await it in an `async def` callback. In a plain `def` it blocks.

        Args:
            prompt: The only message of the request.
            instructions: The system prompt.
            model: By default, the agent's first model.
            max_output_tokens: The cap of the reply, reasoning included.

        Returns:
            The text of the reply.

        Raises:
            BudgetError: The request's worst case does not fit the remaining budget.
            ModelError: The request failed, or its reply was cut off or declined.
        """
