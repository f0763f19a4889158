"""Erasure removes all of one customer, and nothing of any other."""

import asyncio
import base64
import gzip
import json
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import pytest
from support.team import SteppedClock, echo_results, get_goal, get_tool_results

from delta_agents import (
    Account,
    Agent,
    Attachment,
    Budget,
    Context,
    Delta,
    Erased,
    InvalidArgumentError,
    NotFoundError,
    Phase,
    Schedule,
    SyncDelta,
    WaitForSignal,
    Workflow,
    action,
)
from delta_agents.audit import check_store
from delta_agents.server import storage, tokens
from delta_agents.store.maintenance import customer_tables
from delta_agents.testing import ScriptedModel, call

KEY, ACCOUNT, SECRET = "key-qzjann", "customer:qzjcorp", "qzjsecret"
MARKER = "qzj"
"""In the key, the account's name and every text of the erased customer."""
TOMORROW = datetime.now(UTC) + timedelta(days=1)
DAY_MS = 86_400_000


def list_user_texts(request):
    texts = [message.text for message in request.messages if message.role == "user"]
    return [text for text in texts if not text.startswith("Teammates:")]


class Reseller:
    def __init__(self):
        self.thread_started, self.thread_released = threading.Event(), threading.Event()
        self.cancelled_rooms = []
        self.requests = []

    def create_engine(self, store, **options):
        @action
        async def note(ctx: Context, text: str) -> None:
            await ctx.remember(text)

        @action(approval=True)
        async def pay(text: str) -> None: ...

        @action
        def wire(text: str) -> str:
            self.thread_started.set()
            self.thread_released.wait()
            return text

        @action(approval=lambda arguments: arguments["guest"] == "vip")
        async def cancel_room(guest: str) -> None:
            self.cancelled_rooms.append(guest)

        @action(compensate=cancel_room)
        async def book_room(guest: str) -> None: ...

        trip = Workflow("trip", [Phase("book", [book_room, WaitForSignal("paid")])])
        agents = [
            Agent("boss", history=True),
            Agent("clerk", actions=[note, pay, wire]),
            Agent("travel", actions=[book_room], workflows=[trip]),
        ]
        limit = Budget(tokens=10**8)
        accounts = [
            Account("company", limit, None),
            Account("customer:*", limit, None, parent="company"),
        ]
        model = ScriptedModel(self._build_reply)
        return Delta(agents, model, store, accounts=accounts, **options)

    def _build_reply(self, request):
        self.requests.append(request)
        if request.messages[-1].role == "tool" and get_tool_results(request):
            return echo_results(request)
        if request.agent == "boss":
            goal = list_user_texts(request)[-1].partition("\n")[0]
            return "Hello" if goal == "hello" else call("delegate", agent="clerk", goal=goal)
        verb, _, text = get_goal(request).partition("\n")[0].partition(" ")
        return call(verb, text=text)


@pytest.fixture
def reseller():
    reseller = Reseller()
    yield reseller
    reseller.thread_released.set()


@pytest.fixture
async def delta(reseller, store):
    async with reseller.create_engine(store) as delta:
        yield delta
    assert await check_store(store) == []


async def create_customer(delta, key=KEY, account=ACCOUNT, text=SECRET):
    """Leaves ended, blocked, queued and scheduled work. Returns the blocked and queued goals."""
    terms = {"key": key, "account": account, "agent": "boss"}
    await delta.set_history("boss", [{"role": "user", "content": text}], key=key)
    file = Attachment(text.encode(), "a.txt")
    await delta.send(f"note {text}", attachments=[file], idempotency_key=text, **terms)
    blocked = await delta.send(f"pay {text}", **terms)
    await delta.send_signal(blocked, "paid", text)
    queued = await delta.submit(f"note {text}", **terms)
    await delta.submit(f"note {text}", start_at=TOMORROW, **terms)
    await delta.set_schedule(text, Schedule("0 0 29 2 *"), text, **terms)
    await delta.message(text, to="travel", key=key)
    await delta.top_up_account(account, Budget(tokens=1))
    await tokens.create(delta, f"for {key} {account}", key=key)
    assert await delta.tasks(text=text, key=key)  # Fills the search index.
    return blocked, queued


