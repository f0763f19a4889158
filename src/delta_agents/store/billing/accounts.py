"""Account definitions: declared ones, families and their members, and the chain of parents."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from delta_agents import limits
from delta_agents.errors import (
    ConfigurationError,
    ConflictError,
    InvalidArgumentError,
    NotFoundError,
    format_unknown_name,
)
from delta_agents.governance.accounts import FAMILY_SUFFIX, AccountTerms
from delta_agents.governance.ledger import decode_budget, encode_budget
from delta_agents.store.driver import Row, Tx
from delta_agents.text import dump_json, load_json

_SUGGESTION_COUNT = 1000
_SELECT = (
    "SELECT name, period, budget, parent, options, budget_override, family, is_family, closed_at,"
    " (SELECT 1 FROM fund_requests r WHERE r.account = a.name LIMIT 1) FROM accounts a"
)
# No join: PostgreSQL would cache the plan that it made for a few accounts, and scan them all.
_SELECT_WITH_FAMILY = (
    f"{_SELECT} WHERE name = ?"
    f" UNION ALL {_SELECT} WHERE name = (SELECT family FROM accounts WHERE name = ?)"
)


class AccountRow(NamedTuple):
    name: str
    terms: AccountTerms
    """With the limit that was set at run time, if there is one."""
    family: str | None = None
    is_family: bool = False
    closed_at: int | None = None
    has_queue: bool = False
    is_stored: bool = True
    """False for a member of a family before its first use."""


def encode_terms(terms: AccountTerms) -> tuple[str, str, str | None, str]:
    """The `period`, `budget`, `parent` and `options` columns."""
    options = dump_json([terms.time_zone, terms.thresholds])
    return terms.period or "", dump_json(encode_budget(terms.budget)), terms.parent, options


@lru_cache(maxsize=256)
def decode_terms(period: Any, budget: str, parent: str | None, options: str) -> AccountTerms:
    time_zone, thresholds = load_json(options)
    return AccountTerms(
        period or None, decode_budget(load_json(budget)), parent, time_zone, tuple(thresholds)
    )


def define_account(tx: Tx, name: str, terms: AccountTerms) -> None:
    """Insert the account, or replace its terms. It keeps its balances and run-time changes."""
    tx.execute(
        "INSERT INTO accounts (name, period, budget, parent, options, is_family)"
        " VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (name) DO UPDATE SET period = excluded.period,"
        " budget = excluded.budget, parent = excluded.parent, options = excluded.options,"
        " is_family = excluded.is_family, family = NULL",
        (name, *encode_terms(terms), int(name.endswith(FAMILY_SUFFIX))),
    )


def store_members(tx: Tx, chain: list[AccountRow], *, deferred: bool = True) -> None:
    """Insert the members in `chain` that are used for the first time."""
    for account in chain:
        if not account.is_stored:
            (tx.execute_shared if deferred else tx.execute)(
                "INSERT INTO accounts (name, period, budget, family) VALUES (?, '', '', ?)"
                " ON CONFLICT (name) DO NOTHING",
                (account.name, account.family),
            )


def find_account(tx: Tx, name: str) -> AccountRow | None:
    rows = tx.fetch_shared(_SELECT_WITH_FAMILY, (name, name))
    if not rows:
        return _find_new_member(tx, name)
    return _decode_account(*rows) if rows[0][0] == name else _decode_account(*reversed(rows))


def get_account(tx: Tx, name: str) -> AccountRow:
    if account := find_account(tx, name):
        return account
    # Members are omitted: their names identify customers, and their number is unbounded.
    sql = "SELECT name FROM accounts WHERE family IS NULL ORDER BY name LIMIT ?"
    names = [item for (item,) in tx.fetch_all(sql, (_SUGGESTION_COUNT,))]
    raise NotFoundError(format_unknown_name("account", name, names))


def read_chain(tx: Tx, name: str) -> list[AccountRow]:
    """The account and then each ancestor. It is empty if there is no such account."""
    chain: list[AccountRow] = []
    next_name: str | None = name
    while next_name is not None and len(chain) <= limits.ACCOUNT_DEPTH:
        account = find_account(tx, next_name)
        if account is None:
            break
        chain.append(account)
        next_name = account.terms.parent
    return chain


def get_open_chain(tx: Tx, name: str) -> list[AccountRow]:
    """`read_chain` for an account that is to fund a new goal.

    Raises:
        NotFoundError: There is no such account.
        InvalidArgumentError: `name` is a family.
        ConflictError: The account or an ancestor is closed.
    """
    chain = read_chain(tx, name) or [get_account(tx, name)]
    if chain[0].is_family:
        raise InvalidArgumentError(
            f"{name!r} is a family of accounts; name a member, such as {name[:-1] + '42'!r}"
        )
    for account in chain:
        if account.closed_at is not None:
            raise ConflictError(f"account {account.name!r} is closed; reopen it, or use another")
    return chain


def find_currency(chain: list[AccountRow]) -> str | None:
    return next(filter(None, (account.terms.currency for account in chain)), None)


def list_accounts(
    tx: Tx, after: str, limit: int, parent: str | None, include_members: bool
) -> list[AccountRow]:
    """Accounts in order of name, without families. `parent` selects its children."""
    families = _read_families(tx)
    filters: list[tuple[str, tuple[str, ...]]] = [("", ())]
    if parent is not None:
        filters = [("parent = ? AND", (parent,))]
        filters += [("family = ? AND", (row[0],)) for row in families.values() if row[3] == parent]
    rows: list[Row] = []
    for where, values in filters:
        where += "" if include_members else " family IS NULL AND"
        sql = f"{_SELECT} WHERE {where} name > ? AND is_family + 0 = 0 ORDER BY name LIMIT ?"
        rows += tx.fetch_all(sql, (*values, after, limit))
    rows.sort(key=lambda row: row[0])
    return [_decode_account(row, families.get(row[6])) for row in rows[:limit]]


def find_tree_error(tx: Tx, name: str) -> str | None:
    """Return the reason that a stored account's chain of parents is invalid, if any."""
    chain = read_chain(tx, name)
    names = [account.name for account in chain]
    if len(set(names)) < len(names):
        return f"the parents of account {name!r} form a cycle; remove one parent="
    if len(chain) > limits.ACCOUNT_DEPTH:
        return f"account {name!r} is more than {limits.ACCOUNT_DEPTH} levels deep; flatten the tree"
    if (missing := chain[-1].terms.parent) is not None:
        return f"the parent of account {names[-1]!r}, {missing!r}, does not exist; declare it too"
    if family := next((account for account in chain[1:] if account.is_family), None):
        return f"the family {family.name!r} cannot be a parent; name one of its members"
    if len(currencies := {account.terms.currency or "" for account in chain} - {""}) > 1:
        return (
            f"account {name!r} and its ancestors are in {' and '.join(sorted(currencies))}, and "
            "currencies never convert; use one"
        )
    return None


