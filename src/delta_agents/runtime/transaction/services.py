"""The engine services that are available to a transaction."""

from dataclasses import dataclass, field
from typing import Protocol

from delta_agents.runtime.caches import CheckoutCache
from delta_agents.runtime.journal.context_view import ContextView
from delta_agents.runtime.registry.agents import ResolvedAgent
from delta_agents.runtime.registry.directory import Directory, Profile
from delta_agents.runtime.registry.endpoint_cache import EndpointCache
from delta_agents.runtime.registry.estimator import Estimator
from delta_agents.runtime.settings import Clock, Settings
from delta_agents.runtime.transaction.error_reporter import ErrorReporter
from delta_agents.store.driver import Driver
from delta_agents.store.tasks.task import Task

_CACHED_BYTES = 32_000_000


def _create_cache[V]() -> CheckoutCache[V]:
    return CheckoutCache(_CACHED_BYTES)


@dataclass(slots=True)
class AgentRegistry:
    profiles: list[Profile]
    """The profiles of this engine's own agents."""
    directory: Directory
    """All known agents. It is replaced when other engines start or stop."""


@dataclass(frozen=True, slots=True)
class Services:
    engine_id: str
    settings: Settings
    clock: Clock
    driver: Driver
    agents: dict[str, ResolvedAgent]
    registry: AgentRegistry
    estimator: Estimator
    errors: ErrorReporter
    endpoints: EndpointCache
    is_replay: bool = field(default=False, kw_only=True)
    conversations: CheckoutCache[ContextView] = field(default_factory=_create_cache)
    source_indexes: CheckoutCache[object] = field(default_factory=_create_cache)


class Scheduler(Protocol):
    """A transaction's interface to the tasks that run in this engine."""

    def can_claim(self, task: Task) -> bool:
        """Whether to claim `task` in the transaction that makes it runnable."""

    def read_task_clock(self, task: Task) -> int | None:
        """The time on the clock of `task` in epoch milliseconds, if it runs in this engine."""

    def read_monotonic_clock(self) -> float:
        """Return the monotonic time in seconds at which a new runner's `TaskClock` starts."""
