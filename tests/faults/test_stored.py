"""Stores that earlier releases left behind. `python -m proving.stored` makes them."""

import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from support import postgres
from support.running import wait_until

from delta_agents import Agent, Delta, StoreError
from delta_agents.audit import check_store
from delta_agents.store.schema import FORMAT
from delta_agents.testing import ScriptedModel
from proving import stored
from proving.stored import shop


class SqliteFixture:
    def __init__(self, path, version):
        self.store = str(path)
        path.write_bytes(stored.read_fixture("sqlite", version))

    def run(self, sql):
        with closing(sqlite3.connect(self.store)) as connection:
            connection.executescript(sql)

    def contents(self):
        return Path(self.store).read_bytes()

    @staticmethod
    def layout(store):
        with closing(sqlite3.connect(store)) as connection:
            return set(connection.execute("SELECT name, sql FROM sqlite_master"))


class PostgresFixture:
    def __init__(self, url, version):
        self._url, self.store = url, postgres.with_options(url, lease_seconds=1)
        with psycopg.connect(url) as connection:
            connection.execute(stored.read_fixture("postgres", version))

    def run(self, sql):
        postgres.run_query(self.store, sql)

    def contents(self):
        """Every row, with the transaction that last wrote it."""
        with psycopg.connect(self._url) as connection:
            tables = connection.execute(
                "SELECT tablename FROM pg_tables WHERE schemaname = 'delta'"
            )
            return {
                name: set(connection.execute(f"SELECT xmin::text, t::text FROM delta.{name} t"))
                for (name,) in tables
            }

    @staticmethod
    def layout(store):
        return set(postgres.run_query(store, POSTGRES_LAYOUT))


POSTGRES_LAYOUT = """
    SELECT table_name, column_name, data_type || is_nullable FROM information_schema.columns
    WHERE table_schema = current_schema AND table_name NOT LIKE 'procrastinate%'
    UNION SELECT tablename, indexname, split_part(indexdef, ' USING ', 2) FROM pg_indexes
    WHERE schemaname = current_schema AND tablename NOT LIKE 'procrastinate%'
    UNION SELECT '', proname, '' FROM pg_proc
    WHERE pronamespace = current_schema::regnamespace AND proname NOT LIKE 'procrastinate%'
"""


@pytest.fixture(params=range(1, FORMAT + 1), ids="format-{}".format)
def kept(request, store, tmp_path):
    """A copy of the kept store of the same kind as `store`."""
    if store.startswith("postgres"):
        with postgres.temporary_database(request.getfixturevalue("postgres_server")) as url:
            yield PostgresFixture(url, request.param)
    else:
        yield SqliteFixture(tmp_path / "kept.db", request.param)


async def test_the_work_in_a_kept_store_is_finished_and_nothing_is_repeated(kept):
    world = shop.World(hangs=False)
    async with shop.create_engine(kept.store, world) as delta:
        roots = {each.key: each.id for each in await delta.tasks(roots_only=True)}
        [approval] = await delta.approvals()
        [unknown] = await wait_until(delta.unresolved)
        [queued] = await delta.inbox("lead", key="blocked")
        assert (approval.root_id, approval.arguments) == (roots["blocked"], {"amount": 90})
        assert (unknown.task_id, unknown.arguments) == (roots["pay"], {"ref": "hang"})
        assert (await shop.take_note(delta)).task_id == roots["finished"]

        await delta.approve(approval.id)
        await delta.resolve(unknown.id, happened=True, result="paid by hand")
        await delta.resume(roots["paused"])
        retry = await delta.retry(roots["failed"], budget=shop.BUDGET)
        targets = {**roots, "failed": retry, "queued": queued.id}
        results = {name: await delta.wait(target) for name, target in targets.items()}
        [memory] = await delta.memories("clerk", key="finished", query="tea")
        [lost, asked_again] = (await delta.inspect(roots["think"])).turns
        [account] = await delta.accounts()

    assert {result.status for result in results.values()} == {"completed"}
    assert sorted(world.done) == [
        ("blocked", "refund", "90"),
        ("failed", "pay", "second"),
        ("look", "look", "hang"),
        ("paused", "refund", "40"),
        ("workflow", "look", "hang"),
        ("workflow", "pay", "rest"),
    ]
    for name, words in [
        ("blocked", "refunded 90 to c-7"),
        ("blocked", "Be brief"),
        ("queued", "Invoice 881"),
        ("pay", "paid by hand"),
        ("look", f"{roots['look']}-0"),
    ]:
        assert words in results[name].output
    assert (lost.unconfirmed, lost.cost, asked_again.unconfirmed) == (True, lost.held, False)
    assert (memory.text, account.held.tokens) == ("The customer likes green tea", 0)
    assert await check_store(kept.store) == []


async def test_conversation_in_kept_store_goes_on_with_its_calls(kept):
    model = ScriptedModel(lambda _: "Green tea.")
    async with Delta([Agent("clerk", history=True)], model, kept.store) as delta:
        await delta.send("What do I like?", key="finished")
    [request] = [each for each in model.requests if each.messages[-1].text == "What do I like?"]
    [remembered] = [call for message in request.messages for call in message.calls]
    assert (request.messages[0].text, remembered.name) == ("Note", "remember")
    assert "green tea" in remembered.arguments


async def test_a_kept_store_migrates_to_the_layout_of_a_new_one(kept, store):
    for each in (kept.store, store):
        async with Delta(store=each):
            pass
    assert kept.layout(kept.store) == kept.layout(store), (
        "a released migration was edited: put the change in a new file, and raise FORMAT"
    )


async def assert_refused_untouched(kept, words):
    before = kept.contents()
    with pytest.raises(StoreError, match=words):
        async with shop.create_engine(kept.store, shop.World(hangs=False)):
            pass
    assert kept.contents() == before


async def test_a_store_from_a_newer_release_is_refused_and_left_untouched(kept):
    is_file = isinstance(kept, SqliteFixture)
    kept.run(f"{'PRAGMA user_version' if is_file else 'UPDATE store_format SET version'} = 99")
    await assert_refused_untouched(kept, "newer release")


async def test_a_store_that_has_lost_a_table_is_refused_and_left_untouched(kept):
    kept.run("DROP TABLE guards")
    await assert_refused_untouched(kept, "damaged")
    with pytest.raises(StoreError, match="no table 'guards'"):
        await check_store(kept.store)


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_a_file_that_was_cut_short_is_refused_and_left_untouched(kept):
    Path(kept.store).write_bytes(kept.contents()[:-8192])
    await assert_refused_untouched(kept, "damaged")


@pytest.mark.parametrize("store", ["postgres"], indirect=True)
async def test_a_schema_that_was_restored_without_its_rows_is_refused_and_left_untouched(kept):
    kept.run("DELETE FROM store_format")
    assert [problem.check for problem in await check_store(kept.store)] == ["integrity"]
    await assert_refused_untouched(kept, "damaged")
