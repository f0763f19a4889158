"""Funding a call from the task's account and its ancestors: hold, wait in order, or fail."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import reduce

from delta_agents import limits
from delta_agents.errors import BudgetError
from delta_agents.governance.accounts import (
    FundRequest,
    Verdict,
    decide_request,
    select_account_axes,
)
from delta_agents.governance.allocations import AccountPeriod
from delta_agents.governance.amount import ZERO, Amount, as_money
from delta_agents.governance.ledger import Ledger
from delta_agents.governance.sizing import AvailableBudget, Rates, compute_worst_case
from delta_agents.governance.waits import Wait, WaitReason
from delta_agents.runtime.transaction.account_session import AccountSession
from delta_agents.runtime.transaction.step import TaskEnded, build_failure
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.billing import fund_requests
from delta_agents.store.billing.accounts import AccountRow
from delta_agents.store.tasks.task import Task

_RETRIES_PER_SECOND = 5
_CALL_KINDS = ("model", "action", "repeatable")
"""The kinds of hold whose call is in flight, so that they settle with no further funds."""


def hold_funds(
    unit_of_work: UnitOfWork, task: Task, holds: dict[str, Amount], subject: str
) -> bool:
    """Hold all of `holds` on the task's accounts, or none. Add them to its ledger afterwards.

    `settle_hold` releases each by its name, and the commit releases any not in the ledger.

    Args:
        change: The transaction of the task's step.
        task: The task that makes the call.
        holds: The amounts, by the names that they get in the task's ledger.
        subject: Names the call in a failure's reason.

    Returns:
        False if other holds must settle first. The task takes another step when they have.

    Raises:
        TaskEnded: An account is closed, or what it has spent leaves too little.
    """
    if not task.is_funded_per_call:
        return True
    session, required = unit_of_work.accounts, ZERO
    for amount in holds.values():
        required = required.plus(select_account_axes(amount))
    _check_spent_currency(task)
    chain = _get_open_chain(unit_of_work, task)
    is_contended = any(
        account.has_queue or ledger.find_shortfall(required)
        for account, ledger in zip(chain, session.get_ledgers(chain), strict=True)
    )
    if is_contended and not _request_funds(unit_of_work, task, chain, required, subject):
        return False
    session.dequeue_task(task)
    for name, amount in holds.items():
        session.post_hold(task, name, select_account_axes(amount))
    return True


def _request_funds(
    unit_of_work: UnitOfWork, task: Task, chain: list[AccountRow], required: Amount, subject: str
) -> bool:
    """Whether `required` is granted, when an account in `chain` has a queue or too little free."""
    session, requests, blocked_index = unit_of_work.accounts, [], None
    for index, (account, ledger) in enumerate(zip(chain, session.get_ledgers(chain), strict=True)):
        retained = _compute_retained(unit_of_work, task, session.get_period(account))
        is_retaining = retained is not ZERO
        rank = (
            fund_requests.RETAINING_RANK if is_retaining else unit_of_work.get_task(task.root_id).n
        )
        requests.append(FundRequest(rank, task.id, task.root_id, required, retained))
        queue = fund_requests.read_queue(unit_of_work.tx, account.name) if account.has_queue else []
        verdict = decide_request(ledger, requests[-1], queue)
        if verdict is Verdict.WAIT and blocked_index is None:
            blocked_index = index
        elif verdict in (Verdict.EXHAUSTED, Verdict.DEADLOCK):
            if _has_call_in_flight(task):
                return False
            raise _build_refusal(task, account, ledger, required, subject, verdict)
    if blocked_index is not None:
        session.dequeue_task(task)
        if not _has_call_in_flight(task):
            _enqueue_task(unit_of_work, task, chain, requests, blocked_index)
    return blocked_index is None


def hold_model_funds(
    unit_of_work: UnitOfWork, task: Task, name: str, bound: int, caps: range, rates: Rates | None
) -> int | None:
    """Hold for a model call with the highest output cap in `caps` that unspent funds allow.

    Returns:
        The cap, or None if the task must wait.

    Raises:
        TaskEnded: See `hold_funds`.
    """
    cap = caps[-1]
    if not task.is_funded_per_call:
        return cap
    chain = _get_open_chain(unit_of_work, task)
    for account, ledger in zip(chain, unit_of_work.accounts.get_ledgers(chain), strict=True):
        retained = _compute_retained(unit_of_work, task, unit_of_work.accounts.get_period(account))
        unspent = AvailableBudget(Ledger(ledger.budget, ledger.spent.plus(retained)), rates)
        cap = min(cap, unspent.get_max_output_tokens(bound))
    cap = max(cap, caps[0])
    holds = {name: compute_worst_case(bound, cap, rates)}
    return cap if hold_funds(unit_of_work, task, holds, "a model call") else None


class FundsHeldError(BudgetError):
    """The funds exist, but other tasks hold them."""


def resize_hold(unit_of_work: UnitOfWork, task: Task, name: str, difference: Amount) -> None:
    """Change a hold from user code that is running, and so cannot wait in a queue.

    Raises:
        BudgetError: An account does not have the increase free. See `retry_while_held`.
    """
    if not task.is_funded_per_call:
        return
    increase = select_account_axes(difference.get_excess_over(ZERO))
    if increase is not ZERO:
        amounts = (
            amount for allocation in task.allocations[-1:] for amount in allocation.holds.values()
        )
        own_holds = reduce(Amount.plus, amounts, ZERO)
        check_free_funds(unit_of_work.accounts, task.account or "", increase, own_holds)
        unit_of_work.accounts.post_hold(task, name, increase)
    unit_of_work.accounts.reduce_hold(
        task, name, select_account_axes(ZERO.get_excess_over(difference))
    )


def check_free_funds(
    session: AccountSession, name: str, required: Amount, own_holds: Amount = ZERO
) -> None:
    """Raise `BudgetError` unless account `name` and its ancestors have `required` free."""
    chain = session.get_chain(name)
    ledgers = list(zip(chain, session.get_ledgers(chain), strict=True))
    for account, ledger in ledgers:
        unspent = Ledger(ledger.budget, ledger.spent.plus(own_holds))
        if account.closed_at or unspent.find_shortfall(required):
            raise BudgetError(f"account {account.name!r} is closed or has too little left")
    for account, ledger in ledgers:
        if ledger.find_shortfall(required):
            raise FundsHeldError(f"other tasks hold the funds of account {account.name!r}")


async def retry_while_held[T](attempt: Callable[[], Awaitable[T]]) -> T:
    """Retry on `FundsHeldError`. The retries are bounded, since the holders may be waiting too."""
    for _ in range(limits.HELD_FUNDS_WAIT_SECONDS * _RETRIES_PER_SECOND):
        with suppress(FundsHeldError):
            return await attempt()
        await asyncio.sleep(1 / _RETRIES_PER_SECOND)
    return await attempt()


def _get_open_chain(unit_of_work: UnitOfWork, task: Task) -> list[AccountRow]:
    chain = unit_of_work.accounts.get_chain(task.account or "")
    closed = [account.name for account in chain if account.closed_at is not None]
    if closed or not chain:
        name = closed[0] if closed else task.account
        reason = f"Account {name!r} is closed. Reopen it, and retry the task."
        raise build_failure("account_closed", reason)
    return chain


def _check_spent_currency(task: Task) -> None:
    """No ceiling limits a cost that is reported in another currency, so the task must stop."""
    for currency, value in task.ledger.spent.money.items():
        if value and task.account_currency not in (None, currency):
            reason = (
                f"Wrong currency: a call reported {as_money(value, currency)}, but the account "
                f"is in {task.account_currency}, and currencies never mix or convert."
            )
            raise build_failure("currency_mismatch", reason)


def _has_call_in_flight(task: Task) -> bool:
    return any(hold.kind in _CALL_KINDS for hold in task.ledger.holds.values())


def _compute_retained(unit_of_work: UnitOfWork, task: Task, period: AccountPeriod) -> Amount:
    """Return the holds in `period` that last until `task` continues: its own and its ancestors'."""
    total, awaits_child = ZERO, False
    for member in unit_of_work.get_lineage(task):
        for allocation in member.allocations:
            for name, amount in allocation.holds.items() if period in allocation.periods else ():
                hold = member.ledger.holds.get(name)
                if hold and (awaits_child or hold.kind not in _CALL_KINDS):
                    total = total.plus(amount)
        awaits_child = (member.ref or "").startswith("ctx_")  # A running action delegated it.
    return select_account_axes(total)


