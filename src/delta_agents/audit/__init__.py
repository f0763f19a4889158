"""A read-only audit of a store against the engine's invariants."""

import asyncio
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from itertools import islice

lazy import psycopg

from delta_agents.audit import orphans
from delta_agents.audit.accounts import check_account_trees, check_fund_request
from delta_agents.audit.batches import check_batch_item, check_batches
from delta_agents.audit.conversations import check_handoffs, check_states
from delta_agents.audit.problem import Problem
from delta_agents.audit.reading import DECODE_ERRORS, iter_rows
from delta_agents.audit.repeats import check_unresolved_repeats
from delta_agents.audit.task import check_task
from delta_agents.audit.totals import Totals
from delta_agents.audit.waits import check_wait, find_orphaned_waits
from delta_agents.errors import InvalidArgumentError, StoreError
from delta_agents.store import schema
from delta_agents.store.driver import Tx
from delta_agents.store.opening import StoreChoice, create_driver
from delta_agents.store.sqlite.database_file import (
    SqliteTx,
    build_store_error,
    get_error_code,
    open_read_only,
)
from delta_agents.store.sqlite.driver import SqliteDriver
from delta_agents.store.tasks import task_rows
lazy from delta_agents.store.postgres.address import Address
lazy from delta_agents.store.postgres.migration import has_store
lazy from delta_agents.store.postgres.pipeline import PipelinedConnection
lazy from delta_agents.store.postgres.transaction import READ, PostgresTx

__all__ = ["MAX_PROBLEMS", "Problem", "check_store"]

MAX_PROBLEMS = 1000


async def check_store(store: StoreChoice = None) -> list[Problem]:
    """Check a store against the engine's invariants.

    It reads one snapshot, a page at a time, and changes nothing, so engines may keep running.

    Args:
        store: A SQLite path or a `postgresql://` URL. The default is that of `Delta`.

    Returns:
        Up to `MAX_PROBLEMS` problems. The list is empty for a consistent store.

    Raises:
        StoreError: The store is missing, incomplete, from a newer release, or cannot be opened.
    """
    # The driver stays unopened: opening it would create a missing store, and migrate an old one.
    driver = create_driver(store)
    if isinstance(driver, SqliteDriver):
        return await asyncio.to_thread(_check_file, driver.location)
    if address := getattr(driver, "address", None):
        return await asyncio.to_thread(_check_server, address)
    raise InvalidArgumentError("give the store as a SQLite path or a postgresql:// URL")


def iter_problems(
    tx: Tx, *, pruned: bool = True, store_format: int = schema.FORMAT
) -> Iterator[Problem]:
    """The problems in a snapshot. Totals may exceed their tasks only if some may be `pruned`."""
    totals = Totals(tx, pruned)
    for row in iter_rows(tx, task_rows.SELECT, {"key": 2, "n": 0}):
        yield from totals.advance_to_key(row[2])
        try:
            task = task_rows.from_row(row)
            yield from check_task(tx, task, totals)
            if store_format > 1:
                yield from check_wait(tx, task)
                yield from check_batch_item(tx, task)
                yield from check_fund_request(tx, task)
                yield from check_handoffs(tx, task)
        except DECODE_ERRORS as error:
            error_type = type(error).__name__
            yield Problem("unreadable", row[1], f"Its records cannot be read ({error_type}).")
    if store_format > 1:
        totals.add_submission_holds()
    yield from totals.finish_checks()
    yield from orphans.find_orphans(tx)
    if store_format > 1:
        yield from check_account_trees(tx)
        yield from find_orphaned_waits(tx)
        yield from check_states(tx)
        yield from check_batches(tx)
    yield from check_unresolved_repeats(tx)


def _check_file(location: str) -> list[Problem]:
    if not os.path.isfile(location):
        raise StoreError(f"there is no store at {location}; give the path of an existing one")
    problems: list[Problem] = []
    try:
        with open_read_only(location) as connection:
            tx = SqliteTx(connection)
            tx.execute("BEGIN")
            version = _check_file_format(tx, location)
            for (line,) in tx.fetch_all("PRAGMA integrity_check"):
                if line != "ok":
                    problems.append(Problem("integrity", location, f"SQLite reports: {line}"))
            problems += islice(
                iter_problems(tx, store_format=version), MAX_PROBLEMS - len(problems)
            )
    except sqlite3.Error as error:
        if get_error_code(error) != sqlite3.SQLITE_CORRUPT:
            raise build_store_error(error, location) from None
        problems.append(Problem("integrity", location, f"SQLite reports: {error}"))
    return problems


def _check_file_format(tx: Tx, location: str) -> int:
    version: int = tx.fetch_all("PRAGMA user_version")[0][0]
    tables = [name for (name,) in tx.fetch_all("SELECT name FROM sqlite_master")]
    if not version or "unknown_outcomes" not in tables:
        raise StoreError(f"the file at {location} is not a Delta Agents store; check the path")
    _check_format(version, tables, location)
    return version


def _check_server(address: Address) -> list[Problem]:
    try:
        with closing(PipelinedConnection.connect_to(address)) as connection:
            tx = PostgresTx(connection, address, READ)
            tx.set_parameter("idle_in_transaction_session_timeout", "10min")
            tx.set_parameter("enable_seqscan", "on")
            if not has_store(tx):
                raise StoreError(f"there is no store at {address.location}; check the URL")
            version = tx.fetch_one("SELECT version FROM store_format")
            if version is None:
                return [Problem("integrity", address.location, "Its store_format table is empty.")]
            tables = tx.fetch_all(
                "SELECT tablename FROM pg_tables WHERE schemaname = current_schema"
            )
            _check_format(version[0], [name for (name,) in tables], address.location)
            return list(islice(iter_problems(tx, store_format=version[0]), MAX_PROBLEMS))
    except psycopg.Error as error:
        raise address.build_error(error) from None


def _check_format(version: int, tables: list[str], location: str) -> None:
    if version > schema.FORMAT:
        schema.build_migration(version, location, "")  # Raises, and names the remedy.
    schema.require_tables(version, tables, location)