async def read_tables(delta):
    def read_rows(tx):
        sql = "SELECT name FROM sqlite_master WHERE type = 'table'"
        if tx.is_postgres:
            sql = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema"
        return {name: tx.fetch_all(f"SELECT * FROM {name}") for (name,) in tx.fetch_all(sql)}

    return await delta._runtime.driver.run_query(read_rows)


async def find_tables_with(delta, *texts):
    tables = await read_tables(delta)
    return sorted(name for name, rows in tables.items() if any(t in repr(rows) for t in texts))


def find_files_with(path, text):
    """Reads in a subprocess, since closing a descriptor would drop this process's locks."""
    script = (
        "import pathlib, sys; path = pathlib.Path(sys.argv[1]);"
        "print(*(f.name for f in path.parent.rglob('*')"
        " if f.is_file() and sys.argv[2].encode() in f.read_bytes()))"
    )
    return subprocess.check_output([sys.executable, "-Sc", script, path, text], text=True).split()


async def test_every_table_is_covered_or_declared_free_of_customer_data(delta):
    declared = [
        *(rule.name for rule in customer_tables.CUSTOMER_TABLES),
        *customer_tables.TABLES_WITHOUT_CUSTOMER_DATA,
        *(
            index + suffix
            for index in customer_tables.SEARCH_INDEXES
            for suffix in customer_tables.SEARCH_INDEX_SUFFIXES
        ),
    ]
    assert len(declared) == len(set(declared))
    assert (await read_tables(delta)).keys() - set(declared) == set()
    for name in customer_tables.TABLES_WITHOUT_CUSTOMER_DATA:
        columns = await delta._runtime.driver.run_query(lambda tx, t=name: tx.list_columns(t))
        assert not {"key", "account", "task_id", "task"} & set(columns), name


async def test_erasing_an_account_removes_its_keys_and_keeps_the_totals(delta):
    await create_customer(delta, "bob", "customer:bob", "tea")
    await create_customer(delta)
    await tokens.create(delta, f"of {ACCOUNT}", account=ACCOUNT)
    await delta.create_account(Account("qzjproject", Budget(tokens=1), parent=ACCOUNT))
    task_ids = [task.id for task in await delta.tasks(key=KEY)]
    other = (await delta.export_key("bob"))["tables"]
    spent, by_agent = (await delta.get_account("company")).spent, await delta.spend("agent")

    assert await delta.erase(account=ACCOUNT) == Erased(tasks=4, messages=3, accounts=2)
    assert await find_tables_with(delta, MARKER, *task_ids) == []
    assert (await delta.export_key("bob"))["tables"] == other
    assert (await delta.get_account("company")).spent.tokens == spent.tokens > 0
    assert await delta.spend("agent") == by_agent
    assert [memory.text for memory in await delta.memories("clerk", key="bob", query="tea")] == [
        "tea"
    ]
    assert await delta.erase(account=ACCOUNT) == Erased()


async def test_erasing_a_key_keeps_the_balance_of_its_account(delta):
    await create_customer(delta, account="customer:1")
    spent = (await delta.get_account("customer:1")).spent
    assert (await delta.erase(key=KEY)).tasks == 4
    assert await find_tables_with(delta, MARKER) == []
    assert (await delta.get_account("customer:1")).spent.tokens == spent.tokens
    assert (await delta.export_key(KEY))["tables"] == {}


@pytest.mark.parametrize("terms", [{"key": "team"}, {}])
async def test_a_key_that_others_use_loses_only_the_work_of_the_account(delta, terms):
    terms = terms | {"agent": "clerk"}
    file = Attachment(SECRET.encode(), "a.txt")
    await delta.send("note tea", account="customer:bob", **terms)
    await delta.send(f"note {SECRET}", account=ACCOUNT, attachments=[file], **terms)
    await delta.send(f"pay {SECRET}", account=ACCOUNT, idempotency_key=SECRET, **terms)
    await delta.submit(f"note {SECRET}", account=ACCOUNT, **terms)
    queued = await delta.submit("note milk", account="customer:bob", **terms)

    assert (await delta.erase(account=ACCOUNT)).shared_keys == (terms.get("key"),)
    assert (await delta.wait(queued)).status == "completed"
    assert await find_tables_with(delta, MARKER) == []
    memories = await delta.memories("clerk", key=terms.get("key"))
    assert sorted(memory.text for memory in memories) == ["milk", "tea"]