def _enqueue_task(
    unit_of_work: UnitOfWork,
    task: Task,
    chain: list[AccountRow],
    requests: list[FundRequest],
    blocked_index: int,
) -> None:
    for index, (account, request) in enumerate(zip(chain, requests, strict=True)):
        if index <= blocked_index:
            request = request._replace(is_blocked=index == blocked_index)
        elif request.retained is ZERO:
            continue  # A task that waits on its own account must not delay its parent's others.
        else:
            request = request._replace(required=ZERO)
        fund_requests.insert_request(unit_of_work.tx, account.name, request)
    task.awaits_funds = True
    message = f"Waits for funds that other calls hold on account {chain[blocked_index].name!r}."
    unit_of_work.start_wait(
        task, Wait(WaitReason.FUNDS, message, fund_requests.format_topic(task.id))
    )


def _build_refusal(
    task: Task,
    account: AccountRow,
    ledger: Ledger,
    required: Amount,
    subject: str,
    verdict: Verdict,
) -> TaskEnded:
    shortfall = ledger.find_shortfall(required)
    assert shortfall
    if shortfall.mixes_currencies:
        reason = (
            f"Wrong currency: {subject} costs {shortfall.required}, but account {account.name!r} "
            f"is in {ledger.currency}, and currencies never mix or convert."
        )
        return build_failure("currency_mismatch", reason)
    # An ancestor's totals include the spend of other customers.
    if account.name == task.account:
        detail = shortfall.format_refusal(subject)
    else:
        detail = f"it has too little left on the {shortfall.axis} axis for {subject}."
    if verdict is Verdict.DEADLOCK:
        detail += " All that is held belongs to tasks that wait for more."
    reason = (
        f"Account {account.name!r} cannot fund the task: {detail} Top it up or raise its limit, "
        "and retry the task."
    )
    return build_failure("budget_exhausted", reason)
