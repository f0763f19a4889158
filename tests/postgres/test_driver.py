"""The driver's contract, where the engine's own behaviour would not show a fault in it."""

import asyncio
import threading
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
from support.postgres import run_query
from support.relay import Relay
from support.running import wait_until

from delta_agents import Account, Agent, Budget, Delta, StoreError
from delta_agents.governance.accounts import Balance
from delta_agents.governance.amount import Amount
from delta_agents.governance.ledger import Ledger
from delta_agents.store.billing import balances
from delta_agents.store.opening import create_driver
from delta_agents.store.postgres.pipeline import PipelinedConnection
from delta_agents.store.tasks import journal
from delta_agents.testing import ScriptedModel, call


class Heard:
    def __init__(self):
        self.changes = 0
        self.offers = []

    def notify_store_changed(self):
        self.changes += 1

    def is_busy(self):
        return True

    def handle_scheduled_job(self):
        pass

    async def offer_task(self, task_id):
        self.offers.append(task_id)


@asynccontextmanager
async def opened(store, heard=None):
    driver = create_driver(store)
    await driver.open(heard or Heard())
    try:
        yield driver
    finally:
        await driver.close()


def run_write(driver, key, work):
    return driver.run_transaction(key, work, lambda _: None)


def add_row(name, tx):
    tx.execute("INSERT INTO cursors (name, position) VALUES (?, 0)", (name,))


async def list_names(driver):
    return {
        name
        for (name,) in await driver.run_query(lambda tx: tx.fetch_all("SELECT name FROM cursors"))
    }


def raises_at_once(tx):
    add_row("bad", tx)
    tx.execute_shared("INSERT INTO cursors (name, position) VALUES ('tallied', 0)", ())
    raise LookupError


def raises_after_a_read(tx):
    add_row("bad", tx)
    tx.fetch_all("SELECT * FROM cursors")
    raise LookupError


def breaks_a_constraint(tx):
    add_row("bad", tx)
    add_row("bad", tx)


def changes_no_row(tx):
    add_row("bad", tx)
    tx.change_one("UPDATE cursors SET position = 1 WHERE name = ?", ("absent",))


def changes_two_rows(tx):
    add_row("bad", tx)
    add_row("bad too", tx)
    tx.change_one("UPDATE cursors SET position = 1 WHERE name IN (?, ?)", ("bad", "bad too"))


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (raises_at_once, LookupError),
        (raises_after_a_read, LookupError),
        (breaks_a_constraint, StoreError),
        (changes_no_row, StoreError),
        (changes_two_rows, StoreError),
    ],
)
async def test_a_failing_write_leaves_nothing_and_spares_its_batch(store, bad, error):
    works = [partial(add_row, "before"), bad, partial(add_row, "after")]
    committed = []
    async with opened(store) as driver:
        first, failure, last = await asyncio.gather(
            *(
                driver.run_transaction(str(n), work, committed.append)
                for n, work in enumerate(works)
            ),
            return_exceptions=True,
        )
        assert (first, type(failure), last, len(committed)) == (None, error, None, 2)
        assert await list_names(driver) == {"before", "after"}


async def test_a_write_that_hides_the_databases_error_is_not_called_committed(postgres_store):
    def hides(tx):
        add_row("lost", tx)
        with suppress(Exception):
            tx.fetch_one("SELECT 1 / 0")

    async with opened(postgres_store) as driver:
        with pytest.raises(StoreError, match="division by zero"):
            await run_write(driver, "", hides)
        assert await list_names(driver) == set()


async def test_any_text_comes_back_as_it_was_stored(store):
    texts = {"a\0b", "a\x010b", "\x01\x011\0", "a", "what? 100% '$1' \\ \U0001f600"}
    async with opened(store) as driver:
        await asyncio.gather(*(run_write(driver, text, partial(add_row, text)) for text in texts))
        assert await list_names(driver) == texts


async def test_shared_locks_taken_in_opposite_orders_exclude_and_never_deadlock(postgres_store):
    def count(order, tx):
        for name in order:
            tx.acquire_lock(name)
            [(seen,)] = tx.fetch_all("SELECT position FROM cursors WHERE name = ?", (name,))
            tx.change_one("UPDATE cursors SET position = ? WHERE name = ?", (seen + 1, name))

    async def many(driver, order):
        for _ in range(40):
            await run_write(driver, order, partial(count, order))

    deadlocks = "SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()"
    before = run_query(postgres_store, deadlocks)
    async with opened(postgres_store) as one, opened(postgres_store) as other:
        await asyncio.gather(*(run_write(one, "", partial(add_row, name)) for name in "abc"))
        await asyncio.gather(many(one, "abc"), many(other, "cba"), many(other, "bac"))
    assert run_query(postgres_store, "SELECT position FROM cursors") == [(120,)] * 3
    assert run_query(postgres_store, deadlocks) == before


