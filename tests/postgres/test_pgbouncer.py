"""The store behind a real PgBouncer."""

import asyncio
import os
import shutil
import socket
import subprocess
from urllib.parse import urlsplit

import psycopg
import pytest
from support import postgres
from support.postgres import run_query, with_options
from support.running import wait_until
from support.team import make_pay_action, make_team_model

from delta_agents import Agent, Delta, StoreError
from delta_agents.audit import check_store
from delta_agents.testing import call

# A database's name at the pooler is its mode.
CONFIGURATION = """
[databases]
session = {server} pool_mode=session pool_size=40
transaction = {server} pool_mode=transaction pool_size=4
statement = {server} pool_mode=statement
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
server_round_robin = 1
"""


@pytest.fixture
def behind_pgbouncer(cluster):
    """Gives the URL by which a store is reached through the pooler in some mode."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None and not os.environ.get("CI"):
        pytest.skip("PgBouncer is not installed")
    directory, port = postgres.create_server_directory(), postgres.find_free_port()
    server = f"host=127.0.0.1 port={cluster.port} user=postgres dbname=postgres"
    (directory / "ini").write_text(CONFIGURATION.format(server=server, port=port))

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def reach(url, mode):
        return urlsplit(url)._replace(netloc=f"postgres@127.0.0.1:{port}", path=mode).geturl()

    with subprocess.Popen([program, "-q", directory / "ini"], **postgres.AS_SERVER) as child:
        try:
            asyncio.run(wait_until(listening))
            yield reach
        finally:
            child.kill()
            shutil.rmtree(directory)


@pytest.mark.parametrize(
    ("mode", "listens"), [("session", False), ("transaction", False), ("transaction", True)]
)
async def test_a_store_is_made_and_works_behind_pgbouncer(cluster, behind_pgbouncer, mode, listens):
    pay, paid = make_pay_action(approval=lambda arguments: arguments["amount"] > 1)
    model = make_team_model(clerk=[call("pay", amount=1), call("pay", amount=2), "Done"])
    listeners = "SELECT 1 FROM pg_stat_activity WHERE query LIKE 'LISTEN%'"
    with postgres.temporary_schema(cluster.url) as direct:
        url = behind_pgbouncer(direct, mode)
        if listens:
            url = with_options(url, listen_port=cluster.port, listen_dbname="postgres")
        worker = Delta([Agent("clerk", actions=[pay])], model, url)
        async with worker, worker.replace(), Delta([], store=url) as client:
            blocked = await asyncio.gather(*(client.send("Pay", key=str(n)) for n in range(12)))
            for each in blocked:
                await client.approve(each.pending_approvals[0].id)
            assert [(await client.wait(each)).output for each in blocked] == ["Done"] * 12
            assert [e.kind async for e in client.events(follow=False)].count("completed") == 12
            await wait_until(lambda: not run_query(direct, "SELECT 1 FROM procrastinate_jobs"))
            await wait_until(lambda: len(run_query(direct, listeners)) == 3 * listens)
        assert sorted(paid) == [1] * 12 + [2] * 12
        assert await check_store(url) == []

    left_behind = (
        "SELECT current_setting('enable_seqscan'), current_schema,"
        " (SELECT count(*) FROM pg_prepared_statements)"
    )
    with psycopg.connect(url.partition("?")[0], autocommit=True) as neighbour:
        for _ in range(4):
            assert neighbour.execute(left_behind).fetchall() == [("on", "public", 0)]


async def test_statement_pooling_is_refused_on_opening(own_store, behind_pgbouncer):
    with pytest.raises(StoreError, match="statement pooling"):
        await Delta([], store=behind_pgbouncer(own_store, "statement")).open()
