"""Choosing the driver for what a user passed as `store=`."""

import os
from importlib.util import find_spec

from delta_agents.errors import ConfigurationError, build_missing_extra_error
from delta_agents.store.driver import Driver
from delta_agents.store.sqlite.driver import SqliteDriver
lazy from delta_agents.store.postgres import PostgresDriver

type StoreChoice = str | os.PathLike[str] | Driver | None
DEFAULT_STORE = ".delta/delta.db"


def create_driver(store: StoreChoice) -> Driver:
    if isinstance(store, Driver):
        return store
    location = (
        (os.environ.get("DELTA_STORE") or DEFAULT_STORE) if store is None else os.fspath(store)
    )
    scheme, is_url, _ = location.partition("://")
    if is_url and scheme in ("postgresql", "postgres"):
        if not (find_spec("psycopg") and find_spec("procrastinate")):
            raise build_missing_extra_error("A PostgreSQL store", "postgres")
        return PostgresDriver(location)
    # The value is not shown: a URL or a connection string may hold a password.
    if is_url or not location.strip() or "password=" in location or "dbname=" in location:
        raise ConfigurationError(
            "store= must be the path of a SQLite file, ':memory:', or a URL that starts with "
            "postgresql://"
        )
    return SqliteDriver(location)