async def test_an_account_leads_to_a_key_that_has_only_a_goal_with_a_start_time(delta):
    await delta.submit(SECRET, agent="boss", key=KEY, account=ACCOUNT, start_at=TOMORROW)
    await delta.erase(account=ACCOUNT)
    assert await find_tables_with(delta, MARKER) == []


async def test_an_account_leads_to_a_key_that_has_only_a_schedule(delta):
    terms = {"agent": "boss", "key": KEY, "account": ACCOUNT}
    await delta.set_schedule("digest", Schedule("0 0 29 2 *"), SECRET, **terms)
    await delta.erase(account=ACCOUNT)
    assert await find_tables_with(delta, MARKER) == []


@dataclass
class Profile:
    address: str = ""


async def test_state_handoffs_and_deferred_calls_are_exported_and_erased(engine, store):
    @action(approval=True, defer_approval=True)
    def refund(booking: str) -> None: ...

    agents = [
        Agent("desk", history=True, state_type=Profile, handoffs=["fares"]),
        Agent("fares", actions=[refund], history=True),
    ]
    replies = [call("hand_off", agent="fares"), call("refund", booking=SECRET), "Asked."]
    async with engine(agents, ScriptedModel(replies)) as delta:
        await delta.set_state("desk", Profile(SECRET), key=KEY)
        assert (await delta.send("Refund", agent="desk", key=KEY)).pending_approvals
        tables = (await delta.export_key(KEY))["tables"]
        assert {"conversation_states", "handoffs", "approvals"} <= tables.keys()
        assert (await delta.erase(key=KEY)).tasks == 2
        assert await find_tables_with(delta, MARKER) == []
    assert await check_store(store) == []


async def test_other_customers_keep_working_during_an_erasure(delta):
    await create_customer(delta)
    erasure = asyncio.create_task(delta.erase(account=ACCOUNT))

    async def send_until_erased(key):
        while not erasure.done():
            result = await delta.send("note tea", agent="clerk", key=key, account="customer:bob")
            assert result.status == "completed"

    await asyncio.gather(erasure, *map(send_until_erased, "abcd"))
    assert await find_tables_with(delta, MARKER) == []


async def test_a_key_takes_its_own_batch_and_leaves_no_text_in_a_shared_one(delta):
    items = [{"goal": f"{verb} {SECRET}", "key": KEY, "label": SECRET} for verb in ("pay", "note")]
    shared = await delta.submit_batch([*items, {"goal": "note tea", "key": "bob"}], agent="clerk")
    while not (await delta.approvals() and (await shared.get_progress()).completed):
        await asyncio.sleep(0.01)
    own = await delta.submit_batch([f"note {SECRET}"], agent="clerk", key=KEY, name=SECRET)
    task_ids = [task.id for task in await delta.tasks(key=KEY)]
    await delta.erase(key=KEY)
    assert await find_tables_with(delta, MARKER, own.id, *task_ids) == []
    assert [each.status async for each in shared.results()] == ["aborted", "aborted", "completed"]


async def test_erasing_an_account_stops_and_removes_its_running_batch(delta):
    items = [f"note {SECRET} {index}" for index in range(40)]
    batch = await delta.submit_batch(items, agent="clerk", account=ACCOUNT, concurrency=2)
    while not (await batch.get_progress()).completed:
        await asyncio.sleep(0.005)
    await delta.erase(account=ACCOUNT)
    assert await find_tables_with(delta, MARKER, batch.id) == []


async def test_an_export_has_each_table_in_which_the_key_has_text(delta):
    await create_customer(delta, "bob", "customer:bob", "tea")
    await create_customer(delta, account="customer:1")
    export = await delta.export_key(KEY)
    tables = json.loads(json.dumps(export))["tables"]
    indexes = customer_tables.SEARCH_INDEXES
    stored = {
        name for name in await find_tables_with(delta, MARKER) if not name.startswith(indexes)
    }
    assert stored <= tables.keys()
    assert [row["text"] for row in tables["memories"]] == [SECRET]
    assert base64.b64decode(tables["attachments"][0]["data"]) == SECRET.encode()
    assert "digest" not in tables["access_tokens"][0]
    assert "bob" not in json.dumps(export)


