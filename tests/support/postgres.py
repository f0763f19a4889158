"""A throwaway PostgreSQL cluster from the machine's binaries, for tests, benchmarks and the soak.

with Cluster(durable=True) as cluster, database(cluster.url) as url:
    ...
    cluster.restart()
"""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import psycopg

from delta_agents.store.postgres.address import Address
from delta_agents.store.postgres.database import DedicatedConnection
from delta_agents.store.postgres.migration import migrate_schema

MISSING = "PostgreSQL is not installed: install it, or set DELTA_TEST_POSTGRES to a server's URL"
# The server refuses to run as root.
AS_SERVER = {"user": "postgres", "group": "postgres"} if os.geteuid() == 0 else {}
# Differs once a table, an index or the format was changed, or the journal has grown large.
_SHAPE = """
    SELECT array_agg(xmin::text ORDER BY oid), pg_relation_size('{schema}.journal') > 1e6,
        (SELECT array_agg(f::text) FROM {schema}.store_format f)
    FROM pg_class WHERE relnamespace = '{schema}'::regnamespace
"""
_EMPTY = """
DO $$ DECLARE each record; BEGIN
    SET LOCAL search_path = {schema};
    FOR each IN SELECT oid::regclass AS name, relkind FROM pg_class
        WHERE relnamespace = '{schema}'::regnamespace AND relname <> 'store_format'
    LOOP
        IF each.relkind = 'S' THEN
            PERFORM setval(each.name, 1, false);
        ELSIF each.relkind = 'r' AND pg_relation_size(each.name) > 0 THEN
            EXECUTE format('DELETE FROM %s', each.name);
        END IF;
    END LOOP;
END $$
"""


def find_binaries():
    """The folder of the newest server's programs, or None."""
    debian = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    found = max(debian, key=lambda path: float(path.parts[-3]), default=shutil.which("initdb"))
    return Path(found).resolve().parent if found else None


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def create_server_directory():
    directory = Path(tempfile.mkdtemp(prefix="delta-postgres-"))
    if AS_SERVER:
        shutil.chown(directory, **AS_SERVER)
    return directory


def with_options(url, **options):
    """The URL with further options. Of two with one name, the later counts."""
    return f"{url}{'&' if '?' in url else '?'}{urlencode(options)}"


class Cluster:
    """`postgres` logs in without a password; any other user needs one."""

    def __init__(self, durable=False, **settings):
        self.port = find_free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self.running = False
        self._settings = {
            "port": self.port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "",
            "max_connections": 200,
            **({} if durable else {"fsync": "off", "full_page_writes": "off"}),
            **settings,
        }

    def __enter__(self):
        if find_binaries() is None:
            raise RuntimeError(MISSING)
        self.directory = create_server_directory()
        self.data = self.directory / "data"
        try:
            self._run_program(
                "initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"
            )
            with (self.data / "postgresql.conf").open("a") as file:
                file.writelines(f"{name} = '{value}'\n" for name, value in self._settings.items())
            (self.data / "pg_hba.conf").write_text(
                "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
            )
            self.start_server()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop_server("immediate")
        shutil.rmtree(self.directory)

    def start_server(self):
        if not self.running:
            self._run_program("pg_ctl", "start", "-l", self.directory / "log")
            self.running = True

    def stop_server(self, mode="fast"):
        """`immediate` is a crash: the next start recovers from the log."""
        if self.running:
            self._run_program("pg_ctl", "stop", "-m", mode)
            self.running = False

    def restart_server(self, mode="fast"):
        self.stop_server(mode)
        self.start_server()

    def _run_program(self, program, *arguments):
        command = [find_binaries() / program, "-D", self.data, *arguments]
        done = subprocess.run(
            command, cwd=self.directory, capture_output=True, text=True, check=False, **AS_SERVER
        )
        if done.returncode:
            log = self.directory / "log"
            raise RuntimeError(f"{program}: {done.stderr}{log.read_text() if log.exists() else ''}")


def run_query(url, sql, parameters=None):
    """Run SQL beside the engine, in the schema of the store that the URL names."""
    address = Address(url)
    options = {**address.options, "options": f"-c search_path={address.schema}"}
    with psycopg.connect(autocommit=True, **options) as connection:
        cursor = connection.execute(sql, parameters)
        return cursor.fetchall() if cursor.description else []


def generate_name():
    return f"delta_test_{uuid.uuid4().hex[:12]}"


@contextmanager
def temporary_database(server_url, options=""):
    """The URL of a new, empty database, which is dropped on the way out."""
    name = generate_name()
    run_query(server_url, f"CREATE DATABASE {name} {options}")
    try:
        yield urlsplit(server_url)._replace(path=f"/{name}").geturl()
    finally:
        run_query(server_url, f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def temporary_schema(server_url, **options):
    """The URL of a store that does not exist yet. A schema is quicker to make than a database."""
    name = generate_name()
    try:
        yield with_options(server_url, schema=name, **options)
    finally:
        run_query(server_url, f"DROP SCHEMA IF EXISTS {name} CASCADE")


class StorePool:
    """Lends empty stores. Emptying a schema costs a small part of making one, so one is reused."""

    def __init__(self, server_url):
        self._url = server_url
        self._connection = None
        self._spares = []

    @contextmanager
    def borrow_store(self, **options):
        name, shape = self._spares.pop() if self._spares else self._create_store()
        try:
            yield with_options(self._url, schema=name, **options)
        finally:
            # Under a new name, it is out of reach of any engine that the test left open.
            spare = generate_name()
            self._run_sql(f"ALTER SCHEMA {name} RENAME TO {spare}")
            if self._read_schema_shape(spare) == shape:
                self._run_sql(_EMPTY.replace("{schema}", spare))
                self._spares.append((spare, shape))
            else:
                self._run_sql(f"DROP SCHEMA {spare} CASCADE")

    def close(self):
        for name, _ in self._spares:
            self._run_sql(f"DROP SCHEMA {name} CASCADE")
        if self._connection:
            self._connection.close()

    def _create_store(self):
        name = generate_name()
        address = Address(with_options(self._url, schema=name))
        with closing(DedicatedConnection(address)) as line, line.begin_transaction() as tx:
            migrate_schema(tx, address)
            tx.commit()
        return name, self._read_schema_shape(name)

    def _read_schema_shape(self, name):
        return self._run_sql(_SHAPE.replace("{schema}", name)).fetchone()

    def _run_sql(self, sql):
        with suppress(psycopg.OperationalError):  # A test may have restarted the server.
            if self._connection:
                return self._connection.execute(sql)
        self._connection = psycopg.connect(autocommit=True, **Address(self._url).options)
        return self._connection.execute(sql)
