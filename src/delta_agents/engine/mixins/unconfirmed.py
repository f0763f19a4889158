"""Releasing spend that a provider never confirmed."""

from delta_agents.engine.base import EngineBase
from delta_agents.errors import ConflictError, InvalidArgumentError
from delta_agents.governance.amount import ZERO, Amount
from delta_agents.governance.cost import Cost
from delta_agents.records import Result
from delta_agents.runtime.billing import unconfirmed
from delta_agents.runtime.journal import entries
from delta_agents.runtime.lifecycle.settlement import adjust_cost
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.validation import validate_name
from delta_agents.store.tasks import task_rows
from delta_agents.text import replace_surrogates, truncate_text


class UnconfirmedMixin(EngineBase):
    async def release_unconfirmed(
        self, task_id: Result | str, *, reason: str, by: str | None = None
    ) -> Cost:
        """Refund the unconfirmed spend of a task and its subtasks to their budgets and account.

        Args:
            task_id: The task, or its result.
            reason: The evidence that the provider did not bill it. It is kept in the journal.
            by: The operator, for the journal.

        Returns:
            The released amount.

        Raises:
            InvalidArgumentError: `reason` is empty, or `by` is not a valid name.
            NotFoundError: The task does not exist.
            ConflictError: The task has no unconfirmed spend.
        """
        if not isinstance(reason, str) or not reason.strip():
            raise InvalidArgumentError("reason must say why the provider did not bill the spend")
        note, operator = truncate_text(replace_surrogates(reason), 1000), validate_name(by, "by")
        target = validate_name(
            task_id.task_id if isinstance(task_id, Result) else task_id, "task_id"
        )

        def release_charges(unit_of_work: UnitOfWork) -> Cost:
            top = unit_of_work.get_task(target)
            if not top.unconfirmed:
                raise ConflictError(f"task {target} has no unconfirmed spend to release")
            total = Amount.from_stored(top.unconfirmed)
            subtasks = task_rows.list_subtasks(unit_of_work.tx, top.root_id)
            for task in map(
                unit_of_work.get_task, [top.root_id, *(member.id for member in subtasks)]
            ):
                if all(member is not top for member in unit_of_work.get_lineage(task)):
                    continue
                for model, stored, _ in task.unconfirmed_charges or ():
                    amount = Amount.from_stored(stored)
                    unconfirmed.remove_charge(unit_of_work, task, model, amount)
                    adjust_cost(unit_of_work, task, ZERO.minus(amount), model, amount)
            unit_of_work.append_entry(
                top, entries.SpendReleased(amount=total, reason=note, operator=operator or None)
            )
            return total.as_cost(0, top.currency)

        key = await self._runtime.run_query(lambda session: session.get_task(target).key)
        return await self._runtime.run_transaction(key, release_charges)
