"""LangGraph with `AsyncPostgresSaver`, each checkpoint written before the next step starts."""

from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager

from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from common import Run, Setup
from peers.langgraph import make_durable_run


@asynccontextmanager
async def open_agent(setup: Setup) -> AsyncGenerator[Run]:
    # On a single connection, the saver would serialize concurrent tasks.
    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    async with AsyncConnectionPool(
        setup.postgres_url, kwargs=options, max_size=20, open=False
    ) as pool:
        saver = AsyncPostgresSaver(pool)
        await saver.setup()
        yield make_durable_run(setup, checkpointer=saver)
