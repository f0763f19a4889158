"""Live events: one reader tails the journal, however many callers follow it."""

import asyncio
from bisect import bisect_right
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import partial
from operator import itemgetter

from delta_agents.errors import StoreError
from delta_agents.runtime.queries.watchers import Watchers
from delta_agents.store.driver import Driver, Row
from delta_agents.store.tasks import journal, lookup

_PAGE_SIZE = 2000
_RECENT_BYTES = 4_000_000
_ROOT, _KEY, _DATA = 3, 5, 8


class EventFeed:
    """Each subscriber has its own position, so a slow one only falls back to reading the store."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._subscriber_count = 0
        self._recent: list[Row] = []
        self._recent_bytes = 0
        self._floor = self._head = -1
        """`_recent` has every entry after the floor, up to the head. -1 with no subscribers."""
        self._commit_event = asyncio.Event()
        self._watchers = Watchers[int]()
        """By root id, or None for all. Each gets the head before the rows that it has to read."""
        self._closed = False
        self._gap_count = 0
        """The number of times that new ids had no entries, as after erasing an aborted task."""

    def notify_commit(self) -> None:
        if self._subscriber_count:
            self._commit_event.set()

    def clear_rows(self) -> None:
        self._recent, self._recent_bytes, self._floor = [], 0, self._head

    def close_feed(self) -> None:
        self._closed = True
        self._watchers.notify_topics(self._watchers.list_topics())

    async def run_forever(self) -> None:
        while True:
            await self._commit_event.wait()
            self._commit_event.clear()
            with suppress(StoreError):  # The engine's next sweep triggers another read.
                await self._read_new_rows()
            await asyncio.sleep(0.002)  # Gathers a busy engine's commits into fewer reads.

    async def iter_stored_rows(
        self, after: int, root_id: str | None, key: str | None, until: int | None = None
    ) -> AsyncGenerator[Row]:
        read = self._driver.run_query
        if until is None:
            until = 0 if root_id else await self._driver.get_journal_horizon()
        # A key's index spans its whole history, so a short range is faster to filter.
        if root_id is None and (key is None or until - after <= _PAGE_SIZE):
            while rows := await read(
                partial(journal.read_rows_between, after=after, until=until, limit=_PAGE_SIZE)
            ):
                for row in rows:
                    if key in (None, row[_KEY]):
                        yield row
                after = rows[-1][0]
                await asyncio.sleep(0)
            return
        # One key's entries commit in order, under its lock, so they need no horizon.
        within = partial(journal.read_ids_within, root_id=root_id, key=key, after=after)
        ids = await read(within, slow=root_id is None)
        for start in range(0, len(ids), _PAGE_SIZE):
            for row in await read(
                partial(journal.read_rows_by_id, ids=ids[start : start + _PAGE_SIZE])
            ):
                if key in (None, row[_KEY]):
                    yield row
            await asyncio.sleep(0)

    async def follow_rows(
        self, after: int, root_id: str | None, key: str | None
    ) -> AsyncGenerator[Row]:
        self._subscriber_count += 1
        # Another process may have erased the rows that were cached before this call.
        first_head, checked_gap_count = self._head, -1
        try:
            if self._head < 0:
                self.notify_commit()
            while not self._closed:
                head = self._head
                if after >= head and root_id and checked_gap_count != self._gap_count:
                    checked_gap_count = self._gap_count
                    find_key = partial(lookup.find_key, kind="task", full_id=root_id)
                    if await self._driver.run_query(find_key) is None:
                        return
                    continue
                if after >= head:
                    with self._watchers.watch_topics(root_id) as advanced:
                        after = max(after, await advanced or after)
                    continue
                if after < max(self._floor, first_head):
                    async for row in self.iter_stored_rows(after, root_id, key, head):
                        after = row[0]
                        yield row
                else:
                    start = bisect_right(self._recent, after, key=itemgetter(0))
                    rows = self._recent[start:]
                    for row in [row for row in rows if row[_ROOT] == root_id] if root_id else rows:
                        if key in (None, row[_KEY]):
                            yield row
                after = max(after, head)
        finally:
            self._subscriber_count -= 1
            if not self._subscriber_count:
                self._recent, self._recent_bytes = [], 0
                self._floor = self._head = -1

    async def _read_new_rows(self) -> None:
        horizon, head = await self._driver.get_journal_horizon(), self._head
        if not self._subscriber_count or horizon <= head:
            return
        rows: list[Row] = []
        if head < 0:
            self._floor = horizon
        else:
            read = partial(journal.read_rows_between, after=head, until=horizon, limit=_PAGE_SIZE)
            rows = await self._driver.run_query(read)
            if self._head != head:  # All subscribers left during the read.
                return
            if len(rows) == _PAGE_SIZE:
                horizon = rows[-1][0]
                self._commit_event.set()
            self._cache_rows(rows)
        self._head = horizon
        if len(rows) < horizon - head:
            self._gap_count += 1
            self._watchers.notify_topics(self._watchers.list_topics(), head)
        else:
            self._watchers.notify_topics({None, *map(itemgetter(_ROOT), rows)}, head)

    def _cache_rows(self, rows: list[Row]) -> None:
        self._recent += rows
        self._recent_bytes += sum(map(_get_row_size, rows))
        dropped = 0
        while self._recent_bytes > _RECENT_BYTES:
            self._recent_bytes -= _get_row_size(self._recent[dropped])
            self._floor = self._recent[dropped][0]
            dropped += 1
        del self._recent[:dropped]


def _get_row_size(row: Row) -> int:
    return 500 + len(row[_DATA])
