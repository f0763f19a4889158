"""Opening a PostgreSQL store: URLs, passwords, migrations and poolers."""

import asyncio
import logging
import socket
import traceback
from importlib.resources import files

import pytest
from support import postgres
from support.postgres import run_query
from support.running import wait_until

from delta_agents import Agent, ConfigurationError, Delta, StoreError
from delta_agents.store.opening import create_driver
from delta_agents.testing import ScriptedModel

SECRET = "hunter2"


def create_worker(url):
    return Delta([Agent("clerk")], ScriptedModel(lambda _: "ok"), url)


async def get_open_error(url, kind):
    with pytest.raises(kind) as caught:
        await Delta([], store=url).open()
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


@pytest.mark.parametrize(
    "rest",
    [
        "me:{secret}%zz@127.0.0.1:{port}/db",
        "me:x@{secret}@127.0.0.1:{port}/db",
        "me:x/{secret}@127.0.0.1:{port}/db",
        "me:x?{secret}@127.0.0.1:{port}/db",
        "me:{secret}",
        "me:{secret}@[::1/db",
        "me:{secret}@127.0.0.1:{port}/db?no_such_option=1",
        "me:{secret}@127.0.0.1:{port}/db?lease_seconds=nan",
        "me:{secret}@127.0.0.1:{port}/db?lease_seconds=0",
        "me:{secret}@127.0.0.1:{port}/db?schema=a%22b",
    ],
)
async def test_a_malformed_url_is_refused_without_showing_its_password(cluster, rest):
    url = "postgresql://" + rest.format(secret=SECRET, port=cluster.port)
    assert "URL" in await get_open_error(url, ConfigurationError)


async def test_a_wrong_password_database_or_port_is_named_and_the_password_is_not(cluster, caplog):
    caplog.set_level(logging.DEBUG)
    server = f"127.0.0.1:{cluster.port}"
    for url, cause in {
        f"nobody:{SECRET}@{server}/postgres": "password authentication failed",
        f"nobody@{server}/postgres?password={SECRET}": "password authentication failed",
        f"postgres:{SECRET}@{server}/absent": '"absent" does not exist',
    }.items():
        assert cause in await get_open_error(f"postgresql://{url}", StoreError)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"postgresql://me:{SECRET}@127.0.0.1:{deaf.getsockname()[1]}/db"
        assert "refused" in await get_open_error(url, StoreError)
    assert SECRET not in caplog.text


async def test_a_user_who_only_owns_the_schema_can_run_the_store(cluster, caplog):
    caplog.set_level(logging.DEBUG)
    run_query(cluster.url, f"CREATE USER modest PASSWORD '{SECRET}'")
    with postgres.temporary_database(cluster.url) as admin:
        url = admin.replace("postgres@", f"modest:{SECRET}@")
        assert "Grant the user CREATE" in await get_open_error(url, StoreError)
        run_query(admin, "CREATE SCHEMA delta AUTHORIZATION modest")
        async with create_worker(url) as delta:
            assert (await delta.send("hi")).output == "ok"
            assert SECRET not in repr(await delta.health())
        used = "SELECT DISTINCT schemaname FROM pg_stat_user_tables"
        assert run_query(admin, used) == [("delta",)]
    assert SECRET not in caplog.text


async def test_engines_that_start_together_migrate_once(missing_store):
    for _ in range(2):
        assert not await create_driver(missing_store).store_exists()
    engines = await asyncio.gather(*(create_worker(missing_store).open() for _ in range(5)))
    results = await asyncio.gather(*(each.send("hi") for each in engines))
    await asyncio.gather(*(each.close() for each in engines))
    assert [each.output for each in results] == ["ok"] * 5
    assert await create_driver(missing_store).store_exists()


async def test_a_newer_format_is_refused_untouched(postgres_store):
    async with Delta([], store=postgres_store):
        run_query(postgres_store, "UPDATE store_format SET version = 99, procrastinate = '00'")
    assert "newer release" in await get_open_error(postgres_store, StoreError)
    assert run_query(postgres_store, "SELECT * FROM store_format") == [(99, "00")]


