"""Charges for model requests whose usage the provider never reported."""

from collections.abc import Sequence

from delta_agents.governance.accounts import Balance
from delta_agents.governance.allocations import AccountPeriod
from delta_agents.governance.amount import ZERO, Amount
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.tasks.task import Task


def add_charge(
    unit_of_work: UnitOfWork,
    task: Task,
    model: str,
    amount: Amount,
    posted_periods: Sequence[AccountPeriod] | None = None,
) -> None:
    """Call after settling the hold. `posted_periods` are accounts that already include it."""
    periods = posted_periods
    if periods is None:
        periods = task.allocations[-1].periods if task.allocations else ()
        unit_of_work.accounts.post_change(periods, Balance(unconfirmed=_get_billable(amount)))
    charge = [*_encode_charge(model, amount), [list(period) for period in periods]]
    task.unconfirmed_charges = [*(task.unconfirmed_charges or ()), charge]
    for member in unit_of_work.get_lineage(task):
        total = Amount.from_stored(member.unconfirmed).plus(_get_billable(amount))
        member.unconfirmed = total.to_stored()


def remove_charge(unit_of_work: UnitOfWork, task: Task, model: str, amount: Amount) -> bool:
    """Returns False if the task has no such charge, as after its release."""
    charges = list(task.unconfirmed_charges or ())
    encoded = _encode_charge(model, amount)
    if (
        charge := next(
            (other_charge for other_charge in charges if other_charge[:2] == encoded), None
        )
    ) is None:
        return False
    charges.remove(charge)
    periods = [(account, period) for account, period in charge[2]]
    refund = Balance(unconfirmed=ZERO.minus(_get_billable(amount)))
    unit_of_work.accounts.post_change(periods, refund)
    task.unconfirmed_charges = charges or None
    for member in unit_of_work.get_lineage(task):
        total = Amount.from_stored(member.unconfirmed).minus(_get_billable(amount))
        member.unconfirmed = total.to_stored() or None
    return True


def _encode_charge(model: str, amount: Amount) -> list[object]:
    return [model, _get_billable(amount).to_stored()]


def _get_billable(amount: Amount) -> Amount:
    return Amount(amount.tokens, money=amount.money)
