"""One seed: a phase of goals and faults, a fault-free phase in which all must end, then checks."""

import asyncio
import hashlib
import logging
import random
from collections import Counter
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from itertools import islice

from delta_agents import Delta, DeltaError, NotFoundError, StoreError, Unresolved, audit
from proving import team
from proving.batches import BatchUser, check_batch_concurrency, resume_batches
from proving.checker import Checker
from proving.environment import JUMP_MS, KEYS, Environment, Observation
from proving.provider import RandomModel
from proving.simulator.erasure import Erasure
from proving.simulator.hooks import RandomCallbacks, check_hook_holds
from proving.simulator.loops import LivelockError, Loop, Scheduler
from proving.simulator.process import Database, Faults, SimulatedClock, SimulatedDriver
from proving.simulator.schedules import ScheduleUser
from proving.users import Goal
from proving.waits import WaitAwareUsers, check_waits

_PENDING_GOAL = "SELECT 1 FROM messages WHERE is_goal > 0 AND read_at IS NULL AND unsent_at IS NULL"
"""A goal with `start_at` is no task until it is due, and its submitter may have died."""
_RECOVERY_SECONDS = 200
_LINGER_SECONDS = 1.5
"""Longer than any action takes."""
_LONGEST_STALL_SECONDS = 3.5
_ERASURE_PERIOD = 10
"""One seed in this many erases a customer. The checks that need every task's records skip it."""
_FEATURE_PERIOD = 10
"""One seed in this many has hooks, and another has a schedule."""


@dataclass
class Outcome:
    violations: list[str]
    counts: Counter[str]
    """Of the faults that were injected, and of what happened."""
    journal: list[tuple]
    observations: list[Observation]
    crash_points: list[tuple[int, str]]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr((self.journal, self.observations)).encode()).hexdigest()[:16]


@dataclass
class Worker:
    driver: SimulatedDriver
    delta: Delta
    closing: bool = False


def simulate_seed(seed: int, crash_at: tuple[int, str] | None = None) -> Outcome:
    """`crash_at` adds a crash `before` or `after` the write with that number."""
    logging.disable(logging.WARNING)
    try:
        return Simulation(seed, crash_at).run()
    finally:
        logging.disable(logging.NOTSET)


