"""State shared by the runners of one engine, and the runner interface for their calls."""

import asyncio
from collections.abc import Awaitable, Coroutine
from dataclasses import dataclass, field
from typing import Any, Protocol

from delta_agents.errors import ConfigurationError
from delta_agents.models.base import Model
from delta_agents.runtime.calls.delegation import DelegationRequest
from delta_agents.runtime.calls.pipeline import Pipeline, TextGuard
from delta_agents.runtime.journal.call_state import SubtaskState
from delta_agents.runtime.journal.task_spec import TaskSpec
from delta_agents.runtime.queries.watchers import Watchers
from delta_agents.runtime.registry.directory import Profile
from delta_agents.runtime.transaction.commands import InvokeAction
from delta_agents.runtime.transaction.services import Services
from delta_agents.runtime.transaction.transactions import Transactions
from delta_agents.runtime.worker.action_threads import DaemonThreadPool
from delta_agents.runtime.worker.command_tracker import CommandTracker
from delta_agents.runtime.worker.live_replies import LiveReplies
from delta_agents.runtime.worker.rollbacks import ReleasedTasks
from delta_agents.runtime.worker.stalls import StallMonitor
from delta_agents.store.tasks.task import Task


@dataclass(frozen=True, slots=True)
class WorkerContext:
    services: Services
    transactions: Transactions
    resources: Any
    pipelines: dict[str, Pipeline[RunnerHandle]]
    """By agent name."""
    stalls: StallMonitor
    threads: DaemonThreadPool
    model_semaphores: dict[Model, asyncio.Semaphore]
    live_replies: LiveReplies
    watchers: Watchers = field(default_factory=Watchers)
    released: ReleasedTasks = field(default_factory=ReleasedTasks)
    task_resources: dict[str, list[Any]] = field(default_factory=dict)
    """By task id, a one-item list with the open value of `Agent(resources=)`."""
    ready: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the models are open. No task's clock starts here before that."""
    sweep_requested: asyncio.Event = field(default_factory=asyncio.Event)

    handoff_pipelines: dict[tuple[str, str], Pipeline[RunnerHandle]] = field(default_factory=dict)
    """By a specialist and the first agent of its conversation, whose guardrails it inherits."""

    def get_pipeline(self, task: Task) -> Pipeline[RunnerHandle]:
        inherited = self.handoff_pipelines.get((task.agent, task.conversation_agent))
        return inherited or self.pipelines[task.agent]

    def require_guardrail_code(self, profile: Profile) -> None:
        """Raise `ConfigurationError` if this engine lacks the agent's `on_goal` guardrails."""
        if profile.guards_goals and profile.name not in self.pipelines:
            raise ConfigurationError(
                f"agent {profile.name!r} has an on_goal guardrail, which must run before the text "
                "is stored, and this engine lacks its code; submit through "
                "Delta([agent], work=False) or through a server that has the agent"
            )

    def find_goal_guard(self, agent: str) -> TextGuard[RunnerHandle] | None:
        """The guardrails of `agent`, if any has `on_goal`. Raises as `require_guardrail_code`."""
        profile = self.services.registry.directory.profiles.get(agent)
        if not (profile and profile.guards_goals):
            return None
        self.require_guardrail_code(profile)
        return self.pipelines[agent].guard

    def get_resources(self, task_id: str | None) -> Any:
        slot = self.task_resources.get(task_id or "")
        return slot[0] if slot else self.resources


class RunnerHandle(Protocol):
    """The interface of a task's runner to the calls that it has started."""

    worker: WorkerContext
    task: Task
    task_spec: TaskSpec
    commands: CommandTracker
    pipeline: Pipeline[RunnerHandle]

    def owns_task(self, task: Task) -> bool: ...

    def spawn_job(self, work: Coroutine[Any, Any, None]) -> None: ...

    async def wait_until_stopped(self) -> None: ...

    def await_action[T](self, command: InvokeAction, awaitable: Awaitable[T]) -> Awaitable[T]: ...

    async def run_subtask(self, ref: str, request: DelegationRequest) -> SubtaskState: ...
