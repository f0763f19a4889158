"""Run-time changes to accounts, each recorded with who made it. Run them under the key ''."""

from dataclasses import replace
from typing import Any

from delta_agents.errors import ConfigurationError, ConflictError, InvalidArgumentError
from delta_agents.governance.accounts import AccountTerms, Balance, list_reached_thresholds
from delta_agents.governance.amount import Amount
from delta_agents.governance.cost import Budget
from delta_agents.governance.ledger import decode_budget, encode_budget
from delta_agents.records import AccountChange, to_datetime
from delta_agents.store.billing import accounts, balances
from delta_agents.store.billing.accounts import AccountRow
from delta_agents.store.driver import Tx
from delta_agents.text import dump_json, load_json


def create_account(tx: Tx, now: int, name: str, terms: AccountTerms, by: str | None) -> None:
    """Create an account. Repeating the call with equal `terms` changes nothing.

    Raises:
        ConflictError: The account exists with other terms.
        InvalidArgumentError: Its chain of parents is invalid.
    """
    if (existing := accounts.find_account(tx, name)) and existing.is_stored:
        if existing.terms == terms:
            return
        raise ConflictError(
            f"account {name!r} already exists with other terms; change its limit instead"
        )
    try:
        accounts.define_accounts(tx, {name: terms})
    except ConfigurationError as error:
        raise InvalidArgumentError(str(error)) from None
    accounts.store_members(tx, accounts.read_chain(tx, name), deferred=False)
    _record_change(tx, now, name, "created", by, terms.budget)


def set_limit(tx: Tx, now: int, name: str, budget: Budget | None, by: str | None) -> None:
    """Override the declared limit, or with None return to it."""
    account = _get_stored_account(tx, name)
    if budget and budget.money:
        currency = accounts.find_currency(accounts.read_chain(tx, name))
        _check_currency(account, currency or budget.money.currency, budget.money.currency)
    override = budget and dump_json(encode_budget(budget))
    tx.execute("UPDATE accounts SET budget_override = ? WHERE name = ?", (override, name))
    _record_change(tx, now, name, "limit_changed", by, budget)


def top_up(
    tx: Tx, now: int, name: str, credit: Budget, by: str | None, idempotency_key: str | None
) -> None:
    """Raise the limit of the current period by `credit`."""
    account = _get_stored_account(tx, name)
    limit = account.terms.budget
    if account.is_family:
        raise InvalidArgumentError(f"{name!r} is a family of accounts; top up one of its members")
    if earlier := tx.fetch_one(
        "SELECT details FROM account_changes WHERE account = ? AND idempotency_key = ?",
        (name, idempotency_key),
    ):
        if decode_budget(load_json(earlier[0])["budget"]) != credit:
            raise ConflictError(
                f"idempotency_key {idempotency_key!r} was already used with another amount"
            )
        return
    for axis in ("tokens", "money"):
        if getattr(credit, axis) is not None and getattr(limit, axis) is None:
            raise InvalidArgumentError(
                f"account {name!r} has no limit on {axis} to top up; set one first"
            )
    if credit.money and limit.money:
        _check_currency(account, limit.money.currency, credit.money.currency)
    period = (name, account.terms.format_period(now))
    change = Balance(credit=Amount.from_cost(credit))
    if account.terms.period is None:
        # No new period will reset the thresholds, so a top-up must reset them.
        balance = balances.read_balance(tx, period).plus(change)
        reached = list_reached_thresholds(balance.build_ledger(limit), account.terms.thresholds)
        decrease = min(max(reached, default=0) - balance.notified_percent, 0)
        change = replace(change, notified_percent=decrease)
    balances.post_change(tx, period, change)
    _record_change(tx, now, name, "topped_up", by, credit, idempotency_key)


def set_closed(tx: Tx, now: int, name: str, is_closed: bool, by: str | None) -> None:
    _get_stored_account(tx, name)
    condition = "IS NULL" if is_closed else "IS NOT NULL"
    if tx.fetch_all(
        f"UPDATE accounts SET closed_at = ? WHERE name = ? AND closed_at {condition} RETURNING 1",
        (now if is_closed else None, name),
    ):
        _record_change(tx, now, name, "closed" if is_closed else "reopened", by, None)


def list_changes(tx: Tx, name: str, after: int, limit: int) -> list[tuple[int, AccountChange]]:
    """The changes after position `after`, oldest first, each with its position."""
    changes = []
    for n, kind, changed_at, by, details in tx.fetch_all(
        "SELECT n, kind, changed_at, changed_by, details FROM account_changes"
        " WHERE account = ? AND n > ? ORDER BY n LIMIT ?",
        (name, after, limit),
    ):
        budget = load_json(details)["budget"]
        change = AccountChange(
            name, kind, budget and decode_budget(budget), by, to_datetime(changed_at)
        )
        changes.append((n, change))
    return changes


def list_subtree(tx: Tx, name: str) -> list[str]:
    """The stored names of an account and its descendants, each after its parent."""
    names = [name]
    for other_name in names:
        names += [
            child
            for (child,) in tx.fetch_all(
                "SELECT name FROM accounts WHERE parent = ?"
                " UNION ALL SELECT name FROM accounts WHERE family = ?",
                (other_name, other_name),
            )
        ]
    return names


def _get_stored_account(tx: Tx, name: str) -> AccountRow:
    account = accounts.get_account(tx, name)
    accounts.store_members(tx, [account], deferred=False)
    return account


def _check_currency(account: AccountRow, expected: str, actual: str) -> None:
    if actual != expected:
        raise InvalidArgumentError(
            f"account {account.name!r} is in {expected}, not {actual}, and currencies never convert"
        )


def _record_change(
    tx: Tx,
    now: int,
    name: str,
    kind: str,
    by: str | None,
    budget: Budget | None,
    idempotency_key: str | None = None,
) -> None:
    details: dict[str, Any] = {"budget": budget and encode_budget(budget)}
    tx.execute(
        "INSERT INTO account_changes (account, kind, changed_at, changed_by, idempotency_key,"
        " details) VALUES (?, ?, ?, ?, ?, ?)",
        (name, kind, now, by, idempotency_key, dump_json(details)),
    )
