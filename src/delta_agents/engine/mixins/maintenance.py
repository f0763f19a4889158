"""Store maintenance: pruning ended work, on request or in the background."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack
from datetime import timedelta
from functools import partial
from itertools import batched

from delta_agents.engine.base import EngineBase
from delta_agents.errors import InvalidArgumentError, StoreError
from delta_agents.runtime.history.turn_loader import get_turn_limit
from delta_agents.runtime.registry.directory import Profile
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.billing import input_usage, statistics
from delta_agents.store.driver import Row, Tx
from delta_agents.store.history import conversations, state_rows
from delta_agents.store.teams import registry
lazy from delta_agents.store.maintenance import key_spend, pruning
lazy from delta_agents.store.maintenance.pruning import Pruned

_BATCH_SIZE = 32
"""Deletions per batch, which bounds how long they delay the commits of active tasks."""
_RETENTION_INTERVAL_SECONDS = 3600
_RETRY_SECONDS = 60
_DAY_MS = 86_400_000
log = logging.getLogger("delta_agents")


class MaintenanceMixin(EngineBase):
    async def prune(self, older_than: timedelta) -> Pruned:
        """Delete ended task trees and read or unsent mail.

        A tree is deleted with its events, approvals, idempotency key and attachments. These are
        kept: active tasks, unread mail, a tree with an unresolved call, a task whose retry is kept,
        spend totals, accounts and memories. A conversation is kept, with every turn that its
        agent's `history` includes, until its last turn is old enough too. A key's learned cost and
        risk of an action are deleted if it has not called that action since. It is safe to run
        while workers run, and to interrupt.

        Args:
            older_than: The minimum age of what is deleted.

        Returns:
            The counts of what was deleted.

        Raises:
            InvalidArgumentError: `older_than` is not a `timedelta` of zero or more.
        """
        if not isinstance(older_than, timedelta) or older_than < timedelta(0):
            raise InvalidArgumentError(
                "older_than must be a datetime.timedelta of zero or more, such as "
                "timedelta(days=30)"
            )
        cutoff = self._runtime.clock.now() - older_than // timedelta(milliseconds=1)
        return await self._prune_before(cutoff)

    def _start_background_work(self, stack: AsyncExitStack) -> None:
        super()._start_background_work(stack)
        if days := self.settings.retention_days:
            job = asyncio.create_task(self._apply_retention_forever(days))
            stack.push_async_callback(asyncio.wait, [job])
            stack.callback(job.cancel)

    async def _apply_retention_forever(self, days: int) -> None:
        runtime = self._runtime
        while True:
            cutoff, delay = max(runtime.clock.now() - days * _DAY_MS, 0), _RETRY_SECONDS
            try:
                await self._prune_before(cutoff)
                await self._fold_key_spend(cutoff)
                delay = _RETENTION_INTERVAL_SECONDS
            except StoreError as error:
                log.warning("pruning for retention_days will start again: %s", error)
            except Exception as error:
                runtime.services.errors.report_error(error, "pruning for retention_days")
            await asyncio.sleep(delay)

    async def _fold_key_spend(self, cutoff: int) -> None:
        runtime, after = self._runtime, ""
        find_keys = partial(key_spend.list_foldable, cutoff=cutoff, limit=_BATCH_SIZE)

        def fold_rows(first_kept_day: str, unit_of_work: UnitOfWork) -> None:
            key_spend.fold_rows(unit_of_work.tx, unit_of_work.key, first_kept_day)

        while rows := await runtime.driver.run_query(partial(find_keys, after=after), slow=True):
            await asyncio.gather(
                *(runtime.run_transaction(key, partial(fold_rows, day)) for key, day in rows if day)
            )
            after = rows[-1][0]

    async def _prune_before(self, cutoff: int) -> Pruned:
        await self._remove_statistics(cutoff)
        profiles = map(
            Profile.from_stored, await self._runtime.driver.run_query(registry.read_profiles)
        )
        turn_limits = {profile.name: get_turn_limit(profile.history) for profile in profiles}
        remove_tree = partial(pruning.remove_tree, turn_limits=turn_limits)
        trees = await self._remove_all(cutoff, pruning.find_old_roots, remove_tree)
        await self._remove_conversations(cutoff)
        await self._remove_states(cutoff)
        return trees + await self._remove_all(cutoff, pruning.find_old_mail, pruning.remove_mail)

    async def _remove_conversations(self, cutoff: int) -> None:
        """Delete the imported turns and compaction state of conversations with no tasks left."""
        runtime = self._runtime

        def remove_row(agent: str, unit_of_work: UnitOfWork) -> None:
            conversations.remove_expired(unit_of_work.tx, unit_of_work.key, agent, cutoff)

        rows = await runtime.driver.run_query(
            partial(conversations.list_expired, cutoff=cutoff), slow=True
        )
        for batch in batched(rows, _BATCH_SIZE, strict=False):
            await asyncio.gather(
                *(runtime.run_transaction(k, partial(remove_row, name)) for k, name in batch)
            )
        await runtime.run_transaction(
            "", lambda unit_of_work: input_usage.remove_old_prefixes(unit_of_work.tx, cutoff)
        )

    async def _remove_states(self, cutoff: int) -> None:
        runtime = self._runtime
        find_keys = partial(state_rows.list_expired, cutoff=cutoff, limit=_BATCH_SIZE)

        def remove_row(unit_of_work: UnitOfWork) -> None:
            state_rows.remove_expired(unit_of_work.tx, unit_of_work.key, cutoff)

        while rows := await runtime.driver.run_query(find_keys, slow=True):
            await asyncio.gather(*(runtime.run_transaction(key, remove_row) for (key,) in rows))

    async def _remove_statistics(self, cutoff: int) -> None:
        """Delete stale cost statistics. The shared instance's are kept: their number is bounded."""
        runtime, after = self._runtime, ""
        find_keys = partial(statistics.find_stale_keys, cutoff=cutoff, limit=_BATCH_SIZE)

        def remove_rows(unit_of_work: UnitOfWork) -> None:
            statistics.remove_stale_rows(unit_of_work.tx, cutoff, unit_of_work.key)

        while rows := await runtime.driver.run_query(partial(find_keys, after=after), slow=True):
            await asyncio.gather(*(runtime.run_transaction(key, remove_rows) for (key,) in rows))
            after = rows[-1][0]

    async def _remove_all(
        self,
        cutoff: int,
        find: Callable[[Tx, int, int, int], list[Row]],
        remove: Callable[[Tx, int, str], Pruned],
    ) -> Pruned:
        runtime, removed, after = self._runtime, Pruned(), 0

        def find_batch(after: int, tx: Tx) -> list[Row]:
            return find(tx, cutoff, after, _BATCH_SIZE)

        def remove_one(row_id: str, unit_of_work: UnitOfWork) -> Pruned:
            return remove(unit_of_work.tx, cutoff, row_id)

        while rows := await runtime.driver.run_query(partial(find_batch, after), slow=True):
            writes = (
                runtime.run_transaction(key, partial(remove_one, row_id)) for _, key, row_id in rows
            )
            removed, after = sum(await asyncio.gather(*writes), removed), rows[-1][0]
        return removed