async def test_a_late_outcome_restores_nothing(reseller, store):
    async with reseller.create_engine(store) as worker, Delta(store=store) as client:
        await worker.submit(f"wire {SECRET}", agent="clerk", key=KEY, account=ACCOUNT)
        await asyncio.to_thread(reseller.thread_started.wait)
        await client.erase(account=ACCOUNT)
        reseller.thread_released.set()
    async with Delta(store=store) as client:
        assert await find_tables_with(client, MARKER) == []
        assert (await client.get_account("company")).held.tokens == 0
    assert await check_store(store) == []


async def test_callers_in_another_engine_stop_waiting(delta, store):
    blocked, queued = await create_customer(delta)

    async def read_events():
        return [event async for event in delta.events(blocked.task_id)]

    follower = asyncio.create_task(read_events())
    waiters = [asyncio.create_task(delta.wait(r, until_ended=True)) for r in (blocked, queued)]
    await asyncio.sleep(0.05)
    async with Delta(store=store) as client:
        await client.erase(key=KEY)
    first, second = await asyncio.gather(*waiters, return_exceptions=True)
    assert isinstance(first, NotFoundError) or first.status == "aborted"
    assert isinstance(second, NotFoundError)
    assert await follower


async def test_the_caches_of_another_engine_do_not_show_erased_text(delta, reseller, store):
    subscriber = delta.events()
    first_event = asyncio.create_task(anext(subscriber))
    await delta.send("hello", agent="boss", key="bob")
    await first_event
    start = await delta.last_event_id()
    await delta.send(f"note {SECRET}", agent="boss", key=KEY)
    async with Delta(store=store) as client:
        await client.erase(key=KEY)
    await delta.send("hello", agent="boss", key=KEY)
    assert list_user_texts(reseller.requests[-1]) == ["hello"]
    later_subscriber = delta.events(after=start)
    assert SECRET not in repr(await anext(later_subscriber))
    await asyncio.gather(subscriber.aclose(), later_subscriber.aclose())


@pytest.mark.parametrize(("guest", "is_undone"), [("ann", True), ("vip", False)])
async def test_steps_are_undone_first_unless_that_needs_a_person(delta, reseller, guest, is_undone):
    trip = await delta.submit(workflow="trip", agent="travel", input={"guest": guest}, key=KEY)
    async for event in delta.events(trip.task_id):
        if event.kind == "waiting":
            break
    erased = await delta.erase(key=KEY)
    assert reseller.cancelled_rooms == [guest] * is_undone
    assert erased.unfinished_compensations == (() if is_undone else (trip.task_id,))
    assert await find_tables_with(delta, MARKER) == []


ERASE_AND_DIE = """
import asyncio, os, sys
from delta_agents import Delta
from delta_agents.runtime.operations import erasure

erasure.TASKS_PER_TRANSACTION = 1

async def main(store, account):
    async with Delta(store=store) as delta:
        kill = lambda commit: getattr(commit.value, "task_count", 0) and os.kill(os.getpid(), 9)
        delta._runtime.worker.transactions.commit_listeners.append(kill)
        await delta.erase(account=account)

asyncio.run(main(*sys.argv[1:]))
"""


async def test_an_erasure_that_was_killed_leaves_a_sound_store_and_runs_again(delta, store):
    await create_customer(delta)
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", ERASE_AND_DIE, store, ACCOUNT
    )
    assert await process.wait() != 0
    assert len(await delta.tasks(key=KEY)) == 2
    assert await check_store(store) == []
    await delta.erase(account=ACCOUNT)
    assert await find_tables_with(delta, MARKER) == []


HOLD_OPEN = """
import sys
from delta_agents import SyncDelta

with SyncDelta(store=sys.argv[1]) as delta:
    print(len(delta.tasks()), flush=True)
    sys.stdin.readline()
    print(len(delta.tasks()), flush=True)
"""


