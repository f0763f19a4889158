"""The engine of one replay. It has a store in memory, and no connection to the real one."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack
from copy import copy
from dataclasses import fields, replace
from functools import partial, reduce
from typing import Any

from delta_agents import limits
from delta_agents.definitions.agent import Agent
from delta_agents.engine import submission, subscriptions
from delta_agents.engine.base import EngineBase
from delta_agents.engine.extensions import Extensions
from delta_agents.engine.replay import billing, seeding
from delta_agents.engine.replay.inputs import InputSupplier, MailGate
from delta_agents.engine.replay.offline_model import OfflineModel
from delta_agents.engine.replay.options import ReplayOptions, check_options, check_stubs
from delta_agents.engine.replay.player import Player
from delta_agents.engine.replay.recording import Recording
from delta_agents.engine.replay.results import (
    DIVERGED,
    ReplayResult,
    compare_calls,
    list_differences,
)
from delta_agents.engine.replay.run_log import RunLog
from delta_agents.errors import NotFoundError, format_unknown_name
from delta_agents.governance.amount import ZERO, Amount
from delta_agents.governance.status import Status
from delta_agents.records import Result
from delta_agents.runtime.builtins.catalog import BUILTIN_TOOLS
from delta_agents.runtime.calls.pipeline import Interceptors
from delta_agents.runtime.journal import entries, reader
from delta_agents.runtime.operations import operator_actions
from delta_agents.runtime.queries import views
from delta_agents.runtime.registry.agents import ResolvedAgent
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.worker.executor import BASE_PIPELINE
from delta_agents.store.sqlite.database_file import MEMORY
from delta_agents.text import canonicalize_json


async def run_replay(app: EngineBase, recording: Recording, options: ReplayOptions) -> ReplayResult:
    check_options(options, recording, app.agents)
    async with ScratchEngine(app, recording, options) as engine:
        try:
            return await engine.run_task()
        finally:
            await billing.report_charges(app, await engine.collect_charges())


class ScratchEngine(EngineBase):
    def __init__(self, app: EngineBase, recording: Recording, options: ReplayOptions) -> None:
        self._app, self._recording, self._options = app, recording, options
        self._player = Player(recording, options)
        overrides: dict[str, Any] = {
            "agents": list(map(self._copy_agent, app.agents)),
            "model": None,
            "store": MEMORY,
            "accounts": (),
            "work": True,
            "on_error": None,
            "clock": None,
            "drain_ms": 0,
        }
        super().__init__(**app._constructor_arguments | overrides)

    async def run_task(self) -> ReplayResult:
        runtime, recording, player = self._runtime, self._recording, self._player
        check_stubs(self._options, runtime.agents)
        budget, defaulted = seeding.resolve_budget(self, recording, self._options.get("budget"))
        spec = seeding.build_task_spec(recording, runtime.directory, budget, defaulted)
        workflows = runtime.agents[spec["agent"]].workflows
        if "workflow" in spec and spec["workflow"] not in workflows:
            raise NotFoundError(format_unknown_name("workflow", spec["workflow"], workflows))
        submission.check_team(runtime, spec, budget.money.currency if budget.money else None)
        await runtime.ready.wait()
        root_id = await runtime.run_transaction(
            recording.key, partial(seeding.seed_store, recording, spec)
        )
        driver = asyncio.create_task(self._drive_task(root_id))
        try:
            pending: list[asyncio.Future[Any]] = [driver, player.divergence]
            await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            if driver.done():
                driver.result()
        finally:
            driver.cancel()
            await asyncio.wait([driver])
        if player.stub_error:
            raise player.stub_error
        return await runtime.run_transaction(recording.key, partial(self._finish_replay, root_id))

    async def _drive_task(self, root_id: str) -> None:
        supplier = InputSupplier(self._player, self._runtime)
        for _ in range(limits.REPLAY_INPUTS):
            result = await subscriptions.wait_for_result(self._runtime, root_id)
            if result.status.ended or self._player.divergence.done():
                return
            await supplier.supply_inputs(root_id)
        self._player.set_divergence(f"The replay waited for input {limits.REPLAY_INPUTS:,} times.")

    def _finish_replay(self, root_id: str, unit_of_work: UnitOfWork) -> ReplayResult:
        recording, player, agents = self._recording, self._player, self._runtime.agents
        root, log = unit_of_work.get_task(root_id), RunLog()
        log.read_task(unit_of_work, root)
        spent = views.build_summary(unit_of_work, root).spent
        if player.divergence.done():
            # This settles the requests in flight, which `billed` must include.
            operator_actions.abort_task(unit_of_work, root, "The replay diverged.")
            unit_of_work.flush_changes()
            status = Status.FAILED
            outcome = entries.TaskOutcome(code=DIVERGED, reason=player.divergence.result())
        else:
            status, outcome = root.status, reader.read_end_entry(unit_of_work.tx, root).outcome
        old_outcome = entries.TaskOutcome(
            code=recording.code, output=recording.output, is_json=recording.is_output_json
        )
        # The recorded answer stays JSON data, since today's `output_type` may reject it.
        recorded = views.read_ended_result(
            recording.task_id, recording.status, old_outcome, recording.spent, None
        )
        replayed = views.read_ended_result(
            recording.task_id, status, replace(outcome, effects=()), spent, agents[root.agent]
        )
        calls = compare_calls(recording.calls, log.calls, player.matches)
        is_output_changed = _normalize_output(outcome) != _normalize_output(old_outcome)
        costs = [charge.cost for charge in self._list_charges(unit_of_work)]
        return ReplayResult(
            **{field.name: getattr(replayed, field.name) for field in fields(Result)},
            recorded=recorded,
            calls=calls,
            billed=reduce(Amount.plus, costs, ZERO).as_cost(0),
            is_output_changed=is_output_changed,
            differences=list_differences(recorded, replayed, calls, is_output_changed),
        )

    async def collect_charges(self) -> list[billing.Charge]:
        """Abort what still runs, which settles its requests in flight, and list every charge."""

        def abort_and_list(unit_of_work: UnitOfWork) -> list[billing.Charge]:
            for task in list(unit_of_work.active.values()):
                if not (task.parent_id or task.status.ended or task.is_compensating):
                    operator_actions.abort_task(unit_of_work, task, "The replay has ended.")
            unit_of_work.flush_changes()
            return self._list_charges(unit_of_work)

        return await self._runtime.run_transaction(self._recording.key, abort_and_list)

    def _list_charges(self, unit_of_work: UnitOfWork) -> list[billing.Charge]:
        key, reused = self._recording.key, self._player.reused_requests
        return list(billing.iter_charges(unit_of_work.tx, key, reused))

    def _copy_agent(self, original: Agent[Any]) -> Agent[Any]:
        agent, models = copy(original), self._app._models[original.name]
        agent.model = self._options.get("model") or models
        if self._options.get("offline"):
            agent.model = OfflineModel(models[0] if models else None)
        instructions = self._options.get("instructions")
        if isinstance(instructions, str):
            instructions = {self._recording.spec["agent"]: instructions}
        if isinstance(instructions, Mapping):
            agent.instructions = instructions.get(agent.name, agent.instructions)
        return agent

    def _load_extensions(self) -> Extensions:
        """Telemetry and the other commit listeners are omitted."""
        player = self._player
        return Extensions(
            tuple(self._constructor_arguments["hooks"]),
            [Interceptors(None, player.intercept_request, player.intercept_call, MailGate(player))],
            base_pipeline=replace(BASE_PIPELINE, invoke_action=player.invoke_stub),
            is_replay=True,
        )

    async def _resolve_agents(self, stack: AsyncExitStack) -> dict[str, ResolvedAgent]:
        """An open engine has listed its MCP servers' tools, so they need no second connection."""
        if (runtime := self._app._open) is None:
            return await super()._resolve_agents(stack)
        return {
            agent.name: ResolvedAgent(
                agent,
                self._models[agent.name],
                runtime.agents[agent.name].discovered,
                BUILTIN_TOOLS,
            )
            for agent in self.agents
        }


def _normalize_output(outcome: entries.TaskOutcome) -> str | None:
    return canonicalize_json(outcome.output or "") if outcome.is_json else outcome.output
