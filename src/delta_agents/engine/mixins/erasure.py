"""Erasing and exporting a customer's data."""

import asyncio
from collections.abc import Callable, Collection
from functools import partial
from itertools import batched
from typing import Any

from delta_agents.engine.base import EngineBase
from delta_agents.engine.runtime import Runtime
from delta_agents.errors import InvalidArgumentError, StoreError
from delta_agents.records import to_datetime
from delta_agents.runtime.billing import submission_funds
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.validation import validate_name
from delta_agents.store import schema
from delta_agents.store.billing import account_changes
from delta_agents.store.driver import Tx
from delta_agents.store.session import TaskSession
lazy from delta_agents.runtime.operations import erasure as steps
lazy from delta_agents.runtime.operations.erasure import AccountFilter, Progress
lazy from delta_agents.store.maintenance import batch_erasure, customer_rows, erasure, key_export
lazy from delta_agents.store.maintenance.erasure import Erased

_CONCURRENT_KEYS = 32
_ACCOUNTS_PER_TRANSACTION = 100
_POLL_SECONDS = 0.02


class ErasureMixin(EngineBase):
    async def erase(
        self, *, key: str | None = None, account: str | None = None, vacuum: bool = True
    ) -> Erased:
        """Abort a customer's work, and permanently delete all that the store has of it.

        Parent accounts keep their totals. If the call is interrupted, call it again.

        Args:
            key: Erase this key.
            account: Erase this account, its descendants, and each key that only they have used.
                A key that others have used too loses only these accounts' work.
            vacuum: Whether to rewrite a SQLite file afterwards, so that no deleted byte stays in
                it. To erase many customers, pass False for all but the last.

        Returns:
            What was removed. The counts are zero for an unknown key or account.

        Raises:
            InvalidArgumentError: Neither `key` nor `account` is given, or one is not a valid name.
            StoreError: The erasure is incomplete.
        """
        key, account = validate_name(key, "key"), validate_name(account, "account")
        if not (key or account):
            raise InvalidArgumentError("erase needs key=, account= or both; got None for each")
        runtime = self._runtime
        eraser = _Eraser(runtime)
        try:
            if key:
                await eraser.erase_key(key)
            if account:
                await eraser.erase_account(account)
        finally:
            runtime.clear_caches()
        if vacuum:
            try:
                await runtime.driver.vacuum_store()
            except StoreError as error:
                raise StoreError(
                    f"the rows are deleted, but their bytes may remain, so erase again: {error}"
                ) from None
        return eraser.build_report()

    async def export_key(self, key: str) -> dict[str, Any]:
        """Read all that `erase(key=key)` would delete, from one snapshot.

        Args:
            key: The customer's key.

        Returns:
            JSON data with `key`, `exported_at`, the store's `format`, and `tables`, which has a
            list of rows for each table that has any. Attachments are in base64.

        Raises:
            InvalidArgumentError: `key` is not a valid name.
        """
        if not validate_name(key, "key"):
            raise InvalidArgumentError("export_key needs a key; got None")

        def read_export(session: TaskSession) -> dict[str, Any]:
            return {
                "key": key,
                "exported_at": to_datetime(session.now).isoformat(),
                "format": schema.FORMAT,
                "tables": key_export.export_rows(session.tx, key),
            }

        return await self._runtime.run_query(read_export, slow=True)


