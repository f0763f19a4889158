"""DBOS by itself on SQLite: workflows of steps, with no agent."""

import asyncio
import sqlite3
from collections.abc import AsyncGenerator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager

from dbos import DBOS

from common import RunWorkflow, Setup, work_sync


def prepare_sqlite_url(setup: Setup) -> str:
    """DBOS keeps the file's journal mode. WAL is as durable as the default, and much quicker."""
    with closing(sqlite3.connect(setup.sqlite_path)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
    return f"sqlite:///{setup.sqlite_path}"


@contextmanager
def launch_dbos(url: str) -> Iterator[None]:
    settings = {"enable_otlp": False, "log_level": "ERROR"}
    DBOS(config={"name": "bench", "system_database_url": url, **settings})
    DBOS.launch()
    try:
        yield
    finally:
        DBOS.destroy()


@asynccontextmanager
async def open_workflow(setup: Setup, steps: int) -> AsyncGenerator[RunWorkflow]:
    """Synchronous steps, which are quicker here than asynchronous ones."""
    step = DBOS.step()(work_sync)

    @DBOS.workflow()
    def run_steps() -> int:
        results = [step(n) for n in range(steps)]
        return int(results[-1]["n"])

    with launch_dbos(prepare_sqlite_url(setup)):
        yield lambda: asyncio.to_thread(run_steps)
