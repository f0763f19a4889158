"""Submitting, finding and listing batches."""

from collections.abc import AsyncIterable, Iterable
from contextlib import closing
from itertools import batched
from typing import Unpack

from delta_agents.engine.base import EngineBase
from delta_agents.governance.sizing import UNLIMITED
from delta_agents.records import BatchProgress, Page
from delta_agents.runtime.queries import batch_views, paging
from delta_agents.runtime.validation import validate_name
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks import batch_rows
lazy from delta_agents.engine.batches.handle import Batch
lazy from delta_agents.engine.batches.loader import SLICE_SIZE, BatchLoader, check_iterable
lazy from delta_agents.engine.batches.options import BatchItem, BatchOptions


class BatchesMixin(EngineBase):
    async def submit_batch(
        self,
        items: Iterable[str | BatchItem] | AsyncIterable[str | BatchItem],
        **options: Unpack[BatchOptions],
    ) -> Batch:
        """Store many goals for one agent under one ceiling, and return without waiting for them.

        Submitting the same items again returns the same batch, and runs none of them twice.

        Args:
            items: Goals, or dicts with a `goal` and any of `label`, `key`, `deps`, `attachments`,
                `input` and `untrusted`. An item with no `key` runs under a key of its own.

        Keyword Args:
            agent (Agent | str): The agent's name. Optional if there is only one agent.
            budget (Budget): The ceiling on tokens, money or both, for the whole batch.
            item_budget (Budget): For each item, as `budget` is in `send`.
            concurrency (int): Items in progress at once, across all workers (16).
            name (str): Identifies the batch, to which a later submission adds only new items.
                By default, a digest of the items.
            if_overlapping (str): With no `name`, when an earlier batch has any of the items:
                `reject` raises (the default). `extend` adds the new ones to that batch if the items
                are an edited version of it, and otherwise raises too.
            key (str): Runs every item under this key, and so one at a time.
            account (str): The account that funds the batch.
            allow (list[str]): The scope of each item.
            workflow (str): Runs this workflow with each item's `input`.
            by (str): Who submits it. Each submitter has separate batches.
            on_invalid (Callable): Gets each invalid item and its error, and the item is skipped.
                By default an invalid item raises, and nothing is stored.

        Returns:
            The batch's handle.

        Raises:
            InvalidArgumentError: An item or an option is invalid, or there is no item.
            NotFoundError: The agent, workflow or account does not exist.
            ConfigurationError: A reachable model or action is unusable under the budgets.
            LimitError: An item or the number of items exceeds its limit.
            ConflictError: The account is closed, the batch was aborted and there are new items,
                or the items overlap an earlier batch and `name` is omitted.
        """
        check_iterable(items)
        with closing(await self._create_batch_loader(options)) as loader:
            if isinstance(items, AsyncIterable):
                async for item in items:
                    await loader.add_items([item])
            else:
                for items_slice in batched(items, SLICE_SIZE, strict=False):
                    await loader.add_items(items_slice)
            batch_id = await loader.store_batch()
            return Batch(self, batch_id, loader.item_indexes)

    async def get_batch(self, batch_id: str) -> Batch:
        """Find a batch that any process has submitted.

        Args:
            batch_id: Its id, or the start of its id.

        Returns:
            The batch's handle.

        Raises:
            NotFoundError: There is no such batch.
            InvalidArgumentError: Several ids start with `batch_id`.
        """
        return Batch(self, await self.expand_id(str(batch_id), "batch"))

    async def batches(
        self,
        *,
        key: str | None = None,
        account: str | None = None,
        limit: int = 100,
        after: str | None = None,
    ) -> Page[BatchProgress]:
        """List batches, newest first.

        Args:
            key: Include only the batches that were submitted with this `key`.
            account: Include only the batches that were submitted with this `account`.
            limit: The maximum number of batches.
            after: The `next` cursor of the previous page.

        Returns:
            A page with each batch's progress.

        Raises:
            InvalidArgumentError: `limit` or `after` is invalid.
        """
        paging.check_limit(limit)
        filters = validate_name(key, "key") or None, validate_name(account, "account") or None
        before = paging.parse_cursor(after, UNLIMITED)

        def read_page(session: TaskSession) -> Page[BatchProgress]:
            rows = batch_rows.list_batches(session.tx, *filters, before, limit + 1)
            return paging.build_page(
                rows, limit, lambda row: batch_views.read_progress(session, row), lambda row: row.n
            )

        return await self._runtime.run_query(read_page)

    async def _create_batch_loader(self, options: BatchOptions) -> BatchLoader:
        return await BatchLoader.create(self._runtime, self.default_budget, options)
