"""The conditions that select a task's built-in tools."""

from dataclasses import dataclass
from typing import Any, Protocol

from delta_agents.definitions.action import CallTarget
from delta_agents.definitions.agent import Agent
from delta_agents.runtime.registry.tool_index import ToolIndex


@dataclass(frozen=True, slots=True)
class ToolConditions:
    """The properties of a task that its tool list depends on, and that list's cache key."""

    agent: Agent[Any]
    scope: tuple[str, ...]
    """The names of the agent's actions that the task may call."""
    has_peers: bool = True
    is_below_max_depth: bool = True
    may_have_money: bool = False
    may_have_attachments: bool = False
    may_have_long_input: bool = False
    tool_index: ToolIndex | None = None
    """The actions whose definitions are not sent, if any. `ResolvedAgent` sets it."""
    handoff_targets: tuple[tuple[str, str], ...] = ()
    """The name and description of each agent that the task may be handed off to."""
    has_other_tools: bool = False
    """Whether any tool precedes this one in the list. `ResolvedAgent` sets it for each built-in."""


class BuiltinDefinition(Protocol):
    """`calls.builtin_calls.BuiltinTool`, without its handler."""

    @property
    def is_callable_when_hidden(self) -> bool: ...

    def is_offered(self, conditions: ToolConditions, /) -> bool: ...

    def build_target(self, conditions: ToolConditions) -> CallTarget: ...
