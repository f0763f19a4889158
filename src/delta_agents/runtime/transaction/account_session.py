"""One transaction's view of accounts: each is read once, and its balance written once."""

from collections.abc import Sequence
from dataclasses import dataclass

from delta_agents.governance.accounts import (
    NO_BALANCE,
    Balance,
    exceeds,
    list_reached_thresholds,
    select_account_axes,
)
from delta_agents.governance.allocations import AccountPeriod, Allocation, select_for_correction
from delta_agents.governance.amount import ZERO, Amount
from delta_agents.governance.ledger import Ledger
from delta_agents.governance.status import Status
from delta_agents.governance.waits import WaitReason
from delta_agents.runtime.journal import entries
from delta_agents.store.billing import accounts, balances, fund_requests
from delta_agents.store.billing.accounts import AccountRow
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks.task import Task


@dataclass(slots=True)
class _OpenBalance:
    current: Balance
    change: Balance = NO_BALANCE
    has_new_hold: bool = False
    has_new_spend: bool = False
    _ledger: Ledger | None = None

    def get_ledger(self, account: AccountRow) -> Ledger:
        self._ledger = self._ledger or self.current.build_ledger(account.terms.budget)
        return self._ledger

    def add_change(self, change: Balance) -> None:
        self.current, self._ledger = self.current.plus(change), None
        self.change = change if self.change is NO_BALANCE else self.change.plus(change)


