"""Every feature through every interface, at a usual size and at ten times that."""

import asyncio
import re
import sys
import traceback
from functools import partial

import common
from catalog import INTERFACES
from delta_agents import Agent, Budget, Delta
from delta_agents.runtime.sweep.sweeper import TICK_SECONDS
from delta_agents.testing import call
from job import Job, Stopwatch, emit_sample
from workloads import conversation_features, interfaces, operation_features  # noqa: F401
from workloads.features import FEATURES, Feature, Trial
from workloads.http_interface import HttpInterface
from workloads.scripted_engines import make_repeating_script, make_scripted_engine, refund
from workloads.statements import get_query_plans, record_statements

INTERFACE_CLASSES = dict(
    zip(
        INTERFACES,
        (
            interfaces.AsyncInterface,
            interfaces.SyncInterface,
            HttpInterface,
            interfaces.CliInterface,
        ),
        strict=True,
    )
)
ATTEMPT_COUNT = 2
_NOISE_GROWTH = 1.1
"""A large trial is repeated only above this growth, since large trials take most of the time."""
_GROWING_TABLES = (
    "tasks|journal|messages|delegations|idempotency_keys|approvals|unknown_outcomes|guards"
    "|spend_by_key|attachments|attachment_uses|memories|conversations|conversation_states|task_texts"
    "|prompts|signals|schedules|waits|handoffs|batches|batch_items|accounts|account_keys"
    "|account_periods|account_changes|key_experience|resolution_notices"
)


async def _measure_fastest(
    job: Job, feature: Feature, interface: str, store: str, size: int, expected_seconds: float = 0
) -> Stopwatch:
    """The fastest attempt. One that takes under `expected_seconds` is the last."""
    stopwatches = []
    for _ in range(ATTEMPT_COUNT):
        common.call_counts.clear()
        await feature.run(trial := Trial(job, INTERFACE_CLASSES[interface], store, size))
        stopwatches.append(trial.stopwatch)
        if trial.stopwatch.wall < expected_seconds:
            break
    return min(stopwatches, key=lambda stopwatch: stopwatch.wall)


async def measure_features(job: Job, *only: str) -> None:
    """`only` names features and interfaces. One that fails does not stop the others."""
    if unknown := set(only) - {*FEATURES, *INTERFACES}:
        sys.exit(f"unknown names {sorted(unknown)}; choose from {[*FEATURES, *INTERFACES]}")
    failed = False
    for name in [name for name in FEATURES if name in only] or FEATURES:
        feature = FEATURES[name]
        if feature.postgres_only and not job.server_url:
            continue
        usual_store, tenfold_store = job.create_store(), job.create_store()
        chosen = set(only) & set(INTERFACES) or INTERFACES
        for interface in (candidate for candidate in feature.interfaces if candidate in chosen):
            label = {
                "feature": name,
                "interface": interface,
                "size": feature.size,
                "unit": feature.unit,
            }
            try:
                measure = partial(_measure_fastest, job, feature, interface)
                usual = await measure(usual_store, feature.size)
                expected_seconds = 10 * _NOISE_GROWTH * usual.wall
                tenfold = await measure(tenfold_store, 10 * feature.size, expected_seconds)
            except Exception:
                traceback.print_exc()
                emit_sample(**label)
                failed = True
                continue
            emit_sample(
                **label,
                ms=usual.wall * 1e3,
                ms_10x=tenfold.wall * 1e3,
                cpu_ms=usual.cpu * 1e3,
                growth=tenfold.wall / usual.wall / 10,
                cpu_growth=tenfold.cpu / usual.cpu / 10,
            )
    if failed:
        sys.exit(1)


async def _call_remaining_methods(store: str) -> None:
    """The public calls that no feature makes."""
    script = make_repeating_script(1, lambda n: call("refund", order=n))
    agent = Agent("lead", actions=[refund], history=2, inbox_cap=1, memory=True)
    async with make_scripted_engine([agent, Agent("clerk")], script, store) as delta:
        goal = {"agent": "lead", "key": "k"}
        failed = await delta.send("Go.", **goal, budget=Budget(tokens=1), idempotency_key="once")
        retried = await delta.wait(await delta.retry(failed.task_id, budget=Budget(tokens=99_999)))
        queued = await delta.submit("Again.", **goal)
        await delta.message("Hello.", sender="clerk", to="lead", key="k")
        await asyncio.gather(delta.wait(queued), asyncio.sleep(2 * TICK_SECONDS))
        await _call_list_methods(delta)
        await delta.unsend(queued.message_id)
        for change in (delta.expand_id, delta.pause, delta.resume):
            await change(retried.task_id)
        await delta.reject(retried.pending_approvals[0].id)
        await delta.wait(retried)
        await delta.abort(await delta.send("Go.", **goal))


async def _call_list_methods(delta: Delta) -> None:
    await asyncio.gather(delta.health(), delta.accounts(), delta.last_event_id())
    for key in (None, "k"):
        await asyncio.gather(delta.approvals(key=key), delta.unresolved(key=key))
        await asyncio.gather(delta.outbox("clerk", key=key), delta.memories("lead", key=key))
        await asyncio.gather(*(delta.spend(by, key=key) for by in ("agent", "day")))
        [event async for event in delta.events(key=key, follow=False)]
        for agent in (None, "lead"):
            for status in (None, "failed"):
                await delta.tasks(key=key, agent=agent, status=status, roots_only=True)


def _has_table_scan(sql: str, plan: list[str], partial_indexes: set[str]) -> bool:
    """A partial index holds only live rows, so reading all of one does not grow with history."""
    if "ended_at IS NULL" in sql and any("tasks_by_key" in step for step in plan):
        return True  # It finds a key's live tasks by reading all that the key ever had.
    names = set(re.findall(rf"\b({_GROWING_TABLES})\b", sql))
    names |= set(re.findall(rf"\b(?:{_GROWING_TABLES}) (?:AS )?([a-z]\w*)", sql))
    steps = [step.split() for step in plan]
    return any(s[0] == "SCAN" and s[1] in names and s[-1] not in partial_indexes for s in steps)


async def _list_migration_statements(store: str) -> set[str]:
    """The statements that the first open of `store` runs and the second does not."""
    statements = []
    for _ in range(2):
        with record_statements() as record:
            async with Delta(store=store):
                statements.append(record.statements)
    return statements[0].keys() - statements[1].keys()


async def check_query_plans(job: Job) -> None:
    """Every plan is kept in the samples."""
    with record_statements() as record:
        for feature in FEATURES.values():
            if not feature.postgres_only:
                common.call_counts.clear()
                interface = INTERFACE_CLASSES[feature.interfaces[0]]
                await feature.run(Trial(job, interface, job.create_store(), feature.size))
        await _call_remaining_methods(store := job.create_store())
    for sql in await _list_migration_statements(job.create_store()):
        record.statements.pop(sql, None)
    plans_by_sql, partial_indexes = get_query_plans(record, store)
    scanning = [
        sql for sql, plan in plans_by_sql.items() if _has_table_scan(sql, plan, partial_indexes)
    ]
    for sql in scanning:
        print(f"scans: {sql}\n  {plans_by_sql[sql]}", file=sys.stderr)
    emit_sample(scans=len(scanning), statements=len(plans_by_sql), plans=plans_by_sql)
