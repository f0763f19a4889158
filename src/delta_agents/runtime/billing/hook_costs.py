"""Charging a task for the model requests that its hooks and guardrails make."""

from collections.abc import Iterable, Sequence
from typing import Any

from delta_agents.governance.allocations import AccountPeriod
from delta_agents.governance.amount import ZERO, Amount
from delta_agents.runtime.billing import unconfirmed
from delta_agents.runtime.journal import entries
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.billing import spend
from delta_agents.store.billing.submission_holds import SubmissionHold
from delta_agents.store.tasks.task import Task


def settle_hook_request(
    unit_of_work: UnitOfWork, task: Task, hold_name: str, cost: Amount | None
) -> None:
    """Replace the hold with `cost`, or charge all of it if `cost` is None."""
    hold = task.ledger.holds.pop(hold_name)
    entry = entries.HookModelSettled(
        hold_name=hold_name,
        model=hold.name,
        cost=hold.amount if cost is None else cost,
        is_unconfirmed=cost is None,
    )
    if task.is_funded_per_call:
        unit_of_work.accounts.settle_hold(task, hold_name, entry.cost)
    _charge_request(unit_of_work, task, entry)


def encode_submission_request(hold: SubmissionHold, cost: Amount | None) -> dict[str, Any]:
    """Encode an item of `guardrail_requests` for a hold that was settled with `cost`."""
    entry = entries.HookModelSettled(
        model=hold.group.model,
        cost=hold.amount if cost is None else cost,
        is_unconfirmed=cost is None,
    )
    return {"entry": entry.to_stored(), "hold": hold.to_stored()}


def charge_submission_requests(
    unit_of_work: UnitOfWork, task: Task, requests: Iterable[dict[str, Any]]
) -> None:
    """Attribute the spend of `on_goal` guardrails to `task`. Its accounts are already charged."""
    for request in requests:
        entry = entries.HookModelSettled.from_stored(request["entry"])
        hold = SubmissionHold.from_stored("", request["hold"])
        unconfirmed_cost = entry.cost if entry.is_unconfirmed else ZERO
        spend.withdraw_call(unit_of_work.tx, hold.group, entry.cost, unconfirmed_cost)
        if task.is_funded_per_call:
            unit_of_work.accounts.assign_spend(task, hold.periods, entry.cost, entry.is_unconfirmed)
        _charge_request(unit_of_work, task, entry, hold.periods)


def _charge_request(
    unit_of_work: UnitOfWork,
    task: Task,
    entry: entries.HookModelSettled,
    posted_periods: Sequence[AccountPeriod] | None = None,
) -> None:
    task.ledger.spent = task.ledger.spent.plus(entry.cost)
    unconfirmed_cost = entry.cost if entry.is_unconfirmed else ZERO
    if entry.is_unconfirmed:
        unconfirmed.add_charge(unit_of_work, task, entry.model, entry.cost, posted_periods)
    spend.record_spend(
        unit_of_work.tx, task, unit_of_work.now, entry.model, 1, entry.cost, unconfirmed_cost
    )
    unit_of_work.append_entry(task, entry)
