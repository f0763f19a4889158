"""What a running action can see and do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

from delta_agents.governance.cost import Budget, Cost


class NamedAgent(Protocol):
    """An `Agent`, which this module cannot import."""

    name: str
    team: str | None


class Context[Deps = Any, State = Any](ABC):
    """Given to an action or tool that has a parameter of this type. The model never sees it.

    In an `async def` action, await every method but `report`. In a plain `def` action the same
    methods block and return their value. `Context[Customer]` reads `deps` as that type, and
    `Context[Customer, Cart]` also tells a type checker the type of `state`.
    """

    task_id: str
    agent: str
    key: str | None
    resources: Any
    """The value of `Agent(resources=)` or else of `Delta(resources=)`. It is never stored."""
    idempotency_key: str
    """The same on every run of this call. Pass it to the service that the action calls."""

    @property
    @abstractmethod
    def deps(self) -> Deps:
        """What the caller passed to `send(deps=)`."""

    @property
    @abstractmethod
    def state(self) -> State:
        """The key's conversation state, as the agent's `state_type`.

        An action's changes are committed with its result, and discarded if it raises.
        """

    @state.setter
    @abstractmethod
    def state(self, value: State) -> None: ...

    @abstractmethod
    def report(self, cost: Cost) -> None:
        """Add to this call's cost. A call that reports nothing costs its declared estimate.

        Args:
            cost: The amount to add.
        """

    @abstractmethod
    def reserve(self, cost: Cost) -> Any:
        """Increase this call's hold before spending.

        Args:
            cost: The amount to add to the hold.

        Raises:
            BudgetError: `cost` exceeds the available budget.
        """

    @abstractmethod
    def delegate(
        self,
        goal: str,
        *,
        agent: NamedAgent | str,
        budget: Budget | None = None,
        allow: Sequence[str] | None = None,
        attachments: Sequence[str] = (),
    ) -> Any:
        """Run a subtask. Only an idempotent action may, and its rerun reuses the same subtask.

        Args:
            goal: The instruction for the subtask.
            agent: The name of the agent that runs it.
            budget: Its limits, funded from this task's budget.
            allow: The actions that it may call, within this task's scope.
            attachments: The names of this task's attachments to pass on.

        Returns:
            The subtask's `Result`.
        """

    @abstractmethod
    def send_message(self, payload: Any, *, to: NamedAgent | str) -> Any:
        """Send a message to a teammate.

        Args:
            payload: Text or a JSON value.
            to: The recipient agent's name.

        Returns:
            The stored `Message`.
        """

    @abstractmethod
    def unsend_message(self, message_id: str) -> Any:
        """Withdraw an unread message that this agent sent.

        Args:
            message_id: The message's id.

        Returns:
            The withdrawn `Message`.
        """

    @abstractmethod
    def remember(self, text: str) -> Any:
        """Store a memory for this agent and key.

        Args:
            text: The content of the memory.

        Returns:
            The stored `Memory`.
        """

    @abstractmethod
    def recall(self, query: str, *, limit: int = 5) -> Any:
        """Search the memories of this agent and key.

        Args:
            query: Text to search for.
            limit: The maximum number of items.

        Returns:
            A list of `Memory`, best match first.
        """

    @abstractmethod
    def memories(self, *, limit: int = 100) -> Any:
        """List the memories of this agent and key.

        Args:
            limit: The maximum number of items.

        Returns:
            A list of `Memory`, newest first.
        """

    @abstractmethod
    def forget(self, memory_id: str) -> Any:
        """Delete a memory of this agent and key.

        Args:
            memory_id: The memory's id.
        """
