"""Record the SQL that the engine runs on SQLite. Nothing is timed during recording."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch


@dataclass
class StatementLog:
    commits: int = 0
    count: int = 0
    statements: dict[str, Any] = field(default_factory=dict)
    """Each distinct statement, with parameters that it was run with."""

    def record_statement(self, sql: str, parameters: Any) -> None:
        self.count += 1
        self.commits += sql == "COMMIT"
        self.statements[sql] = parameters


@contextmanager
def record_statements() -> Iterator[StatementLog]:
    """Records on every connection that is opened inside the block."""
    record = StatementLog()

    class Cursor(sqlite3.Cursor):
        def execute(self, sql: str, parameters: Any = (), /) -> Any:
            record.record_statement(sql, parameters)
            return super().execute(sql, parameters)

        def executemany(self, sql: str, rows: Any, /) -> Any:
            if rows := list(rows):
                record.record_statement(sql, rows[0])
            return super().executemany(sql, rows)

    class Connection(sqlite3.Connection):
        def cursor(self) -> Any:
            return super().cursor(Cursor)

        def execute(self, sql: str, parameters: Any = (), /) -> Any:
            return self.cursor().execute(sql, parameters)

    def connect(database: str, **options: Any) -> sqlite3.Connection:
        # A database with no name is a batch's temporary file, not a store.
        return (Connection if database else sqlite3.Connection)(database, **options)

    with patch("sqlite3.connect", connect):
        yield record


def get_query_plans(record: StatementLog, store: str) -> tuple[dict[str, list[str]], set[str]]:
    """The plan of each recorded statement that reads or changes rows, and the partial indexes."""
    plans = {}
    with closing(sqlite3.connect(store)) as connection:
        for name in ("add_money", "add_amounts"):
            connection.create_function(name, 2, max)
        for sql, parameters in record.statements.items():
            if sql.split()[0] in ("SELECT", "INSERT", "UPDATE", "DELETE", "WITH"):
                rows = connection.execute(f"EXPLAIN QUERY PLAN {sql}", parameters)
                plans[sql] = [row[3] for row in rows]
        indexes = "SELECT name FROM sqlite_master WHERE type = 'index' AND sql LIKE '%WHERE%'"
        return plans, {name for (name,) in connection.execute(indexes)}
