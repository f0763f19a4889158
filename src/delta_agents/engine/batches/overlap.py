"""Recognising a submission whose items earlier batches already have."""

import asyncio
from array import array
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from delta_agents.engine.batches.spool import ItemSpool, format_withheld_fingerprint
from delta_agents.engine.runtime import Runtime
from delta_agents.errors import ConflictError
from delta_agents.store.driver import Tx
from delta_agents.store.tasks import batch_rows
from delta_agents.store.tasks.batch_rows import WITHHELD_PREFIX, BatchRow, NewItem

_SLICE_SIZE = 200


class Overlap(NamedTuple):
    """The submitted items that earlier batches already have."""

    batch: BatchRow
    """The batch that has the most of them."""
    batch_count: int
    """How many of them `batch` has."""
    shared_count: int
    submitted_count: int

    @property
    def is_edit(self) -> bool:
        """Whether they are all in `batch`, and are at least half of it or of the submission."""
        smaller_count = min(self.batch.next_index, self.submitted_count)
        return self.batch_count == self.shared_count and 2 * self.batch_count >= smaller_count

    def build_error(self) -> ConflictError:
        message = (
            f"batch {self.batch.id} already has {self.batch_count:,} of these "
            f"{self.submitted_count:,} items"
        )
        if other_count := self.shared_count - self.batch_count:
            message += f", and other batches have {other_count:,} more; remove those items"
        elif self.batch.state == "aborted":
            message += ", and was aborted; remove those items"
        else:
            message += f"; pass name={self.batch.name!r} (--name) to add only the others to it"
        return ConflictError(f"{message}, or pass a new name to run all of them")


async def find_overlap(runtime: Runtime, spool: ItemSpool) -> Overlap | None:
    """Look up each item of `spool` in all earlier batches. None if they have none of them."""
    counts: Counter[str] = Counter()
    shared_count = 0
    for items in spool.iter_slices(_SLICE_SIZE):
        occurrences = await runtime.driver.run_query(partial(_find_occurrences, items))
        counts.update(batch_id for _, batch_id in occurrences)
        shared_count += len({fingerprint for fingerprint, _ in occurrences})
        await asyncio.sleep(0)
    if not counts:
        return None
    batch_id = max(sorted(counts), key=counts.__getitem__)
    batch = await runtime.driver.run_query(partial(batch_rows.get_batch, batch_id=batch_id))
    return Overlap(batch, counts[batch_id], shared_count, spool.item_count)


def reject_stored_items(tx: Tx, items: list[NewItem]) -> None:
    """Raise if a batch has taken one of `items` since `find_overlap`."""
    if items and (rows := batch_rows.list_occurrences(tx, [item.fingerprint for item in items])):
        raise ConflictError(
            f"batch {rows[0][1]} took some of these items while they were being stored; remove "
            "those items, or pass a new name to run all of them"
        )


def _find_occurrences(items: list[NewItem], tx: Tx) -> set[tuple[str, str]]:
    fingerprints = [item.fingerprint for item in items]
    rows = batch_rows.list_occurrences(
        tx, [*fingerprints, *map(format_withheld_fingerprint, items)]
    )
    return {(stored.removeprefix(WITHHELD_PREFIX), batch_id) for stored, batch_id in rows}


async def read_item_indexes(runtime: Runtime, spool: ItemSpool, batch_id: str) -> Sequence[int]:
    """Return the index in the batch of each item of `spool`, in order."""
    indexes = array("q")
    for items in spool.iter_slices(_SLICE_SIZE):
        indexes.extend(await runtime.driver.run_query(partial(_find_indexes, batch_id, items)))
    return indexes


def _find_indexes(batch_id: str, items: list[NewItem], tx: Tx) -> list[int]:
    pairs = [(item.fingerprint, format_withheld_fingerprint(item)) for item in items]
    found = batch_rows.find_indexes(tx, batch_id, [each for pair in pairs for each in pair])
    indexes = (found.get(own, found.get(withheld)) for own, withheld in pairs)
    return [index for index in indexes if index is not None]
