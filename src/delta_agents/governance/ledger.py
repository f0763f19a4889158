"""The budget ledger: each hold is settled exactly once."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from delta_agents.governance.amount import NO_MONEY, ZERO, Amount, as_money
from delta_agents.governance.cost import Budget, Money
from delta_agents.values import define_value

COUNTED_AXES = ("tokens", "latency_ms", "memory")


def encode_budget(budget: Budget) -> list[Any]:
    money = budget.money and [f"{budget.money.value:f}", budget.money.currency]
    return [budget.tokens, budget.duration_ms, budget.latency_ms, budget.memory, money]


def decode_budget(data: list[Any]) -> Budget:
    tokens, duration_ms, latency_ms, memory, money = data
    return Budget(tokens, duration_ms, latency_ms, memory, Money(*money) if money else None)


def format_axis_names(budget: list[Any]) -> dict[str, Any]:
    """An encoded budget in the form of an encoded amount, for people to read."""
    *counts, money = budget
    named = dict(zip(("tokens", "duration_ms", "latency_ms", "memory"), counts, strict=True))
    named["money"] = money and {money[1]: money[0]}
    return {axis: limit for axis, limit in named.items() if limit is not None}


type HoldKind = Literal["model", "action", "repeatable", "subtask", "compensation", "deferred"]
"""`repeatable` is a tool or an idempotent action: one whose lost call may run again."""
CALL_KINDS: tuple[HoldKind, ...] = ("model", "action", "repeatable")
"""The kinds of hold whose call is in flight."""


@define_value
class Hold:
    kind: HoldKind
    name: str
    amount: Amount


@dataclass(frozen=True, slots=True)
class Shortfall:
    """The axis on which a required amount exceeds the available budget."""

    axis: str
    limit: int | Money
    spent: int | Money
    held: int | Money
    required: int | Money

    @property
    def mixes_currencies(self) -> bool:
        return getattr(self.limit, "currency", None) != getattr(self.required, "currency", None)

    def format_refusal(self, subject: str) -> str:
        if self.mixes_currencies:
            return (
                f"{subject} costs {self.required}, but the budget is "
                f"{self.limit}, and currencies never "
                "mix or convert."
            )
        return (
            f"{subject} needs {_format_amount(self.required)} on the "
            f"{self.axis} axis, but {self._format_balance()}"
        )

    def format_overrun(self) -> str:
        return f"On the {self.axis} axis, {self._format_balance()}"

    def _format_balance(self) -> str:
        held = (
            f" and {_format_amount(self.held)} held"
            if getattr(self.held, "value", self.held)
            else ""
        )
        return (
            f"the limit is {_format_amount(self.limit)}, with "
            f"{_format_amount(self.spent)} spent{held}."
        )


def _format_amount(amount: int | Money) -> str:
    return str(amount) if isinstance(amount, Money) else f"{amount:,}"


@dataclass(slots=True)
class Ledger:
    """A budget, what was spent from it, and what is held for calls that have not settled."""

    budget: Budget
    spent: Amount = ZERO
    holds: dict[str, Hold] = field(default_factory=dict)

    @property
    def currency(self) -> str | None:
        return self.budget.money.currency if self.budget.money else None

    @property
    def has_call_in_flight(self) -> bool:
        return any(hold.kind in CALL_KINDS for hold in self.holds.values())

    @property
    def has_pending_work(self) -> bool:
        """Whether a call or subtask has yet to settle."""
        holds = self.holds.values()
        return bool(holds) and any(hold.kind != "compensation" for hold in holds)

    def get_held(self) -> Amount:
        total = ZERO
        for hold in self.holds.values():
            total = total.plus(hold.amount)
        return total

    def get_committed(self) -> Amount:
        return self.spent.plus(self.get_held()) if self.holds else self.spent

    def get_available(self, reserved: Amount = ZERO) -> Budget:
        """Compute the budget minus spend and holds.

        Args:
            reserved: A further amount to subtract.

        Returns:
            The remainder on each declared axis except duration, never below zero.
        """
        used = self.get_committed().plus(reserved)
        remaining = {
            axis: max(limit - getattr(used, axis), 0)
            for axis in COUNTED_AXES
            if (limit := getattr(self.budget, axis)) is not None
        }
        money = self.budget.money
        if money:
            value = money.value - used.money.get(money.currency, NO_MONEY)
            money = Money(max(value, NO_MONEY), money.currency)
        return Budget(**remaining, money=money)

    def find_shortfall(self, required: Amount = ZERO) -> Shortfall | None:
        """Check whether an amount fits in the available budget.

        Args:
            required: The amount to check. With the default, this finds an overrun.

        Returns:
            The balance of the first exceeded axis, or None if it fits.
        """
        budget, total = self.budget, self.get_committed() if self.holds else self.spent
        if not budget.money and budget.latency_ms is budget.memory is None:  # Skips the sum.
            fits = budget.tokens is None or total.tokens + required.tokens <= budget.tokens
            return None if fits else self.get_axis_balance("tokens", required)
        total = total.plus(required)
        if budget.tokens is not None and total.tokens > budget.tokens:
            return self.get_axis_balance("tokens", required)
        if budget.latency_ms is not None and total.latency_ms > budget.latency_ms:
            return self.get_axis_balance("latency_ms", required)
        if budget.memory is not None and total.memory > budget.memory:
            return self.get_axis_balance("memory", required)
        if limit := budget.money:
            for currency, value in total.money.items():
                if value > (limit.value if currency == limit.currency else 0):
                    return self.get_axis_balance("money", required, currency)
        return None

    def get_axis_balance(
        self, axis: str, required: Amount = ZERO, currency: str | None = None
    ) -> Shortfall:
        """Report one declared axis, whether or not `required` fits.

        Args:
            axis: The axis name.
            required: The amount to report as required.
            currency: For the money axis. By default, the budget's.

        Returns:
            The limit, and the spent, held and required amounts.
        """
        parts, limit = (self.spent, self.get_held(), required), getattr(self.budget, axis)
        if axis != "money":
            return Shortfall(axis, limit, *(getattr(part, axis) for part in parts))
        code = currency or limit.currency
        return Shortfall(axis, limit, *(as_money(part.money.get(code, 0), code) for part in parts))

    def add_hold(self, name: str, hold: Hold) -> None:
        """Reserve an amount. Callers check `find_shortfall` first.

        Args:
            name: The hold's unique name.
            hold: The amount and what it is for.

        Raises:
            AssertionError: `name` is already held, or the amount does not fit.
        """
        # A free compensating action may run after an overrun.
        if name in self.holds or (hold.amount is not ZERO and self.find_shortfall(hold.amount)):
            raise AssertionError(f"hold {name!r} is repeated or does not fit")
        self.holds[name] = hold

    def settle_hold(self, name: str, cost: Amount) -> Hold:
        """Replace a hold with the actual cost.

        Args:
            name: The hold's name.
            cost: The amount to add to `spent`.

        Returns:
            The removed hold.

        Raises:
            KeyError: `name` is not held, as after an earlier settlement.
        """
        hold = self.holds.pop(name)
        self.spent = self.spent.plus(cost)
        return hold

    def to_stored(self) -> list[Any]:
        holds = {}
        for name, hold in self.holds.items():
            holds[name] = (hold.kind, hold.name, hold.amount.to_stored())
        return [self.spent.to_stored(), holds]

    @staticmethod
    def from_stored(budget: Budget, data: list[Any]) -> Ledger:
        holds = {name: Hold(h[0], h[1], Amount.from_stored(h[2])) for name, h in data[1].items()}
        return Ledger(budget, Amount.from_stored(data[0]), holds)

    def get_remaining(self, duration_ms: int) -> Budget:
        """Compute the available budget, including duration.

        Args:
            duration_ms: The task's elapsed time.

        Returns:
            The remainder on each declared axis, never below zero.
        """
        limit = self.budget.duration_ms
        remaining_ms = None if limit is None else max(limit - duration_ms, 0)
        return replace(self.get_available(), duration_ms=remaining_ms)