class _Eraser:
    """One call of `erase`. References to a row are deleted last, so a rerun finds the rest."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._task_count = self._message_count = self._account_count = 0
        self._shared_keys: set[str] = set()
        self._unfinished_compensations: list[str] = []

    def build_report(self) -> Erased:
        return Erased(
            self._task_count,
            self._message_count,
            self._account_count,
            tuple(key or None for key in sorted(self._shared_keys)),
            tuple(self._unfinished_compensations),
        )

    async def erase_key(self, key: str) -> None:
        list_batches = partial(batch_erasure.list_exclusive_batches, key=key)
        await self._abort_work(key, None)
        for batch_id in await self._runtime.driver.run_query(list_batches, slow=True):
            await self.erase_account(batch_id)
        self._shared_keys.discard(key)
        await self._erase_key_rows(key)

    async def _erase_key_rows(self, key: str) -> None:
        await self._abort_work(key, None)
        while not (await self._run_step(key, steps.erase_next_rows)).is_done:
            pass

    async def erase_account(self, name: str) -> None:
        runtime = self._runtime

        def close_account(unit_of_work: UnitOfWork) -> str:
            tx = unit_of_work.tx
            if tx.fetch_one("SELECT 1 FROM accounts WHERE name = ?", (name,)):
                account_changes.set_closed(tx, unit_of_work.now, name, True, None)
            return erasure.find_parent_name(tx, name)

        def stop_batches(names: tuple[str, ...], unit_of_work: UnitOfWork) -> None:
            batch_erasure.stop_batches(unit_of_work.tx, names)

        def list_keys(tx: Tx) -> list[str]:
            return sorted(
                {k for other_name in names for k in customer_rows.list_account_keys(tx, other_name)}
            )

        def delete_accounts(names: tuple[str, ...], unit_of_work: UnitOfWork) -> int:
            return erasure.delete_accounts(unit_of_work.tx, names, parent)

        parent = await runtime.run_transaction("", close_account)
        list_subtree = partial(account_changes.list_subtree, name=name)
        names = await runtime.driver.run_query(list_subtree, slow=True)
        for batch in batched(names, _ACCOUNTS_PER_TRANSACTION, strict=False):
            await runtime.run_transaction("", partial(stop_batches, batch))
        keys = await runtime.driver.run_query(list_keys, slow=True)
        name_set = frozenset(names)
        for batch in batched(keys, _CONCURRENT_KEYS, strict=False):
            outcomes = await asyncio.gather(
                *(self._erase_account_work(key, name_set) for key in batch), return_exceptions=True
            )
            for error in filter(None, outcomes):
                raise error
        for batch in batched(reversed(names), _ACCOUNTS_PER_TRANSACTION, strict=False):
            self._account_count += await runtime.run_transaction(
                "", partial(delete_accounts, batch)
            )
        await runtime.refresh_ceilings()

    async def _erase_account_work(self, key: str, accounts: Collection[str]) -> None:
        run_query = partial(self._runtime.driver.run_query, slow=True)
        if await run_query(partial(customer_rows.is_key_exclusive, key=key, accounts=accounts)):
            await self._erase_key_rows(key)
            return
        self._shared_keys.add(key)
        await self._abort_work(key, accounts)
        trees: Any = await run_query(partial(customer_rows.list_trees, key=key, accounts=accounts))
        for batch in list(batched(trees, steps.TASKS_PER_TRANSACTION, strict=False)) or [()]:
            await self._run_step(key, partial(steps.erase_trees, trees=batch, accounts=accounts))

    async def _abort_work(self, key: str, accounts: AccountFilter) -> None:
        """Abort, and give workflows up to `drain_ms` to undo their steps."""
        runtime = self._runtime

        def is_undoing_steps(session: TaskSession) -> bool:
            return steps.is_undoing_steps(session.get_active_tasks(key).values(), accounts)

        await runtime.run_transaction(key, submission_funds.charge_open_holds)
        await self._run_step(key, partial(steps.abort_work, accounts=accounts))
        deadline = runtime.clock.monotonic() + runtime.settings.drain_ms / 1000
        while runtime.clock.monotonic() < deadline and await runtime.run_query(is_undoing_steps):
            await asyncio.sleep(_POLL_SECONDS)

    async def _run_step(self, key: str, step: Callable[[UnitOfWork], Progress]) -> Progress:
        progress = await self._runtime.run_transaction(key, step)
        self._task_count += progress.task_count
        self._message_count += progress.message_count
        self._unfinished_compensations += progress.unfinished_compensations
        return progress
