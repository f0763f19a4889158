"""Configuring, opening and closing an engine."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from typing import Any, Self, Unpack

from delta_agents.definitions.account import Account
from delta_agents.definitions.action import Action, ActionSource
from delta_agents.definitions.agent import Agent, ModelChoice
from delta_agents.definitions.hooks.declarations import Hooks
from delta_agents.definitions.rules import is_list_of
from delta_agents.definitions.schemas.callables import check_callback
from delta_agents.engine.extensions import Extensions, load_extensions
from delta_agents.engine.ids import (
    build_not_found_error,
    check_id,
    could_be_id,
    get_id_kind,
    get_target_id,
)
from delta_agents.engine.interrupts import PendingSends
from delta_agents.engine.runtime import Runtime
from delta_agents.errors import (
    ConfigurationError,
    ConflictError,
    DeltaError,
    InvalidArgumentError,
    format_unknown_name,
)
from delta_agents.governance.cost import Budget
from delta_agents.models.base import Model
from delta_agents.records import Result
from delta_agents.runtime.builtins.catalog import BUILTIN_TOOLS
from delta_agents.runtime.registry.agents import ResolvedAgent, resolve_models
from delta_agents.runtime.settings import Clock, Options, Settings
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.validation import validate_budget
from delta_agents.store.opening import StoreChoice, create_driver
from delta_agents.store.tasks import lookup
from delta_agents.store.teams import mail


class EngineBase:
    def __init__(
        self,
        agents: Iterable[Agent[Any]] = (),
        model: ModelChoice | None = None,
        store: StoreChoice = None,
        *,
        default_budget: Budget | None = None,
        accounts: Iterable[Account] = (),
        resources: Any = None,
        hooks: Sequence[Hooks] = (),
        work: bool = True,
        on_error: Callable[[BaseException], object] | None = None,
        trace_content: bool = False,
        clock: Clock | None = None,
        **settings: Unpack[Options],
    ) -> None:
        """Describe an engine. Nothing is opened until it is entered.

        Args:
            agents: The team. If empty, the engine only submits, waits, approves and aborts.
            model: For agents that name none. A list gives the models to fall back to.
            store: A SQLite path, `":memory:"` or a `postgresql://` URL. By default
                `$DELTA_STORE`, else `.delta/delta.db`.
            default_budget: For the axes that neither a goal nor its agent sets.
            accounts: The accounts and families of accounts that goals can name.
            resources: Passed to actions as `ctx.resources`. It is never stored.
            hooks: Run around each task, model request and call of every agent.
            work: False checks goals against `agents`, but leaves running them to other engines.
            on_error: Gets each exception from an action or a model. The log has only its type
                and origin, since its text may hold a secret.
            trace_content: Whether OpenTelemetry spans include prompts, arguments and results.
            clock: The source of time, randomness and ids, for tests.

        Keyword Args:
            inbox_cap (int): Above this count, an inbox evicts its oldest read messages.
            max_depth (int): How many levels of subtasks a root may have (3).
            max_steps (int): Model calls per task (100).
            context_target_tokens (int): The input size past which a request is compacted,
                whatever the model's context window (100,000).
            risk_threshold (int): The risk from which every call needs approval (4).
            approval_timeout_ms (int): When an approval expires as a rejection (7 days).
            drain_ms (int): How long closing waits for calls in flight (30,000).
            concurrency (int): Tasks executing at once in this engine (no limit).
            model_retries (int): Retries of a failed request (4).
            model_timeout_ms (int): The timeout of one request (600,000).
            backoff_ms (int): The delay before the first retry, then doubled (500).
            provider_wait_ms (int): How long a task waits during a provider's outage (60,000 for
                `send` and `stream`, 6 hours for `submit`).
            max_queue (int): Goals waiting per agent and key (10,000).
            max_payload_bytes (int): Limit per goal, message, memory, `deps` or input (1,000,000).
            max_attachment_bytes (int): The size limit of one attachment (20,000,000).
            retention_days (int): Prune in the background what is older than this (never).
        """
        if unknown := settings.keys() - Options.__annotations__.keys():
            raise ConfigurationError(
                format_unknown_name("setting", unknown.pop(), Options.__annotations__)
            )
        if not is_list_of(hooks, Hooks):
            raise ConfigurationError("hooks= must be a list of Hooks(...)")
        if on_error is not None:
            check_callback("on_error", on_error, "error")
        self.agents = (agents,) if isinstance(agents, Agent) else tuple(agents)
        self._accounts = tuple(accounts)
        _check_distinct(self.agents, Agent)
        _check_distinct(self._accounts, Account)
        self.default_budget = validate_budget(default_budget)
        self.settings = Settings(**settings)
        shared: dict[str, Model] = {}
        self._models = {
            agent.name: resolve_models(agent.model or model, shared) for agent in self.agents
        }
        self._constructor_arguments: dict[str, Any] = {
            "agents": self.agents,
            "model": model,
            "store": store,
            "default_budget": default_budget,
            "accounts": self._accounts,
            "resources": resources,
            "hooks": hooks,
            "work": work,
            "on_error": on_error,
            "trace_content": trace_content,
            "clock": clock,
            **settings,
        }
        self._open: Runtime | None = None
        self._stack: AsyncExitStack | None = None
        self._pending_sends = PendingSends()

    def replace(self, **changes: Any) -> Self:
        """Copy this engine's configuration.

        Args:
            **changes: Constructor arguments to override.

        Returns:
            A new, unopened engine.
        """
        return type(self)(**self._constructor_arguments | changes)

    @property
    def is_open(self) -> bool:
        return self._open is not None

    async def open(self) -> Self:
        """Migrate the store and claim the agents' unowned tasks. `async with` calls this.

        Returns:
            This engine.

        Raises:
            DeltaError: The engine is already open.
            StoreError: The store cannot be opened.
        """
        if self._stack is not None:
            raise DeltaError(
                "this engine is already open; share it, or make another with replace()"
            )
        arguments = self._constructor_arguments
        stack = self._stack = AsyncExitStack()
        try:
            runtime = Runtime(
                create_driver(arguments["store"]),
                await self._resolve_agents(stack),
                self.settings,
                arguments["clock"] or Clock(),
                runs_tasks=arguments["work"],
                resources=arguments["resources"],
                extensions=self._load_extensions(),
                on_error=arguments["on_error"],
            )
            await runtime.start_components(stack, self._accounts, arguments["store"] is None)
            stack.push_async_callback(self._pending_sends.fail_interrupted, runtime)
        except BaseException:
            await self.close()
            raise
        self._open, self._loop = runtime, asyncio.get_running_loop()
        self._start_background_work(stack)
        return self

    def _start_background_work(self, stack: AsyncExitStack) -> None:
        """For mixins: start work that uses the open engine, and have `stack` stop it."""

    async def close(self) -> None:
        """Wait for calls in progress, then release the remaining tasks to other engines.

        After Ctrl-C, a task that `send` was waiting for fails as `interrupted` instead, unless it
        has an `idempotency_key`.
        """
        if stack := self._stack:
            try:
                await stack.aclose()
            finally:
                self._open = self._stack = None

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def expand_id(self, prefix: str, kind: str = "task", *, key: str | None = None) -> str:
        """Find the id that starts with `prefix`.

        Args:
            prefix: The start of an id, with or without its kind, such as `task_`.
            kind: `task`, `msg`, `approval`, `call`, `memory` or `batch`.
            key: Match only the ids of this key.

        Returns:
            The full id.

        Raises:
            NotFoundError: No id matches.
            InvalidArgumentError: Several ids match, or `kind` is unknown.
        """
        if kind not in lookup.TABLES:
            raise InvalidArgumentError(format_unknown_name("kind of id", kind, lookup.TABLES))
        start = f"{kind}_{prefix.strip().lower().removeprefix(f'{kind}_')}"
        matching_ids = []
        if could_be_id(start) and not start.endswith("_"):
            matching_ids = await self._runtime.run_query(
                lambda s: lookup.find_ids_by_prefix(s.tx, kind, start, key, 5)
            )
        if not matching_ids:
            raise build_not_found_error(kind, prefix)
        if len(matching_ids) > 1:
            raise InvalidArgumentError(
                f"{prefix!r} is ambiguous: it starts {', '.join(matching_ids)}"
            )
        return matching_ids[0]

    async def _resolve_task_id(self, target: Result | str) -> str:
        """Return the task id for a `Result`, a task id or a goal id.

        A queued goal's `Result.task_id` is the task ahead of it, which must not be used in its
        place.
        """
        target_id = get_target_id(target)
        if get_id_kind(target_id) == "task":
            return target_id
        if task_id := await self._find_goal_task(target_id):
            return task_id
        raise ConflictError(
            f"goal {target_id} has not started, so it has no task; use wait() or abort() on it"
        )

    async def _find_goal_task(self, goal_id: str) -> str | None:
        message_row = await self._runtime.run_query(
            lambda session: mail.find_message(session.tx, goal_id)
        )
        if message_row is None or not message_row.is_goal:
            raise build_not_found_error("task", goal_id)
        return message_row.started_task_id

    @property
    def _runtime(self) -> Runtime:
        if self._open is None:
            raise DeltaError("the engine is not open; use `async with Delta(...) as delta:`")
        if self._loop is not asyncio.get_running_loop():
            raise DeltaError(
                "the engine is open on another event loop; from threads, use SyncDelta"
            )
        return self._open

    async def _find_key(self, kind: str, full_id: str) -> str:
        check_id(kind, full_id)
        key = await self._runtime.run_query(
            lambda session: lookup.find_key(session.tx, kind, full_id)
        )
        if key is None:
            raise build_not_found_error(kind, full_id)
        return key

    async def _write_by_id[T](
        self, kind: str, full_id: str, operation: Callable[[UnitOfWork], T]
    ) -> T:
        """Write under the lock of the key that an id belongs to."""
        return await self._runtime.run_transaction(await self._find_key(kind, full_id), operation)

    def _load_extensions(self) -> Extensions:
        arguments = self._constructor_arguments
        return load_extensions(arguments["trace_content"], arguments["hooks"])

    async def _resolve_agents(self, stack: AsyncExitStack) -> dict[str, ResolvedAgent]:
        actions_by_source: dict[ActionSource, Iterable[Action]] = {}
        for source in dict.fromkeys(source for agent in self.agents for source in agent.sources):
            actions_by_source[source] = await stack.enter_async_context(source.connect())
        return {
            agent.name: ResolvedAgent(
                agent,
                self._models[agent.name],
                [action for source in agent.sources for action in actions_by_source[source]],
                BUILTIN_TOOLS,
            )
            for agent in self.agents
        }


def _check_distinct(definitions: tuple[Any, ...], kind: type) -> None:
    noun = kind.__name__.lower()
    if not all(isinstance(definition, kind) for definition in definitions):
        raise ConfigurationError(f"{noun}s= must be a list of {kind.__name__}(...)")
    for name, count in Counter(definition.name for definition in definitions).items():
        if count > 1:
            raise ConfigurationError(f"two {noun}s are named {name!r}; give each its own name")
