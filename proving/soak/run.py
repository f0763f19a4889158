"""One soak: users keep workers busy under faults or monitoring, then the store is checked."""

import asyncio
import itertools
import random
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from delta_agents import Delta, DeltaError, Unresolved
from delta_agents.audit import check_store
from delta_agents.store.opening import create_driver
from delta_agents.store.tasks import task_rows
from delta_agents.testing import ScriptedModel
from proving import team
from proving.checker import Checker
from proving.soak import evidence, resource_usage
from proving.soak.faults import FaultInjector
from proving.soak.outcomes import check_happened
from proving.soak.server import Server
from proving.soak.worker_pool import JumpingClock, WorkerPool, create_agents
from proving.users import SimulatedUsers

_KEYS = (None, *(f"k{n}" for n in range(7)))
_RECOVERY_SECONDS = 120
_VIOLATIONS_SHOWN = 50


@dataclass
class Report:
    violations: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    samples: list[resource_usage.Sample] = field(default_factory=list)
    journal_lines: list[str] = field(default_factory=list)
    """The journals and effects of the tasks that `violations` involve."""
    saved_directory: Path | None = None
    """Where the store was saved, if there are violations."""

    def format_violations(self) -> str:
        lines = [*self.journal_lines, *self.violations[:_VIOLATIONS_SHOWN]]
        if self.saved_directory:
            lines.append(f"the store and the observations are in {self.saved_directory}")
        return "".join(f"{line}\n" for line in lines)


class Soak:
    def __init__(self, store: str, seed: int, workers: int) -> None:
        self._store, self._seed, self._size = store, seed, workers
        self._random = random.Random(seed)
        self._users = SimulatedUsers(self._random, create_agents(seed), self._check_happened, _KEYS)
        self._driver = create_driver(store)
        self._report = Report()

    async def run_with_faults(
        self,
        kills: int,
        server: Server | None = None,
        small_disk: Path | None = None,
        kills_per_fault: int = 8,
    ) -> Report:
        async with self._running(goals_per_second=12) as pool:
            injector = FaultInjector(pool, self._store, self._random, server, small_disk)
            others = itertools.cycle(injector.others)
            for count in range(1, kills + 1):
                await self._until_busy()
                await asyncio.sleep(self._random.uniform(0, 0.4))
                injector.kill_worker()
                if count % kills_per_fault == 0:
                    await next(others)()
            self._report.counts += injector.done
        return self._report

    async def run_steadily(self, seconds: float, goals_per_second: float) -> Report:
        samples, deadline = self._report.samples, time.monotonic() + seconds
        async with self._running(goals_per_second) as pool:
            while time.monotonic() < deadline:
                await asyncio.sleep(min(seconds / 20, 5))
                owned = await self._driver.run_query(task_rows.list_owned)
                holds = sum(len(task.ledger.holds) for task in owned)
                samples.append(
                    resource_usage.take_sample([each.pid for each in pool.workers], holds)
                )
            self._report.violations += resource_usage.find_growth(samples)
        return self._report

    @asynccontextmanager
    async def _running(self, goals_per_second: float) -> AsyncIterator[WorkerPool]:
        pool = self._pool = WorkerPool(self._store, self._seed, self._size)
        client = Delta(
            self._users.team, ScriptedModel([]), self._driver, work=False,
            accounts=team.create_accounts(10**9), clock=JumpingClock(pool.offset_ms),
        )  # fmt: skip
        try:
            async with client:
                async with asyncio.TaskGroup() as group:
                    load = group.create_task(self._keep_busy(client, goals_per_second))
                    yield pool
                    load.cancel()
                await self._finish_run(client)
        finally:
            pool.stop_workers()
        if self._report.violations:
            self._report.saved_directory = evidence.save_store(self._store, pool.observations)

    async def _keep_busy(self, client: Delta, goals_per_second: float) -> None:
        users = self._users
        while True:
            await asyncio.sleep(self._random.expovariate(goals_per_second))
            self._pool.collect_observations()
            self._pool.replace_exited()
            await users.submit_goal(client, users.new_goal())
            with suppress(DeltaError):
                await self._random.choice((users.perform_random_operation, users.unblock_tasks))(
                    client
                )

    async def _until_busy(self) -> None:
        """Until a worker has done something new, so that kills fall on working processes."""
        known, deadline = len(self._pool.observations), time.monotonic() + _RECOVERY_SECONDS
        while len(self._pool.observations) == known:
            if time.monotonic() > deadline:
                raise TimeoutError("the workers have stopped working")
            await asyncio.sleep(0.02)
            self._pool.collect_observations()

    async def _finish_run(self, client: Delta) -> None:
        users, pool, report = self._users, self._pool, self._report
        for goal in users.goals.values():
            if goal.target is None:
                await users.submit_goal(client, goal)
        deadline = time.monotonic() + _RECOVERY_SECONDS
        while time.monotonic() < deadline:
            pool.collect_observations()
            with suppress(DeltaError):
                if await users.unblock_tasks(client):
                    break
            await asyncio.sleep(0.1)
        await asyncio.to_thread(pool.stop_workers)
        report.violations += [f"audit {each}" for each in await check_store(self._store)]

        def check(tx) -> None:
            checker = Checker(tx, pool.observations, users)
            report.violations += checker.find_violations()
            if shown := report.violations[:_VIOLATIONS_SHOWN]:
                report.journal_lines += evidence.format_journals(tx, shown, pool.observations)
            for task in checker.tasks.values():
                report.counts[f"tasks {task.status}"] += 1
                report.counts["recoveries"] += sum(kind == "recovered" for kind, _ in task.entries)

        await self._driver.run_query(check, slow=True)
        report.counts["goals"] = len(users.goals)
        report.counts += Counter(f"{observation.kind}s" for observation in pool.observations)

    async def _check_happened(self, call: Unresolved) -> bool | None:
        return await check_happened(self._driver, self._pool, call)
