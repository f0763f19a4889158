"""Batches through the Python API."""

import asyncio
import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest
from pydantic import BaseModel
from support.running import wait_until

from delta_agents import (
    Account,
    Agent,
    Attachment,
    Budget,
    ConflictError,
    Context,
    Delta,
    Guardrail,
    InvalidArgumentError,
    Money,
    NotFoundError,
    Phase,
    SyncDelta,
    Workflow,
    action,
)
from delta_agents.audit import check_store
from delta_agents.models import ModelError, Reply, Usage
from delta_agents.testing import ScriptedModel, call

AGENTS = [Agent("clerk")]


class EchoModel(ScriptedModel):
    """Replies with the goal in upper case for 100 tokens. A goal in `gates` waits for its event."""

    def __init__(self, *gated_goals):
        super().__init__(self.build_reply, max_output_tokens=100)
        self.gates = {goal: asyncio.Event() for goal in gated_goals}
        self.goals, self.active_count, self.peak_count = [], 0, 0

    async def build_reply(self, request):
        goal = request.messages[0].text
        self.goals.append(goal)
        self.active_count += 1
        self.peak_count = max(self.peak_count, self.active_count)
        try:
            await (self.gates[goal].wait() if goal in self.gates else asyncio.sleep(0.01))
        finally:
            self.active_count -= 1
        return Reply(goal.upper(), usage=Usage(10, 90))


def make_goals(count):
    return (f"goal {index}" for index in range(count))


async def list_outputs(batch, **options):
    return [result.output async for result in batch.results(**options)]


async def test_resubmitting_returns_the_same_batch_and_runs_nothing_twice(engine, store):
    model = EchoModel()
    async with engine(AGENTS, model) as delta, engine() as client:
        first, second = await asyncio.gather(
            *(each.submit_batch(["a", "b", "a"], agent="clerk") for each in (delta, client))
        )
        assert await list_outputs(first) == ["A", "B", "A"]
        third = await delta.submit_batch(iter(["a", "b", "a"]), item_budget=Budget(tokens=9000))
        progress = await (await client.get_batch(first.id)).wait()
    assert first.id == second.id == third.id
    assert sorted(model.goals) == ["a", "a", "b"]
    assert (progress.status, progress.total, progress.spent.tokens) == ("completed", 3, 300)
    assert await check_store(store) == []


async def test_a_named_batch_adds_only_new_items(engine):
    async def iter_goals():
        for goal in "abc":
            yield goal

    model = EchoModel()
    async with engine(AGENTS, model) as delta:
        await (await delta.submit_batch(["a", "c"], name="daily")).wait()
        batch = await delta.submit_batch(iter_goals(), name="daily")
        assert await list_outputs(batch) == ["A", "C", "B"]
    assert len(model.goals) == 3


async def test_concurrency_holds_across_engines(engine, store):
    model = EchoModel(*make_goals(3))
    async with engine(AGENTS, model) as first, engine(AGENTS, model) as second:
        batch = await first.submit_batch(make_goals(30), concurrency=3)
        await (await second.get_batch(batch.id)).resume()
        await wait_until(lambda: model.active_count == 3)
        for gate in model.gates.values():
            gate.set()
        assert (await batch.wait()).completed == 30
    assert (model.peak_count, len(model.goals)) == (3, 30)
    assert await check_store(store) == []


async def test_the_ceiling_blocks_the_batch_until_it_is_raised(engine, store):
    model, accounts = EchoModel(), [Account("shop", Budget(tokens=100_000))]
    async with engine(AGENTS, model, accounts=accounts) as delta:
        batch = await delta.submit_batch(
            make_goals(30), budget=Budget(tokens=1000), concurrency=2, account="shop"
        )
        progress = await batch.wait()
        assert (progress.status, progress.code) == ("blocked", "budget_exhausted")
        assert 0 < progress.spent.tokens <= 1000
        assert progress.queued > 15
        assert progress.projected.tokens == 3000
        for ordered in (True, False):
            assert len(await list_outputs(batch, ordered=ordered)) == 30
        await batch.retry_failed(budget=Budget(tokens=10_000))
        assert await list_outputs(batch) == [goal.upper() for goal in make_goals(30)]
        assert (await delta.get_account("shop")).spent.tokens == (
            await batch.get_progress()
        ).spent.tokens
    assert await check_store(store) == []


async def test_an_exhausted_item_budget_fails_only_that_item(engine):
    async with engine(AGENTS, EchoModel()) as delta:
        goals = ["long " * 2000, "short"]
        batch = await delta.submit_batch(goals, item_budget=Budget(tokens=900), concurrency=1)
        assert [result.code async for result in batch.results()] == ["budget_exhausted", None]
        assert (await batch.wait()).code == "items_failed"
        await batch.retry_failed(item_budget=Budget(tokens=50_000))
        assert (await batch.wait()).status == "completed"


