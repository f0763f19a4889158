"""What one task has posted to accounts. A call counts in the periods in which it was held."""

from dataclasses import dataclass, field
from typing import Any

from delta_agents.governance.accounts import exceeds
from delta_agents.governance.amount import ZERO, Amount

type AccountPeriod = tuple[str, str]


@dataclass(slots=True)
class Allocation:
    periods: tuple[AccountPeriod, ...]
    """The task's account and each ancestor, with the label of its period."""
    spent: Amount = ZERO
    holds: dict[str, Amount] = field(default_factory=dict)
    """By the name of the hold in the task's ledger."""
    refundable: Amount = ZERO
    """The spend of calls that were charged their whole hold, which a late outcome may correct."""

    def to_stored(self) -> list[Any]:
        holds = {name: amount.to_stored() for name, amount in self.holds.items()}
        return [self.periods, self.spent.to_stored(), holds, self.refundable.to_stored()]

    @staticmethod
    def from_stored(data: list[Any]) -> Allocation:
        periods, spent, holds, refundable = data
        return Allocation(
            tuple((account, period) for account, period in periods),
            Amount.from_stored(spent),
            {name: Amount.from_stored(amount) for name, amount in holds.items()},
            Amount.from_stored(refundable),
        )


def select_for_correction(allocations: list[Allocation], difference: Amount) -> Allocation:
    """A refund goes to the oldest period that can have been charged, so it frees no later one."""
    refund = ZERO.get_excess_over(difference)
    if exceeds(refund, ZERO):
        for allocation in allocations:
            if not exceeds(refund, allocation.refundable):
                return allocation
    return allocations[-1]
