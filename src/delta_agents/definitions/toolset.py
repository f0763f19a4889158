"""Groups of actions, with a prefix and with rules that choose among them for each task."""

from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from delta_agents.definitions.action import (
    VALID_NAME,
    Action,
    ActionSource,
    Function,
    action,
    check_name,
)
from delta_agents.definitions.callback import Callback
from delta_agents.definitions.rules import require_rules
from delta_agents.definitions.task_context import TaskContext
from delta_agents.errors import ConfigurationError

type ToolsetFactory = Callable[[TaskContext[Any]], Any]
"""Returns or yields one task's `Toolset`, `MCPServer`, list of actions or None."""
type ToolsetMember = Action | ActionSource | Function | Toolset


@dataclass(frozen=True, slots=True)
class _Modifiers:
    """What one `Toolset` changes about its actions."""

    prefix: str
    conditions: tuple[Callback, ...]
    filters: tuple[Callback, ...]
    preload: bool

    def modify_actions(self, actions: Sequence[Action]) -> list[Action]:
        if not (self.prefix or self.conditions or self.filters or self.preload):
            return list(actions)
        names = {member.name: self.prefix + member.name for member in actions}
        return [
            replace(
                member,
                name=names[member.name],
                aliases=[self.prefix + alias for alias in member.aliases],
                requires=[names.get(name, name) for name in member.requires],
                conditions=(*self.conditions, *member.conditions),
                filters=(*self.filters, *member.filters),
                preload=self.preload or member.preload,
            )
            for member in actions
        ]


@dataclass(frozen=True, slots=True, eq=False)
class _ModifiedSource:
    source: ActionSource
    modifiers: _Modifiers

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Sequence[Action]]:
        async with self.source.connect() as actions:
            yield self.modifiers.modify_actions(actions)


@dataclass(frozen=True, slots=True)
class TaskToolset:
    """A toolset that `factory` builds for each task. `name` stands for its actions in scopes."""

    name: str | None
    factory: Callback
    modifiers: tuple[_Modifiers, ...]
    """Those of the enclosing toolsets, innermost first."""

    @property
    def conditions(self) -> list[Callback]:
        return [condition for layer in reversed(self.modifiers) for condition in layer.conditions]

    def modify_actions(self, actions: Sequence[Action]) -> Sequence[Action]:
        for layer in self.modifiers:
            actions = layer.modify_actions(actions)
        return actions


class Toolset:
    """A group of actions and tools, for `Agent(toolsets=)`.

    `when` and `filter` may be sync or async. They run once per task, and can only remove actions.

    Args:
        members: A list of actions, tools, MCP servers and other toolsets. Or a function of `ctx`
            that returns or yields those for one task, such as an `MCPServer` with a customer's
            credentials. It runs each time that a worker takes the task up.
        name: If `members` is a function, what `allow=` calls all of its actions. By default, the
            function's name.
        prefix: Goes before each action's name.
        when: `(ctx) -> bool`. Whether the task gets this toolset.
        filter: `(ctx, action) -> bool`. Whether the task gets that action.
        preload: Whether its definitions are sent even if the agent uses tool search.

    Raises:
        ConfigurationError: An argument has the wrong type or signature.
    """

    def __init__(
        self,
        members: Iterable[ToolsetMember] | ActionSource | Toolset | ToolsetFactory,
        *,
        name: str | None = None,
        prefix: str = "",
        when: Callable[[TaskContext[Any]], object] | None = None,
        filter: Callable[[TaskContext[Any], Action], object] | None = None,
        preload: bool = False,
    ) -> None:
        if isinstance(members, Action | ActionSource | Toolset):
            members = [members]
        rules = {
            "members must be a list of actions, or a function of ctx": (
                callable(members)
                or (isinstance(members, Iterable) and not isinstance(members, str))
            ),
            "prefix must be able to start a name, such as 'crm_'": (
                isinstance(prefix, str) and VALID_NAME.fullmatch(f"{prefix}x")
            ),
            "name is only for a toolset that a function builds": name is None or callable(members),
            "preload must be True or False": isinstance(preload, bool),
        }
        require_rules("Toolset", rules)
        modifiers = _Modifiers(
            prefix,
            () if when is None else (Callback("the when= of a toolset", when),),
            () if filter is None else (Callback("the filter= of a toolset", filter, "action"),),
            preload,
        )
        actions: list[Action] = []
        sources: list[ActionSource] = []
        task_toolsets = [_declare_task_toolset(members, name)] if callable(members) else []
        for member in () if callable(members) else members:
            if isinstance(member, Toolset):
                actions += member.actions
                sources += member.sources
                task_toolsets += member.task_toolsets
            elif isinstance(member, ActionSource):
                sources.append(member)
            else:
                actions.append(member if isinstance(member, Action) else action(member))
        self.actions: list[Action] = modifiers.modify_actions(actions)
        if prefix or when or filter or preload:
            sources = [_ModifiedSource(source, modifiers) for source in sources]
        self.sources: list[ActionSource] = sources
        self.task_toolsets: list[TaskToolset] = [
            replace(toolset, modifiers=(*toolset.modifiers, modifiers)) for toolset in task_toolsets
        ]


def name_task_toolsets(toolsets: Iterable[TaskToolset]) -> dict[str, TaskToolset]:
    """Index `toolsets` by name. One that has none, a lambda's, is `toolset_` and its position."""
    by_name: dict[str, TaskToolset] = {}
    for position, toolset in enumerate(toolsets, 1):
        name = toolset.name or f"toolset_{position}"
        if by_name.setdefault(name, toolset) is not toolset:
            raise ConfigurationError(f"two toolsets are named {name!r}; give one another name=")
    return by_name


def _declare_task_toolset(factory: ToolsetFactory, name: str | None) -> TaskToolset:
    if name is not None:
        check_name(name, "a toolset")
    elif VALID_NAME.fullmatch(function_name := getattr(factory, "__name__", "")):
        name = function_name
    subject = f"toolset {name!r}" if name else "a toolset's function"
    return TaskToolset(name, Callback(subject, factory, allows_generator=True), ())
