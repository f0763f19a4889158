"""The same calls on a small store and on a large one."""

import random
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from common import TOOLS
from delta_agents import Agent, Context, Delta
from delta_agents.testing import call
from job import Job, assert_equal, emit_sample, measure_interleaved
from workloads import store_scaling
from workloads.http_interface import HttpInterface
from workloads.scripted_engines import make_repeating_script, make_scripted_engine, run_in_batches
from workloads.store_scaling import HOT_KEY, connect_store, count_rows

TASKS, MESSAGES, MEMORIES = 100_000, 1_000_000, 100_000
PAGE_SIZE = 20


def _make_team_engine(store: str, **options: Any) -> Delta:
    agents = [Agent("lead", actions=TOOLS), Agent("clerk")]
    return make_scripted_engine(
        agents, make_repeating_script(1, lambda n: call("work", n=n)), store, **options
    )


async def _create_populated_store(job: Job, tasks: int, messages: int = 0) -> str:
    """A store of finished tasks and read messages. Half of each belong to `HOT_KEY`."""
    store = job.create_store()
    async with _make_team_engine(store) as delta:
        for key in (HOT_KEY, "customer"):
            mail = partial(delta.message, sender="lead", to="clerk", key=key)
            await run_in_batches(50 if messages else 0, lambda n, mail=mail: mail(f"Note {n}."))
            for agent in ("clerk", *["lead"] * 4):
                (await delta.send("Go.", agent=agent, key=key)).raise_for_status()
        await delta.tasks(text="go")  # Saves the words of the tasks, which are copied with them.
    with connect_store(store) as connection:
        store_scaling.multiply_tasks(connection, tasks)
        if messages:
            store_scaling.multiply_messages(connection, messages)
        assert_equal(
            (count_rows(connection, "tasks"), count_rows(connection, "messages")), (tasks, messages)
        )
    return store


async def _compare_sizes(
    name: str, operation: Callable[[Any], Awaitable[Any]], small: Any, big: Any
) -> None:
    calls = {
        f"{name}_small_us": partial(operation, small),
        f"{name}_big_us": partial(operation, big),
    }
    emit_sample(**await measure_interleaved(40, **calls))


async def measure_team(job: Job) -> None:
    async def call_roster(delta: Delta) -> None:
        assert_equal(len(await delta.roster(key=HOT_KEY)), 2)

    async def call_message(delta: Delta) -> None:
        assert_equal((await delta.message("Hello.", to="clerk", key=HOT_KEY)).payload, "Hello.")

    async def call_inbox(delta: Delta) -> None:
        assert_equal(len(await delta.inbox("clerk", key=HOT_KEY, limit=PAGE_SIZE)), PAGE_SIZE)

    async def call_send(delta: Delta) -> None:
        assert_equal((await delta.send("Go.", agent="lead", key=HOT_KEY)).output, "done")

    big_store = await _create_populated_store(job, TASKS, MESSAGES)
    async with _make_team_engine(job.create_store()) as small, _make_team_engine(big_store) as big:
        for operation in (call_roster, call_message, call_inbox, call_send):
            await _compare_sizes(operation.__name__.removeprefix("call_"), operation, small, big)


async def measure_recall(job: Job) -> None:
    """Every key has the same hundred memories, so each query's words are in all of them."""
    generator = random.Random(0)
    words = [f"topic{n}" for n in range(50)]
    notes = [" ".join(generator.sample(words, 8)) for _ in range(100)]

    async def store_notes(ctx: Context) -> None:
        """Take notes."""
        for note in notes:
            await ctx.remember(note)

    async def search_memories(delta: Delta) -> None:
        memories = await delta.memories("lead", key="customer", query="topic3 topic7", limit=5)
        assert_equal(
            [bool({"topic3", "topic7"} & set(memory.text.split())) for memory in memories],
            [True] * 5,
        )

    @asynccontextmanager
    async def open_with_memories(total: int) -> AsyncGenerator[Delta]:
        store = job.create_store()
        agent = Agent("lead", actions=[store_notes], memory=True)
        delta = make_scripted_engine(
            [agent], make_repeating_script(1, lambda _: call("store_notes")), store
        )
        async with delta:
            assert_equal((await delta.send("Learn.", key="customer")).output, "done")
        with connect_store(store) as connection:
            store_scaling.multiply_memories(connection, total)
            assert_equal(count_rows(connection, "memories"), total)
        async with delta.replace() as reopened:
            yield reopened

    async with open_with_memories(MEMORIES // 10) as small, open_with_memories(MEMORIES) as big:
        await _compare_sizes("recall", search_memories, small, big)


async def measure_search(job: Job) -> None:
    """Only the oldest task has the rare word, so no search for it can stop early."""
    store = await _create_populated_store(job, TASKS)
    with connect_store(store) as connection:
        assert_equal(count_rows(connection, "task_texts"), TASKS)
        connection.execute(
            "UPDATE task_texts SET words = words || ' ord-7731'"
            " WHERE task = (SELECT min(task) FROM task_texts)"
        )

    async def search_tasks(delta: Delta, text: str, key: str | None, expected_count: int) -> None:
        assert_equal(len(await delta.tasks(text=text, key=key, limit=PAGE_SIZE)), expected_count)

    async with _make_team_engine(store) as delta:
        searches = {
            "common": ("go", None, PAGE_SIZE),
            "rare": ("ORD-7731", None, 1),
            "missing": ("ORD-0000", None, 0),
            "rare_hot_key": ("ORD-7731", HOT_KEY, 1),
            "missing_hot_key": ("ORD-0000", HOT_KEY, 0),
            "missing_small_key": ("ORD-0000", "customer", 0),
        }
        calls = {
            f"search_{name}_us": partial(search_tasks, delta, *arguments)
            for name, arguments in searches.items()
        }
        emit_sample(**await measure_interleaved(3, **calls))


async def measure_pages(job: Job) -> None:
    paths = {
        "api_tasks": "/v1/tasks?limit=50",
        "api_failed": f"/v1/tasks?status=failed&key={HOT_KEY}",
        "api_by_key": f"/v1/tasks?key={HOT_KEY}&agent=lead&limit=20",
        "api_task": "/v1/tasks/{id}",
        "api_approvals": "/v1/approvals",
        "api_roster": "/v1/roster",
        "api_spend": "/v1/spend",
        "metrics": "/metrics",
        "console_tasks": "/",
        "console_task": "/tasks/{id}",
        **{
            f"console_{page}": f"/{page}"
            for page in ("approvals", "unresolved", "roster", "mail", "spend")
        },
    }

    async def fetch_page(path: str, site: tuple[HttpInterface, str]) -> None:
        await site[0].send_request("GET", path.format(id=site[1]))

    async with AsyncExitStack() as stack:
        sites = []
        for tasks in (100, TASKS):
            make = partial(_make_team_engine, await _create_populated_store(job, tasks))
            interface = await stack.enter_async_context(HttpInterface.open(make))
            sites.append(
                (interface, (await interface.list_resource("tasks", key=HOT_KEY, limit=1))[0]["id"])
            )
        for name, path in paths.items():
            await _compare_sizes(name, partial(fetch_page, path), *sites)