async def test_no_byte_remains_on_sqlite_while_another_process_has_it_open(reseller, tmp_path):
    path = tmp_path / "delta.db"
    async with reseller.create_engine(path) as delta:
        await create_customer(delta, "bob", "customer:bob", "tea")
        await create_customer(delta)
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", HOLD_OPEN, path, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert await process.stdout.readline() == b"8\n"
        await delta.erase(account=ACCOUNT, vacuum=False)
        assert find_files_with(path, MARKER) != []
        await delta.erase(account=ACCOUNT)
        assert find_files_with(path, MARKER) == []
        assert (await process.communicate(b"\n"))[0] == b"4\n"
        assert (await delta.send("note milk", agent="clerk", key="eve")).status == "completed"
    assert await check_store(path) == []


def test_no_byte_remains_of_rows_and_free_pages_of_format_1(tmp_path):
    path = tmp_path / "delta.db"
    fixture = Path(__file__).parents[1] / "faults" / "stores" / "format-1.sqlite.db.gz"
    path.write_bytes(gzip.decompress(fixture.read_bytes()))
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("PRAGMA secure_delete = OFF")
        sql = "SELECT key, json_extract(facts, '$.account') AS a FROM tasks WHERE a IS NOT NULL"
        key, account = connection.execute(sql).fetchone()
        connection.execute("INSERT INTO attachments VALUES (?, '', ?)", (key, b"qzj" * 100_000))
        connection.execute("DELETE FROM attachments WHERE digest = ''")
        sql = "SELECT id FROM tasks WHERE json_extract(facts, '$.account') = ?"
        (task_id,) = connection.execute(sql, (account,)).fetchone()
    with SyncDelta(store=path) as delta:
        assert find_files_with(path, MARKER) != []
        assert delta.erase(account=account).tasks > 0
        assert find_files_with(path, MARKER) == find_files_with(path, task_id) == []
    assert asyncio.run(check_store(path)) == []


async def test_no_statement_of_an_erasure_scans_a_table_that_grows(reseller):
    statements = []
    async with reseller.create_engine(":memory:") as delta:
        await create_customer(delta)
        connection = delta._runtime.driver._writer.connection
        connection.set_trace_callback(statements.append)
        await delta.erase(account=ACCOUNT)
        connection.set_trace_callback(None)
        scans = {
            (detail, sql)
            for sql in statements
            if sql.startswith(("SELECT", "UPDATE", "DELETE")) and "'main'" not in sql
            for *_, detail in connection.execute(f"EXPLAIN QUERY PLAN {sql}")
            if detail.startswith("SCAN") and "INDEX" not in detail
        }
    growing = {rule.name for rule in customer_tables.CUSTOMER_TABLES}
    growing -= {"access_tokens", "account_declarations"}
    assert [scan for scan in scans if scan[0].split()[1] in growing] == []


@pytest.mark.parametrize("terms", [{}, {"key": ""}, {"key": 7}, {"account": " "}])
async def test_erase_raises_without_a_valid_name(terms):
    async with Delta(store=":memory:") as delta:
        with pytest.raises(InvalidArgumentError):
            await delta.erase(**terms)


async def test_retention_prunes_and_folds_spend_but_keeps_who_owns_a_key(reseller, store):
    clock = SteppedClock()
    async with reseller.create_engine(store, clock=clock) as delta:
        await delta.send("hello", agent="boss", key="gone", account="customer:1")
        await delta.send("hello", agent="boss", key="recent")
        await delta.send(f"note {SECRET}", agent="clerk", key=KEY, account=ACCOUNT)
        await delta.send("pay 1", agent="clerk", key="live")
        clock.advance_time(3 * DAY_MS)
        await delta.send("note tea", agent="clerk", key="recent")
        totals = [await delta.spend(by) for by in ("agent", "day", "account")]
    async with reseller.create_engine(store, clock=clock, retention_days=2) as delta:
        while await delta.spend("key", key="recent", until=date.fromisoformat(totals[1][0].name)):
            await asyncio.sleep(0.01)
        while [line.name for line in await delta.spend("key")] != [None, "live", "recent"]:
            await asyncio.sleep(0.01)
        assert [await delta.spend(by) for by in ("agent", "day", "account")] == totals
        assert sorted(task.goal for task in await delta.tasks()) == ["note tea", "pay 1"]
        assert await find_tables_with(delta, "'gone'") == []
        assert not await storage.is_key_within(delta, KEY, "customer:1")
        assert await check_store(store) == []
        await delta.erase(account=ACCOUNT)
        assert await find_tables_with(delta, MARKER) == []
