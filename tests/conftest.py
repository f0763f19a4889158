import os
from contextlib import closing

import pytest
from support import postgres

from delta_agents import Delta


@pytest.fixture(scope="session")
def cluster():
    """A PostgreSQL server of this test process's own. A test may restart it."""
    if postgres.find_binaries() is None and not os.environ.get("CI"):
        pytest.skip(postgres.MISSING)
    with postgres.Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def postgres_server(request):
    return os.environ.get("DELTA_TEST_POSTGRES") or request.getfixturevalue("cluster").url


@pytest.fixture(scope="session")
def postgres_stores(postgres_server):
    with closing(postgres.StorePool(postgres_server)) as stores:
        yield stores


@pytest.fixture
def postgres_store(postgres_stores):
    """Its lease is short, so that a killed worker's tasks soon move."""
    with postgres_stores.borrow_store(lease_seconds=3) as url:
        yield url


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    """An empty store of each kind, as a string that any process can pass to `store=`."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_store")
    return str(tmp_path / "delta.db")


@pytest.fixture(params=["sqlite", "postgres"])
def missing_store(request, tmp_path):
    """A place of each kind where there is no store yet."""
    if request.param == "sqlite":
        yield str(tmp_path / "missing.db")
        return
    with postgres.temporary_schema(request.getfixturevalue("postgres_server")) as url:
        yield url


@pytest.fixture
def engine(store):
    """Makes unopened engines on the test's store: `async with engine(agents, model) as delta`."""

    def make(agents=(), model=None, **options):
        return Delta(agents, model, store, **{"backoff_ms": 1, "drain_ms": 200, **options})

    return make
