"""Reading accounts, and changing them at run time."""

from collections.abc import Callable, Sequence

from delta_agents.definitions.account import Account, get_terms, is_account_budget
from delta_agents.engine.base import EngineBase
from delta_agents.errors import InvalidArgumentError
from delta_agents.governance.cost import Budget
from delta_agents.records import AccountChange, AccountState, Page, to_optional_datetime
from delta_agents.runtime.queries import paging
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.validation import validate_name
from delta_agents.store.billing import account_changes, accounts, balances
from delta_agents.store.billing.accounts import AccountRow
from delta_agents.store.driver import Tx
from delta_agents.store.session import TaskSession


class AccountsMixin(EngineBase):
    async def accounts(
        self,
        *,
        parent: str | None = None,
        include_members: bool = True,
        limit: int = 1_000,
        after: str | None = None,
    ) -> Page[AccountState]:
        """List accounts in order of name, each in its current period.

        Args:
            parent: Include only the children of this account.
            include_members: With False, omit the members of families.
            limit: The maximum number of accounts.
            after: The `next` of the previous page.

        Returns:
            A page. It has the members of a family that have been used, and not the family.

        Raises:
            InvalidArgumentError: `limit` or `after` is invalid.
        """
        paging.check_limit(limit)
        start, parent_name = paging.parse_name_cursor(after), validate_name(parent, "parent")

        def read_page(session: TaskSession) -> list[AccountState]:
            rows = accounts.list_accounts(
                session.tx, start, limit + 1, parent_name or None, include_members
            )
            return _read_states(session, rows)

        found = await self._runtime.run_query(read_page)
        return paging.build_page(
            found, limit, lambda state: state, lambda state: paging.format_name_cursor(state.name)
        )

    async def get_account(self, name: str) -> AccountState:
        """Report one account in its current period.

        Args:
            name: An account, a family, or a member of a family, even before its first use.

        Returns:
            Its terms and balance.

        Raises:
            NotFoundError: There is no such account.
        """
        name = _validate_account_name(name)
        return await self._runtime.run_query(lambda session: _read_state(session, name))

    async def create_account(self, account: Account, *, by: str | None = None) -> AccountState:
        """Create an account or a family in the store. A repeat with equal terms changes nothing.

        Args:
            account: Its name and terms.
            by: Who creates it, for `account_changes`.

        Returns:
            The account.

        Raises:
            ConflictError: It exists with other terms.
            InvalidArgumentError: Its parent does not exist, or is in another currency.
        """
        if not isinstance(account, Account):
            raise InvalidArgumentError(
                f"account must be an Account(name, budget), not {type(account).__name__}"
            )
        return await self._change_account(
            account_changes.create_account, account.name, get_terms(account), _validate_by(by)
        )

    async def set_account_limit(
        self, name: str, budget: Budget | None, *, by: str | None = None
    ) -> AccountState:
        """Change an account's limit, for this period and later ones, overriding declarations.

        Args:
            name: An account, or a family for all members that have no limit of their own.
            budget: Tokens, money or both. None restores the declared limit.
            by: Who changes it, for `account_changes`.

        Returns:
            The account.

        Raises:
            NotFoundError: There is no such account.
            InvalidArgumentError: `budget` has another axis or currency.
        """
        limit = None if budget is None else _validate_amount(budget, "budget")
        return await self._change_account(account_changes.set_limit, name, limit, _validate_by(by))

    async def top_up_account(
        self,
        name: str,
        amount: Budget,
        *,
        by: str | None = None,
        idempotency_key: str | None = None,
    ) -> AccountState:
        """Add to an account's limit until its period ends, or permanently if it has no period.

        Args:
            name: The account.
            amount: Tokens, money or both.
            by: Who tops it up, for `account_changes`.
            idempotency_key: Such as a payment's id. A repeat with it adds nothing.

        Returns:
            The account.

        Raises:
            NotFoundError: There is no such account.
            InvalidArgumentError: The account has no limit on that axis or in that currency.
            ConflictError: `idempotency_key` was used with another amount.
        """
        return await self._change_account(
            account_changes.top_up,
            name,
            _validate_amount(amount, "amount"),
            _validate_by(by),
            validate_name(idempotency_key, "idempotency_key") or None,
        )

    async def close_account(self, name: str, *, by: str | None = None) -> AccountState:
        """Refuse new goals on an account and its descendants, and fail their tasks' next calls.

        Args:
            name: An account or a family.
            by: Who closes it, for `account_changes`.

        Returns:
            The account. Calls in flight still settle on it.

        Raises:
            NotFoundError: There is no such account.
        """
        return await self._change_account(account_changes.set_closed, name, True, _validate_by(by))

    async def reopen_account(self, name: str, *, by: str | None = None) -> AccountState:
        """Undo `close_account`.

        Args:
            name: An account or a family.
            by: Who reopens it, for `account_changes`.

        Returns:
            The account.

        Raises:
            NotFoundError: There is no such account.
        """
        return await self._change_account(account_changes.set_closed, name, False, _validate_by(by))

    async def account_changes(
        self, name: str, *, limit: int = 100, after: str | None = None
    ) -> Page[AccountChange]:
        """List the run-time changes to an account, oldest first.

        Args:
            name: An account or a family.
            limit: The maximum number of changes.
            after: The `next` of the previous page.

        Returns:
            A page of changes, each with who made it.

        Raises:
            NotFoundError: There is no such account.
        """
        paging.check_limit(limit)
        name, start = _validate_account_name(name), paging.parse_cursor(after, 0)

        def read_changes(session: TaskSession) -> list[tuple[int, AccountChange]]:
            accounts.get_account(session.tx, name)
            return account_changes.list_changes(session.tx, name, start, limit + 1)

        found = await self._runtime.run_query(read_changes)
        return paging.build_page(found, limit, lambda row: row[1], lambda row: row[0])

    async def _change_account[*Arguments](
        self, change: Callable[[Tx, int, str, *Arguments], None], name: str, *arguments: *Arguments
    ) -> AccountState:
        name = _validate_account_name(name)

        def apply_change(unit_of_work: UnitOfWork) -> AccountState:
            change(unit_of_work.tx, unit_of_work.now, name, *arguments)
            return _read_state(unit_of_work, name)

        state = await self._runtime.run_transaction("", apply_change)
        await self._runtime.notify_fund_waiters()
        return state


