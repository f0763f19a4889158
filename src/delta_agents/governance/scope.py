"""Scope: the actions and tools that a task and its descendants may use. It only narrows."""

from collections.abc import Iterable

from delta_agents.errors import InvalidArgumentError, format_unknown_name

type Scope = dict[str, list[str]]
"""Sorted action and tool names by agent."""


def select_scope(available: Scope, allow: Iterable[str], prefer: str | None = None) -> Scope:
    """Narrow a scope to the named actions and tools.

    Args:
        available: The scope to select from.
        allow: Names, either `agent.action` or bare.
        prefer: The agent to choose when several have a bare name.

    Returns:
        The selected scope.

    Raises:
        InvalidArgumentError: `allow` is not a list, or a name is unknown or ambiguous.
    """
    if isinstance(allow, str) or not isinstance(allow, Iterable):
        raise InvalidArgumentError("allow is a list of names, such as allow=['billing.refund']")
    selected: dict[str, set[str]] = {}
    for entry in allow:
        agent, _, name = str(getattr(entry, "name", entry)).rpartition(".")
        candidates = [agent] if agent else available
        owners = [owner for owner in candidates if name in available.get(owner, ())]
        if not owners:
            valid = [
                f"{owner}.{action_name}"
                for owner, names in available.items()
                for action_name in names
            ]
            raise InvalidArgumentError(format_unknown_name("action in scope", entry, valid))
        if len(owners) > 1 and prefer not in owners:
            options = " or ".join(f"'{owner}.{name}'" for owner in owners)
            raise InvalidArgumentError(f"{entry!r} in allow is ambiguous; write {options}")
        selected.setdefault(prefer if prefer in owners else owners[0], set()).add(name)
    return {agent: sorted(names) for agent, names in selected.items()}
