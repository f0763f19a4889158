"""The extensions that an engine adds to its pipelines and its commit listeners."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

from delta_agents.definitions.agent import Agent
from delta_agents.definitions.hooks.declarations import Hooks
from delta_agents.runtime.calls.pipeline import Interceptors, Pipeline
from delta_agents.runtime.registry.agents import ResolvedAgent
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.worker.executor import BASE_PIPELINE
from delta_agents.runtime.worker.state_interceptor import collect_state_changes
from delta_agents.runtime.worker.state_snapshot import StateSnapshotGate
from delta_agents.runtime.worker.worker_context import RunnerHandle, WorkerContext
lazy from delta_agents.runtime.hooks.extension import HooksExtension
lazy from delta_agents.runtime.setup.gate import SetupGate
lazy from delta_agents.runtime.telemetry.interceptor import create_telemetry

# A dataclass evaluates its annotations, which would resolve the lazy import.
type _OptionalHooks = HooksExtension | None


@dataclass(slots=True)
class Extensions:
    engine_hooks: Sequence[Hooks]
    interceptors: list[Interceptors[RunnerHandle]] = field(default_factory=list)
    """The interceptors that apply to every agent, outermost first."""
    commit_listeners: list[Callable[[UnitOfWork], None]] = field(default_factory=list)
    exit_stack: AsyncExitStack = field(default_factory=AsyncExitStack)
    """Unwound after the runners have stopped and before the store closes."""
    _hooks: _OptionalHooks = None
    base_pipeline: Pipeline[RunnerHandle] = BASE_PIPELINE
    is_replay: bool = False

    def build_pipeline(
        self, worker: WorkerContext, agent: ResolvedAgent | None, first_agent: Agent | None = None
    ) -> Pipeline[RunnerHandle]:
        """Compose the chains of `agent`, or with None those for an agent of another engine.

        `first_agent` is the one that has handed its conversation off to `agent`.
        """
        features = list(self.interceptors)
        if agent and agent.needs_setup:
            features.insert(0, Interceptors(gate=SetupGate()))
        # Innermost, so that telemetry records only what has passed the guardrails.
        if agent and (agent.needs_callbacks or self.engine_hooks or first_agent):
            self._hooks = self._hooks or HooksExtension(worker, self.engine_hooks, self.exit_stack)
            features.append(self._hooks.build_interceptors(agent, first_agent))
        if agent and agent.agent.state:
            features.append(Interceptors(call=collect_state_changes, gate=StateSnapshotGate()))
        return self.base_pipeline.wrap_handlers(features)

    def add_handoff_pipelines(
        self, worker: WorkerContext, agents: Mapping[str, ResolvedAgent]
    ) -> None:
        """Give each possible specialist the guardrails of each agent that can hand off."""
        for first_name, first in agents.items():
            if first.agent.guardrails and first.agent.handoffs:
                # A chain of handoffs can reach a local agent through another engine's.
                for name in agents.keys() - {first_name}:
                    pipeline = self.build_pipeline(worker, agents[name], first.agent)
                    worker.handoff_pipelines[name, first_name] = pipeline


def load_extensions(trace_content: bool, engine_hooks: Sequence[Hooks]) -> Extensions:
    extensions = Extensions(tuple(engine_hooks))
    # A program that has not imported OpenTelemetry has no provider, and may lack the `otel` extra.
    is_imported = "opentelemetry.trace" in sys.modules or "opentelemetry.metrics" in sys.modules
    if is_imported and (telemetry := create_telemetry(trace_content)):
        extensions.interceptors.append(telemetry.interceptors)
        extensions.commit_listeners.append(telemetry.record_commit)
    return extensions
