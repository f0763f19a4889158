"""Send goals, and inspect and control their tasks."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing, suppress
from datetime import date
from functools import partial
from typing import Any, Unpack

from delta_agents.definitions.agent import AgentReference, get_agent_name
from delta_agents.engine import search, submission, subscriptions
from delta_agents.engine.base import EngineBase
from delta_agents.engine.ids import (
    accept_short_id,
    expand_short_id,
    get_id_kind,
    get_target_id,
    is_short_id,
)
from delta_agents.engine.submission import GoalOptions
from delta_agents.errors import InvalidArgumentError, format_unknown_name
from delta_agents.governance.cost import Budget
from delta_agents.governance.sizing import UNLIMITED
from delta_agents.governance.status import Status
from delta_agents.records import (
    Event,
    Page,
    PartialOutput,
    Result,
    TaskState,
    TaskSummary,
    TextDelta,
)
from delta_agents.runtime.calls.pipeline import Submission
from delta_agents.runtime.journal import reader
from delta_agents.runtime.operations import messaging, operator_actions
from delta_agents.runtime.queries import paging, views
from delta_agents.runtime.queries.scheduled_views import build_scheduled_state
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.validation import validate_budget, validate_name, validate_reason
from delta_agents.store.teams import mail
lazy from delta_agents.engine.streams.reader import StreamReader


class TasksMixin(EngineBase):
    async def send[Output = Any](
        self, goal: str = "", **options: Unpack[GoalOptions[Output]]
    ) -> Result[Output]:
        """Give an agent a goal, and wait until its task ends, is blocked or waits for input.

        It returns `waiting` for a signal, a timer or a question, and blocks through any other wait.

        Cancelling the caller does not abort the task. If Ctrl-C closes the engine meanwhile, a
        task with no `idempotency_key` fails as `interrupted`, and `retry` continues it.

        Args:
            goal: The instruction for the agent. Optional with `workflow`.

        Keyword Args:
            agent (Agent | str): The agent's name. Optional if there is only one agent.
            key (str): Addresses one instance of the whole team, such as a customer's. Omit it
                for the shared instance. None raises if the agent has history or can reach memory.
            budget (Budget): For the whole tree.
            allow (list[str]): The scope, as `agent.action` or bare names. By default, what the
                agent, its own team and its `delegates_to` declare.
            workflow (str): Runs this workflow of the agent's instead of its model.
            input (Any): The workflow's input.
            attachments (list): Text, Office files, images or PDFs: paths, bytes or `Attachment`s.
            deps (Any): JSON or a pydantic model that becomes `ctx.deps`, hidden from models.
            account (str): The account that funds the task.
            idempotency_key (str): Sending it again returns the first goal's result.
            untrusted (bool | list[str]): True, or the parts of the goal that came from outside.
                They supply no `trusted_arguments`.
            if_busy (str): `"queue"` (the default), `"merge"` or `"reject"`.
            interactive (bool): Whether a caller needs the answer soon, so that its requests do
                not queue behind a batch. True by default, and False for `submit`.
            provider_wait_ms (int): How long to wait during a provider's outage. By default the
                engine's setting, else 60,000 if `interactive` and 6 hours if not.
            start_at (datetime): The goal starts no earlier, and is `waiting` until then.

        Returns:
            The result of the task once it has ended or is blocked.

        Raises:
            InvalidArgumentError: `goal` or an option is invalid.
            NotFoundError: The agent, workflow or account does not exist.
            ConfigurationError: A reachable model or action is unusable under the budget.
            LimitError: The goal, an attachment or the queue exceeds its limit.
            AgentBusyError: The agent is busy and `if_busy` is `"reject"`.
            ConflictError: `idempotency_key` was already used with other arguments.
        """
        runtime, budget = self._runtime, self.default_budget
        options.setdefault("interactive", True)
        with self._pending_sends.track_send(options) as pending:
            stored = await submission.submit_goal(
                runtime, budget, goal, options, None, pending.set_target
            )
            return await self.wait(stored)

    async def submit[Output = Any](
        self, goal: str = "", **options: Unpack[GoalOptions[Output]]
    ) -> Result[Output]:
        """Store a goal and return without waiting for its task.

        Args:
            goal: The instruction for the agent. Optional with `workflow`.
            **options: The keyword arguments of `send`.

        Returns:
            The current result, which `wait` accepts.

        Raises:
            InvalidArgumentError: `goal` or an option is invalid.
            NotFoundError: The agent, workflow or account does not exist.
            ConfigurationError: A reachable model or action is unusable under the budget.
            LimitError: The goal, an attachment or the queue exceeds its limit.
            AgentBusyError: The agent is busy and `if_busy` is `"reject"`.
            ConflictError: `idempotency_key` was already used with other arguments.
        """
        return await submission.submit_goal(self._runtime, self.default_budget, goal, options, None)

    def stream[Output = Any](
        self, goal: str = "", **options: Unpack[GoalOptions[Output]]
    ) -> AsyncGenerator[TextDelta | PartialOutput | Event | Result[Output]]:
        """Send a goal and stream its task tree's progress.

        Closing the generator early does not abort the task, which is charged as usual.

        Args:
            goal: The instruction for the agent. Optional with `workflow`.
            **options: The keyword arguments of `send`.

        Yields:
            Text deltas, partial answers and events in order, then the `Result`.

        Raises:
            InvalidArgumentError: `goal` or an option is invalid.
            NotFoundError: The agent, workflow or account does not exist.
            ConfigurationError: A reachable model or action is unusable under the budget.
            LimitError: The goal, an attachment or the queue exceeds its limit.
            AgentBusyError: The agent is busy and `if_busy` is `"reject"`.
            ConflictError: `idempotency_key` was already used with other arguments.
        """
        runtime, budget = self._runtime, self.default_budget
        options.setdefault("interactive", True)

        async def stream_items() -> AsyncGenerator[TextDelta | PartialOutput | Event | Result]:
            with self._pending_sends.track_send(options) as pending:
                submit = partial(
                    submission.submit_goal,
                    runtime,
                    budget,
                    goal,
                    options,
                    on_stored=pending.set_target,
                )
                async with aclosing(StreamReader(runtime).iter_items(submit)) as items:
                    async for item in items:
                        yield item

        return stream_items()

    def attach_stream[Output = Any](
        self,
        target: Result[Output] | str,
        *,
        after: str | int | None = None,
        until_ended: bool = False,
    ) -> AsyncGenerator[TextDelta | PartialOutput | Event | Result[Output]]:
        """Stream the progress of a goal that was already sent, whichever process runs it.

        Args:
            target: A `Result`, a task id or a goal id.
            after: The `cursor` of the last item received. None starts from the beginning.
            until_ended: Keep streaming while the task is `blocked` or `waiting`.

        Yields:
            The items of `stream` that follow `after`, then the `Result`.

        Raises:
            NotFoundError: `target` does not exist.
            InvalidArgumentError: `after` is not a cursor.
        """
        return StreamReader(self._runtime, after, until_ended).iter_items(get_target_id(target))

    @accept_short_id("target", "goal")
    async def wait[Output = Any](
        self,
        target: Result[Output] | str,
        *,
        timeout_ms: float | None = None,
        until_ended: bool = False,
    ) -> Result[Output]:
        """Wait until `send` would return for a task or queued goal, whichever process runs it.

        Args:
            target: A `Result`, a task id or a goal id.
            timeout_ms: The maximum time to wait. 0 returns at once, and None has no limit.
            until_ended: Keep waiting while the task is `blocked` or `waiting`.

        Returns:
            The final result, or the current one after `timeout_ms`.

        Raises:
            NotFoundError: `target` does not exist.
            InvalidArgumentError: `timeout_ms` is negative or not a number.
            DeltaError: The engine closed during the wait.
        """
        runtime, target_id = self._runtime, get_target_id(target)
        wait_for_result = partial(
            subscriptions.wait_for_result, runtime, target_id, until_ended=until_ended
        )
        if timeout_ms is None:
            return await wait_for_result()
        if not (isinstance(timeout_ms, int | float) and 0 <= timeout_ms < 1e14):
            raise InvalidArgumentError(f"timeout_ms must be 0 or more, not {timeout_ms!r}")
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_ms / 1000):
                return await wait_for_result()
        return await runtime.run_query(
            lambda session: views.read_result(session, target_id, runtime.output_agents)
        )

    @accept_short_id("task_id", "goal")
    async def inspect(self, task_id: Result | str, *, detail: bool = True) -> TaskState:
        """Read the state of a task.

        Args:
            task_id: A `Result`, a task id or a goal id.
            detail: Whether to include `executions` and `turns`.

        Returns:
            The task with its subtasks.

        Raises:
            NotFoundError: `task_id` does not exist.
            ConflictError: The goal is still queued, so it has no task.
        """
        if get_id_kind(target_id := get_target_id(task_id)) == "msg":
            goal = await self._runtime.run_query(lambda s: mail.find_message(s.tx, target_id))
            if goal and goal.get_start_time():
                return build_scheduled_state(goal)
        task_id = await self._resolve_task_id(task_id)
        resolved_agents = self._runtime.agents
        return await self._runtime.run_query(
            lambda session: views.read_task_state(
                session, session.get_task(task_id), resolved_agents, detail
            )
        )

    @accept_short_id("target", "goal")
    async def abort(self, target: Result | str, *, reason: str | None = None) -> Result:
        """End a task and its descendants, or withdraw a queued goal.

        A task with workflow steps to undo stays active until they are undone; `wait` for it.

        Args:
            target: A `Result`, a task id or a goal id.
            reason: Stored as the result's `reason`.

        Returns:
            The result after the abort.

        Raises:
            NotFoundError: `target` does not exist.
        """
        target_id, resolved_agents = get_target_id(target), self._runtime.agents
        abort_reason = validate_reason(reason) or "Aborted by the caller."

        def abort_target(unit_of_work: UnitOfWork) -> Result:
            message_row = mail.find_message(unit_of_work.tx, target_id)
            if message_row is None or message_row.started_task_id:
                operator_actions.abort_task(
                    unit_of_work,
                    unit_of_work.get_task(
                        message_row.started_task_id or "" if message_row else target_id
                    ),
                    abort_reason,
                )
            elif message_row.is_goal:
                messaging.unsend_message(unit_of_work, target_id)
            unit_of_work.prepare_commit()
            return views.read_result(unit_of_work, target_id, resolved_agents)

        return await self._write_by_id(get_id_kind(target_id), target_id, abort_target)

    @accept_short_id("task_id", "goal")
    async def pause(self, task_id: Result | str) -> Result:
        """Start no new calls in a task's subtree. Calls in progress finish.

        Args:
            task_id: A `Result`, a task id or a goal id.

        Returns:
            The task's current result.

        Raises:
            NotFoundError: `task_id` does not exist.
            ConflictError: The task has ended, or the goal is still queued.
        """
        return await self._set_paused(task_id, True)

    @accept_short_id("task_id", "goal")
    async def resume[Output = Any](self, task_id: Result[Output] | str) -> Result[Output]:
        """Undo `pause`, or continue a task blocked as `code_changed` or `store_rolled_back`.

        Args:
            task_id: A `Result`, a task id or a goal id.

        Returns:
            The task's current result.

        Raises:
            NotFoundError: `task_id` does not exist.
            ConflictError: The task has ended or has a paused ancestor, or the goal is still queued.
        """
        return await self._set_paused(task_id, False)

    @accept_short_id("task_id", "goal")
    async def retry[Output = Any](
        self, task_id: Result[Output] | str, *, budget: Budget | None = None
    ) -> Result[Output]:
        """Continue a failed root task from its last step, as a new task with a new budget.

        Args:
            task_id: A `Result`, a task id or a goal id.
            budget: Limits for the new task. Omitted axes keep their previous limits.

        Returns:
            The current result of the retry, as soon as it is stored.

        Raises:
            NotFoundError: `task_id` does not exist.
            ConflictError: The task is a subtask, has not failed, or was already retried.
        """
        runtime, budget = self._runtime, validate_budget(budget)
        task_id = await self._resolve_task_id(task_id)
        if budget and budget.money:
            spec = await runtime.run_query(
                lambda s: reader.read_task_spec(s.tx, s.get_task(task_id))
            )
            submission.check_team(
                runtime, spec, await submission.check_funds(runtime, spec, budget)
            )
        key = await self._find_key("task", task_id)

        def retry_task(trace: str | None, unit_of_work: UnitOfWork) -> Result:
            target = operator_actions.retry_task(
                unit_of_work, unit_of_work.get_task(task_id), budget, trace
            )
            unit_of_work.prepare_commit()
            return views.read_result(unit_of_work, target, runtime.output_agents)

        def store_retry(retry: Submission) -> Awaitable[Result]:
            return runtime.run_transaction(key, partial(retry_task, retry.trace))

        return await runtime.default_pipeline.submit_goal(Submission(key, None, store_retry))

    async def tasks(
        self,
        *,
        agent: AgentReference | None = None,
        key: str | None = None,
        status: Status | str | None = None,
        roots_only: bool = False,
        text: str | None = None,
        since: date | None = None,
        until: date | None = None,
        code: str | None = None,
        account: str | None = None,
        limit: int = 100,
        after: str | None = None,
    ) -> Page[TaskSummary]:
        """List tasks, newest first.

        Args:
            agent: Include only this agent's tasks.
            key: Include only this key. None includes every key.
            status: Include only tasks with this status.
            roots_only: Whether to omit subtasks.
            text: Words that must all occur, in any case and even within longer words, in the
                task's goal, workflow input, call arguments or answer.
            since: Only tasks created on or after this UTC day, or this time.
            until: Only tasks created on or before this UTC day, or this time.
            code: Only tasks with this code, such as `budget_exhausted`.
            account: Only tasks that this account or one of its descendants funds.
            limit: The maximum number of items.
            after: The `next` cursor of the previous page.

        Returns:
            A page of task summaries.

        Raises:
            InvalidArgumentError: `status`, `limit` or `after` is invalid.
        """
        paging.check_limit(limit)
        if status is not None and status not in list(Status):
            raise InvalidArgumentError(format_unknown_name("status", status, map(str, Status)))
        filter_values = {
            "key": validate_name(key, "key"),
            "agent": validate_name(get_agent_name(agent), "agent"),
            "status": status and str(status),
        }
        filters, before = (
            {k: v for k, v in filter_values.items() if v},
            paging.parse_cursor(after, UNLIMITED),
        )

        criteria = search.parse_search(text, since, until, code, account)
        return await search.find_tasks(self._runtime, filters, roots_only, criteria, before, limit)

    def events(
        self,
        task_id: Result | str | None = None,
        *,
        after: int | None = None,
        key: str | None = None,
        follow: bool = True,
    ) -> AsyncGenerator[Event]:
        """Iterate over stored events, then live ones.

        Args:
            task_id: Include only this task and its descendants, and stop when it ends. A queued
                goal's events begin once it has a task.
            after: Start after the event with this id.
            key: Include only this key. None includes every key.
            follow: Whether to wait for new events after the stored ones.

        Yields:
            Events in the order of their ids.

        Raises:
            NotFoundError: `task_id` does not exist.
        """
        runtime, target_id = self._runtime, None if task_id is None else get_target_id(task_id)
        only_key, start = validate_name(key, "key") or None, paging.parse_cursor(after, 0)
        if target_id is None or (get_id_kind(target_id) == "task" and not is_short_id(target_id)):
            return subscriptions.iter_events(runtime, target_id, only_key, start, follow)

        async def follow_goal() -> AsyncGenerator[Event]:
            full_id = await expand_short_id(self, target_id, "goal")
            is_task = get_id_kind(full_id) == "task"
            started_id = full_id if is_task else await self._find_goal_task(full_id)
            if follow and not started_id:
                await subscriptions.wait_for_result(
                    runtime, full_id, until_started=True, until_ended=True
                )
                started_id = await self._find_goal_task(full_id)
            if started_id:
                events = subscriptions.iter_events(runtime, started_id, only_key, start, follow)
                async with aclosing(events):
                    async for event in events:
                        yield event

        return follow_goal()

    async def last_event_id(self) -> int:
        """Read the current position in the event log.

        Returns:
            The id to pass as `events(after=)` to receive only later events.
        """
        return await self._runtime.driver.get_journal_horizon()

    async def _set_paused(self, target: Result | str, paused: bool) -> Result:
        resolved_agents, task_id = self._runtime.agents, await self._resolve_task_id(target)

        def set_paused(unit_of_work: UnitOfWork) -> Result:
            operator_actions.set_paused(unit_of_work, unit_of_work.get_task(task_id), paused)
            unit_of_work.prepare_commit()
            return views.read_result(unit_of_work, task_id, resolved_agents)

        return await self._write_by_id("task", task_id, set_paused)
