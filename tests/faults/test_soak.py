"""The soak, briefly. `make soak` runs it at length."""

import asyncio
import os
import shutil
import signal
import threading
from contextlib import nullcontext

import pytest
from support.running import wait_until

from delta_agents import Agent, Delta, action
from delta_agents.testing import ScriptedModel, call
from proving.checker import Checker
from proving.soak import resource_usage
from proving.soak.probe import Probe, serve_probes
from proving.soak.resource_usage import Sample
from proving.soak.run import Soak
from proving.soak.server import Server
from proving.soak.worker_pool import WorkerPool


async def test_no_guarantee_breaks_on_sqlite_under_real_faults(tmp_path):
    soak = Soak(str(tmp_path / "delta.db"), seed=0, workers=2)
    report = await soak.run_with_faults(kills=8, kills_per_fault=2)
    assert report.violations == [], report.format_violations()
    faults = {"kill -9", "clock jump", "frozen process", "file size limit", "locked file"}
    assert faults | {"effects", "tasks completed"} <= report.counts.keys()


@pytest.mark.usefixtures("cluster")  # Which says so if PostgreSQL is not installed.
async def test_no_guarantee_breaks_on_postgres_under_real_faults():
    with Server() as server:
        soak = Soak(server.store, seed=0, workers=2)
        report = await soak.run_with_faults(6, server, kills_per_fault=2)
    assert report.violations == [], report.format_violations()
    faults = {"kill -9", "clock jump", "frozen process", "server restart"}
    assert faults | {"effects", "tasks completed"} <= report.counts.keys()


def test_the_steady_soak_tells_a_leak_from_a_warm_up():
    warming = [Sample(40 + min(n, 10), 4, 20, n % 3) for n in range(40)]
    assert list(resource_usage.find_growth(warming)) == []
    leaking = [Sample(40 + n, 4 + n, 20 + n, n) for n in range(40)]
    assert [line.split()[1] for line in resource_usage.find_growth(leaking)] == list(Sample._fields)


async def test_a_frozen_worker_may_be_running_any_task_until_it_answers_or_is_killed(tmp_path):
    pool = WorkerPool(str(tmp_path / "delta.db"), seed=0, size=1)

    async def has_stopped():
        return not await pool.may_be_running("task_1")

    try:
        for thaw_worker in (lambda each: os.kill(each.pid, signal.SIGCONT), pool.kill_worker):
            await wait_until(has_stopped)
            os.kill(pool.workers[0].pid, signal.SIGSTOP)
            await wait_until(lambda: pool.may_be_running("task_1"))
            assert not await has_stopped()
            thaw_worker(pool.workers[0])
        await wait_until(has_stopped)
    finally:
        pool.stop_workers()


async def test_a_probe_finds_an_aborted_task_until_the_thread_of_its_call_returns():
    has_started, may_return = threading.Event(), threading.Event()

    @action
    def pay() -> None:
        """Pay."""
        has_started.set()
        may_return.wait()

    probe = Probe()
    serve_probes(probe.worker_end)

    async def has_stopped():
        return not await probe.may_be_running(sent.task_id)

    async with Delta(
        [Agent("clerk", actions=[pay])], ScriptedModel([call("pay")]), ":memory:"
    ) as delta:
        sent = await delta.submit("Pay")
        await asyncio.to_thread(has_started.wait)
        await delta.abort(sent)
        stopped_early = await has_stopped()
        may_return.set()
        await wait_until(has_stopped)
    asyncio.get_running_loop().remove_reader(probe.worker_end.fileno())
    assert not stopped_early


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_a_violation_keeps_the_store_and_reports_the_journal(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(Checker, "_check_mail", lambda _: ["goal: goal-0 is planted"])
    with Server() if kind == "postgres" else nullcontext() as server:
        soak = Soak(server.store if server else str(tmp_path / "delta.db"), seed=0, workers=1)
        report = await soak.run_with_faults(kills=1)
    try:
        assert any(" created " in line and "goal-0 " in line for line in report.journal_lines)
        assert str(report.saved_directory) in report.format_violations()
        [saved] = report.saved_directory.glob("delta.*")
        assert b"goal-0 " in saved.read_bytes()
    finally:
        shutil.rmtree(report.saved_directory)
