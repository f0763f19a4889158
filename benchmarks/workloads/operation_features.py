"""The features of `sweep` that start, resume, fund, find and erase tasks."""

import asyncio

from delta_agents import (
    Account,
    Agent,
    Budget,
    Clock,
    Phase,
    Schedule,
    Sleep,
    Step,
    WaitForSignal,
    Workflow,
)
from job import assert_equal
from workloads.features import LEAD, NON_ASCII_TEXT, Trial, make_work_script, register_feature
from workloads.scripted_engines import generate_key, make_scripted_engine, run_in_batches

_ACCOUNT_BUDGET = Budget(tokens=10**9)
_YEARLY = Schedule("0 0 1 1 *")
_YEAR_MS = 366 * 86_400_000


def _echo_goal(request: object) -> str:
    return request.messages[0].text.partition("\n")[0]


async def confirm_order() -> str:
    """Confirm an order."""
    return "confirmed"


@register_feature(5, "timers in turn")
async def run_timers(trial: Trial) -> None:
    phases = [Phase(f"wait{n}", [Sleep(2)]) for n in range(trial.size)]
    workflow = Workflow("remind", [*phases, Phase("confirm", [Step(confirm_order)])])
    agent = Agent("lead", actions=[confirm_order], workflows=[workflow])
    async with trial.open_timed([agent]) as interface:
        assert_equal(await interface.run_workflow("remind", trial.key), "confirmed")


@register_feature(3, "waiting tasks")
async def run_signals(trial: Trial) -> None:
    workflow = Workflow("order", [Phase("pay", [WaitForSignal("paid")])])
    agents = [Agent("lead", workflows=[workflow])]
    async with make_scripted_engine(agents, (), trial.store) as delta:
        waiting = await run_in_batches(
            trial.size, lambda _: delta.send(workflow="order", key=generate_key())
        )
    async with trial.open_timed(agents) as interface:
        for n, result in enumerate(waiting):
            await interface.send_signal(result.task_id, "paid", {"payment": n})
    async with make_scripted_engine(agents, (), trial.store) as delta:
        outputs = [(await delta.wait(result, until_ended=True)).output for result in waiting]
    assert_equal(outputs, [{"payment": n} for n in range(trial.size)])


@register_feature(3, "listed and removed")
async def run_schedules(trial: Trial) -> None:
    names = [f"digest{n}" for n in range(trial.size)]
    async with make_scripted_engine([LEAD], (), trial.store) as delta:
        for name in names:
            await delta.set_schedule(name, _YEARLY, "Go.", key=trial.key)
    async with trial.open_timed([LEAD]) as interface:
        assert_equal(len(await interface.list_schedules(trial.key, trial.size)), trial.size)
        for name in names:
            await interface.remove_schedule(name, trial.key)
    assert_equal(await trial.list_rows("list_schedules"), [])


class _OffsetClock(Clock):
    offset_ms = 0

    def now(self) -> int:
        return super().now() + self.offset_ms


@register_feature(10, "due at once", ("async",))
async def run_occurrences(trial: Trial) -> None:
    """A worker starts occurrences, so the interface that set the schedules is irrelevant."""
    trial.store, clock = trial.job.create_store(), _OffsetClock()
    async with make_scripted_engine([LEAD], (), trial.store, clock=clock) as delta:
        await run_in_batches(
            trial.size, lambda n: delta.set_schedule("digest", _YEARLY, f"Go {n}.", key=f"shop{n}")
        )
    clock.offset_ms, goals, all_started = _YEAR_MS, set(), asyncio.Event()

    def build_reply(request: object) -> str:
        goals.add(_echo_goal(request))
        if len(goals) == trial.size:
            all_started.set()
        return "done"

    # Not `open_timed`, since the occurrences start while the engine opens.
    with trial.stopwatch:
        async with make_scripted_engine([LEAD], build_reply, trial.store, clock=clock):
            await all_started.wait()
    assert_equal(goals, {f"Go {n}." for n in range(trial.size)})


@register_feature(2, "customers with one goal")
async def run_account_trees(trial: Trial) -> None:
    company, region = f"company-{trial.key}", f"region-{trial.key}"
    async with make_scripted_engine([LEAD], (), trial.store) as delta:
        await delta.create_account(Account(company, _ACCOUNT_BUDGET))
        await delta.create_account(Account(region, _ACCOUNT_BUDGET, parent=company))
    async with trial.open_timed([LEAD], make_work_script(1)) as interface:
        for name in (f"customer{n}-{trial.key}" for n in range(trial.size)):
            await interface.create_account(Account(name, _ACCOUNT_BUDGET, parent=region))
            assert_equal(await interface.send_goal("Go.", key=name, account=name), "done")
        assert_equal(len(await interface.list_resource("accounts", parent=region)), trial.size)
    spent = [each.spent.tokens for each in await trial.query_store("accounts", parent=region)]
    assert_equal(all(spent), True)
    assert_equal((await trial.query_store("get_account", company)).spent.tokens, sum(spent))


@register_feature(5, "tasks")
async def run_erasure(trial: Trial) -> None:
    async with make_scripted_engine([LEAD], make_work_script(1), trial.store) as delta:
        for n in range(trial.size):
            await delta.send(f"{n} {NON_ASCII_TEXT}", key=trial.key)
    async with trial.open_timed([LEAD]) as interface:
        export = await interface.export_key(trial.key)
        await interface.erase_key(trial.key)
    assert_equal(len(export["tables"]["tasks"]), trial.size)
    assert_equal((await trial.query_store("export_key", trial.key))["tables"], {})


@register_feature(10, "items")
async def run_batches(trial: Trial) -> None:
    goals = [f"{NON_ASCII_TEXT}{trial.key} {n}" for n in range(trial.size)]
    async with trial.open_timed([LEAD], _echo_goal) as interface:
        assert_equal(await interface.run_batch(goals), goals)


@register_feature(10, "tasks")
async def run_search(trial: Trial) -> None:
    async with make_scripted_engine([LEAD], _echo_goal, trial.store) as delta:
        await run_in_batches(
            trial.size,
            lambda n: delta.send(f"{NON_ASCII_TEXT}{trial.key} ORD-{n}.", key=generate_key()),
        )
    expected_counts = {"ВЕРНИТЕ": trial.size, "ord-0.": 1, "missing": 0}
    async with trial.open_timed([LEAD]) as interface:
        for word, expected_count in expected_counts.items():
            text = f"{trial.key} {word}"
            tasks = await interface.list_resource("tasks", text=text, limit=trial.size)
            assert_equal(len(tasks), expected_count)
