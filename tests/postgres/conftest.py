from contextlib import closing

import pytest
from support import postgres
from support.workers import Workers


@pytest.fixture
def postgres_store(postgres_store):
    """With a shorter lease still, since many tests here wait for one to run out."""
    return postgres.with_options(postgres_store, lease_seconds=2)


@pytest.fixture
def workers(store, tmp_path):
    with Workers(store, tmp_path) as workers:
        yield workers


@pytest.fixture(scope="session")
def own_stores(cluster):
    with closing(postgres.StorePool(cluster.url)) as stores:
        yield stores


@pytest.fixture
def own_store(cluster, own_stores):
    """A store on a server that the test may stop."""
    with own_stores.borrow_store(lease_seconds=2) as url:
        try:
            yield url
        finally:
            cluster.start_server()
