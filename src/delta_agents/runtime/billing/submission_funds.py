"""Holding and charging the model requests of `on_goal` guardrails, which precede their task.

Each function runs under the key of its hold.
"""

from functools import partial

from delta_agents import limits
from delta_agents.governance.accounts import Balance, select_account_axes
from delta_agents.governance.amount import ZERO, Amount
from delta_agents.runtime.billing.funds import check_free_funds
from delta_agents.runtime.transaction.transactions import Transactions
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.billing import account_keys, spend, submission_holds
from delta_agents.store.billing.submission_holds import SubmissionHold

_CORRECTION_WINDOW_MS = 86_400_000


def open_hold(
    unit_of_work: UnitOfWork, hold_id: str, agent: str, model: str, account: str, amount: Amount
) -> SubmissionHold:
    """Hold `amount` on `account` and its ancestors. `account` is '' if the goal has none.

    Raises:
        BudgetError: An account does not have `amount` free. See `retry_while_held`.
    """
    tx, key, amount = unit_of_work.tx, unit_of_work.key, select_account_axes(amount)
    if account:
        check_free_funds(unit_of_work.accounts, account, amount)
        account_keys.record_use(tx, account, key)
    hold = SubmissionHold(
        hold_id,
        spend.SpendGroup(key, spend.format_day(unit_of_work.now), agent, model, account),
        unit_of_work.accounts.post_chain_hold(account, amount) if account else (),
        amount,
        expires_at=unit_of_work.now + 1000 * limits.SUBMISSION_HOLD_SECONDS,
    )
    submission_holds.insert_hold(tx, hold)
    return hold


def settle_hold(hold_id: str, cost: Amount | None, unit_of_work: UnitOfWork) -> None:
    """Replace the hold, or its charge if it expired, with `cost`. None charges the whole hold."""
    if (hold := submission_holds.find_hold(unit_of_work.tx, hold_id)) is None:
        return
    if not hold.is_charged:
        _post_charge(unit_of_work, hold, cost)
    elif cost is not None:
        difference = select_account_axes(cost).minus(hold.amount)
        change = Balance(spent=difference, unconfirmed=ZERO.minus(hold.amount))
        _post_change(unit_of_work, hold, 0, change)
    submission_holds.delete_hold(unit_of_work.tx, hold_id)


def charge_open_holds(unit_of_work: UnitOfWork) -> None:
    """Charge every open hold of the key in full, so that its rows can be erased."""
    for hold in submission_holds.list_open(unit_of_work.tx, unit_of_work.key):
        _charge_in_full(unit_of_work, hold)


async def expire_holds(transactions: Transactions) -> None:
    """Charge the holds whose submitter may have died. A live one still corrects the charge."""
    for hold in await transactions.run_query(
        lambda session: submission_holds.list_expired(session.tx, session.now)
    ):
        await transactions.run_transaction(hold.group.key, partial(_expire_hold, hold))


def _expire_hold(hold: SubmissionHold, unit_of_work: UnitOfWork) -> None:
    if submission_holds.find_hold(unit_of_work.tx, hold.id) != hold:
        return
    if hold.is_charged:
        submission_holds.delete_hold(unit_of_work.tx, hold.id)
    else:
        _charge_in_full(unit_of_work, hold)


def _charge_in_full(unit_of_work: UnitOfWork, hold: SubmissionHold) -> None:
    _post_charge(unit_of_work, hold, None)
    expires_at = unit_of_work.now + _CORRECTION_WINDOW_MS
    submission_holds.mark_charged(unit_of_work.tx, hold.id, expires_at)


def _post_charge(unit_of_work: UnitOfWork, hold: SubmissionHold, cost: Amount | None) -> None:
    charged = hold.amount if cost is None else select_account_axes(cost)
    unconfirmed = charged if cost is None else ZERO
    change = Balance(charged, ZERO.minus(hold.amount), unconfirmed=unconfirmed)
    _post_change(unit_of_work, hold, 1, change)


def _post_change(
    unit_of_work: UnitOfWork, hold: SubmissionHold, call_count: int, change: Balance
) -> None:
    unit_of_work.accounts.post_change(hold.periods, change)
    spend.book_group(unit_of_work.tx, hold.group, call_count, change.spent, change.unconfirmed)
