import asyncio
import sqlite3
import tracemalloc
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
from support import postgres
from support.running import wait_until

from delta_agents import Account, Agent, Budget, Context, Cost, Delta, StoreError, action, audit
from delta_agents.audit import check_store
from delta_agents.testing import ScriptedModel, call

DONE, CHILD = """goal = '"Pay"'""", """goal = '"Pay 5"'"""
WAITING, ASKING = """goal = '"Pay more"'""", """goal = '"Pay 500"'"""
ENTRY = "task IN (SELECT n FROM tasks WHERE {}) AND kind = '{}'"
NO_HOLDS = "},{}]"
COPY_START = (
    "UPDATE journal SET kind = 'call_started', data = (SELECT data FROM journal WHERE {})"
    f" WHERE {ENTRY.format(CHILD, 'completed')}"
)

DAMAGE = {
    "a ledger that disagrees with its journal": (
        "ledger",
        f"""UPDATE tasks SET ledger = replace(ledger, '"tokens":', '"tokens":1') WHERE {DONE}""",
    ),
    "a missing journal entry": (
        "journal",
        f"DELETE FROM journal WHERE {ENTRY.format(DONE, 'delegated')}",
    ),
    "a journal without its task": ("journal", f"DELETE FROM tasks WHERE {CHILD}"),
    "a subtask without its parent": ("tree", f"DELETE FROM tasks WHERE {DONE}"),
    "spend past the budget with no overrun": (
        "budget",
        f"UPDATE tasks SET facts = replace(facts, '[50000,', '[5,') WHERE {DONE}",
    ),
    "a hold of an ended task": (
        "holds",
        f"""UPDATE tasks SET ledger = replace(ledger, '{NO_HOLDS}',
            '}},{{"subtask 9":["subtask","clerk",{{}}]}}]') WHERE {DONE}""",
    ),
    "a hold that no entry made": (
        "holds",
        f"""UPDATE tasks SET ledger = replace(ledger, '{NO_HOLDS}',
            '}},{{"model":["model","m",{{}}]}}]') WHERE {ASKING}""",
    ),
    "a subtask with more than its parent holds": (
        "funding",
        f"""UPDATE tasks SET facts = replace(facts, '"budget":[', '"budget":[1') WHERE {ASKING}""",
    ),
    "a subtask without its delegation": ("funding", "DELETE FROM delegations"),
    "three active subtasks": (
        "slots",
        (
            "INSERT INTO delegations (key, parent_id, parent_agent, ref, agent, funded, assignment)"
            " SELECT d.key, d.parent_id, parent_agent, t.id, d.agent, 1, ''"
            " FROM delegations d, tasks t"
        ),
    ),
    "a subtask with a wider scope": (
        "scope",
        f"""UPDATE journal SET data = replace(data, '["pay"]', '["pay","steal"]')
            WHERE {ENTRY.format(CHILD, "created")}""",
    ),
    "a call out of scope": (
        "scope",
        f"""UPDATE journal SET data = replace(data, '["pay"]', '[]')
            WHERE {ENTRY.format(CHILD, "created")}""",
    ),
    "a call that nobody approved": (
        "approval",
        f"""UPDATE journal SET kind = 'call_started' WHERE {ENTRY.format(ASKING, "blocked")};
            UPDATE journal SET data = '{{"call":0,"action":"pay"}}'
            WHERE {ENTRY.format(ASKING, "call_started")}""",
    ),
    "a subtask in another key": ("key", f"UPDATE tasks SET key = 'other' WHERE {CHILD}"),
    "an approval in another key": ("key", "UPDATE approvals SET key = 'other'"),
    "a queue with no active task": ("queue", "UPDATE messages SET recipient = 'idle'"),
    "a blocked task with nothing to decide": ("stuck", "DELETE FROM approvals"),
    "a task that nobody will run": (
        "stuck",
        f"""UPDATE tasks SET facts = replace(facts, '"block":', '"defaulted":') WHERE {ASKING}""",
    ),
    "a wait cycle": (
        "stuck",
        (
            "INSERT INTO delegations (key, parent_id, parent_agent, ref, agent, assignment)"
            f" SELECT key, id, agent, '7', 'lead', '' FROM tasks WHERE {ASKING}"
        ),
    ),
    "a status that its journal does not have": (
        "status",
        f"UPDATE tasks SET status = 'failed' WHERE {DONE}",
    ),
    "a second start of an action": ("once", COPY_START.format(ENTRY.format(CHILD, "call_started"))),
    "a clock that runs with nothing executing": (
        "clock",
        f"""UPDATE tasks SET facts = replace(facts, '"claims":', '"clock_users":')
            WHERE {WAITING}""",
    ),
    "an account that holds too much": ("account", "UPDATE account_periods SET held = spent"),
    "an account whose parent is missing": ("account", "UPDATE accounts SET parent = 'absent'"),
    "an account that is its own parent": ("account", "UPDATE accounts SET parent = name"),
    "an account that spent too little": ("account", "UPDATE account_periods SET spent = '{}'"),
    "a key's spend that is too low": ("spend", "UPDATE spend_by_key SET tokens = 1"),
    "a spend total that is too high": ("spend", "UPDATE spend SET tokens = tokens + 1"),
    "a row that is not JSON": ("unreadable", f"UPDATE tasks SET facts = 'oops' WHERE {DONE}"),
    "a total that is not JSON": ("unreadable", "UPDATE account_periods SET held = 'oops'"),
}


