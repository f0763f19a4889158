"""How a parent's free budget is divided among the subtasks that get a slot."""

from collections.abc import Sequence
from decimal import ROUND_DOWN, Decimal
from typing import Any

from delta_agents.governance.amount import Amount
from delta_agents.governance.cost import Budget, Money
from delta_agents.governance.ledger import COUNTED_AXES

_MONEY_STEP = Decimal("1e-12")


def allocate_budget(free: Budget, requested: Budget, others: Sequence[Budget] = ()) -> Budget:
    """Compute a subtask's budget.

    Args:
        free: The parent's available budget.
        requested: The limits that the subtask requests.
        others: The requests of the subtasks that start along with it.

    Returns:
        The requested limits, and on every other axis an equal share of the remainder.
    """
    granted: dict[str, Any] = {"duration_ms": requested.duration_ms}
    for axis in COUNTED_AXES:
        granted[axis] = getattr(requested, axis)
        if granted[axis] is None and (available := getattr(free, axis)) is not None:
            named = [getattr(other, axis) for other in others]
            available -= sum(amount for amount in named if amount is not None)
            granted[axis] = max(available, 0) // (1 + named.count(None))
    granted["money"] = requested.money
    if requested.money is None and free.money:
        claimed = [other.money.value for other in others if other.money]
        part = (free.money.value - sum(claimed)) / (1 + len(others) - len(claimed))
        rounded = max(part, Decimal(0)).quantize(_MONEY_STEP, ROUND_DOWN)
        granted["money"] = Money(rounded.normalize(), free.money.currency)
    return Budget(**granted)


def cap_budget(budget: Budget, ceiling: Budget | None) -> Budget:
    """Limit a budget to a ceiling.

    Args:
        budget: The budget to limit.
        ceiling: The maximum, or None for no maximum.

    Returns:
        The lower limit on each axis. Money in different currencies is not compared.
    """
    if ceiling is None:
        return budget
    lower: dict[str, Any] = {}
    for axis in (*COUNTED_AXES, "duration_ms"):
        limits = (getattr(budget, axis), getattr(ceiling, axis))
        lower[axis] = min((limit for limit in limits if limit is not None), default=None)
    money, max_money = budget.money or ceiling.money, ceiling.money
    if (
        money
        and max_money
        and money.currency == max_money.currency
        and max_money.value < money.value
    ):
        money = max_money
    return Budget(**lower, money=money)


def covers_first_call(budget: Budget, requested: Budget, tokens: int, reserve: Amount) -> bool:
    """Check that a subtask's share pays for its first model call.

    Args:
        budget: The allocated budget.
        requested: The explicit limits, whose axes are not checked.
        tokens: The size of a first call.
        reserve: The parent's own reserve, which gives the price per token.

    Returns:
        Whether the allocated tokens and money suffice.
    """
    if requested.tokens is None and budget.tokens is not None and budget.tokens < tokens:
        return False
    if requested.money is None and budget.money and reserve.tokens:
        price = reserve.money.get(budget.money.currency, Decimal(0)) * tokens / reserve.tokens
        return budget.money.value >= price
    return True


def is_reachable(waits_for: Sequence[tuple[str, str]], start: str, goal: str) -> bool:
    """Search the wait-for graph.

    Args:
        waits_for: Edges from a waiting agent to the agent that it waits for.
        start: The agent to search from.
        goal: The agent to search for.

    Returns:
        Whether `start` is `goal` or waits for it, directly or transitively.
    """
    seen, frontier = {start}, {start}
    while frontier:
        frontier = {target for waiter, target in waits_for if waiter in frontier} - seen
        seen |= frontier
    return goal in seen
