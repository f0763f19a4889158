"""Each feature as a job of a given size. Only the block under `trial.open_timed` is measured."""

import sys
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pydantic import BaseModel

import common
from catalog import INTERFACES
from common import CHUNK, TOOLS
from delta_agents import Agent, Context, Delta, action
from delta_agents.testing import call
from job import BENCHMARKS_DIRECTORY, Job, Stopwatch, assert_equal
from peers.delta_memory import make_workflow
from workloads import store_scaling
from workloads.comparisons import assert_work_calls
from workloads.scripted_engines import (
    generate_key,
    make_repeating_script,
    make_scripted_engine,
    refund,
    run_in_batches,
)
lazy from delta_agents.mcp import MCPServer

NON_ASCII_TEXT = "注文の返金をお願いします。 Верните деньги за заказ. أرجو استرداد المبلغ 🙂 "
LEAD, CLERK = Agent("lead", actions=TOOLS), Agent("clerk")


@dataclass
class Trial:
    job: Job
    interface: Any
    store: str
    size: int
    key: str = field(default_factory=generate_key)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    @asynccontextmanager
    async def open_timed(
        self, agents: list[Agent], script: Any = (), **engine_options: Any
    ) -> AsyncGenerator[Any]:
        async with self.interface.open(
            partial(make_scripted_engine, agents, script, self.store, **engine_options)
        ) as interface:
            with self.stopwatch:
                yield interface

    async def send_goal(
        self, agents: list[Agent], script: Any, goal: str = "Go.", **options: Any
    ) -> Any:
        async with self.open_timed(agents, script) as interface:
            return await interface.send_goal(goal, agent="lead", key=self.key, **options)

    async def query_store(self, method: str, *arguments: Any, **options: Any) -> Any:
        async with Delta(store=self.store) as delta:
            return await getattr(delta, method)(*arguments, **options)

    async def list_rows(self, method: str, *agent: str) -> list[Any]:
        return await self.query_store(method, *agent, key=self.key, limit=10_000)


@dataclass(frozen=True)
class Feature:
    run: Callable[[Trial], Awaitable[None]]
    size: int
    unit: str
    interfaces: tuple[str, ...]
    postgres_only: bool


FEATURES: dict[str, Feature] = {}


def register_feature(
    size: int, unit: str, interfaces: tuple[str, ...] = INTERFACES, postgres_only: bool = False
) -> Callable[[Any], Any]:
    def add_feature(run: Any) -> Any:
        FEATURES[run.__name__.removeprefix("run_")] = Feature(
            run, size, unit, interfaces, postgres_only
        )
        return run

    return add_feature


def make_work_script(steps: int) -> Any:
    return make_repeating_script(steps, lambda n: call("work", n=n))


@register_feature(20, "steps")
async def run_steps(trial: Trial) -> None:
    assert_equal(await trial.send_goal([LEAD], make_work_script(trial.size)), "done")
    assert_work_calls(trial.size, 1)


@register_feature(10, "subtasks")
async def run_delegation(trial: Trial) -> None:
    script = make_repeating_script(
        trial.size, lambda n: call("delegate", agent="clerk", goal=f"Part {n}.")
    )
    assert_equal(await trial.send_goal([LEAD, CLERK], script), "done")
    assert_equal(
        [task.status for task in await trial.list_rows("tasks")], ["completed"] * (trial.size + 1)
    )


@register_feature(20, "subtasks at once")
async def run_fan_out(trial: Trial) -> None:
    clerks = [Agent(f"clerk{n}") for n in range(4)]
    calls = [call("delegate", agent=f"clerk{n % 4}", goal=f"Part {n}.") for n in range(trial.size)]

    def build_reply(request: Any) -> Any:
        return calls if request.agent == "lead" and len(request.messages) < 3 else "done"

    assert_equal(await trial.send_goal([LEAD, *clerks], build_reply), "done")
    assert_equal(
        [task.status for task in await trial.list_rows("tasks")], ["completed"] * (trial.size + 1)
    )


