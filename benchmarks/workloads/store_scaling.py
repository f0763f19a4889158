"""Building big stores quickly, by copying in SQL the rows that a real engine wrote."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import psycopg

HOT_KEY = "hot"
"""Rows of this key stay in it, so that it has a long history. Each other copy has its own key."""
_KEY = f"CASE WHEN key = '{HOT_KEY}' THEN key ELSE key || i END"


@contextmanager
def connect_store(store: str) -> Iterator[Any]:
    if "://" not in store:
        # Not sqlite3.connect(), whose statements may be being recorded as the engine's.
        with closing(sqlite3.Connection(store)) as connection:
            connection.execute("PRAGMA cache_size = -500000")
            with connection:
                yield connection
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return
    with psycopg.connect(store, autocommit=True, options="-c search_path=delta") as connection:
        yield connection
        # What autovacuum would have done while such a store grew.
        connection.execute("VACUUM ANALYZE")
        connection.execute("CHECKPOINT")


def count_rows(connection: Any, table: str) -> int:
    return connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def _build_id_sql(column: str) -> str:
    return f"substr({column}, 1, length({column}) - 7) || (1000000 + i)"


def _copy_rows(
    connection: Any,
    table: str,
    times: int,
    overrides: dict[str, str],
    sql_suffix: str = "ORDER BY i, n",
) -> None:
    described = connection.execute(f"SELECT * FROM {table} LIMIT 0").description
    serial = "id" if table == "journal" else "n"
    columns = [column[0] for column in described if column[0] != serial]
    values = [overrides.get(name, f"{table}.{name}") for name in columns]
    connection.execute(
        f"WITH RECURSIVE copies (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM copies"
        f" WHERE i < {times - 1}) INSERT INTO {table} ({', '.join(columns)})"
        f" SELECT {', '.join(values)} FROM copies CROSS JOIN {table} {sql_suffix}"
    )


def multiply_tasks(connection: Any, total: int) -> None:
    """The store must hold only finished tasks, in a number that divides `total`."""
    times = total // count_rows(connection, "tasks")
    ids = {name: _build_id_sql(name) for name in ("id", "root_id", "parent_id")}
    facts = f"replace(facts, root_id, {_build_id_sql('root_id')})"
    _copy_rows(connection, "tasks", times, ids | {"key": _KEY, "facts": facts})
    for table in ("journal", "task_texts"):
        copy_join = (
            "CROSS JOIN tasks original CROSS JOIN tasks twin"
            f" WHERE original.n = {table}.task AND twin.id = {_build_id_sql('original.id')}"
        )
        _copy_rows(connection, table, times, {"task": "twin.n"}, copy_join)
    # Otherwise each engine would read the copied entries in the background, during a measurement.
    connection.execute(
        "INSERT INTO cursors (name, position) SELECT 'task_texts', max(id) FROM journal WHERE true"
        " ON CONFLICT (name) DO UPDATE SET position = excluded.position"
    )
    _copy_rows(connection, "spend_by_key", times, {"key": _KEY}, f"WHERE key <> '{HOT_KEY}'")


def multiply_messages(connection: Any, total: int) -> None:
    times = total // count_rows(connection, "messages")
    _copy_rows(connection, "messages", times, {"id": _build_id_sql("id"), "key": _KEY})


def multiply_memories(connection: Any, total: int) -> None:
    """Each copy's search terms get a prefix of their own, as another key's would have."""
    times = total // count_rows(connection, "memories")
    (prefix,) = connection.execute("SELECT substr(terms, 1, 12) FROM memories LIMIT 1").fetchone()
    terms = f"replace(terms, '{prefix}', 'fffff' || (1000000 + i))"
    _copy_rows(
        connection, "memories", times, {"id": _build_id_sql("id"), "key": _KEY, "terms": terms}
    )
