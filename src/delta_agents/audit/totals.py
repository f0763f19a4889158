"""Accounts and spend reports against the tasks behind them."""

from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from delta_agents.audit.problem import Problem
from delta_agents.audit.reading import DECODE_ERRORS, AxisTotals, iter_rows
from delta_agents.governance.amount import Amount
from delta_agents.store.billing import submission_holds
from delta_agents.store.driver import Tx
from delta_agents.store.tasks.task import Task
from delta_agents.text import load_json

_UNREPORTED = ("latency_ms", "memory")
_GROUP = ("day", "agent", "model", "account", "currency")


class Totals:
    """Takes tasks in order of key. It keeps one key's sum, and one for each account's period."""

    def __init__(self, tx: Tx, pruned: bool) -> None:
        self._tx = tx
        self._pruned = pruned
        self._key: str | None = None
        self._spent = AxisTotals()
        self._unbooked = AxisTotals()
        self._account_spent: defaultdict[tuple[str, str], AxisTotals] = defaultdict(AxisTotals)
        self._account_held: defaultdict[tuple[str, str], AxisTotals] = defaultdict(AxisTotals)

    def advance_to_key(self, key: str | None) -> Iterator[Problem]:
        if key == self._key:
            return
        if self._key is not None:
            yield from _catch_decode_errors(repr(self._key), self._check_key(self._key))
        self._key, self._spent, self._unbooked = key, AxisTotals(), AxisTotals()

    def add_task(self, task: Task, own_spend: AxisTotals) -> None:
        self._spent += own_spend
        self._unbooked += AxisTotals(*(cost for _, cost, _ in task.unbooked.values()))
        for allocation in task.allocations:
            for period in allocation.periods:
                self._account_spent[period] += AxisTotals(allocation.spent)
                self._account_held[period] += AxisTotals(*allocation.holds.values())
        if task.account and task.period:
            if task.status.ended:
                self._account_spent[task.account, task.period] += AxisTotals(task.ledger.spent)
            else:
                self._account_held[task.account, task.period] += AxisTotals(
                    Amount.from_cost(task.ledger.budget)
                )

    def add_submission_holds(self) -> None:
        for hold in submission_holds.list_open(self._tx):
            for period in hold.periods:
                self._account_held[period] += AxisTotals(hold.amount)

    def finish_checks(self) -> Iterator[Problem]:
        yield from self.advance_to_key(None)
        yield from _catch_decode_errors("spend", self._check_reports())
        yield from _catch_decode_errors("accounts", self._check_accounts())

    def _check_key(self, key: str) -> Iterator[Problem]:
        booked = self._read_booked_total("spend_by_key", _GROUP, "key = ?", key) + self._unbooked
        if detail := self._describe_mismatch(booked, self._spent):
            yield Problem("spend", f"key {key!r}", detail)

    def _check_reports(self) -> Iterator[Problem]:
        total = self._read_booked_total("spend", _GROUP)
        by_key = self._read_booked_total("spend_by_key", ("key", *_GROUP))
        if total.differs_from(by_key):
            yield Problem("spend", "all keys", f"The total is {total}, but by key it is {by_key}.")

    def _check_accounts(self) -> Iterator[Problem]:
        select = "SELECT name, period, spent, held FROM account_periods"
        stored = {
            (name, period): (
                AxisTotals.decode(load_json(spent)),
                AxisTotals.decode(load_json(held)),
            )
            for name, period, spent, held in iter_rows(self._tx, select, {"name": 0, "period": 1})
        }
        for account_period in sorted({*stored, *self._account_spent, *self._account_held}):
            spent, held = stored.get(account_period, (AxisTotals(), AxisTotals()))
            subject, funded = (
                " ".join(account_period),
                self._account_held[account_period].exclude_axes(*_UNREPORTED),
            )
            if held.differs_from(funded):
                detail = f"It holds {held}, but its active tasks hold {funded}."
                yield Problem("account", subject, detail)
            if mismatch := self._describe_mismatch(spent, self._account_spent[account_period]):
                yield Problem("account", subject, mismatch)

    def _describe_mismatch(self, booked: AxisTotals, spent: AxisTotals) -> str | None:
        booked, spent = booked.exclude_axes(*_UNREPORTED), spent.exclude_axes(*_UNREPORTED)
        if spent.get_excess_over(booked) or (booked.get_excess_over(spent) and not self._pruned):
            return f"It has booked {booked}, but its tasks have spent {spent}."
        return None

    def _read_booked_total(self, table: str, group: tuple[str, ...], *where: Any) -> AxisTotals:
        select = f"SELECT {', '.join(group)}, tokens, money FROM {table}"
        order, total = {column: index for index, column in enumerate(group)}, AxisTotals()
        for *_, currency, tokens, money in iter_rows(self._tx, select, order, *where):
            total += AxisTotals(
                Amount(tokens, money={currency: Decimal(money)} if currency else {})
            )
        return total


def _catch_decode_errors(subject: str, problems: Iterator[Problem]) -> Iterator[Problem]:
    try:
        yield from problems
    except DECODE_ERRORS as error:
        yield Problem("unreadable", subject, f"Its totals cannot be read ({type(error).__name__}).")
