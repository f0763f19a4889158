"""Each account's balance by period.

A balance is read with no lock, and changed by an increment at commit. The database then checks
what the transaction assumed, so workers that share a parent contend only while they commit.
"""

from collections.abc import Sequence
from decimal import Decimal
from functools import cache, lru_cache
from itertools import batched, compress

from delta_agents.governance.accounts import NO_BALANCE, Balance, select_account_axes
from delta_agents.governance.allocations import AccountPeriod
from delta_agents.governance.amount import ZERO, Amount
from delta_agents.governance.ledger import Ledger
from delta_agents.store.driver import Increment, Query, Tx
from delta_agents.text import dump_json, load_json

_AMOUNT_COLUMNS = ("spent", "held", "credit", "unconfirmed")
_COLUMNS = ", ".join((*_AMOUNT_COLUMNS, "notified_percent"))
_SELECT = f"SELECT {_COLUMNS} FROM account_periods WHERE name = ? AND period = ?"
_SELECT_NAMED = _SELECT.replace("SELECT", "SELECT name, period,")
_CHECK = "SELECT check_balance(?, ?, ?, ?, ?, ?, ?, ?)"
_MAX_SELECTS = 100
_NO_AMOUNT = "{}"


def read_balance(tx: Tx, period: AccountPeriod) -> Balance:
    """The balance, including this transaction's own increments."""
    rows = tx.fetch_shared(_SELECT, period)
    return _add_pending(tx, period, _decode_balance(*rows[0]) if rows else NO_BALANCE)


def read_balances(tx: Tx, periods: Sequence[AccountPeriod]) -> dict[AccountPeriod, Balance]:
    """Like `read_balance`, for many periods in few queries."""
    balances = dict.fromkeys(periods, NO_BALANCE)
    for batch in batched(periods, _MAX_SELECTS, strict=False):
        sql = " UNION ALL ".join([_SELECT_NAMED] * len(batch))
        for name, period, *columns in tx.fetch_all(sql, [part for each in batch for part in each]):
            balances[name, period] = _decode_balance(*columns)
    return {period: _add_pending(tx, period, balance) for period, balance in balances.items()}


def post_change(
    tx: Tx, period: AccountPeriod, change: Balance, assumption: Sequence[object] | None = None
) -> None:
    """Add `change` to a balance. `assumption` comes from `build_assumption`."""
    check = (_CHECK, (*period, *assumption)) if assumption else None
    tx.apply_increment(Increment(period, change, _build_increment, check))


def build_assumption(
    ledger: Ledger, has_new_hold: bool, next_threshold: int | None, notified_percent: int | None
) -> list[object]:
    """The arguments of `check_balance` for a balance that this transaction expects to be `ledger`.

    Args:
        ledger: The expected balance after the change.
        has_new_hold: Spend plus holds must be within the limit.
        next_threshold: Spend must be below this percentage of the limit.
        notified_percent: No other transaction may have recorded a threshold's event.
    """
    budget, committed = ledger.budget, ledger.get_committed()
    max_money = budget.money.value if budget.money else None
    axes = (
        (budget.tokens, committed.tokens),
        (max_money, committed.money.get(ledger.currency or "", 0)),
    )
    bounds: list[object] = []
    for limit, expected in axes:
        if limit is None:
            bounds += [None, None]
            continue
        # The bound allows this transaction's own overrun, or every attempt would be refused.
        bounds.append(f"{Decimal(max(limit, expected)):f}" if has_new_hold else None)
        bounds.append(f"{Decimal(limit) * next_threshold / 100:f}" if next_threshold else None)
    return [ledger.currency, *bounds, notified_percent]


def _add_pending(tx: Tx, period: AccountPeriod, balance: Balance) -> Balance:
    pending = tx.get_pending_increment(period)
    return balance.plus(pending.value) if pending else balance


def _build_increment(period: AccountPeriod, change: Balance) -> Query:
    amounts = (change.spent, change.held, change.credit, change.unconfirmed)
    encoded = [_NO_AMOUNT if amount is ZERO else encode_amount(amount) for amount in amounts]
    sql = _build_upsert(*[text != _NO_AMOUNT for text in encoded])
    return sql, (*period, *encoded, change.notified_percent)


@cache
def _build_upsert(*is_changed: bool) -> str:
    """Only the changed amounts are summed, since `add_amounts` parses and formats JSON."""
    sums = "".join(
        f" {column} = add_amounts(account_periods.{column}, excluded.{column}),"
        for column in compress(_AMOUNT_COLUMNS, is_changed)
    )
    return (
        f"INSERT INTO account_periods (name, period, {_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?)"
        f" ON CONFLICT (name, period) DO UPDATE SET{sums}"
        " notified_percent = account_periods.notified_percent + excluded.notified_percent"
    )


def encode_amount(amount: Amount) -> str:
    return dump_json(select_account_axes(amount).to_stored())


@lru_cache(maxsize=1024)
def decode_amount(text: str) -> Amount:
    return select_account_axes(Amount.from_stored(load_json(text)))


def add_amounts(first: str, second: str) -> str:
    """The sum of two amounts of tokens and money, in their stored JSON form."""
    return encode_amount(decode_amount(first).plus(decode_amount(second)))


def _decode_balance(spent: str, held: str, credit: str, unconfirmed: str, percent: int) -> Balance:
    decode = decode_amount
    return Balance(decode(spent), decode(held), decode(credit), percent, decode(unconfirmed))