class AccountSession:
    def __init__(self, session: TaskSession) -> None:
        self._session, self._tx, self._now = session, session.tx, session.now
        self._chains: dict[str, list[AccountRow]] = {}
        self._accounts: dict[str, AccountRow | None] = {}
        self._balances: dict[AccountPeriod, _OpenBalance] = {}
        self._changed_queues: set[str] = set()

    def get_chain(self, name: str) -> list[AccountRow]:
        """The account and then each ancestor; empty if it does not exist."""
        if name not in self._chains:
            chain = self._chains[name] = accounts.read_chain(self._tx, name)
            self._accounts |= {account.name: account for account in chain}
        return self._chains[name]

    def get_period(self, account: AccountRow) -> AccountPeriod:
        return account.name, account.terms.format_period(self._now)

    def get_ledgers(self, chain: Sequence[AccountRow]) -> list[Ledger]:
        """Each account's ledger in its current period."""
        return [self._open_balance(self.get_period(each)).get_ledger(each) for each in chain]

    def post_hold(self, task: Task, name: str, amount: Amount) -> None:
        """Add `amount` to the task's hold `name`. The caller has checked that it fits."""
        periods = self.post_chain_hold(task.account or "", amount)
        if not task.allocations or task.allocations[-1].periods != periods:
            task.allocations.append(Allocation(periods))
        holds = task.allocations[-1].holds
        holds[name] = holds.get(name, ZERO).plus(amount)

    def post_chain_hold(self, name: str, amount: Amount) -> tuple[AccountPeriod, ...]:
        """Hold `amount` on account `name` and its ancestors. Returns their current periods."""
        chain = self.get_chain(name)
        accounts.store_members(self._tx, chain)
        periods = tuple(map(self.get_period, chain))
        if amount is not ZERO:
            for balance in self.post_change(periods, Balance(held=amount)):
                balance.has_new_hold = True
        return periods

    def assign_spend(
        self, task: Task, periods: tuple[AccountPeriod, ...], cost: Amount, is_refundable: bool
    ) -> None:
        """Attribute to `task` a `cost` that the balances of `periods` already include."""
        cost = select_account_axes(cost)
        allocation = next(
            (
                other_allocation
                for other_allocation in task.allocations
                if other_allocation.periods == periods
            ),
            None,
        )
        if allocation is None:
            allocation = Allocation(periods)
            task.allocations.insert(0, allocation)  # The last one has the current holds.
        if is_refundable:
            allocation.refundable = allocation.refundable.plus(cost)
        # Posting it again records the threshold events, which need a task's journal.
        self.post_change(periods, Balance(spent=ZERO.minus(cost)))
        self._post_spend(task, allocation, cost, ZERO)

    def reduce_hold(self, task: Task, name: str, amount: Amount) -> None:
        """Release `amount` of the task's hold `name`."""
        for allocation in task.allocations:
            if held := allocation.holds.get(name):
                allocation.holds[name] = select_account_axes(held.get_excess_over(amount))
                amount = amount.get_excess_over(held)
                self.post_change(
                    allocation.periods, Balance(held=allocation.holds[name].minus(held))
                )

    def settle_hold(self, task: Task, name: str, cost: Amount) -> None:
        """Replace the task's hold `name` with `cost`. A hold that grew may span periods."""
        cost = select_account_axes(cost)
        allocations = [
            other_allocation
            for other_allocation in task.allocations
            if name in other_allocation.holds
        ]
        if not allocations and cost is not ZERO:
            self.post_hold(task, name, ZERO)
            allocations = task.allocations[-1:]
        for allocation in allocations:
            held = allocation.holds.pop(name)
            is_last = allocation is allocations[-1]
            spent = cost if is_last else cost.minus(cost.get_excess_over(held))
            cost = cost.minus(spent)
            if not exceeds(held, spent):
                allocation.refundable = allocation.refundable.plus(spent)
            self._post_spend(task, allocation, spent, held)

    def correct_spend(self, task: Task, difference: Amount) -> None:
        """Adjust the cost of a settled call of `task`."""
        difference = select_account_axes(difference)
        allocation = select_for_correction(task.allocations, difference)
        allocation.refundable = allocation.refundable.get_excess_over(ZERO.minus(difference))
        self._post_spend(task, allocation, difference, ZERO)

    def dequeue_task(self, task: Task) -> None:
        if task.awaits_funds:
            task.awaits_funds = False
            self._changed_queues.update(fund_requests.delete_requests(self._tx, task.id))

    def release_unused_funds(self, task: Task) -> None:
        """Release holds for calls that did not start, and the queue position of a stopped task."""
        for allocation in task.allocations:
            for name in sorted(allocation.holds.keys() - task.ledger.holds.keys()):
                self.settle_hold(task, name, ZERO)
        # A notified task keeps its position until its step.
        is_waiting = task.wait is not None and task.wait.reason is WaitReason.FUNDS
        if task.status is Status.PAUSED or not (is_waiting or task.owner or task.runnable):
            self.dequeue_task(task)

    def flush_changes(self) -> list[str]:
        """Write the balances. Returns the ids of the tasks whose wait for funds can end."""
        for period, balance in self._balances.items():
            if balance.change == NO_BALANCE:
                continue
            account = self._find_account(period[0])
            if account is None or not (account.is_stored or balance.has_new_hold):
                continue  # It was erased, and a late outcome must not restore its name.
            assumption = _build_assumption(account, balance)
            balances.post_change(self._tx, period, balance.change, assumption)
            if account.has_queue:
                self._changed_queues.add(account.name)
        task_ids = []
        for name in sorted(self._changed_queues):
            if account := self._find_account(name):
                ledger = None if account.closed_at else self.get_ledgers([account])[0]
                task_ids += fund_requests.list_decidable(self._tx, name, ledger)
        return task_ids

    def _find_account(self, name: str) -> AccountRow | None:
        if name not in self._accounts:
            self.get_chain(name)
        return self._accounts.setdefault(name, None)

    def _open_balance(self, period: AccountPeriod) -> _OpenBalance:
        if period not in self._balances:
            self._balances[period] = _OpenBalance(balances.read_balance(self._tx, period))
        return self._balances[period]

    def post_change(self, periods: Sequence[AccountPeriod], change: Balance) -> list[_OpenBalance]:
        opened = [self._open_balance(period) for period in periods]
        for balance in opened:
            balance.add_change(change)
        return opened

    def _post_spend(self, task: Task, allocation: Allocation, spent: Amount, held: Amount) -> None:
        if spent is ZERO and held is ZERO:
            return
        allocation.spent = allocation.spent.plus(spent)
        opened = self.post_change(allocation.periods, Balance(spent, ZERO.minus(held)))
        for (name, period), balance in zip(allocation.periods, opened, strict=True):
            account = self._find_account(name)
            if account and account.terms.thresholds:
                balance.has_new_spend = True
                self._record_thresholds(task, account, period, balance)

    def _record_thresholds(
        self, task: Task, account: AccountRow, period: str, balance: _OpenBalance
    ) -> None:
        ledger = balance.get_ledger(account)
        for percent in list_reached_thresholds(ledger, account.terms.thresholds):
            if (increase := percent - balance.current.notified_percent) > 0:
                balance.add_change(Balance(notified_percent=increase))
                entry = entries.AccountThreshold(
                    account=account.name, period=period or None, percent=percent
                )
                self._session.append_entry(task, entry)


def _build_assumption(account: AccountRow, balance: _OpenBalance) -> list[object] | None:
    if not (balance.has_new_hold or balance.has_new_spend):
        return None
    current, next_threshold, notified_percent = balance.current, None, None
    if balance.has_new_spend:
        notified_percent = current.notified_percent
        later = (percent for percent in account.terms.thresholds if percent > notified_percent)
        next_threshold = min(later, default=None)
    ledger = balance.get_ledger(account)
    return balances.build_assumption(ledger, balance.has_new_hold, next_threshold, notified_percent)
