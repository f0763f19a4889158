"""Constructs and connects the components of an open engine."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from delta_agents.definitions.account import Account, get_terms
from delta_agents.definitions.agent import Agent
from delta_agents.engine.extensions import Extensions
from delta_agents.engine.goal_throttle import GoalThrottle
from delta_agents.errors import ConfigurationError, InvalidArgumentError, StoreError
from delta_agents.governance.accounts import AccountTerms
from delta_agents.runtime.billing import submission_funds
from delta_agents.runtime.queries.event_feed import EventFeed
from delta_agents.runtime.queries.views import AgentHolder
from delta_agents.runtime.registry.agents import ResolvedAgent
from delta_agents.runtime.registry.directory import Directory
from delta_agents.runtime.registry.endpoint_cache import EndpointCache
from delta_agents.runtime.registry.estimator import Estimator
from delta_agents.runtime.settings import Clock, Settings
from delta_agents.runtime.sweep.sweeper import Sweeper
from delta_agents.runtime.sweep.text_indexer import TextIndexer
from delta_agents.runtime.transaction.error_reporter import ErrorReporter
from delta_agents.runtime.transaction.services import AgentRegistry, Services
from delta_agents.runtime.transaction.transactions import Transactions
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.worker.action_threads import DaemonThreadPool
from delta_agents.runtime.worker.dispatcher import Dispatcher
from delta_agents.runtime.worker.live_replies import LiveReplies
from delta_agents.runtime.worker.stalls import StallMonitor
from delta_agents.runtime.worker.worker_context import WorkerContext
from delta_agents.store.billing import ceilings, fund_requests
from delta_agents.store.driver import Driver, Tx
from delta_agents.store.tasks import lookup, task_rows
from delta_agents.store.teams import registry

_SHUTDOWN_SECONDS = 3
_THREADS = 10_000


class _RemoteAgent(NamedTuple):
    agent: Agent[Any]


class Runtime:
    def __init__(
        self,
        driver: Driver,
        resolved_agents: dict[str, ResolvedAgent],
        settings: Settings,
        clock: Clock,
        *,
        runs_tasks: bool,
        resources: Any,
        extensions: Extensions,
        on_error: Callable[[BaseException], object] | None,
    ) -> None:
        self.id = clock.new_id("engine")
        self.driver = driver
        self.agents = resolved_agents
        self.output_agents: dict[str, AgentHolder] = dict(self.agents)
        """Also has the agents of other engines that a caller has passed as `agent=`."""
        self.settings = settings
        self.clock = clock
        self.closed = False
        self.profiles = [
            agent.build_profile(sorted(resolved_agents), settings.inbox_cap)
            for agent in resolved_agents.values()
        ]
        self.estimator = Estimator(resolved_agents.values(), clock)
        self.models = {model: None for agent in resolved_agents.values() for model in agent.models}
        self.services = Services(
            self.id, settings, clock, driver, resolved_agents,
            AgentRegistry(self.profiles, Directory(self.profiles)),
            self.estimator, ErrorReporter(on_error),
            EndpointCache(agent.models for agent in resolved_agents.values()),
            is_replay=extensions.is_replay,
        )  # fmt: skip
        transactions = Transactions(self.services)
        self.run_transaction, self.run_query = transactions.run_transaction, transactions.run_query
        self.worker = WorkerContext(
            self.services, transactions, resources, {}, StallMonitor(clock),
            DaemonThreadPool(_THREADS, "delta-action"),
            {m: asyncio.Semaphore(m.max_concurrency) for m in self.models if m.max_concurrency},
            LiveReplies(driver, self.id),
        )  # fmt: skip
        self._extensions = extensions
        self.pipelines = self.worker.pipelines
        for name, agent in self.agents.items():
            self.pipelines[name] = extensions.build_pipeline(self.worker, agent)
        extensions.add_handoff_pipelines(self.worker, self.agents)
        self.default_pipeline = extensions.build_pipeline(self.worker, None)
        self.ready, self.watchers = self.worker.ready, self.worker.watchers
        self.feed = EventFeed(driver)
        self.text_indexer = TextIndexer(driver, transactions)
        self.goal_throttle = GoalThrottle(driver)
        self.dispatcher = Dispatcher(self.worker, list(resolved_agents) if runs_tasks else [])
        self.sweeper = Sweeper(self.worker, self.dispatcher, self.feed)
        self.sweeper.repairs.append(self.refresh_ceilings)
        self.sweeper.repairs.append(partial(submission_funds.expire_holds, transactions))
        if self.dispatcher.agents:
            self.sweeper.repairs.append(self.notify_fund_waiters)
        transactions.scheduler = self.dispatcher
        transactions.commit_listeners += [self._handle_commit, *extensions.commit_listeners]
        self._ceilings: dict[str, AccountTerms] = {}

    @property
    def directory(self) -> Directory:
        return self.services.registry.directory

    def register_output_type(self, agent: Agent[Any]) -> None:
        """Ensure that answers of `agent` are decoded as its `output_type`, as callers expect."""
        local = self.agents.get(agent.name)
        if local is None:
            self.output_agents[agent.name] = _RemoteAgent(agent)
        elif (local.agent.output_type or str) != (agent.output_type or str):
            raise InvalidArgumentError(
                f"this engine's agent {agent.name!r} has another output_type than the one passed "
                "as agent=; pass the Agent that the engine was given, or its name"
            )

    async def start_components(
        self, stack: AsyncExitStack, accounts: Sequence[Account], is_default_store: bool
    ) -> None:
        """Open all components. Unwinding the stack closes them in reverse order.

        `is_default_store` is True if the caller passed no `store`.
        """
        stack.callback(self.worker.threads.shutdown, wait=False)
        opened = await stack.enter_async_context(AsyncExitStack())
        # Importing an SDK dominates startup time, so it overlaps with opening the store.
        opening = asyncio.create_task(self._open_models(opened))
        stack.push_async_callback(_cancel_tasks, [opening])
        await self.driver.open(self)
        stack.push_async_callback(self.driver.close)
        await stack.enter_async_context(self._extensions.exit_stack)
        if is_default_store and self.dispatcher.agents:
            await self.driver.run_query(self._reject_scripted_takeover)
        self._ceilings = {item.name: get_terms(item) for item in accounts}
        self._has_joined = bool(self.dispatcher.agents or accounts)
        if self._has_joined:
            await self.driver.register_engine(self.id, self.dispatcher.agents)
        if self.profiles or accounts:
            await self.run_transaction(
                "", lambda unit_of_work: self._register_engine(unit_of_work.tx)
            )
        background_tasks: list[asyncio.Task[None]] = []
        stack.push_async_callback(self._stop_components, background_tasks)
        await self.sweeper.sweep_once()
        background_tasks += [
            asyncio.create_task(item.run_forever()) for item in (self.sweeper, self.feed)
        ]
        if self.dispatcher.agents:
            background_tasks.append(asyncio.create_task(self.sweeper.wait_timer.run_forever()))
            background_tasks.append(asyncio.create_task(self.sweeper.endpoints.run_forever()))
            background_tasks.append(asyncio.create_task(self.worker.live_replies.run_forever()))
            background_tasks.append(asyncio.create_task(self.text_indexer.run_forever()))
        background_tasks.append(asyncio.create_task(self._set_ready(opening)))

    async def refresh_ceilings(self) -> None:
        """Raise an account's ceiling once the engine that declared a lower one has stopped."""
        if self._ceilings and any(await self.driver.run_query(self._find_ceiling_changes)):
            await self.run_transaction(
                "", lambda unit_of_work: self._update_ceilings(unit_of_work.tx)
            )

    async def notify_fund_waiters(self) -> None:
        """End the waits for funds that no settlement ends, as in a new period or after a race."""
        for task_id in await self.run_query(
            lambda session: fund_requests.list_all_decidable(session.tx, session.now)
        ):
            topic = fund_requests.format_topic(task_id)
            await self.run_transaction("", partial(UnitOfWork.notify_topic, topic=topic, limit=1))

    def clear_caches(self) -> None:
        """Clear the caches that are derived from stored rows."""
        self.services.conversations.clear_values()
        self.services.source_indexes.clear_values()
        self.estimator.clear_cache()
        self.dispatcher.clear_projections()
        self.feed.clear_rows()

    def notify_store_changed(self) -> None:
        self.sweeper.notify_external_commit()

    def handle_scheduled_job(self) -> None:
        self.sweeper.wait_timer.handle_scheduled_job()

    def is_busy(self) -> bool:
        return len(self.dispatcher.runners) > 1

    async def offer_task(self, task_id: str) -> None:
        await self.ready.wait()
        key = await self.driver.run_query(lambda tx: lookup.find_key(tx, "task", task_id))
        if key is not None:
            await self.dispatcher.claim_task(task_id, key, is_crash_looping=False)

    async def _open_models(self, stack: AsyncExitStack) -> None:
        for model in self.models if self.dispatcher.agents else ():
            stack.push_async_callback(model.close)
            try:
                await model.open()
            except Exception as error:  # Its first request will fail its task with the reason.
                self.services.errors.report_error(error, f"opening model {model.name}")

    async def _set_ready(self, opening: asyncio.Task[None]) -> None:
        await opening
        self.ready.set()
        self.sweeper.request_sweep()

    def _reject_scripted_takeover(self, tx: Tx) -> None:
        """Raise if a scripted agent would run the stored tasks of an agent with a real model."""
        unscripted_names = {
            profile["name"] for profile in registry.read_profiles(tx) if not profile["scripted"]
        }
        engines = registry.read_engines(tx)
        served = {
            agent
            for engine in self.driver.filter_live_engines(tx, engines)
            for agent in engines[engine]
        }
        for name in (
            profile.name
            for profile in self.profiles
            if profile.scripted and profile.name in unscripted_names
        ):
            if name in served or task_rows.has_live(tx, name):
                raise ConfigurationError(
                    f"agent {name!r} has a scripted model here, but {self.driver.location} has its "
                    "work for a real one; pass store=':memory:', or pass that store explicitly"
                )

    def _register_engine(self, tx: Tx) -> None:
        self._update_ceilings(tx)
        for profile in self.profiles:
            registry.record_agent(tx, profile.name, profile.to_stored())

    def _find_ceiling_changes(self, tx: Tx) -> ceilings.Changes:
        return ceilings.find_changes(tx, self.driver.filter_live_engines, self.id, self._ceilings)

    def _update_ceilings(self, tx: Tx) -> None:
        if self._ceilings:
            ceilings.apply_changes(tx, self.id, self._find_ceiling_changes(tx))

    def _deregister_engine(self, unit_of_work: UnitOfWork) -> None:
        deregister = registry.retire_engine if self.driver.outlived_by else registry.delete_engine
        deregister(unit_of_work.tx, self.id)
        self.sweeper.endpoints.mark_answered(unit_of_work)
        ceilings.withdraw_declarations(unit_of_work.tx, self.id)
        ceilings.apply_changes(
            unit_of_work.tx, self.id, self._find_ceiling_changes(unit_of_work.tx)
        )

    def _handle_commit(self, unit_of_work: UnitOfWork) -> None:
        for task_id in unit_of_work.step_requests:
            self.dispatcher.request_step(task_id)
        for task, task_clock in unit_of_work.claimed.values():
            self.dispatcher.start_runner(task, task_clock)
        for task, outcome in unit_of_work.completed:
            self.watchers.notify_topics([task.id], (task, outcome))
        if unit_of_work.topics:
            self.dispatcher.mark_input_pending(unit_of_work.topics)
            self.watchers.notify_topics(unit_of_work.topics)
        if unit_of_work.next_due_at is not None and self.dispatcher.agents:
            self.sweeper.wait_timer.set_timer(unit_of_work.next_due_at)
        if unit_of_work.left_runnable:
            self.sweeper.request_sweep()
        if unit_of_work.recorded:
            self.feed.notify_commit()

    async def _stop_components(self, background_tasks: list[asyncio.Task[None]]) -> None:
        try:
            if not await self.dispatcher.drain_runners():
                self.driver.outlived_by = self.worker.threads.shutdown
            if self._has_joined and not self.dispatcher.runners:
                self._ceilings = {}
                with suppress(StoreError, TimeoutError):  # Other engines clean it up.
                    async with asyncio.timeout(_SHUTDOWN_SECONDS):
                        await self.run_transaction("", self._deregister_engine)
        finally:
            self.closed = True
            self.ready.set()
            self.feed.close_feed()
            self.watchers.notify_topics(self.watchers.list_topics())
            await _cancel_tasks(background_tasks)


async def _cancel_tasks(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