async def test_retry_failed_repeats_no_effect(engine, store):
    effects, errors = [], [ModelError("down", fault="permanent", billed=False)]

    @action
    def record_effect(ctx: Context) -> str:
        """Record an effect."""
        effects.append((ctx.key, ctx.deps))
        return "ok"

    def build_reply(request):
        if request.messages[-1].role != "tool":
            return call("record_effect")
        return errors.pop() if errors else "done"

    agents = [Agent("clerk", actions=[record_effect])]
    async with engine(agents, ScriptedModel(build_reply)) as delta:
        items = [{"goal": "go", "key": "ann", "deps": {"n": n}} for n in (1, 2)]
        batch = await delta.submit_batch(items)
        assert (await batch.wait()).failed == 1
        await batch.retry_failed()
        assert await list_outputs(batch) == ["done", "done"]
    assert effects == [("ann", {"n": 1}), ("ann", {"n": 2})]
    assert await check_store(store) == []


async def test_unordered_results_arrive_while_an_earlier_item_runs(engine):
    model = EchoModel("slow")
    async with engine(AGENTS, model) as delta:
        batch = await delta.submit_batch(["slow", {"goal": "fast", "label": "second"}])
        results = batch.results(ordered=False)
        first = await anext(results)
        assert (first.index, first.label, first.goal) == (1, "second", "fast")
        model.gates["slow"].set()
        assert [result.output async for result in results] == ["SLOW"]


async def test_pause_starts_no_item_and_abort_ends_the_rest(engine, store):
    model = EchoModel("a", "b")
    async with engine(AGENTS, model) as delta:
        batch = await delta.submit_batch(["a", "b", *make_goals(300)], concurrency=1)
        await wait_until(lambda: model.goals)
        await batch.pause()
        model.gates["a"].set()
        progress = await batch.wait(timeout_ms=700)
        assert (progress.status, model.goals) == ("paused", ["a"])
        await batch.resume()
        await wait_until(lambda: "b" in model.goals)
        progress = await batch.abort()
        assert (progress.status, progress.completed, progress.aborted) == ("aborted", 1, 301)
        with pytest.raises(ConflictError, match="aborted"):
            await batch.retry_failed()
    assert await check_store(store) == []


@pytest.mark.parametrize(("settings", "options"), [({"concurrency": 1}, {}), ({}, {"key": "k"})])
async def test_an_interactive_goal_goes_ahead_of_queued_items(engine, settings, options):
    model = EchoModel("a")
    async with engine(AGENTS, model, **settings) as delta:
        batch = await delta.submit_batch(["a", "b", "c"], **options)
        await wait_until(lambda: model.goals)
        await delta.submit("urgent", **options)
        model.gates["a"].set()
        await batch.wait()
    assert model.goals == ["a", "urgent", "b", "c"]


async def test_a_batch_is_blocked_while_its_items_await_approval(engine):
    @action(approval=True)
    def pay_invoice() -> str:
        """Pay an invoice."""
        return "paid"

    model = ScriptedModel(
        lambda r: "done" if r.messages[-1].role == "tool" else call("pay_invoice")
    )
    async with engine([Agent("clerk", actions=[pay_invoice])], model) as delta:
        batch = await delta.submit_batch(["a", "b"])
        progress = await batch.wait()
        assert (progress.status, progress.code, progress.blocked) == ("blocked", "items_blocked", 2)
        for approval in await delta.approvals():
            await delta.approve(approval.id)
        assert (await batch.wait()).status == "completed"