async def test_the_horizon_waits_for_a_lower_id_that_commits_later(postgres_store):
    drawn, release = threading.Event(), threading.Event()

    def append(task, tx):
        tx.fetch_one(f"{journal.INSERT} RETURNING id", (task, 1, 0, "note", "{}"))
        if task == 1:
            drawn.set()
            release.wait()

    async with opened(postgres_store) as driver:
        slow = asyncio.create_task(run_write(driver, "slow", partial(append, 1)))
        try:
            await wait_until(drawn.is_set)
            await run_write(driver, "quick", partial(append, 2))
            horizon = asyncio.create_task(driver.get_journal_horizon())
            assert not (await asyncio.wait([horizon], timeout=0.15))[0]
        finally:
            release.set()
        assert await horizon >= 2
        await slow


async def test_an_announcement_reaches_other_engines_only(postgres_store):
    mine, theirs = Heard(), Heard()
    async with opened(postgres_store, mine) as driver, opened(postgres_store, theirs):
        await wait_until(
            lambda: mine.changes and theirs.changes
        )  # Each looks once it is listening.
        await run_write(driver, "", lambda tx: tx.announce_commit())
        await wait_until(lambda: theirs.changes == 2)
    assert mine.changes == 1


async def test_a_hint_is_a_job_that_commits_with_its_write_and_is_then_deleted(postgres_store):
    def hint_and_fail(tx):
        tx.hint_runnable("task_failed", "clerk")
        tx.fetch_one("SELECT 1")
        raise LookupError

    long_name, heard = "x" * 64, Heard()
    jobs = partial(run_query, postgres_store, "SELECT args ->> 'task_id' FROM procrastinate_jobs")
    async with opened(postgres_store) as client, opened(postgres_store, heard) as worker:
        await worker.register_engine("engine_1", ["clerk", long_name])
        with pytest.raises(LookupError):
            await run_write(client, "", hint_and_fail)
        await run_write(client, "", lambda tx: tx.hint_runnable("task_other", "x" * 63))
        await run_write(client, "", lambda tx: tx.hint_runnable("task_mine", long_name))
        await wait_until(lambda: jobs() == [("task_other",)])
    assert heard.offers == ["task_mine"]


async def test_an_engine_whose_row_was_removed_joins_again(postgres_store):
    async with opened(postgres_store) as driver:
        await driver.register_engine("engine_1", ["clerk"])
        assert driver.holds_lease()
        run_query(postgres_store, "DELETE FROM engines")
        rows = await wait_until(
            partial(run_query, postgres_store, "SELECT id, agents FROM engines")
        )
        assert rows == [("engine_1", '["clerk"]')]
        await wait_until(driver.holds_lease)
    assert run_query(postgres_store, "SELECT * FROM engines") == []


@pytest.mark.parametrize(("lost", "runs"), [("request", 2), ("answer", 1)])
async def test_a_commit_cut_short_happens_exactly_once(own_store, lost, runs):
    ran, committed = [], []

    def count(tx):
        ran.append(1)
        tx.execute("UPDATE cursors SET position = position + 1, holder = ?", ("marked",))

    async with Relay(own_store) as relay, opened(relay.url) as driver:
        await run_write(driver, "", partial(add_row, "counter"))
        relay.cuts[b"marked"] = lost
        await driver.run_transaction("", count, committed.append)
    assert (relay.cuts, len(ran), len(committed)) == ({}, runs, 1)
    assert run_query(own_store, "SELECT position FROM cursors") == [(1,)]


@pytest.mark.parametrize("then", ["writes", "reads", "raises", "does nothing"])
async def test_a_step_that_wrongly_presumed_its_task_unchanged_is_taken_again(postgres_store, then):
    def step(tx):
        if not tx.has_version(1, task_id, 0):
            return "changed"
        if then == "raises":
            raise LookupError
        if then != "does nothing":
            add_row("stale", tx)
        if then == "reads":
            tx.fetch_all("SELECT * FROM cursors")
        return "unchanged"

    async with Delta([Agent("clerk")], ScriptedModel([]), postgres_store, work=False) as delta:
        task_id = (await delta.submit("Go")).task_id
    async with opened(postgres_store) as driver:
        for _ in range(2):
            assert await run_write(driver, "", lambda tx: tx.has_version(1, task_id, 0))
        run_query(postgres_store, "UPDATE tasks SET version = 1")
        assert await run_write(driver, "", step) == "changed"
        assert await list_names(driver) == set()


