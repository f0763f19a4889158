"""Merges the ledger updates and journal inserts of a batch's steps into one statement each.

The server spends more time on starting one of these statements than on its rows.
"""

from functools import lru_cache
from itertools import groupby

from delta_agents.store.postgres.pipeline import Statement, encode_array
from delta_agents.store.tasks import journal, task_rows

_MIN_STATEMENTS = 6
"""Below this, building and parsing the arrays costs more than it saves."""
_JOURNAL_COLUMN_COUNT = journal.INSERT.count("?")
_INSERT_ENTRIES = (
    f"{journal.INSERT.partition('VALUES')[0]}"
    "SELECT * FROM unnest(?::bigint[], ?::bigint[], ?::bigint[], ?::text[], ?::text[])"
)


@lru_cache(maxsize=256)
def add_row_count_check(sql: str, expected_count: str = "1") -> str:
    """The server checks the count, so that COMMIT can follow in the same round trip."""
    return (
        f"WITH changed AS ({sql} RETURNING 1)"
        " SELECT refuse_write('a row changed under its lock, so the write was dropped')"
        f" FROM changed HAVING count(*) <> {expected_count}"
    )


_UPDATE_LEDGER = add_row_count_check(task_rows.UPDATE_LEDGER)
# No join: PostgreSQL would cache the plan that it made for a few tasks, and scan them all.
_UPDATE_LEDGERS = add_row_count_check(
    "UPDATE tasks SET ledger = ($1::text[])[array_position($2::bigint[], n)], version = version + 1"
    " WHERE n = ANY ($2) AND version = ($3::bigint[])[array_position($2, n)]",
    "cardinality($2)",
)


def merge_steps(statements: list[Statement]) -> list[Statement]:
    """Only adjacent statements are merged, so none moves past one that could observe it."""
    if len(statements) < 2 * _MIN_STATEMENTS:
        return statements
    merged: list[Statement] = []
    for is_step, group in groupby(statements, _is_step_statement):
        adjacent = list(group)
        merged += _merge_adjacent(adjacent) if is_step else adjacent
    return merged


def _is_step_statement(statement: Statement) -> bool:
    sql = statement[0]
    return sql == _UPDATE_LEDGER or (sql.startswith(journal.INSERT) and sql.endswith("?)"))


def _merge_adjacent(statements: list[Statement]) -> list[Statement]:
    updates = [values for sql, values in statements if sql == _UPDATE_LEDGER]
    task_numbers = {task_n for _, task_n, _ in updates}
    # One UPDATE changes a row at most once.
    if len(statements) < _MIN_STATEMENTS or not 0 < len(task_numbers) == len(updates):
        return statements
    entries = [value for sql, values in statements if sql != _UPDATE_LEDGER for value in values]
    entry_columns = (entries[i::_JOURNAL_COLUMN_COUNT] for i in range(_JOURNAL_COLUMN_COUNT))
    return [
        (_UPDATE_LEDGERS, list(map(encode_array, zip(*updates, strict=True)))),
        (_INSERT_ENTRIES, list(map(encode_array, entry_columns))),
    ]