class Simulation:
    def __init__(self, seed: int, crash_at: tuple[int, str] | None) -> None:
        rng = self.random = random.Random(seed)
        self.scheduler = Scheduler()
        self.database = Database(self.scheduler, rng)
        self.database.crash_at = crash_at
        self.observations: list[Observation] = []
        self.violations: list[str] = []
        self.environment = Environment(
            rng,
            self.observations.append,
            provider_faults=rng.choice((0, 0.1, 0.3)),
            overruns=rng.choice((0, 0, 0, 0.05)),
        )
        goals: dict[str, Goal] = {}
        has_hooks = seed % _FEATURE_PERIOD == 1
        self.callbacks = RandomCallbacks(self.environment, goals) if has_hooks else None
        # Half of them, since with a guardrail the accounts may exceed their tasks' spend.
        self.has_guardrail = has_hooks and seed // _FEATURE_PERIOD % 2 == 1
        guardrails = [self.callbacks.guardrail] if self.has_guardrail else []
        self.team = team.create_random_team(rng, waits=seed % 3 == 2, guardrails=guardrails)
        keys = rng.sample(KEYS, rng.randint(1, 3))
        self.users = WaitAwareUsers(
            rng,
            self.team,
            self._check_happened,
            keys,
            goals,
            read_time_ms=SimulatedClock(self.database).now,
        )
        self.batch_user = BatchUser(rng, self.users) if seed % 7 == 6 else None
        self.schedule_user = None
        if seed % _FEATURE_PERIOD == 3:
            connection = self.database.connection
            self.schedule_user = ScheduleUser(rng, self.users, connection, self._read_latest_time)
        self._max_wall_offset_ms = 0
        self._clock_reversals: list[tuple[int, int]] = []
        # Each seed leaves some kinds of fault out, so that the others get further.
        rates = (0.02, 0.05, 0.02, 0.1, 0.4, 0.02)
        self.faults = Faults(*(rate * rng.choice((0, 0, 0.5, 1, 2)) for rate in rates))
        self.settings = {
            "accounts": team.create_accounts(rng.choice((8_000, 200_000))),
            "backoff_ms": 50,
            "model_timeout_ms": 2000,
            "drain_ms": rng.choice((0, 100, 2000)),
            "approval_timeout_ms": rng.choice((700, 10**9, 10**9)),
            "concurrency": rng.choice((None, None, None, 1, 3)),
            "max_depth": rng.choice((1, 2, 3)),
            "hooks": [self.callbacks.hooks] if self.callbacks else [],
        }
        self.split = rng.random() < 0.2
        """Whether each engine defines only some of the agents."""
        erases = seed % _ERASURE_PERIOD == _ERASURE_PERIOD - 1
        self.erasure = Erasure(rng, self.database.tx, keys) if erases else None
        self._operations: list[asyncio.Task[None]] = []
        self._accepts_goals = True
        self.workers: list[Worker] = []
        self.client_tasks: list[asyncio.Task[None]] = []
        """What users have asked of some process, which may die first."""
        self.client = self._create_process(None)

    def run(self) -> Outcome:
        main = self.client.driver.loop.create_task(self._run_phases())
        try:
            self.scheduler.run(main)
            main.result()
        except LivelockError as error:
            self.violations.append(f"stuck: {error}")
        with closing(self.database.connection):
            tx = self.database.tx
            journal = tx.fetch_all(
                "SELECT j.at, t.id, t.agent, j.kind, j.data FROM journal j"
                " JOIN tasks t ON t.n = j.task ORDER BY j.id"
            )
            counts = self.database.injected + Counter(f"entry {row[3]}" for row in journal)
            if self.erasure:
                self._audit_store()
                violations = [f"engine: {e.name}" for e in self.observations if e.kind == "fault"]
                violations += self.erasure.find_violations()
            else:
                checker = Checker(tx, self.observations, self.users)
                violations = checker.find_violations(self.has_guardrail)
            violations = [
                *self.violations,
                *violations,
                *check_waits(tx, self._clock_reversals),
                *check_batch_concurrency(tx),
                *check_hook_holds(tx),
            ]
            if self.schedule_user:
                violations += self.schedule_user.find_violations(tx)
                counts["occurrence"] = self.schedule_user.count_occurrences(tx)
        return Outcome(violations, counts, journal, self.observations, self.database.crash_points)

    async def _run_phases(self) -> None:
        rng, client = self.random, await self.client.delta.open()
        self.workers = [self._start_worker() for _ in range(rng.randint(1, 3))]
        if self.schedule_user:
            await self.schedule_user.set_schedule(client)
        for _ in range(rng.randint(10, 40)):
            await asyncio.sleep(rng.choice((0, 0.01, 0.05, 0.1, 0.3)))
            if self.schedule_user:
                self._vary_schedule(self.schedule_user)
            if not self.users.goals or rng.random() < 0.25:
                self.client_tasks.append(
                    asyncio.create_task(self._send_goal(self.users.new_goal()))
                )
            else:
                await self._run_random_events()
            if self.batch_user and rng.random() < 0.3:
                self._run_in_any_process(self.batch_user.perform_random_operation)
            self._replace_dead()
        self._audit_store()
        if self.schedule_user:
            await self._wait_for_operations()
            await self.schedule_user.remove_schedule(client)
        if self.erasure:
            await self._erase_customer(self.erasure)
        # Timers follow the wall clock, so one that was set back would delay them by an hour.
        self.database.wall_offset_ms = self._max_wall_offset_ms
        self.faults = Faults()
        for worker in self.workers:
            worker.driver.faults = self.faults
        if self.split:
            self.split = False
            self.workers.append(self._start_worker())
        deadline = self.scheduler.now + _RECOVERY_SECONDS
        while self.scheduler.now < deadline:
            await asyncio.sleep(0.4)
            self._replace_dead()
            answered = all(each.done() or each.get_loop().dead for each in self.client_tasks)
            answered &= not self.database.tx.fetch_one(_PENDING_GOAL)
            if self.batch_user:
                answered &= await resume_batches(client)
            if await self.users.unblock_tasks(client) and answered:
                break
        else:
            self.violations.append("stuck: the work or a caller's wait did not end")
        if self.has_guardrail:
            self._shift_clock(JUMP_MS)  # The holds of submitters that died expire.
        # A process that froze earlier may not yet have been notified of its last commit.
        await asyncio.sleep(_LONGEST_STALL_SECONDS + _LINGER_SECONDS)
        self._check_for_leaks()

    async def _erase_customer(self, erasure: Erasure) -> None:
        """With work in flight, but after the users' last request, which could recreate the key."""
        await asyncio.sleep(0)
        self._accepts_goals = False
        await self._wait_for_operations()
        for _ in range(4):
            await self.users.submit_goal(self.client.delta, self.users.new_goal())
        await asyncio.sleep(self.random.choice((0, 0.05, 0.3)))
        erasure.record_store()
        self.database.injected["erasure"] += 1
        while not erasure.is_done:
            self._run_in_any_process(erasure.erase_customer)
            await self._wait_for_operations()
            self._audit_store()

    async def _wait_for_operations(self) -> None:
        while not all(each.done() or each.get_loop().dead for each in self._operations):
            await asyncio.sleep(0.05)
            self._replace_dead()

    async def _run_random_events(self) -> None:
        rng, worker = self.random, self.random.choice(self.workers)
        match rng.choices(("meddle", "decide", "resolve", "fault"), (6, 3, 2, 2))[0]:
            case "meddle":
                self._run_in_any_process(self.users.perform_random_operation)
            case "decide":
                self._run_in_any_process(self.users.decide_approvals)
            case "resolve":  # On the client, where looking and answering are one instant.
                await self.users.resolve_calls(self.client.delta)
            case "fault":
                fault = rng.choice(("kill", "freeze", "shutdown", "clock jump", "audit"))
                self.database.injected[fault] += 1
                if fault == "kill":
                    worker.driver.loop.dead = True
                elif fault == "freeze":
                    worker.driver.freeze_process()
                elif fault == "clock jump":
                    self._shift_clock(rng.choice((-JUMP_MS, JUMP_MS)))
                elif fault == "audit":
                    self._audit_store()
                elif worker.delta.is_open and not worker.closing:
                    worker.closing = True
                    worker.driver.loop.create_task(self._shut_down(worker))

    def _vary_schedule(self, user: ScheduleUser) -> None:
        match self.random.choices(("keep", "set", "remove", "advance"), (24, 4, 1, 3))[0]:
            case "set":
                self._run_in_any_process(user.set_schedule)
            case "remove":
                self._run_in_any_process(user.remove_schedule)
            case "advance":  # A run is shorter than the minute between two occurrences.
                self._shift_clock(JUMP_MS)

    def _read_latest_time(self) -> int:
        reversed_ms = self._max_wall_offset_ms - self.database.wall_offset_ms
        return SimulatedClock(self.database).now() + reversed_ms

    def _shift_clock(self, offset_ms: int) -> None:
        database = self.database
        if offset_ms < 0:
            [(last_id,)] = database.tx.fetch_all("SELECT coalesce(max(id), 0) FROM journal")
            self._clock_reversals.append((last_id, SimulatedClock(database).now()))
        database.wall_offset_ms += offset_ms
        self._max_wall_offset_ms = max(self._max_wall_offset_ms, database.wall_offset_ms)

    async def _send_goal(self, goal: Goal) -> None:
        """Through any process, then again through the client, as if no answer had come."""
        self._run_in_any_process(lambda delta: self.users.submit_goal(delta, goal))
        await asyncio.sleep(self.random.choice((0, 0.1, 1)))
        if self._accepts_goals:
            await self.users.submit_goal(self.client.delta, goal)
        with suppress(NotFoundError) if self.erasure else nullcontext():
            while goal.target and not (await self.client.delta.wait(goal.target)).status.ended:
                await asyncio.sleep(0.5)

    def _run_in_any_process(self, work) -> None:
        worker = self.random.choice([self.client, *self.workers])
        self.client_tasks.append(worker.driver.loop.create_task(work(worker.delta)))
        self._operations.append(self.client_tasks[-1])

    def _create_process(self, faults: Faults | None) -> Worker:
        rng, environment = self.random, self.environment
        driver = SimulatedDriver(
            self.database,
            Loop(self.scheduler, environment.draw_delay, environment.on_error),
            faults,
        )
        names = [agent.name for agent in self.team]
        models = [
            RandomModel(
                environment,
                names,
                name=name,
                max_concurrency=rng.choice((None, None, None, 1)),
                context_window=rng.choice((None, None, 8000)),
            )
            for name in ("first", "second")[: rng.randint(1, 2)]
        ]
        agents = self.team
        if faults and self.split:
            agents = rng.sample(agents, rng.randint(1, len(agents)))

        def report_error(error: BaseException) -> None:
            if not driver.loop.dead:  # A dead process's coroutines are unwound after the run.
                environment.on_error(error)

        delta = Delta(
            agents, models, driver, resources=environment, work=faults is not None,
            on_error=report_error, clock=SimulatedClock(self.database), **self.settings,
        )  # fmt: skip
        return Worker(driver, delta)

    def _start_worker(self) -> Worker:
        worker = self._create_process(self.faults)

        async def start() -> None:
            try:
                await worker.delta.open()
            except StoreError:
                worker.driver.loop.dead = True

        worker.driver.loop.create_task(start())
        return worker

    async def _shut_down(self, worker: Worker) -> None:
        with suppress(DeltaError):
            await worker.delta.close()
        worker.driver.loop.dead = True

    def _replace_dead(self) -> None:
        self.workers = [self._start_worker() if w.driver.loop.dead else w for w in self.workers]

    async def _check_happened(self, call: Unresolved) -> bool | None:
        if any(
            observation.idempotency_key == call.idempotency_key for observation in self.observations
        ):
            return True
        # The engine cannot know what a process that lost its lease is still running.
        for each in self.database.drivers:
            fenced = 0 < each.lease_back_at > self.scheduler.now - _LINGER_SECONDS
            if not each.loop.dead and (fenced or each.loop.frozen_until > self.scheduler.now):
                return None
        return False

    def _audit_store(self) -> None:
        allows_excess = bool(self.erasure) or self.has_guardrail
        found = islice(audit.iter_problems(self.database.tx, pruned=allows_excess), 5)
        self.violations += [f"audit {problem}" for problem in found]

    def _check_for_leaks(self) -> None:
        for worker in self.workers:
            loop = worker.driver.loop
            if not loop.dead and not worker.closing:
                for job in loop.tasks:
                    if not job.done() and job.get_name().startswith("task_"):
                        self.violations.append(f"leak: {job.get_name()} still has a coroutine")
