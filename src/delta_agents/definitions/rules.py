"""Validation of definitions at construction."""

from collections.abc import Mapping

from delta_agents.errors import ConfigurationError


def require_rules(subject: str, rules: Mapping[str, object]) -> None:
    """Raise for the first rule that does not hold."""
    for rule, holds in rules.items():
        if not holds:
            raise ConfigurationError(f"{subject}: {rule}")


def is_list_of(values: object, kind: type) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(item, kind) for item in values)


def is_count(value: object) -> bool:
    return isinstance(value, int) and value >= 0
