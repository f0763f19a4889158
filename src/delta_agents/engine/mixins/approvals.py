"""List and decide pending approvals and unresolved calls."""

from collections.abc import Callable, Mapping
from typing import Any

from delta_agents import limits
from delta_agents.engine.base import EngineBase
from delta_agents.engine.ids import accept_short_id, check_id
from delta_agents.errors import InvalidArgumentError
from delta_agents.records import Approval, Page, Unresolved
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.results import ResultEncoder
from delta_agents.runtime.operations import operator_actions
from delta_agents.runtime.queries import paging, views
from delta_agents.runtime.validation import encode_payload, validate_name, validate_reason
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks import decision_rows
from delta_agents.store.tasks.decision_rows import DecisionRow, DecisionTable


class ApprovalsMixin(EngineBase):
    @accept_short_id("task_id", "task")
    async def approvals(
        self,
        *,
        task_id: str | None = None,
        key: str | None = None,
        limit: int = 1000,
        after: str | None = None,
    ) -> Page[Approval]:
        """List pending approvals, oldest first.

        Args:
            task_id: Include only this task and its descendants.
            key: Include only this key. None includes every key.
            limit: The maximum number of items.
            after: The `next` cursor of the previous page.

        Returns:
            A page of approvals.

        Raises:
            NotFoundError: `task_id` does not exist.
            InvalidArgumentError: `limit` or `after` is invalid.
        """
        return await self._list_decisions(
            decision_rows.approvals, DecisionRow.to_approval, task_id, key, limit, after
        )

    @accept_short_id("approval_id", "approval")
    async def approve(
        self, approval_id: str, *, by: str | None = None, arguments: Mapping[str, Any] | None = None
    ) -> Approval:
        """Allow one execution of the call that is waiting for approval.

        Args:
            approval_id: The id of a pending approval.
            by: The name of the person who decided, for the audit trail.
            arguments: Replacement values by name. Other arguments keep their values.

        Returns:
            The decided approval.

        Raises:
            NotFoundError: No approval has the id `approval_id`.
            ConflictError: The approval is no longer pending.
            InvalidArgumentError: `by` or `arguments` is invalid.
        """
        name = validate_name(by, "by") or None
        if not isinstance(arguments, Mapping | None):
            raise InvalidArgumentError("arguments must be a dict of the arguments to change")
        edits = dict(arguments or {})
        encode_payload(edits, "arguments", limits.ARGUMENT_BYTES)
        return await self._write_by_id(
            "approval",
            approval_id,
            lambda unit_of_work: operator_actions.approve_call(
                unit_of_work, approval_id, name, edits
            ),
        )

    @accept_short_id("approval_id", "approval")
    async def reject(
        self, approval_id: str, *, reason: str | None = None, by: str | None = None
    ) -> Approval:
        """Refuse a call. Later calls of the same action need approval.

        Args:
            approval_id: The id of a pending approval.
            reason: Sent to the model as the call's result.
            by: The name of the person who decided, for the audit trail.

        Returns:
            The decided approval.

        Raises:
            NotFoundError: No approval has the id `approval_id`.
            ConflictError: The approval is no longer pending.
        """
        name, valid_reason = validate_name(by, "by") or None, validate_reason(reason)
        return await self._write_by_id(
            "approval",
            approval_id,
            lambda unit_of_work: operator_actions.reject_call(
                unit_of_work, approval_id, name, valid_reason
            ),
        )

    @accept_short_id("task_id", "task")
    async def unresolved(
        self,
        *,
        task_id: str | None = None,
        key: str | None = None,
        limit: int = 1000,
        after: str | None = None,
    ) -> Page[Unresolved]:
        """List the calls whose outcome is unknown, oldest first.

        Args:
            task_id: Include only this task and its descendants.
            key: Include only this key. None includes every key.
            limit: The maximum number of items.
            after: The `next` cursor of the previous page.

        Returns:
            A page of unresolved calls.

        Raises:
            NotFoundError: `task_id` does not exist.
            InvalidArgumentError: `limit` or `after` is invalid.
        """
        return await self._list_decisions(
            decision_rows.unknowns, DecisionRow.to_unresolved, task_id, key, limit, after
        )

    @accept_short_id("call_id", "call")
    async def resolve(
        self, call_id: str, *, happened: bool, result: Any = None, by: str | None = None
    ) -> Unresolved:
        """Record the outcome of an unresolved call.

        Args:
            call_id: The id of the unresolved call.
            happened: Whether the call took effect. If False, a lost call runs again, and a call
                that raised counts as failed.
            result: The call's result. Used only if `happened` is True.
            by: The name of the person who decided, for the audit trail.

        Returns:
            The resolved call.

        Raises:
            NotFoundError: No call has the id `call_id`.
            ConflictError: The call is already resolved, or `happened` is False and the call is
                known to be running.
            InvalidArgumentError: `happened` is not a bool.
        """
        if not isinstance(happened, bool):
            raise InvalidArgumentError(f"happened must be True or False, not {happened!r}")
        resolver, call_result = entries.Resolver(name=validate_name(by, "by") or None), None
        if happened:
            encode_payload(result, "result", self.settings.max_payload_bytes)
            confirmed = entries.CallResult(
                text="It happened; a person confirmed it.", placeholder="none"
            )
            encoder = ResultEncoder(self.settings.max_attachment_bytes)
            call_result = confirmed if result is None else encoder.encode_result(result)
        outcome = entries.Resolution(happened=happened, resolver=resolver, result=call_result)
        return await self._write_by_id(
            "call",
            call_id,
            lambda unit_of_work: operator_actions.resolve_call(unit_of_work, call_id, outcome),
        )

    async def _list_decisions[T](
        self,
        table: DecisionTable,
        to_record: Callable[[DecisionRow], T],
        task_id: str | None,
        key: str | None,
        limit: int,
        after: str | None,
    ) -> Page[T]:
        paging.check_limit(limit)
        only_key, start = validate_name(key, "key") or None, paging.parse_cursor(after, 0)
        if task_id is not None:
            check_id("task", task_id)

        def read_page(session: TaskSession) -> Page[T]:
            if task_id is None:
                rows = table.list_open(session.tx, only_key, start, limit + 1)
            else:
                rows = views.list_open_in_subtree(session, table, session.get_task(task_id))
                rows = [row for row in rows if row.n > start and only_key in (None, row.key)]
            return paging.build_page(rows, limit, to_record, lambda row: row.n)

        return await self._runtime.run_query(read_page)
