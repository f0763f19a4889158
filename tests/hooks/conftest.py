from contextlib import asynccontextmanager

import pytest

from delta_agents.audit import check_store


@pytest.fixture
def audited(engine, store):
    """Opens an engine, and checks the store's invariants once it has closed."""

    @asynccontextmanager
    async def open_engine(*arguments, **options):
        async with engine(*arguments, **options) as delta:
            yield delta
        assert await check_store(store) == []

    return open_engine