async def test_another_programs_schema_is_refused_untouched(postgres_server):
    with postgres.temporary_database(postgres_server) as url:
        run_query(url, "CREATE SCHEMA delta; CREATE TABLE delta.orders ()")
        assert "another program's" in await get_open_error(url, StoreError)
        assert run_query(url, "SELECT relname FROM pg_stat_user_tables") == [("orders",)]


async def test_a_database_that_cannot_hold_all_text_is_refused(postgres_server):
    with postgres.temporary_database(
        postgres_server, "ENCODING LATIN1 LOCALE 'C' TEMPLATE template0"
    ) as url:
        assert "UTF8" in await get_open_error(url, StoreError)


JOB_MIGRATIONS = sorted(files("procrastinate").joinpath("sql/migrations").glob("*.sql"))


async def install_older_procrastinate(postgres_store, before_version):
    older = [each for each in JOB_MIGRATIONS if each.name < before_version]
    async with Delta([], store=postgres_store):
        pass
    drop_each = """
        SELECT 'DROP TABLE IF EXISTS ' || oid::regclass || ' CASCADE' FROM pg_class
        WHERE relnamespace = current_schema::regnamespace AND relname ~ '^procr' AND relkind = 'r'
        UNION ALL SELECT 'DROP FUNCTION IF EXISTS ' || proname || ' CASCADE' FROM pg_proc
        WHERE pronamespace = current_schema::regnamespace AND proname ~ '^procr'
        UNION ALL SELECT 'DROP TYPE IF EXISTS ' || typname || ' CASCADE' FROM pg_type
        WHERE typnamespace = current_schema::regnamespace AND typname ~ '^procr'
    """
    run_query(postgres_store, ";".join(sql for (sql,) in run_query(postgres_store, drop_each)))
    for script in older:
        run_query(postgres_store, script.read_text())
    run_query(postgres_store, "UPDATE store_format SET procrastinate = %s", [older[-1].name])


def get_last_job_migration(url):
    return run_query(url, "SELECT procrastinate FROM store_format")[0][0]


def add_older_live_engine(url):
    run_query(
        url,
        "INSERT INTO engines (id, agents, procrastinate, lease_until)"
        " SELECT 'engine_old', '[]', procrastinate, 1e15 FROM store_format",
    )


async def test_post_migrations_wait_until_no_older_engine_is_live(postgres_store, monkeypatch):
    monkeypatch.setattr("delta_agents.store.postgres.jobs._CLEANUP_SECONDS", 0.05)
    await install_older_procrastinate(postgres_store, "03.12")
    add_older_live_engine(postgres_store)
    async with create_worker(postgres_store) as delta:
        assert (await delta.send("hi")).output == "ok"
        assert get_last_job_migration(postgres_store).startswith("03.12.00_03_pre")
        run_query(postgres_store, "DELETE FROM engines WHERE id = 'engine_old'")
        await wait_until(lambda: get_last_job_migration(postgres_store) == JOB_MIGRATIONS[-1].name)


async def test_an_upgrade_that_would_break_a_live_engine_is_refused(postgres_store):
    await install_older_procrastinate(postgres_store, "03.04")
    add_older_live_engine(postgres_store)
    assert "Stop the old engines first" in await get_open_error(postgres_store, StoreError)
    assert get_last_job_migration(postgres_store) < "03.04"


async def test_procrastinates_later_migrations_are_applied(postgres_store):
    await install_older_procrastinate(postgres_store, "03.04")
    added = "SELECT to_regproc('procrastinate_retry_job_v2') IS NOT NULL"
    assert run_query(postgres_store, added) == [(False,)]
    async with create_worker(postgres_store) as delta:
        assert (await delta.send("hi")).output == "ok"
    assert run_query(postgres_store, added) == [(True,)]
    assert get_last_job_migration(postgres_store) == JOB_MIGRATIONS[-1].name


async def test_commits_are_synced_even_if_the_server_says_otherwise(postgres_store):
    lax = f"{postgres_store}&options=-c%20synchronous_commit%3Doff"
    async with Delta([], store=lax) as delta:
        setting = "SELECT current_setting('synchronous_commit')"
        assert await delta._runtime.run_transaction(
            "", lambda change: change.tx.fetch_one(setting)
        ) == ("on",)
