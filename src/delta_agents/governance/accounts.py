"""An account's terms and periods, and the rule that decides a request for its funds."""

from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum, auto
from functools import lru_cache
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

from delta_agents.governance.amount import ZERO, Amount, as_money
from delta_agents.governance.cost import MAX_AMOUNT, Budget
from delta_agents.governance.ledger import Hold, Ledger
from delta_agents.values import define_value

type Period = Literal["day", "week", "month"]
PERIOD_FORMATS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}
FAMILY_SUFFIX = "*"
QUEUE_WINDOW = 64
"""How many requests at the head of a queue may be granted at once. It bounds a step's reads."""


class AccountTerms(NamedTuple):
    period: Period | None
    budget: Budget
    parent: str | None = None
    time_zone: str = "UTC"
    thresholds: tuple[int, ...] = ()

    @property
    def currency(self) -> str | None:
        return self.budget.money.currency if self.budget.money else None

    def format_period(self, now: int) -> str:
        """The label of the period that contains `now`, such as `2027-W01`; '' with no period."""
        if self.period is None:
            return ""
        return _format_period(self.period, self.time_zone, now // 1000)


@lru_cache(maxsize=64)
def _format_period(period: Period, time_zone: str, epoch_seconds: int) -> str:
    zone = UTC if time_zone == "UTC" else ZoneInfo(time_zone)
    return datetime.fromtimestamp(epoch_seconds, zone).strftime(PERIOD_FORMATS[period])


def select_account_axes(amount: Amount) -> Amount:
    """The tokens and money of `amount`, which are all that an account counts."""
    if amount is ZERO:
        return ZERO
    if not amount.money:
        return Amount(amount.tokens) if amount.tokens else ZERO
    money = {currency: value for currency, value in amount.money.items() if value}
    return Amount(amount.tokens, money=money) if amount.tokens or money else ZERO


def exceeds(amount: Amount, other: Amount) -> bool:
    return select_account_axes(amount.get_excess_over(other)) is not ZERO


@define_value
class Balance:
    """An account's totals in one period, or a change to them."""

    spent: Amount = ZERO
    held: Amount = ZERO
    credit: Amount = ZERO
    """The sum of the top-ups."""
    notified_percent: int = 0
    """The highest threshold that has had its event."""
    unconfirmed: Amount = ZERO
    """The part of `spent` that no reported usage confirms."""

    def plus(self, other: Balance) -> Balance:
        return Balance(
            self.spent.plus(other.spent),
            self.held.plus(other.held),
            self.credit.plus(other.credit),
            self.notified_percent + other.notified_percent,
            self.unconfirmed.plus(other.unconfirmed),
        )

    def build_ledger(self, budget: Budget) -> Ledger:
        """A ledger whose limit is `budget` plus the top-ups."""
        tokens, money = budget.tokens, budget.money
        if self.credit is not ZERO:
            if tokens is not None:
                tokens = min(tokens + self.credit.tokens, MAX_AMOUNT)
            if money:
                credit = self.credit.money.get(money.currency, 0)
                money = as_money(money.value + credit, money.currency)
            budget = Budget(tokens=tokens, money=money)
        spent, held = self.spent, self.held
        if money:
            # One task's report in another currency must not exhaust the account for all.
            spent, held = (_select_currency(amount, money.currency) for amount in (spent, held))
        return Ledger(budget, spent, {"calls": Hold("action", "", held)})


NO_BALANCE = Balance()


def _select_currency(amount: Amount, currency: str) -> Amount:
    return Amount(amount.tokens, money={currency: amount.money.get(currency, Decimal(0))})


def list_reached_thresholds(ledger: Ledger, thresholds: Sequence[int]) -> list[int]:
    """The percentages in `thresholds` that spend has reached on either axis."""
    budget, spent = ledger.budget, ledger.spent
    axes = [] if budget.tokens is None else [(Decimal(spent.tokens), Decimal(budget.tokens))]
    if budget.money:
        axes.append((spent.money[budget.money.currency], budget.money.value))
    return [
        percent
        for percent in thresholds
        if any(100 * used >= percent * limit for used, limit in axes)
    ]


class FundRequest(NamedTuple):
    """A task's position in the queue of one account."""

    rank: int
    task_id: str
    root_id: str
    required: Amount
    retained: Amount = ZERO
    """What the task's tree holds on the account, and cannot release while the task waits."""
    is_blocked: bool = False
    """Whether the task still waits, and on this account rather than another in its chain."""


class Verdict(Enum):
    GRANT = auto()
    WAIT = auto()
    EXHAUSTED = auto()
    DEADLOCK = auto()


def decide_request(ledger: Ledger, request: FundRequest, queue: Sequence[FundRequest]) -> Verdict:
    """Grant `request` if it fits beside the holds and every request ahead of it in `queue`.

    `queue` has every request that retains funds, and at least `QUEUE_WINDOW` of the others.
    A request that retains funds ignores the order, since those ahead may wait for its holds.
    """
    if Ledger(ledger.budget, ledger.spent).find_shortfall(request.required):
        return Verdict.EXHAUSTED
    if request.required is ZERO:
        return Verdict.GRANT
    others = [queued for queued in queue if queued.task_id != request.task_id]
    if request.retained is not ZERO:
        if not ledger.find_shortfall(request.required):
            return Verdict.GRANT
        return Verdict.DEADLOCK if _is_deadlocked(ledger, request, others) else Verdict.WAIT
    ahead = [other for other in others if other[:2] < request[:2] and other.required is not ZERO]
    total = request.required
    for earlier in ahead:
        total = total.plus(earlier.required)
    fits = len(ahead) < QUEUE_WINDOW and not ledger.find_shortfall(total)
    return Verdict.GRANT if fits else Verdict.WAIT


def _is_deadlocked(ledger: Ledger, request: FundRequest, others: list[FundRequest]) -> bool:
    """Whether every hold on the account is retained by a task that cannot continue."""
    retained_by_root = {
        other.root_id: other.retained
        for other in (*others, request)
        if other.retained is not ZERO
        and (other.required is ZERO or ledger.find_shortfall(other.required))
    }
    total = ZERO
    for retained in retained_by_root.values():
        total = total.plus(retained)
    return not exceeds(ledger.get_held(), total)