def _read_state(session: TaskSession, name: str) -> AccountState:
    return _read_states(session, [accounts.get_account(session.tx, name)])[0]


def _read_states(session: TaskSession, rows: Sequence[AccountRow]) -> list[AccountState]:
    periods = [(row.name, row.terms.format_period(session.now)) for row in rows]
    balance_by_period = balances.read_balances(session.tx, periods)
    states = []
    for row, period in zip(rows, periods, strict=True):
        balance, terms = balance_by_period[period], row.terms
        ledger = balance.build_ledger(terms.budget)
        states.append(
            AccountState(
                name=row.name,
                period=period[1] or None,
                budget=ledger.budget,
                spent=balance.spent.as_cost(0, ledger.currency),
                held=balance.held.as_cost(0, ledger.currency),
                remaining=ledger.get_available(),
                parent=terms.parent,
                family=row.family,
                time_zone=terms.time_zone,
                thresholds=terms.thresholds,
                closed_at=to_optional_datetime(row.closed_at),
                unconfirmed=(
                    balance.unconfirmed.as_cost(0, ledger.currency)
                    if balance.unconfirmed.tokens
                    else None
                ),
            )
        )
    return states


def _validate_account_name(name: object) -> str:
    return validate_name("" if name is None else name, "the account's name")


def _validate_by(by: object) -> str | None:
    return validate_name(by, "by") or None


def _validate_amount(budget: Budget, parameter: str) -> Budget:
    if not is_account_budget(budget):
        raise InvalidArgumentError(
            f"{parameter} must be a Budget of tokens, money or both, with no other axis"
        )
    return budget
