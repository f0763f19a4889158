"""Filling an empty store from another, in one transaction."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import NamedTuple

import psycopg

from delta_agents.errors import ConflictError
from delta_agents.store.driver import Row
from delta_agents.store.postgres.address import Address
from delta_agents.store.postgres.database import DedicatedConnection
from delta_agents.store.postgres.migration import migrate_schema
from delta_agents.store.postgres.pipeline import escape_text
from delta_agents.store.postgres.transaction import PostgresTx

_IDENTITY = "SELECT attname FROM pg_attribute WHERE attrelid = ?::regclass AND attidentity <> ''"


class Table(NamedTuple):
    name: str
    columns: Sequence[str]
    rows: Iterable[Row]
    highest_number: int | None
    """The highest number that the table ever assigned, if that row may have been deleted."""


def load_tables(url: str, tables: Sequence[Table]) -> dict[str, int]:
    address = Address(url)
    try:
        with closing(DedicatedConnection(address)) as line, line.begin_transaction() as tx:
            migrate_schema(tx, address)
            names = ", ".join(table.name for table in tables)
            tx.execute(f"LOCK TABLE {names} IN EXCLUSIVE MODE")
            if used := [
                table.name
                for table in tables
                if tx.fetch_one(f"SELECT 1 FROM {table.name} LIMIT 1")
            ]:
                raise ConflictError(
                    f"the store at {address.location} is not empty (it has {', '.join(used)}); "
                    "copy into a new database, or add ?schema=another_name to the URL"
                )
            counts = {table.name: _fill_table(tx, table) for table in tables}
            tx.execute(f"ANALYZE {names}")
            tx.commit()
            return counts
    except psycopg.Error as error:
        raise address.build_error(error) from None


def _fill_table(tx: PostgresTx, table: Table) -> int:
    count = 0
    sql = f"COPY {table.name} ({', '.join(table.columns)}) FROM STDIN"
    with tx.connection.cursor() as cursor, cursor.copy(sql.encode()) as copy:
        for row in table.rows:
            copy.write_row([escape_text(value) if type(value) is str else value for value in row])
            count += 1
    for (column,) in tx.fetch_all(_IDENTITY, [table.name]):
        tx.fetch_one(
            f"SELECT setval(pg_get_serial_sequence(?, ?), greatest(max({column}), ?, 0) + 1, false)"
            f" FROM {table.name}",
            (table.name, column, table.highest_number),
        )
    return count
