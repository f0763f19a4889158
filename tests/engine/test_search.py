"""Finding tasks by text, date, code and account, and naming them by short ids."""

import asyncio
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from delta_agents import Account, Agent, Budget, Delta, InvalidArgumentError, NotFoundError, action
from delta_agents.engine import search
from delta_agents.runtime.sweep import text_indexer
from delta_agents.store.tasks import task_rows, text_rows
from delta_agents.testing import ScriptedModel, call


@action(approval=lambda arguments: arguments["order"] == "BIG-1")
def refund(order: str) -> str:
    return "private-result"


def build_reply(request):
    last = request.messages[-1]
    if last.role == "tool":
        return "Erstattet, Größe 100%"
    orders = {"mine": "ORD-7731", "large": "BIG-1", "accent": "Ärger_1"}
    return call("refund", order=orders[last.text]) if last.text in orders else "Hello"


@pytest.fixture(params=["scan", "index"])
async def delta(engine, request, monkeypatch):
    if request.param == "index":  # The scanned window is then one task, with the default limit.
        monkeypatch.setattr(search, "SCANNED_TASKS", -99)
        monkeypatch.setattr(text_indexer, "BATCH_ENTRIES", 5)
    budget = Budget(tokens=10**7)
    accounts = [Account("company", budget), Account("customer:*", budget, parent="company")]
    agents = [Agent("billing", actions=[refund])]
    async with engine(agents, ScriptedModel(build_reply), accounts=accounts) as opened:
        yield opened


async def find_goals(delta, **filters):
    return sorted(task.goal for task in await delta.tasks(**filters))


async def test_text_matches_goals_arguments_and_answers_in_any_case(delta):
    for goal in ("mine", "accent", "large", "Where is it?", '退款 "да"', "-"):
        await delta.send(goal, key=goal)
    expected = {
        "ord-7731": ["mine"],
        " 7731  MINE ": ["mine"],
        "ärger_1": ["accent"],
        "GRÖSSE 100%": ["accent", "mine"],
        "big-1": ["large"],
        "where": ["Where is it?"],
        "退": ['退款 "да"'],
        '"ДА"': ['退款 "да"'],
        "g-": ["large"],
        "ord_7731": [],
        "o%d": [],
        "\\": [],
        "' OR 1=1 --": [],
        "private-result": [],
    }
    assert {text: await find_goals(delta, text=text) for text in expected} == expected
    assert await find_goals(delta, text="erstattet", key="mine") == ["mine"]
    [approval] = await delta.approvals()
    await delta.approve(approval.id[:17])
    await delta.wait(approval.task_id)
    assert await find_goals(delta, text="big-1 erstattet") == ["large"]


async def test_filters_select_by_date_code_and_account_subtree(delta):
    await delta.send("a", account="customer:1")
    await delta.send("b", account="customer:12")
    await delta.send('"code":"budget_exhausted"')
    await delta.send("poor", budget=Budget(tokens=1))
    now = datetime.now(UTC)
    assert await find_goals(delta, account="customer:1") == ["a"]
    assert await find_goals(delta, account="company") == ["a", "b"]
    assert await find_goals(delta, code="budget_exhausted") == ["poor"]
    assert len(await delta.tasks(since=now - timedelta(hours=1), until=now.date())) == 4
    assert await delta.tasks(since=now + timedelta(hours=1)) == []
    assert await delta.tasks(until=now.date() - timedelta(days=2)) == []
    with pytest.raises(InvalidArgumentError, match="since has no time zone"):
        await delta.tasks(since=now.replace(tzinfo=None))


async def test_short_id_names_a_task_in_every_method(delta):
    task_id = (await delta.send("large")).task_id
    for short_id in (task_id[:11], task_id[5:13]):
        assert (await delta.inspect(short_id)).id == task_id
        assert (await delta.pause(short_id)).task_id == task_id
        assert (await delta.resume(short_id)).task_id == task_id
    assert (await delta.abort(task_id[:13])).status == "aborted"
    with pytest.raises(NotFoundError, match="no task has the id '000000'"):
        await delta.inspect("000000")


async def test_pages_of_a_search_include_unindexed_tasks_in_order(delta, monkeypatch):
    monkeypatch.setattr(search, "SCANNED_TASKS", 0 if search.SCANNED_TASKS < 0 else 500)
    goals = ["large", "mine", "large", "mine", "mine", "large", "mine", "large"]
    results = [await delta.send(goal, key=f"key{n}") for n, goal in enumerate(goals)]
    found_ids, cursor = [], None
    while cursor or not found_ids:
        page = await delta.tasks(text="order", limit=2, after=cursor)
        found_ids, cursor = found_ids + [task.id for task in page], page.next
    assert found_ids == [result.task_id for result in reversed(results)]


async def count_text_rows(delta):
    sql = "SELECT count(*) FROM task_texts"
    return (await delta._runtime.driver.run_query(lambda tx: tx.fetch_one(sql)))[0]


async def test_a_task_writes_no_words_until_a_search_or_an_idle_engine_does(engine, monkeypatch):
    monkeypatch.setattr(text_indexer, "_POLL_SECONDS", 0.01)
    async with engine([Agent("billing")], ScriptedModel(build_reply)) as delta:
        for goal in "abc":
            await delta.send(goal)
        assert await count_text_rows(delta) == 0
        monkeypatch.setattr(text_indexer, "BATCH_ENTRIES", 1)
        while await count_text_rows(delta) < 3:
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("removal", ["erase", "prune"])
async def test_removal_deletes_words_even_if_they_were_read_before_it(delta, removal, monkeypatch):
    saved_rows, save_rows = [], text_rows.save_rows
    monkeypatch.setattr(
        text_rows, "save_rows", lambda tx, rows: (saved_rows.extend(rows), save_rows(tx, rows))
    )
    await delta.send("mine", key="k")
    assert await find_goals(delta, text="7731") == ["mine"]
    await (delta.erase(key="k") if removal == "erase" else delta.prune(timedelta(0)))
    await delta._runtime.run_transaction("", lambda work: save_rows(work.tx, saved_rows[:1]))
    assert await count_text_rows(delta) == 0


async def test_a_rare_word_is_found_without_reading_each_tasks_words(monkeypatch):
    async def count_instructions():
        await delta.tasks(text="7731", limit=1)
        calls = []
        with monkeypatch.context() as patch:
            patch.setattr(task_rows, "list_newest", partial(count_progress, calls))
            assert await find_goals(delta, text="7731", limit=1) == ["mine"]
        return len(calls)

    def count_progress(calls, tx, *arguments):
        connection = tx.connection
        connection.set_progress_handler(lambda: calls.append(None), 1)
        try:
            return list_newest(tx, *arguments)
        finally:
            connection.set_progress_handler(None, 1)

    list_newest = task_rows.list_newest
    monkeypatch.setattr(search, "SCANNED_TASKS", 1)
    agents = [Agent("billing", actions=[refund])]
    async with Delta(agents, ScriptedModel(build_reply), ":memory:") as delta:
        counts = []
        for goals in (["mine", *"abcd"], map(str, range(100))):
            for goal in goals:
                await delta.send(goal)
            counts.append(await count_instructions())
    assert counts[1] < 1.5 * counts[0]
