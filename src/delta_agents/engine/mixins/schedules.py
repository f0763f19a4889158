"""Set, list and remove recurring goals."""

from typing import Unpack

from delta_agents.definitions.schedule import Schedule
from delta_agents.engine import submission
from delta_agents.engine.addressing import guard_without_storing, has_goal_guardrails
from delta_agents.engine.base import EngineBase
from delta_agents.engine.submission import GoalOptions
from delta_agents.errors import InvalidArgumentError, NotFoundError
from delta_agents.records import Page, ScheduleState
from delta_agents.runtime.queries import paging
from delta_agents.runtime.sweep.schedules import build_schedule_state, store_schedule
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.validation import validate_name
from delta_agents.store.tasks import schedule_rows

_SINGLE_GOAL_OPTIONS = ("attachments", "idempotency_key", "if_busy", "start_at")


class SchedulesMixin(EngineBase):
    async def set_schedule(
        self, name: str, schedule: Schedule, goal: str = "", **options: Unpack[GoalOptions]
    ) -> ScheduleState:
        """Store a goal that starts at each occurrence of `schedule`, until it is removed.

        It replaces the schedule of the same name and key, so every process may call it at start.

        Args:
            name: Identifies the schedule within its key.
            schedule: The times, and the policies for missed and overlapping occurrences.
            goal: The instruction for the agent. Optional with `workflow`.
            **options: Those of `send`, except `attachments`, `idempotency_key`, `if_busy` and
                `start_at`. The budget is per occurrence.

        Returns:
            The stored schedule.

        Raises:
            InvalidArgumentError: An argument is invalid, or an `on_goal` guardrail refused.
            NotFoundError: The agent, workflow or account does not exist.
            ConfigurationError: A reachable model or action is unusable under the budget.
            LimitError: The goal exceeds its limit.
        """
        name = _validate_schedule_name(name)
        if not isinstance(schedule, Schedule):
            raise InvalidArgumentError("schedule must be a Schedule, such as Schedule('0 9 * * *')")
        if unsupported := [option for option in _SINGLE_GOAL_OPTIONS if options.get(option)]:
            raise InvalidArgumentError(f"a schedule takes no {unsupported[0]}=; omit it")
        key, spec, _ = await submission.prepare_goal(
            self._runtime, self.default_budget, goal, options
        )
        if has_goal_guardrails(self._runtime.directory, spec["agent"]):
            await guard_without_storing(self._runtime, key, spec, {})
            spec.pop("guardrail_requests", None)  # They are charged once, not per occurrence.
            if "refusal" in spec:
                raise InvalidArgumentError(f"the schedule was not set. {spec['refusal'][1]}")
        submission.mark_untrusted_parts(spec, options)
        row = await self._runtime.run_transaction(
            key, lambda unit_of_work: store_schedule(unit_of_work, name, schedule, spec)
        )
        return build_schedule_state(row)

    async def list_schedules(
        self, *, key: str | None = None, limit: int = 100, after: str | None = None
    ) -> Page[ScheduleState]:
        """List schedules, oldest first.

        Args:
            key: Include only this key. None includes every key.
            limit: The maximum number of items.
            after: The `next` cursor of the previous page.

        Returns:
            A page of schedules.

        Raises:
            InvalidArgumentError: `key`, `limit` or `after` is invalid.
        """
        paging.check_limit(limit)
        only_key, start = validate_name(key, "key") or None, paging.parse_cursor(after, 0)
        rows = await self._runtime.run_query(
            lambda session: schedule_rows.list_schedules(session.tx, only_key, start, limit + 1)
        )
        return paging.build_page(rows, limit, build_schedule_state, lambda row: row.n)

    async def remove_schedule(self, name: str, *, key: str | None = None) -> ScheduleState:
        """Stop a schedule. Goals that it has already started or queued continue.

        Args:
            name: The schedule's name.
            key: The key that it was set with.

        Returns:
            The schedule as it was.

        Raises:
            NotFoundError: `key` has no schedule of that name.
        """
        name = _validate_schedule_name(name)

        def delete_schedule(unit_of_work: UnitOfWork) -> ScheduleState:
            row = schedule_rows.find_by_name(unit_of_work.tx, unit_of_work.key, name)
            if row is None:
                owner = "that has no key" if key is None else f"of key {key!r}"
                raise NotFoundError(f"no schedule {owner} is named {name!r}; check name and key")
            schedule_rows.delete_schedule(unit_of_work.tx, row.id)
            return build_schedule_state(row)

        return await self._runtime.run_transaction(validate_name(key, "key"), delete_schedule)


def _validate_schedule_name(name: str) -> str:
    if not validate_name(name, "name") or "/" in name or name in (".", ".."):
        raise InvalidArgumentError("a schedule's name must be text that fits in a URL path segment")
    return name
