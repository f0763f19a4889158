"""Resolves conflicting ceiling declarations of an account to the minimum on each axis."""

from collections.abc import Callable, Collection
from functools import reduce
from typing import NamedTuple

from delta_agents.errors import ConfigurationError
from delta_agents.governance.accounts import AccountTerms
from delta_agents.governance.cost import Budget
from delta_agents.store.billing import accounts
from delta_agents.store.driver import Tx

type FindLiveEngines = Callable[[Tx, Collection[str]], set[str]]
_TERMS = "period, budget, parent, options"


class Changes(NamedTuple):
    """The writes that give each account the lowest ceiling among live engines."""

    dead_engines: set[str]
    declarations: dict[str, AccountTerms]
    ceilings: dict[str, AccountTerms]


def find_changes(
    tx: Tx, find_live: FindLiveEngines, engine_id: str, own_ceilings: dict[str, AccountTerms]
) -> Changes:
    """`own_ceilings` are the ceilings that `engine_id` declares, by account.

    Raises:
        ConfigurationError: A live engine declares one of them with incomparable terms.
    """
    rows = tx.fetch_all(f"SELECT engine, name, {_TERMS} FROM account_declarations ORDER BY 1, 2")
    engines = {row[0] for row in rows}
    live = find_live(tx, engines)
    declared = {name: [ceiling] for name, ceiling in own_ceilings.items()}
    unrecorded = dict(own_ceilings)
    for engine, name, *columns in rows:
        ceiling = accounts.decode_terms(*columns)
        if engine == engine_id:
            unrecorded.pop(name, None)
        elif engine in live:
            if name in own_ceilings and not _are_comparable(own_ceilings[name], ceiling):
                raise ConfigurationError(
                    f"account {name!r} has {_describe_units(own_ceilings[name])} here, but "
                    f"{_describe_units(ceiling)} in a live engine, and both cannot hold. Stop "
                    "that engine first, or give the account another name."
                )
            declared.setdefault(name, []).append(ceiling)
    lowest = {name: reduce(_take_lowest, ceilings) for name, ceilings in declared.items()}
    for name, terms in list(lowest.items()):
        sql = f"SELECT {_TERMS} FROM accounts WHERE name = ? AND family IS NULL"
        if (row := tx.fetch_one(sql, (name,))) and accounts.decode_terms(*row) == terms:
            del lowest[name]
    return Changes(engines - live, unrecorded, lowest)


def apply_changes(tx: Tx, engine_id: str, changes: Changes) -> None:
    for engine in sorted(changes.dead_engines):
        withdraw_declarations(tx, engine)
    for name, terms in changes.declarations.items():
        tx.execute(
            f"INSERT INTO account_declarations (engine, name, {_TERMS}) VALUES (?, ?, ?, ?, ?, ?)",
            (engine_id, name, *accounts.encode_terms(terms)),
        )
    accounts.define_accounts(tx, changes.ceilings)


def withdraw_declarations(tx: Tx, engine_id: str) -> None:
    tx.execute("DELETE FROM account_declarations WHERE engine = ?", (engine_id,))


def find_exceeded_declarations(tx: Tx) -> list[tuple[str, str]]:
    """The account and engine of each declaration that is lower than the ceiling in force."""
    rows = tx.fetch_all(
        "SELECT d.name, d.engine, a.period, a.budget, a.parent, a.options,"
        " d.period, d.budget, d.parent, d.options"
        " FROM account_declarations d JOIN accounts a ON a.name = d.name ORDER BY 1, 2"
    )
    exceeded = []
    for name, engine, *columns in rows:
        stored, declared = accounts.decode_terms(*columns[:4]), accounts.decode_terms(*columns[4:])
        if _take_lowest(stored, declared).budget != stored.budget:
            exceeded.append((name, engine))
    return exceeded


def _are_comparable(first: AccountTerms, second: AccountTerms) -> bool:
    return (
        first.period == second.period
        and first.time_zone == second.time_zone
        and first.parent == second.parent
        and len({first.currency, second.currency} - {None}) < 2
    )


def _describe_units(terms: AccountTerms) -> str:
    text = f"period={terms.period!r}, time_zone={terms.time_zone!r}, parent={terms.parent!r}"
    return text + (f" and money in {terms.currency}" if terms.currency else "")


def _take_lowest(first: AccountTerms, second: AccountTerms) -> AccountTerms:
    if not _are_comparable(first, second):
        return first
    budgets = (first.budget, second.budget)
    tokens = [budget.tokens for budget in budgets if budget.tokens is not None]
    amounts = [budget.money for budget in budgets if budget.money is not None]
    money = min(amounts, key=lambda amount: amount.value, default=None)
    return first._replace(
        budget=Budget(tokens=min(tokens, default=None), money=money),
        thresholds=tuple(sorted({*first.thresholds, *second.thresholds})),
    )
