"""`Batch`: reading and controlling a stored batch from any process."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile

from delta_agents.engine.base import EngineBase
from delta_agents.engine.batches.options import validate_ceiling
from delta_agents.errors import ConflictError, InvalidArgumentError, format_unknown_name
from delta_agents.governance.cost import Budget
from delta_agents.governance.ledger import encode_budget
from delta_agents.records import BatchProgress, BatchResult, Page
from delta_agents.runtime.queries import batch_views, paging
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.validation import validate_budget
from delta_agents.store.billing import account_changes, accounts
from delta_agents.store.driver import Tx
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks import batch_rows
from delta_agents.store.tasks.batch_rows import BatchRow, ItemRow
from delta_agents.text import dump_json

_POLL_RANGE_SECONDS = (0.004, 0.1)
_SLICE_SIZE = 200


def _iter_poll_delays() -> Iterator[float]:
    """Start short, so that a small batch does not wait for a whole interval."""
    seconds, max_seconds = _POLL_RANGE_SECONDS
    while True:
        yield seconds
        seconds = min(1.25 * seconds, max_seconds)


class Batch:
    """A handle to a batch. `Delta.submit_batch` and `Delta.get_batch` return one."""

    def __init__(
        self, engine: EngineBase, batch_id: str, item_indexes: Sequence[int] | None = None
    ) -> None:
        self.id = batch_id
        self.item_indexes = item_indexes
        """After `submit_batch(if_overlapping="extend")`, the index of each submitted item."""
        self._engine = engine

    def __repr__(self) -> str:
        return f"Batch({self.id!r})"

    async def get_progress(self) -> BatchProgress:
        """Read the batch's state.

        Returns:
            Its status, item counts, spend and projected total.
        """
        return await self._engine._runtime.run_query(
            lambda s: batch_views.read_progress(s, batch_rows.get_batch(s.tx, self.id))
        )

    async def wait(self, *, timeout_ms: float | None = None) -> BatchProgress:
        """Wait until the batch has ended or is blocked.

        Args:
            timeout_ms: The maximum time to wait. None has no limit.

        Returns:
            The final progress, or the current one after `timeout_ms`.

        Raises:
            InvalidArgumentError: `timeout_ms` is negative or not a number.
        """
        if timeout_ms is not None and not (
            isinstance(timeout_ms, int | float) and 0 <= timeout_ms < 1e14
        ):
            raise InvalidArgumentError(f"timeout_ms must be 0 or more, not {timeout_ms!r}")
        delays = _iter_poll_delays()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_ms and timeout_ms / 1000):
                while not batch_views.is_stopped(progress := await self.get_progress()):
                    await asyncio.sleep(next(delays))
                return progress
        return await self.get_progress()

    async def results(
        self, *, ordered: bool = True, wait: bool = True
    ) -> AsyncGenerator[BatchResult]:
        """Yield a result for every item, reading a slice at a time.

        Args:
            ordered: True yields them by index, and False in the order in which they end.
            wait: Whether to wait for items to end, for as long as `wait()` would.

        Yields:
            Each item's result. Those that have not ended by then have their current status.
        """
        after, delays = -1, _iter_poll_delays()
        while True:
            is_final = not wait or batch_views.is_stopped(await self.get_progress())
            select = partial(_select_next, self.id, after, ordered, is_final)
            if rows := await self._read_results(select):
                after = _get_cursor(rows[-1][0], ordered)
            elif is_final:
                break
            for _, result in rows:
                yield result
            await asyncio.sleep(0 if is_final or len(rows) == _SLICE_SIZE else next(delays))
        for state in () if ordered else ("running", "queued"):
            cursor: str | None = None
            while page := await self.list_results(status=state, after=cursor):
                for result in page:
                    yield result
                if not (cursor := page.next):
                    break

    async def list_results(
        self,
        *,
        ordered: bool = True,
        status: str | None = None,
        limit: int = 100,
        after: str | None = None,
    ) -> Page[BatchResult]:
        """Read one page of results, without waiting.

        Args:
            ordered: True lists all items by index. False lists the ended ones in the order in
                which they ended, and always sets `next`, from which later ones follow.
            status: Only `queued`, `running`, `completed`, `failed` or `aborted` items.
            limit: The maximum number of results.
            after: The `next` cursor of the previous page.

        Returns:
            A page of results.

        Raises:
            InvalidArgumentError: An argument is invalid, or `status` is set without `ordered`.
        """
        paging.check_limit(limit)
        start = paging.parse_cursor(after, -1 if ordered else 0)
        if status is not None and status not in batch_rows.ITEM_STATES:
            raise InvalidArgumentError(
                format_unknown_name("status", status, batch_rows.ITEM_STATES)
            )
        if ordered:
            rows = await self._read_results(
                lambda tx: batch_rows.list_items(
                    tx, self.id, start, limit + 1, status and str(status)
                )
            )
            return paging.build_page(rows, limit, lambda row: row[1], lambda row: row[1].index)
        if status:
            raise InvalidArgumentError("status filters only ordered results; omit one of them")
        rows = await self._read_results(
            lambda tx: batch_rows.list_ended_items(tx, self.id, start, limit)
        )
        page = Page(result for _, result in rows)
        page.next = str(rows[-1][0].end_order if rows else start)
        return page

    async def pause(self) -> BatchProgress:
        """Start no more items. Those that are running finish.

        Returns:
            The batch's progress.

        Raises:
            ConflictError: The batch was aborted.
        """

        def pause_batch(_: UnitOfWork, batch: BatchRow) -> None:
            batch.state, batch.code = "paused", None

        await self._change_batch(pause_batch)
        return await self.get_progress()

    async def resume(self) -> BatchProgress:
        """Start queued items again, after `pause` or after an account refused a call.

        Returns:
            The batch's progress.

        Raises:
            ConflictError: The batch was aborted.
        """

        def resume_batch(_: UnitOfWork, batch: BatchRow) -> None:
            batch.state, batch.code = "running", None

        await self._change_batch(resume_batch)
        return await self.get_progress()

    async def abort(self) -> BatchProgress:
        """Abort the running and queued items, permanently. Ended items keep their results.

        Returns:
            The batch's progress. A batch that has ended is unchanged.
        """
        runtime = self._engine._runtime

        def mark_aborted(unit_of_work: UnitOfWork) -> None:
            batch = batch_rows.lock_batch(unit_of_work.tx, self.id)
            if batch and batch.queued + batch.running + batch.is_loading:
                batch.state, batch.code = "aborted", None
                batch_rows.save_batch(unit_of_work.tx, batch)

        await runtime.run_transaction("", mark_aborted)
        while await runtime.sweeper.batch_scheduler.abort_slice(self.id):
            await asyncio.sleep(0)
        return await self.get_progress()

    async def retry_failed(
        self, *, budget: Budget | None = None, item_budget: Budget | None = None
    ) -> BatchProgress:
        """Continue each failed item from its last step, and unblock the batch.

        Args:
            budget: A new ceiling for the whole batch, which includes what it has spent.
            item_budget: Limits for each retry. Omitted axes keep their previous limits.

        Returns:
            The batch's progress, as soon as the items are queued.

        Raises:
            ConflictError: The batch was aborted.
            InvalidArgumentError: A budget has an invalid axis or another currency.
        """
        ceiling, item_budget = validate_ceiling(budget), validate_budget(item_budget)
        encoded_budget = dump_json(encode_budget(item_budget)) if item_budget else None

        def unblock_batch(unit_of_work: UnitOfWork, batch: BatchRow) -> None:
            if ceiling:
                account_changes.set_limit(unit_of_work.tx, unit_of_work.now, self.id, ceiling, None)
            currency = accounts.find_currency(accounts.read_chain(unit_of_work.tx, self.id))
            if (
                item_budget
                and item_budget.money
                and currency not in (None, item_budget.money.currency)
            ):
                raise InvalidArgumentError(
                    f"item_budget must be in the batch's currency, {currency}"
                )
            if batch.state == "blocked":
                batch.state, batch.code = "running", None

        def requeue_slice(after: int, unit_of_work: UnitOfWork, batch: BatchRow) -> int | None:
            if after < 0:
                unblock_batch(unit_of_work, batch)
            items = batch_rows.list_items(unit_of_work.tx, self.id, after, _SLICE_SIZE, "failed")
            batch_rows.requeue_items(unit_of_work.tx, batch, items, encoded_budget)
            return items[-1].item_index if len(items) == _SLICE_SIZE else None

        cursor: int | None = -1
        while cursor is not None:
            cursor = await self._change_batch(partial(requeue_slice, cursor))
        return await self.get_progress()

    async def _change_batch[T](self, change: Callable[[UnitOfWork, BatchRow], T]) -> T:
        def apply_change(unit_of_work: UnitOfWork) -> T:
            tx = unit_of_work.tx
            batch = batch_rows.require_batch(batch_rows.lock_batch(tx, self.id), self.id)
            if batch.state == "aborted":
                raise ConflictError(f"batch {self.id} was aborted; submit one with another name")
            value = change(unit_of_work, batch)
            batch_rows.save_batch(tx, batch)
            return value

        runtime = self._engine._runtime
        value = await runtime.run_transaction("", apply_change)
        runtime.sweeper.request_batch_sweep()
        return value

    async def _read_results(
        self, select: Callable[[Tx], list[ItemRow]]
    ) -> list[tuple[ItemRow, BatchResult]]:
        runtime = self._engine._runtime

        def read_results(session: TaskSession) -> list[tuple[ItemRow, BatchResult]]:
            return [
                (item, batch_views.read_item_result(session, item, runtime.output_agents))
                for item in select(session.tx)
            ]

        return await runtime.run_query(read_results)


def _get_cursor(item: ItemRow, ordered: bool) -> int:
    return item.item_index if ordered else item.end_order or 0


def _select_next(batch_id: str, after: int, ordered: bool, is_final: bool, tx: Tx) -> list[ItemRow]:
    if not ordered:
        return batch_rows.list_ended_items(tx, batch_id, after, _SLICE_SIZE)
    items = batch_rows.list_items(tx, batch_id, after, _SLICE_SIZE)
    return items if is_final else list(takewhile(lambda item: item.end_order, items))