@pytest.mark.parametrize(("account", "trips_per_commit"), [(None, 1), ("customer:1", 2)])
async def test_each_commit_of_a_plain_step_has_minimal_round_trips(
    postgres_store, monkeypatch, account, trips_per_commit
):
    budget = Budget(tokens=1_000_000)
    accounts = [Account("shop", budget), Account("customer:*", budget, parent="shop")]
    trips, send = [], PipelinedConnection.run_pipeline

    def counting(wire, *statements):
        trips.append(threading.current_thread().name.startswith("delta-write"))
        return send(wire, *statements)

    async def work(n: int) -> int:
        return n

    async def trips_for(steps):
        trips.clear()
        model = ScriptedModel([*(call("work", n=n) for n in range(steps)), "Done"])
        async with Delta(
            [Agent("clerk", actions=[work])], model, postgres_store, accounts=accounts
        ) as delta:
            (await delta.send("Go", budget=budget, account=account)).raise_for_status()
        return sum(trips)

    monkeypatch.setattr(PipelinedConnection, "run_pipeline", counting)
    # A sweep may add a step to either run.
    assert await trips_for(42) - await trips_for(2) < (2 * trips_per_commit + 0.5) * 40


async def test_task_start_takes_four_round_trips(postgres_store, monkeypatch):
    trips, send = [], PipelinedConnection.run_pipeline

    def record_trip(connection, *statements):
        trips.append(threading.current_thread().name.startswith("delta-write"))
        return send(connection, *statements)

    async with Delta([Agent("clerk")], ScriptedModel([]), postgres_store, work=False) as delta:
        monkeypatch.setattr(PipelinedConnection, "run_pipeline", record_trip)
        await delta.submit("Go")
        assert sum(trips) == 4


@pytest.mark.parametrize(("suffix", "statement_count"), [("", 3), (" ON CONFLICT DO NOTHING", 9)])
async def test_execute_many_combines_rows_of_plain_inserts(postgres_store, suffix, statement_count):
    rows = [(f"cursor{index}", index) for index in range(9)]

    def insert_rows(tx):
        tx.execute_many(f"INSERT INTO cursors (name, position) VALUES (?, ?){suffix}", rows)
        return tx.changes

    async with opened(postgres_store) as driver:
        assert await run_write(driver, "", insert_rows) == statement_count
    assert run_query(postgres_store, "SELECT name, position FROM cursors ORDER BY name") == rows


SELECT_POSITION = "SELECT position FROM cursors WHERE name = ?"


async def test_fetch_shared_sees_earlier_writes_of_its_batch(store):
    def increment_position(tx):
        [(position,)] = tx.fetch_shared(SELECT_POSITION, ("counter",))
        tx.execute("UPDATE cursors SET position = ?", (position + 1,))
        return position

    async with opened(store) as driver:
        await run_write(driver, "", partial(add_row, "counter"))
        writes = (run_write(driver, key, increment_position) for key in "abc")
        assert await asyncio.gather(*writes) == [0, 1, 2]


async def test_fetch_shared_reads_again_after_a_lock_is_acquired(postgres_store):
    def read_around_lock(tx):
        first = tx.fetch_shared(SELECT_POSITION, ("counter",))
        run_query(postgres_store, "UPDATE cursors SET position = 1")
        cached = tx.fetch_shared(SELECT_POSITION, ("counter",))
        tx.acquire_lock("counter")
        return [*first, *cached, *tx.fetch_shared(SELECT_POSITION, ("counter",))]

    async with opened(postgres_store) as driver:
        await run_write(driver, "", partial(add_row, "counter"))
        assert await run_write(driver, "", read_around_lock) == [(0,), (0,), (1,)]


async def test_merged_increments_check_a_hold_before_a_later_overrun(postgres_store):
    period, ledger = ("shop", ""), Ledger(Budget(tokens=100))

    def hold_tokens(tx):
        assumption = balances.build_assumption(ledger, True, None, None)
        balances.post_change(tx, period, Balance(held=Amount(50)), assumption)

    def spend_tokens(tx):
        balances.post_change(tx, period, Balance(spent=Amount(500)))

    def spend_and_fail(tx):
        spend_tokens(tx)
        raise LookupError

    def read_totals(tx):
        balance = balances.read_balance(tx, period)
        return balance.held.tokens, balance.spent.tokens

    works = [hold_tokens, hold_tokens, spend_and_fail, spend_tokens, read_totals]
    async with opened(postgres_store) as driver:
        writes = (run_write(driver, str(n), work) for n, work in enumerate(works))
        *_, pending_totals = await asyncio.gather(*writes, return_exceptions=True)
        assert pending_totals == await driver.run_query(read_totals) == (100, 500)
