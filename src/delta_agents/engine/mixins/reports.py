"""Spend, estimates and the engine's health."""

from datetime import date
from typing import get_args

from delta_agents.definitions.action import CallTarget
from delta_agents.definitions.agent import AgentReference, get_agent_name
from delta_agents.engine.base import EngineBase
from delta_agents.errors import InvalidArgumentError, NotFoundError, format_unknown_name
from delta_agents.governance.cost_statistics import combine_samples
from delta_agents.records import Estimate, Health, Page, Spend
from delta_agents.runtime.queries.paging import check_limit, format_name_cursor, parse_name_cursor
from delta_agents.runtime.registry import estimator
from delta_agents.runtime.validation import validate_name
from delta_agents.store.billing import spend, statistics
from delta_agents.store.billing.spend import Dimension
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks import decision_rows, task_rows


class ReportsMixin(EngineBase):
    async def spend(
        self,
        by: Dimension = "agent",
        *,
        key: str | None = None,
        account: str | None = None,
        since: date | None = None,
        until: date | None = None,
        limit: int = 1_000,
        after: str | None = None,
    ) -> Page[Spend]:
        """Report spend, running and pruned tasks included.

        Args:
            by: `agent`, `model`, `key`, `account`, `day` or `month`.
            key: Count only this key's tasks.
            account: Count only the tasks that were sent with this account, or in its batches.
            since: The first UTC day to include.
            until: The last UTC day to include.
            limit: The maximum number of lines in the page.
            after: The `next` of the previous page.

        Returns:
            A page of lines, sorted by name.

        Raises:
            InvalidArgumentError: An argument is invalid, or `since` is after `until`.
        """
        if by not in get_args(Dimension):
            raise InvalidArgumentError(format_unknown_name("grouping", by, get_args(Dimension)))
        if not (isinstance(since, date | None) and isinstance(until, date | None)):
            raise InvalidArgumentError("since and until must be datetime.date values")
        check_limit(limit)
        selection = spend.SpendFilter(
            (since or date.min).isoformat()[:10],
            (until or date.max).isoformat()[:10],
            validate_name(key, "key") or None,
            validate_name(account, "account") or None,
        )
        if selection.since > selection.until:
            raise InvalidArgumentError(f"since ({since}) is after until ({until}); swap them")
        first_name = parse_name_cursor(after)
        lines = await self._runtime.run_query(
            lambda session: spend.read_report(session.tx, by, selection, first_name, limit + 1),
            slow=selection.key is None,
        )
        page = Page(lines[:limit])
        if len(lines) > limit:
            page.next = format_name_cursor(lines[limit].name or "")
        return page

    async def estimate(
        self, what: CallTarget | str, *, agent: AgentReference | None = None, key: str | None = None
    ) -> Estimate:
        """Report the declared and learned cost of an action, tool or workflow of this engine.

        Args:
            what: The definition, its name, or `agent.name`.
            agent: Selects among agents that each define that name.
            key: Report the cost and risk that a task of this key gets. With None, they are the
                shared instance's, and `observations` counts the calls of every key.

        Returns:
            The costs, the risk and the number of observations.

        Raises:
            NotFoundError: Nothing matches `what`.
            InvalidArgumentError: Several definitions match `what`.
        """
        runtime = self._runtime
        targets = {
            f"{resolved_agent.agent.name}.{target.name}": target
            for resolved_agent in runtime.agents.values()
            for target in (*resolved_agent.actions.values(), *resolved_agent.workflows.values())
            if get_agent_name(agent) in (None, resolved_agent.agent.name)
        }
        matches = {
            target for name, target in targets.items() if what in (target, name, target.name)
        }
        if not matches:
            raise NotFoundError(
                format_unknown_name("action or workflow", getattr(what, "name", what), targets)
            )
        if len(matches) > 1:
            raise InvalidArgumentError(f"several agents define {what!r}; specify which with agent=")
        target = matches.pop()
        name, declared = runtime.estimator.names[target], target.estimated_cost
        own_key = validate_name(key, "key")
        runs = [run for run in runtime.dispatcher.runners.values() if run.task.key == own_key]
        unsaved = [sample for run in runs for sample in run.estimator.cost_samples]

        def read_estimate(session: TaskSession) -> Estimate:
            cost_statistics, new_count = estimator.merge_samples(session.tx, own_key, name, unsaved)
            prior = combine_samples(statistics.read_samples(session.tx, name).values())
            count = statistics.count_observations(session.tx, key, name) + new_count
            learned = cost_statistics.estimate_cost(declared, prior)
            return Estimate(name, declared, learned, count, cost_statistics.get_risk(target.risk))

        return await runtime.run_query(read_estimate, slow=key is None)

    async def health(self) -> Health:
        """Report the state of this engine and its store.

        Returns:
            The served agents, and the counts of active tasks and pending decisions.

        Raises:
            StoreError: The store cannot be read.
        """
        runtime = self._runtime
        await runtime.sweeper.refresh_directory()
        return await runtime.run_query(
            lambda session: Health(
                store=runtime.driver.location,
                ok=runtime.sweeper.healthy and runtime.driver.holds_lease(),
                served_agents=tuple(sorted(runtime.sweeper.served)),
                running_here=len(runtime.dispatcher.runners),
                tasks=task_rows.count_live(session.tx),
                pending_approvals=decision_rows.approvals.count_open(session.tx),
                unresolved=decision_rows.unknowns.count_open(session.tx),
            )
        )
