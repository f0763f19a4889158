"""Rows that all keys share: a batch of writes reads each once, and increments each once."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache

from delta_agents.store.driver import Increment, Query, Row, RowId

_TABLE = re.compile(r"\b(?:FROM|JOIN|INTO|UPDATE) (\w+)")


class SharedReads:
    """Caches a transaction's unlocked reads, until it writes to one of their tables."""

    def __init__(self) -> None:
        self.expected_queries: set[Query] = set()
        """Fetched in the round trip of the first query that is not cached."""
        self.used_queries: set[Query] = set()
        self._rows: dict[Query, list[Row]] = {}
        self._tables: set[str] = set()

    def fetch_rows(
        self, query: Query, fetch_results: Callable[[list[Query]], list[list[Row]]]
    ) -> list[Row]:
        self.used_queries.add(query)
        if query not in self._rows:
            queries, self.expected_queries = list({query, *self.expected_queries}), set()
            self._rows.update(zip(queries, fetch_results(queries), strict=True))
            self._tables.update(*(_find_tables(sql) for sql, _ in queries))
        return self._rows[query]

    def invalidate_tables(self, sql: str) -> None:
        """Clear the cache if the write statement `sql` names a table that was read."""
        if self._tables and not self._tables.isdisjoint(_find_tables(sql)):
            self.clear_cache()

    def clear_cache(self) -> None:
        self._rows.clear()
        self._tables.clear()


class PendingIncrements:
    """The increments that a transaction defers to its commit."""

    def __init__(self) -> None:
        self.increments: list[Increment] = []
        self.totals: dict[RowId, Increment] = {}

    def add_increment(self, increment: Increment) -> None:
        self.increments.append(increment)
        self.totals[increment.row_id] = _combine(self.totals.get(increment.row_id), increment)

    def truncate_increments(self, count: int) -> None:
        kept, self.increments, self.totals = self.increments[:count], [], {}
        for increment in kept:
            self.add_increment(increment)

    def iter_merged(self) -> Iterator[Increment]:
        """Yield the increments in order of row, with as few as possible for each row.

        A check runs after the last increment that has it, since a later one may exceed its bounds.
        """
        by_row: dict[RowId, list[Increment]] = {}
        for increment in self.increments:
            by_row.setdefault(increment.row_id, []).append(increment)
        for row_id in sorted(by_row):
            yield from _merge_row(by_row[row_id])


def _merge_row(increments: list[Increment]) -> Iterator[Increment]:
    last_by_check = {increment.check: increment for increment in increments}
    total = None
    for increment in increments:
        total = _combine(total, increment)
        if increment.check and increment is last_by_check[increment.check]:
            yield total
            total = None
    if total:
        yield total


def _combine(earlier: Increment | None, later: Increment) -> Increment:
    if earlier is None:
        return later
    return Increment(later.row_id, earlier.value.plus(later.value), later.build_query, later.check)


@lru_cache(maxsize=512)
def _find_tables(sql: str) -> frozenset[str]:
    return frozenset(_TABLE.findall(sql))