def define_accounts(tx: Tx, terms_by_name: Mapping[str, AccountTerms]) -> None:
    """Raises `ConfigurationError` if the accounts do not form a valid tree with the stored ones."""
    for name, terms in terms_by_name.items():
        define_account(tx, name, terms)
    for name in terms_by_name:
        if error := find_tree_error(tx, name):
            raise ConfigurationError(error)


def _read_families(tx: Tx) -> dict[str, Row]:
    return {row[0]: row for row in tx.fetch_shared(f"{_SELECT} WHERE is_family = 1", ())}


def _find_new_member(tx: Tx, name: str) -> AccountRow | None:
    """A member of the family with the longest matching prefix."""
    families = _read_families(tx)
    matches = [
        other_family
        for other_family in families
        if name.startswith(other_family.removesuffix(FAMILY_SUFFIX))
    ]
    if not matches:
        return None
    family = _decode_account(families[max(matches, key=len)])
    return family._replace(name=name, family=family.name, is_family=False, is_stored=False)


def _decode_account(row: Row, family_row: Row | None = None) -> AccountRow:
    name, period, budget, parent, options, override, family, is_family, closed_at, has_queue = row
    if family_row is not None:
        # A member has no terms of its own, so a change to its family applies with no write.
        _, period, budget, parent, options, family_override, _, _, family_closed_at, _ = family_row
        override, closed_at = override or family_override, closed_at or family_closed_at
    terms = decode_terms(period, override or budget, parent, options)
    return AccountRow(name, terms, family, bool(is_family), closed_at, bool(has_queue))