@action(approval=lambda arguments: arguments["amount"] > 50)
async def pay(amount: int) -> str:
    return "Paid"


def choose_reply(request):
    goal = request.messages[0].text
    if request.messages[-1].role == "tool" or any(each.calls for each in request.messages):
        return "Done"
    if request.agent == "lead":
        return call("delegate", agent="clerk", goal="Pay 500" if "more" in goal else "Pay 5")
    return call("pay", amount=int(goal.split()[1]))


def create_team(store):
    agents = [Agent("lead"), Agent("clerk", actions=[pay])]
    accounts = [Account("shop", Budget(tokens=1_000_000))]
    return Delta(agents, ScriptedModel(choose_reply), store, accounts=accounts)


@pytest.fixture
async def used(store):
    """A finished tree, one that waits for an approval, and a goal queued behind that."""
    async with create_team(store) as delta:
        for goal in ("Pay", "Pay more", "Later"):
            await delta.send(goal, agent="lead", key="k", account="shop", budget=Budget(50_000))
    return store


def run_sql(store, sql):
    if store.startswith("postgres"):
        postgres.run_query(store, sql)
    else:
        with closing(sqlite3.connect(store)) as connection:
            connection.executescript(sql)


async def test_a_sound_store_has_no_problems_before_or_after_pruning(used):
    assert await check_store(used) == []
    async with create_team(used) as delta:
        await delta.send("Pay", agent="lead", key="last", budget=Budget(50_000))
        assert (await delta.prune(timedelta(0))).trees == 2
    assert await check_store(used) == []


@pytest.mark.parametrize("damage", DAMAGE)
async def test_the_audit_finds(used, damage):
    check, sql = DAMAGE[damage]
    run_sql(used, sql)
    assert check in {problem.check for problem in await check_store(used)}


async def test_a_recorded_overrun_is_no_problem(engine, store):
    @action
    async def splurge(ctx: Context) -> str:
        ctx.report(Cost(tokens=1_000_000))
        return "Spent"

    async with engine([Agent("a", actions=[splurge])], ScriptedModel([call("splurge")])) as delta:
        assert (await delta.send("Go")).spent.tokens > 1_000_000
    assert await check_store(store) == []


async def test_a_store_with_calls_in_flight_has_no_problems(engine, store):
    model = ScriptedModel(lambda _: asyncio.sleep(1000))
    async with engine([Agent("a")], model, drain_ms=0) as delta:
        await delta.submit("Go")
        await wait_until(lambda: model.request_count)
        assert await check_store(store) == []


async def test_a_missing_store_is_refused_and_not_created(missing_store):
    for _ in range(2):
        with pytest.raises(StoreError, match="there is no store"):
            await check_store(missing_store)


async def test_a_store_from_a_newer_release_is_refused(used):
    on_postgres = used.startswith("postgres")
    run_sql(
        used, "UPDATE store_format SET version = 99" if on_postgres else "PRAGMA user_version = 99"
    )
    with pytest.raises(StoreError, match="newer release"):
        await check_store(used)


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
class TestFiles:
    async def test_a_damaged_page_is_found_and_the_file_is_left_as_it_was(self, used):
        with closing(sqlite3.connect(used)) as connection:
            sql = "SELECT rootpage, page_size FROM sqlite_master, pragma_page_size WHERE name = ?"
            page, size = connection.execute(sql, ("journal_by_task",)).fetchone()
        data = bytearray(Path(used).read_bytes())
        data[page * size - 200 : page * size] = bytes(200)
        Path(used).write_bytes(data)
        assert "integrity" in {problem.check for problem in await check_store(used)}
        assert Path(used).read_bytes() == data

    async def test_a_file_that_is_no_store_is_refused(self, store):
        run_sql(store, "CREATE TABLE other (n)")
        with pytest.raises(StoreError, match="not a Delta Agents store"):
            await check_store(store)
        Path(store).write_text("words " * 100)
        with pytest.raises(StoreError, match="not a SQLite database"):
            await check_store(store)

    async def test_memory_does_not_grow_with_the_store(self, engine, store):
        peaks = []
        for keys in (range(250), range(250, 1000)):
            async with engine([Agent("a")], ScriptedModel(lambda _: "Done")) as delta:
                await asyncio.gather(*(delta.send("Go", key=f"k{n}") for n in keys))
            tracemalloc.start()
            assert await check_store(store) == []
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        assert peaks[1] < 1.5 * peaks[0]

    async def test_the_list_of_problems_is_capped(self, used, monkeypatch):
        monkeypatch.setattr(audit, "MAX_PROBLEMS", 2)
        run_sql(used, "UPDATE tasks SET facts = 'oops'")
        assert len(await check_store(used)) == 2