async def test_guardrails_rewrite_goals_and_attachments_before_they_are_stored(tmp_path):
    def redact_text(ctx, text):
        return text.replace("secret", "[redacted]")

    agents = [Agent("clerk", guardrails=[Guardrail(on_goal=redact_text)])]
    model, path = ScriptedModel(["done"]), tmp_path / "delta.db"
    async with Delta(agents, model, path) as delta:
        item = {"goal": "a secret", "attachments": [Attachment(b"file secret", "a.txt")]}
        assert await list_outputs(await delta.submit_batch([item])) == ["done"]
    assert "file [redacted]" in model.requests[0].messages[0].text
    assert not any(
        b"secret" in file.read_bytes() for file in tmp_path.glob("*.db*") if file.is_file()
    )
    assert await check_store(path) == []


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        (["a", ""], {}, "index 1: the goal must be text"),
        (["a", {"gaol": "b"}], {}, "index 1: .*gaol"),
        ([7], {}, "not int"),
        ("abc", {}, "iterable of goals"),
        ([], {}, "no valid item"),
        ([{"goal": "a", "key": "x"}], {"key": "y"}, "key differs"),
        (["a"], {"concurrency": 0}, "concurrency must be"),
        (["a"], {"budget": Budget(duration_ms=5)}, "item_budget"),
        (["a"], {"budgte": None}, "budget"),
        (
            ["a"],
            {"budget": Budget(money=Money(1, "USD")), "item_budget": Budget(money=Money(1, "EUR"))},
            "currencies",
        ),
    ],
)
async def test_an_invalid_submission_stores_nothing(items, options, message):
    async with Delta(AGENTS, EchoModel(), ":memory:") as delta:
        with pytest.raises(InvalidArgumentError, match=message):
            await delta.submit_batch(items, **options)
        assert await delta.batches() == await delta.accounts() == []
        with pytest.raises(NotFoundError, match="no batch"):
            await delta.get_batch("batch_00")


async def test_guardrail_requests_count_against_the_ceiling_before_items_start(engine, store):
    async def check_goal(ctx, text):
        await ctx.ask_model("Is it safe?")
        return text

    agents = [Agent("clerk", guardrails=[Guardrail(on_goal=check_goal)])]
    async with engine(agents, EchoModel(), work=False) as client:
        for _ in range(2):
            batch = await client.submit_batch(["a", "b"], budget=Budget(tokens=10_000))
        assert (await batch.get_progress()).spent.tokens == 200
        async with engine(agents, EchoModel()):
            assert (await batch.wait()).spent.tokens == 400
    assert await check_store(store) == []


async def test_an_item_waits_while_another_agent_of_its_key_is_busy(engine):
    model = EchoModel("busy")
    async with engine([*AGENTS, Agent("other")], model) as delta:
        await delta.submit("busy", agent="other", key="k")
        batch = await delta.submit_batch([{"goal": "a", "key": "k"}, "b"], agent="clerk")
        assert (await anext(results := batch.results(ordered=False))).output == "B"
        assert (await batch.get_progress()).queued == 1
        model.gates["busy"].set()
        assert [result.output async for result in results] == ["A"]


async def test_a_workflow_gets_each_valid_input_and_on_invalid_gets_the_rest():
    class Order(BaseModel):
        number: int

    @action
    def double_number(number: int) -> int:
        """Double a number."""
        numbers.append(2 * number)
        return 2 * number

    workflow = Workflow("double", [Phase("run", [double_number])], input=Order)
    numbers, invalid_items = [], []
    agents = [Agent("clerk", actions=[double_number], workflows=[workflow])]
    async with Delta(agents, EchoModel(), ":memory:") as delta:
        batch = await delta.submit_batch(
            [{"input": {"number": number}} for number in (1, "x", 3)],
            workflow="double",
            on_invalid=lambda item, error: invalid_items.append(item),
        )
        assert (await batch.wait()).completed == 2
    assert (sorted(numbers), invalid_items) == ([2, 6], [{"input": {"number": "x"}}])


async def test_pruned_items_keep_their_status_and_do_not_run_again(engine, store):
    model = EchoModel()
    async with engine(AGENTS, model) as delta:
        await (await delta.submit_batch(["a"])).wait()
        await delta.prune(older_than=timedelta(0))
        [result] = await (await delta.submit_batch(["a"])).list_results()
    assert (result.status, result.code, model.goals) == ("completed", "pruned", ["a"])
    assert await check_store(store) == []


def test_sync_delta_reads_items_on_the_calling_thread():
    with closing(sqlite3.connect(":memory:")) as database:
        goals = (goal for (goal,) in database.execute("VALUES ('a'), ('b')"))
        with SyncDelta(AGENTS, EchoModel(), ":memory:") as delta:
            batch = delta.get_batch(delta.submit_batch(goals).id)
            assert [result.output for result in batch.results()] == ["A", "B"]
            assert delta.batches() == [batch.wait()]


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE batches SET completed = 0",
        "UPDATE batch_items SET task_id = 'task_0'",
        "DELETE FROM batches",
    ],
)
async def test_store_check_reports_an_inconsistent_batch(tmp_path, statement):
    path = tmp_path / "delta.db"
    async with Delta(AGENTS, EchoModel(), path) as delta:
        await (await delta.submit_batch(["a"])).wait()
    with closing(sqlite3.connect(path, autocommit=True)) as database:
        database.execute(statement)
    assert len(await check_store(path)) == 1
