"""`Schedule`: recurring goals."""

import asyncio
import json
import time
from datetime import datetime

import pytest

from delta_agents import (
    Agent,
    Clock,
    ConfigurationError,
    InvalidArgumentError,
    NotFoundError,
    Phase,
    Schedule,
    WaitForSignal,
    Workflow,
    cli,
)
from delta_agents.audit import check_store
from delta_agents.testing import ScriptedModel

AGENTS = [Agent("clerk", workflows=[Workflow("wait", [Phase("main", [WaitForSignal("go")])])])]


class ShiftedClock(Clock):
    """Runs at the normal rate from `start`."""

    def __init__(self, start):
        super().__init__()
        self.offset_ms = round((datetime.fromisoformat(start).timestamp() - time.time()) * 1000)

    def now(self):
        return super().now() + self.offset_ms


@pytest.fixture
def open_at(engine):
    return lambda start, **options: engine(
        AGENTS, ScriptedModel(lambda _: "Done."), clock=ShiftedClock(start), **options
    )


async def wait_for_next_time(delta, expected):
    while True:
        [state] = await delta.list_schedules()
        if state.next_at == datetime.fromisoformat(expected):
            return state
        await asyncio.sleep(0.02)


@pytest.mark.parametrize(
    ("cron", "after", "expected"),
    [
        ("30 2 * * *", "2030-03-30T01:30Z", "2030-03-31T01:00Z"),
        ("30 2 * * *", "2030-03-31T01:00Z", "2030-04-01T00:30Z"),
        ("30 2 * * *", "2030-10-26T00:30Z", "2030-10-27T00:30Z"),
        ("30 2 * * *", "2030-10-27T00:30Z", "2030-10-28T01:30Z"),
        ("30 2 * * *", "2030-10-27T01:10Z", "2030-10-28T01:30Z"),
        ("30 * * * *", "2030-03-31T00:30Z", "2030-03-31T01:30Z"),
        ("30 * * * *", "2030-10-27T00:30Z", "2030-10-27T01:30Z"),
        ("30 * * * *", "2030-10-27T01:30Z", "2030-10-27T02:30Z"),
    ],
)
def test_occurrence_is_neither_lost_nor_repeated_at_daylight_saving_change(cron, after, expected):
    next_time = Schedule(cron, "Europe/Paris").compute_next_time(datetime.fromisoformat(after))
    assert next_time == datetime.fromisoformat(expected)


@pytest.mark.parametrize(
    "arguments",
    [("* * *",), ("* * * * * *",), ("61 * * * *",), ("0 0 30 2 *",), (5,), ("0 0 * * *", "Mars")],
)
def test_invalid_schedule_raises_configuration_error(arguments):
    with pytest.raises(ConfigurationError, match=r"cron|timezone"):
        Schedule(*arguments)


async def test_occurrence_runs_once_with_three_workers(open_at, store):
    async with open_at("2030-01-01T08:00Z") as delta:
        await delta.set_schedule("digest", Schedule("0 9 * * *"), "Report", key="a")
    start = "2030-01-01T08:59:59Z"
    async with open_at(start) as first, open_at(start) as second, open_at(start) as third:
        for delta in (first, second, third):
            await delta.set_schedule("digest", Schedule("0 9 * * *"), "Report", key="a")
        state = await wait_for_next_time(first, "2030-01-02T09:00Z")
        assert (await second.wait(state.last_goal_id)).output == "Done."
        assert [(task.goal, task.key) for task in await third.tasks()] == [("Report", "a")]
    assert state.skip_count == 0
    assert await check_store(store) == []


@pytest.mark.parametrize(
    ("policy", "start", "task_count"),
    [
        ("run_once", "2030-01-05T12:00Z", 1),
        ("skip", "2030-01-05T12:00Z", 0),
        ("skip", "2030-01-05T09:00:05Z", 1),
    ],
)
async def test_missed_occurrences_follow_policy(open_at, policy, start, task_count):
    schedule = Schedule("0 9 * * *", if_missed=policy)
    async with open_at("2030-01-01T08:00Z") as delta:
        await delta.set_schedule("digest", schedule, "Report")
    async with open_at(start) as delta:
        await delta.set_schedule("digest", schedule, "Report")
        state = await wait_for_next_time(delta, "2030-01-06T09:00Z")
        assert len(await delta.tasks()) == task_count
    assert state.skip_reason == (None if task_count else "missed")


@pytest.mark.parametrize(
    ("policy", "expected"), [("skip", (2, "overlapping")), ("queue", (1, "queue_full"))]
)
async def test_overlapping_occurrences_follow_policy(open_at, policy, expected):
    async with open_at("2030-01-01T08:00Z") as delta:
        schedule = Schedule("0 9 * * *", if_overlapping=policy)
        await delta.set_schedule("digest", schedule, workflow="wait")
    for day in (1, 2, 3):
        async with open_at(f"2030-01-0{day}T09:00Z", max_queue=1) as delta:
            state = await wait_for_next_time(delta, f"2030-01-0{day + 1}T09:00Z")
    assert (state.skip_count, state.skip_reason) == expected


async def test_schedules_are_replaced_listed_and_removed_by_key(open_at, store, capsys):
    async with open_at("2030-01-01T08:00Z") as delta:
        for key, cron in [("a", "0 9 * * *"), ("b", "0 9 * * *"), ("a", "0 10 * * *")]:
            await delta.set_schedule("digest", Schedule(cron), "Report", key=key)
        page = await delta.list_schedules(limit=1)
        both = page + await delta.list_schedules(after=page.next)
        assert [(each.key, each.next_at.hour) for each in both] == [("a", 10), ("b", 9)]
        with pytest.raises(NotFoundError, match="digest"):
            await delta.remove_schedule("digest")
        with pytest.raises(InvalidArgumentError, match="idempotency_key"):
            await delta.set_schedule("other", Schedule("0 9 * * *"), "Go", idempotency_key="x")
    for words in (["remove", "digest", "--key", "a"], ["list"], ["list", "--json"]):
        with pytest.raises(SystemExit, match="0"):
            await asyncio.to_thread(cli.main, ["schedules", *words, "--store", store])
        output = capsys.readouterr().out
        assert "digest" in output
    assert [each["key"] for each in json.loads(output)["items"]] == ["b"]
    assert await check_store(store) == []
