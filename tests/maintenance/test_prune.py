"""Pruning removes finished trees, and nothing that is live, unread or summed."""

import asyncio
from datetime import timedelta

import pytest
from support.shop import Shop, read_all_events, read_totals
from support.team import SteppedClock

from delta_agents import Attachment, InvalidArgumentError, NotFoundError
from delta_agents.audit import check_store
from delta_agents.store.maintenance.pruning import Pruned

NOW = timedelta(0)
DAY_MS = 86_400_000


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def clock():
    return SteppedClock()


@pytest.fixture
async def delta(shop, store, clock):
    async with shop.create_engine(store, clock=clock) as delta:
        yield delta
    assert await check_store(store) == []


async def list_goals(delta):
    return sorted(task.goal for task in await delta.tasks())


async def test_a_finished_tree_goes_whole_and_the_totals_and_memories_stay(delta):
    receipt = Attachment(b"two coffees", "receipt.txt")
    terms = {"agent": "boss", "key": "ann", "account": "shop"}
    blocked = await delta.send("pay 50", attachments=[receipt], **terms)
    await delta.approve(blocked.pending_approvals[0].id)
    await delta.wait(blocked)
    await delta.send("note Ann likes tea", **terms)
    before, events = await read_totals(delta), await read_all_events(delta)

    assert await delta.prune(NOW) == Pruned(trees=2, tasks=4, events=len(events), attachments=1)
    assert (await delta.tasks(), await read_all_events(delta)) == ([], [])
    assert await read_totals(delta) == before and before[0][0].spent.tokens > 0
    assert [each.text for each in await delta.memories("clerk", key="ann")] == ["Ann likes tea"]
    with pytest.raises(NotFoundError):
        await delta.wait(blocked)
    assert await delta.prune(NOW) == Pruned()


async def test_age_counts_from_a_trees_end(delta, clock):
    await delta.send("pay 1", agent="clerk", key="old")
    slow = await delta.send("pay 50", agent="boss", key="slow")
    clock.advance_time(3 * DAY_MS)
    await delta.abort(slow)
    assert await delta.prune(timedelta.max) == Pruned()
    assert (await delta.prune(timedelta(days=2))).trees == 1
    assert await list_goals(delta) == ["pay 50"] * 2


async def test_live_work_stays_and_finishes_afterwards(delta, shop):
    first = await delta.send("pay 20", agent="clerk", key="queue")
    blocked = await delta.submit("pay 30", agent="clerk", key="queue")
    queued = await delta.submit("pay 1", agent="clerk", key="queue")
    await delta.approve(first.pending_approvals[0].id)
    await delta.wait(first)
    running = await delta.submit("slow", agent="boss", key="running")
    paused = await delta.submit("slow", agent="clerk", key="paused")
    await delta.pause(paused.task_id)
    [approval] = (await delta.wait(blocked)).pending_approvals

    assert (await delta.prune(NOW)).tasks == 1
    shop.latch.opened.set()
    await delta.resume(paused.task_id)
    await delta.approve(approval.id)
    for each in (blocked, queued, running, paused):
        assert (await delta.wait(each)).status == "completed"
    assert shop.paid == [20, 30, 1]


async def test_unread_mail_outlives_its_senders_task_and_read_mail_goes(delta):
    await delta.message("read long ago", to="clerk")
    done = await delta.send("read", agent="clerk")
    await delta.unsend((await delta.message("taken back", to="clerk")).id)
    unread = await delta.message("still news", to="clerk", sender="boss", task_id=done.task_id)

    assert (await delta.prune(NOW)).messages == 2
    assert await delta.inbox("clerk") == await delta.outbox("boss") == [unread]
    assert "still news" in (await delta.send("read", agent="clerk")).output


async def test_mail_that_a_live_task_has_read_stays(delta, shop):
    await delta.message("for the next task", to="clerk")
    await delta.submit("slow", agent="clerk")
    await shop.latch.reached.wait()
    assert await delta.prune(NOW) == Pruned()


async def test_a_failed_task_stays_for_as_long_as_its_retry_does(delta, shop, clock):
    await delta.send("break 5", agent="boss")
    failed = await delta.send("break 6", agent="clerk")
    ahead = await delta.send("pay 50", agent="clerk")
    retry = await delta.retry(failed.task_id)
    await delta.prune(NOW)
    assert await list_goals(delta) == ["break 6", "pay 50"]

    clock.advance_time(3 * DAY_MS)
    shop.is_broken = False
    await delta.abort(ahead)
    assert (await delta.wait(retry)).output == "paid 6"
    assert await delta.prune(timedelta(days=1)) == Pruned()
    assert (await delta.prune(NOW)).trees == 3
    assert shop.paid == [5, 6]


async def test_a_tree_stays_until_its_unknown_outcome_is_resolved(delta, shop):
    sent = await delta.submit("wire", agent="boss")
    await shop.latch.reached.wait()
    await delta.abort(sent)
    [unknown] = await delta.unresolved()
    assert await delta.prune(NOW) == Pruned()
    await delta.resolve(unknown.id, happened=True)
    assert (await delta.prune(NOW)).tasks == 2


async def test_an_attachment_stays_while_a_queued_goal_needs_it(delta):
    terms = {"agent": "clerk", "attachments": [Attachment(b"two coffees", "receipt.txt")]}
    await delta.send("read", **terms)
    ahead = await delta.send("pay 50", agent="clerk")
    queued = await delta.submit("read", **terms)
    assert (await delta.prune(NOW)).attachments == 0
    await delta.abort(ahead)
    assert "two coffees" in (await delta.wait(queued)).output
    assert (await delta.prune(NOW)).attachments == 1


async def test_an_idempotency_key_lasts_as_long_as_its_tree(delta, shop):
    terms = {"agent": "clerk", "idempotency_key": "once"}
    ahead = await delta.send("pay 50", agent="clerk")
    queued = await delta.submit("pay 60", **terms)
    await delta.abort(ahead)
    blocked = await delta.wait(queued)
    assert (await delta.prune(NOW)).trees == 1
    assert (await delta.send("pay 60", **terms)).task_id == blocked.task_id
    await delta.abort(blocked)
    assert (await delta.prune(NOW)).trees == 1
    assert (await delta.send("pay 1", **terms)).output == "paid 1"


async def test_a_reader_of_events_misses_nothing_after_the_latest_were_pruned(delta):
    for _ in range(2):
        await delta.send("pay 1", agent="clerk")
        seen = await delta.last_event_id()
        await delta.prune(NOW)
    await delta.send("pay 1", agent="clerk")
    later = [event async for event in delta.events(after=seen, follow=False)]
    assert later == await read_all_events(delta) != []


async def test_two_prunes_beside_running_work_remove_each_tree_once(delta, shop, engine):
    await asyncio.gather(*(delta.send("pay 1", agent="clerk", key=str(n)) for n in range(70)))
    sent = [await delta.submit("slow", agent="boss", key=str(n)) for n in range(5)]
    async with engine() as other:
        one, two = await asyncio.gather(delta.prune(NOW), other.prune(NOW))
    shop.latch.opened.set()
    assert one.trees + two.trees == 70
    assert [(await delta.wait(each)).status for each in sent] == ["completed"] * 5


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
@pytest.mark.parametrize("age", [30, "30d", None, timedelta(days=-1)])
async def test_an_age_that_is_no_timedelta_is_refused(delta, age):
    with pytest.raises(InvalidArgumentError, match="timedelta"):
        await delta.prune(age)