@register_feature(10, "messages")
async def run_mail(trial: Trial) -> None:
    async with trial.open_timed([LEAD], make_work_script(trial.size // 10)) as interface:
        for n in range(trial.size):
            await interface.send_message(f"{n} {NON_ASCII_TEXT}", "lead", trial.key)
        await interface.send_goal("Read your mail.", key=trial.key)
        messages = await interface.list_resource("inbox", "lead", key=trial.key, limit=trial.size)
    assert_equal(len(messages), trial.size)
    assert_equal(
        [bool(message.read_at) for message in await trial.list_rows("inbox", "lead")],
        [True] * trial.size,
    )


@register_feature(50, "agents")
async def run_roster(trial: Trial) -> None:
    team = [
        Agent(f"clerk{n}", description=NON_ASCII_TEXT, actions=TOOLS) for n in range(trial.size - 1)
    ]
    async with trial.open_timed([LEAD, *team], make_work_script(10)) as interface:
        assert_equal(await interface.send_goal("Go.", agent="lead", key=trial.key), "done")
        assert_equal(len(await interface.list_resource("roster", key=trial.key)), trial.size)
    assert_work_calls(10, 1)


@register_feature(100, "actions")
async def run_actions(trial: Trial) -> None:
    generated_actions = [action(name=f"work{n}")(common.work) for n in range(trial.size)]
    script = make_repeating_script(10, lambda n: call(f"work{trial.size - 1 - n}", n=n))
    assert_equal(await trial.send_goal([Agent("lead", actions=generated_actions)], script), "done")
    assert_work_calls(10, 1)


@register_feature(10, "approvals")
async def run_approvals(trial: Trial) -> None:
    agents, script = (
        [Agent("lead", actions=[refund])],
        make_repeating_script(1, lambda n: call("refund", order=n)),
    )
    async with make_scripted_engine(agents, script, trial.store) as delta:
        blocked = await run_in_batches(
            trial.size, lambda _: delta.send("Refund.", key=generate_key())
        )
    async with trial.open_timed(agents, script) as interface:
        assert_equal(len(await interface.list_resource("approvals", limit=1000)), trial.size)
        for result in blocked:
            await interface.approve_call(result.pending_approvals[0].id)
    async with make_scripted_engine(agents, script, trial.store) as delta:
        assert_equal(
            [(await delta.wait(result)).output for result in blocked], ["done"] * trial.size
        )


@register_feature(20, "steps")
async def run_workflows(trial: Trial) -> None:
    agent = Agent("lead", actions=TOOLS, workflows=[make_workflow(trial.size)])
    assert_equal(
        (await trial.send_goal([agent], (), workflow="chain", input={}))["n"], trial.size - 1
    )
    assert_work_calls(trial.size, 1)


@register_feature(10, "notes and searches")
async def run_memory(trial: Trial) -> None:
    async def store_and_recall(ctx: Context) -> None:
        """Take notes, and find each again."""
        for n in range(trial.size):
            await ctx.remember(f"note{n} {NON_ASCII_TEXT}")
        for n in range(trial.size):
            assert_equal((await ctx.recall(f"note{n}"))[0].text.split()[0], f"note{n}")

    agent = Agent("lead", actions=[store_and_recall], memory=True)
    assert_equal(
        await trial.send_goal(
            [agent], make_repeating_script(1, lambda _: call("store_and_recall"))
        ),
        "done",
    )


def _make_non_ascii_text(kilobytes: int) -> str:
    return NON_ASCII_TEXT * (kilobytes * 1000 // len(NON_ASCII_TEXT.encode()))


@register_feature(50, "kB")
async def run_attachments(trial: Trial) -> None:
    text, path = _make_non_ascii_text(trial.size), trial.job.directory / "letter.txt"
    path.write_text(text, encoding="utf-8")

    def build_reply(request: Any) -> str:
        return "done" if NON_ASCII_TEXT in request.messages[0].text else "the attachment is missing"

    assert_equal(await trial.send_goal([LEAD], build_reply, attachments=[path]), "done")


@register_feature(50, "kB of goal")
async def run_foreign_text(trial: Trial) -> None:
    goal = _make_non_ascii_text(trial.size).strip()

    def build_reply(request: Any) -> str:
        return request.messages[0].text[-len(goal) // 2 :]

    assert_equal(await trial.send_goal([LEAD], build_reply, goal), goal[-len(goal) // 2 :])


@register_feature(1000, "kB")
async def run_big_result(trial: Trial) -> None:
    text = _make_non_ascii_text(trial.size)

    async def fetch_document() -> str:
        """Fetch a document."""
        return text

    script = make_repeating_script(3, lambda n: call("work", n=n) if n else call("fetch_document"))
    assert_equal(
        await trial.send_goal([Agent("lead", actions=[fetch_document, *TOOLS])], script), "done"
    )
    state = await trial.query_store("inspect", (await trial.list_rows("tasks"))[0].id)
    assert_equal(len(state.executions[0].result), len(text))


@register_feature(500, "chunks", ("async", "sync", "http"))
async def run_streaming(trial: Trial) -> None:
    async with trial.open_timed([LEAD], [CHUNK * trial.size]) as interface:
        assert_equal(await interface.stream_goal("Speak.", key=trial.key), CHUNK * trial.size)


class OrderLine(BaseModel):
    item: str
    quantity: int


@register_feature(100, "records")
async def run_structured_output(trial: Trial) -> None:
    class Order(BaseModel):
        lines: list[OrderLine]

    order = Order(lines=[OrderLine(item=NON_ASCII_TEXT, quantity=n) for n in range(trial.size)])
    script = [call("final_answer", **order.model_dump())]
    assert_equal(
        Order.model_validate(await trial.send_goal([Agent("lead", output_type=Order)], script)),
        order,
    )


@register_feature(10, "calls", ("async",))
async def run_mcp(trial: Trial) -> None:
    """The other interfaces reach an MCP server by the same path."""
    server = MCPServer([sys.executable, BENCHMARKS_DIRECTORY / "mcp_server.py"])
    assert_equal(
        await trial.send_goal([Agent("lead", actions=[server])], make_work_script(trial.size)),
        "done",
    )
    state = await trial.query_store("inspect", (await trial.list_rows("tasks"))[0].id)
    assert_equal([execution.status for execution in state.executions], ["succeeded"] * trial.size)


@register_feature(20, "steps")
async def run_inspect_and_events(trial: Trial) -> None:
    async with make_scripted_engine([LEAD], make_work_script(trial.size), trial.store) as delta:
        task_id = (await delta.send("Go.", key=trial.key)).task_id
        stored = len([event async for event in delta.events(task_id)])
    async with trial.open_timed([LEAD]) as interface:
        assert_equal(
            (await interface.count_executions(task_id), await interface.count_events(task_id)),
            (trial.size, stored),
        )


async def _populate_store(store: str, tasks: int) -> None:
    async with make_scripted_engine([LEAD], make_work_script(3), store) as delta:
        await run_in_batches(10, lambda _: delta.send("Go.", key=generate_key()))
    with store_scaling.connect_store(store) as connection:
        store_scaling.multiply_tasks(connection, tasks)


@register_feature(200, "tasks", ("async", "sync", "cli"))
async def run_prune(trial: Trial) -> None:
    trial.store = trial.job.create_store()
    await _populate_store(trial.store, trial.size)
    async with trial.open_timed([]) as interface:
        await interface.prune_store()
    assert_equal(await trial.query_store("tasks"), [])


@register_feature(200, "tasks", ("async", "cli"), postgres_only=True)
async def run_copy(trial: Trial) -> None:
    """From SQLite to PostgreSQL, the only supported direction."""
    source, target = replace(trial.job, server_url=None).create_store(), trial.job.create_store()
    await _populate_store(source, trial.size)
    async with trial.open_timed([]) as interface:
        await interface.copy_store(source, target)
    trial.store = target
    assert_equal(len(await trial.query_store("tasks", limit=10_000)), trial.size)
