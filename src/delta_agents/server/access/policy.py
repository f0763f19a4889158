"""Restrictions on a sender's goals. Each returns the effective value or raises."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from delta_agents.governance.cost import Budget, Money
from delta_agents.server.problems import build_forbidden_error
from delta_agents.server.tokens import Token
from delta_agents.text import dump_json, truncate_text

_AXES = tuple(field_info.name for field_info in fields(Budget))


def restrict_budget(
    requested: Budget | None, fallback: Budget, ceilings: Iterable[Budget | None], default: Budget
) -> Budget:
    """`asked`, with each axis that it leaves out lowered from `fallback` to the ceilings.

    On an axis that no ceiling names, `default` is the ceiling.
    """
    stated = [limit for limit in ceilings if limit]
    limits_by_axis: dict[str, Any] = {}
    for axis in _AXES:
        caps = [cap for limit in stated if (cap := getattr(limit, axis)) is not None]
        if not caps and getattr(default, axis) is not None:
            caps = [getattr(default, axis)]
        amount = limits_by_axis[axis] = getattr(requested, axis, None)
        if amount is None and not all(_is_within_cap(getattr(fallback, axis), cap) for cap in caps):
            amount = limits_by_axis[axis] = min(caps, key=lambda cap: getattr(cap, "value", cap))
        for cap in caps if amount is not None else ():
            if not _is_within_cap(amount, cap):
                raise build_forbidden_error(
                    f"this token may ask for at most {cap} as {axis}, not {amount}"
                )
    if limits_by_axis["money"] and limits_by_axis["tokens"] is None:
        # The engine drops its built-in token limit for a money budget, but here it is a ceiling.
        limits_by_axis["tokens"] = fallback.tokens
    return Budget(**limits_by_axis)


def check_scope(requested: frozenset[str], ceiling: frozenset[str]) -> None:
    if forbidden := requested - ceiling:
        raise build_forbidden_error(
            f"this token may not allow {', '.join(sorted(forbidden))}. "
            f"It may allow: {', '.join(sorted(ceiling)) or 'nothing'}."
        )


def restrict_deps(requested: Any, token: Token) -> dict[str, Any] | None:
    """The token's own `deps`, with those that it is free to set."""
    if requested is None:
        return token.deps
    fixed_deps, free = token.deps or {}, ", ".join(token.open_deps) or "none"
    if not isinstance(requested, dict):
        raise build_forbidden_error(
            f"this token's deps must be an object. Names that it may set: {free}."
        )
    for name, value in requested.items():
        # Compared as JSON, since `True == 1` in Python.
        if name not in token.open_deps and (
            name not in fixed_deps or dump_json(fixed_deps[name]) != dump_json(value)
        ):
            raise build_forbidden_error(
                f"this token may not set {truncate_text(name, 80)!r} in deps. "
                f"Names that it may set: {free}."
            )
    return fixed_deps | requested or None


def _is_within_cap(amount: Any, cap: int | Money) -> bool:
    if isinstance(cap, Money):
        return bool(amount and amount.currency == cap.currency and amount.value <= cap.value)
    return amount is not None and amount <= cap
