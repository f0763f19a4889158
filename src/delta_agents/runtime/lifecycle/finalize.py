"""Closing one task: releases its holds and refunds unspent budget to its parent or account."""

from dataclasses import replace

from delta_agents.governance.accounts import Balance
from delta_agents.governance.amount import ZERO, Amount
from delta_agents.governance.status import Status
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.call_state import Call
from delta_agents.runtime.lifecycle.batch_tracking import update_batch_item
from delta_agents.runtime.lifecycle.repeat_guards import guard_effects, iter_started_calls
from delta_agents.runtime.lifecycle.resolution_notices import queue_deferred_outcome
from delta_agents.runtime.lifecycle.settlement import (
    format_call_hold,
    format_subtask_hold,
    interrupt_calls,
    release_compensations,
)
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.billing import balances, endpoints
from delta_agents.store.tasks import decision_rows, delegations
from delta_agents.store.tasks.task import Task
from delta_agents.text import truncate_text

_EFFECTS_LISTED = 50


def close_task(
    unit_of_work: UnitOfWork,
    task: Task,
    status: Status,
    outcome: entries.TaskOutcome,
    notify_parent: bool = True,
) -> None:
    """`outcome` has the `output`, or else the `code` and `reason`. Descendants are closed first."""
    if task.ledger.holds:
        interrupt_calls(unit_of_work, task, f"its task {status}", task.owner)
        release_compensations(unit_of_work, task)
    if task.slot:
        task.ledger.holds.pop(format_call_hold(0), None)
        queue_deferred_outcome(unit_of_work, task, outcome.reason)
    void_approvals(unit_of_work, task)
    if status is not Status.COMPLETED and (effects := list(iter_started_calls(unit_of_work, task))):
        outcome = replace(outcome, effects=describe_effects(effects))
        if task.parent_id:
            guard_effects(unit_of_work, task, effects)
    elif task.guarded and decision_rows.unknowns.list_open_in_tree(unit_of_work.tx, task.root_id):
        effects = list(iter_started_calls(unit_of_work, task))
        if any(call.outcome == "unknown" for call in effects):
            outcome = replace(outcome, effects=describe_effects(effects))
    if task.owner:
        unit_of_work.step_requests[task.id] = None
    unit_of_work.release_task(task)
    if task.parent_id and task.root_id != unit_of_work.task_time_root_id:
        # Its clock started on its parent's, which omits store waits, and stopped on another.
        lifetime_ms = unit_of_work.now - task.created_at
        if 0 <= lifetime_ms < task.duration_ms:
            task.duration_ms = lifetime_ms
    if task.wait:
        unit_of_work.clear_wait(task)
    task.waiting_until, task.paused, task.phase, task.merging = None, False, None, None
    task.is_compensating = False
    if task.queued_at is not None:
        endpoints.lock_endpoints(unit_of_work.tx)
        endpoints.dequeue_tasks(unit_of_work.tx, [task.id])
    unit_of_work.set_status(task, status, outcome.code, outcome.reason)
    unit_of_work.append_entry(task, entries.END_ENTRIES[status](outcome=outcome))
    task.end_seq = task.seq
    unit_of_work.topics.append(task.id)
    if task.batch_index is not None:
        update_batch_item(unit_of_work, task)
    if status is Status.COMPLETED and not (outcome.effects or task.deferred_ids):
        unit_of_work.completed.append((task, outcome))
    unit_of_work.needs_status_update = unit_of_work.needs_status_update or bool(unit_of_work.active)

    spent = task.ledger.spent
    if task.parent_id and task.ref:
        parent = unit_of_work.get_task(task.parent_id)
        if notify_parent:
            entry = entries.SubtaskFinished(
                ref=task.ref,
                task_id=task.id,
                status=status.value,
                duration_ms=task.duration_ms,
                outcome=outcome,
                cost=spent,
            )
            finish_subtask(unit_of_work, parent, entry)
        else:
            parent.ledger.settle_hold(format_subtask_hold(task.ref), spent)
    elif task.account and task.period:
        funds = Amount.from_cost(task.ledger.budget)
        refund = Balance(spent, ZERO.minus(funds))
        balances.post_change(unit_of_work.tx, (task.account, task.period), refund)


def void_approvals(unit_of_work: UnitOfWork, task: Task) -> None:
    if task.has_decisions:
        for approval in decision_rows.approvals.list_open_in_tree(unit_of_work.tx, task.root_id):
            if approval.task_id == task.id:
                decision_rows.approvals.close_decision(
                    unit_of_work.tx, approval, "void", None, unit_of_work.now
                )


def finish_subtask(unit_of_work: UnitOfWork, parent: Task, entry: entries.SubtaskFinished) -> None:
    ref, spent = entry.ref, entry.cost
    if format_subtask_hold(ref) in parent.ledger.holds:
        parent.ledger.settle_hold(format_subtask_hold(ref), spent)
    delegations.remove_delegation(unit_of_work.tx, parent, ref)
    unit_of_work.append_entry(parent, entry)
    unit_of_work.needs_status_update = True
    unit_of_work.schedule_task(parent)


def describe_effects(effects: list[Call]) -> list[list[str]]:
    """List the name, arguments and outcome of the latest, unknown and undone effects."""
    return [
        [call.name, truncate_text(call.arguments, 300), call.outcome]
        for index, call in enumerate(effects)
        if index >= len(effects) - _EFFECTS_LISTED or call.outcome in ("unknown", "undone")
    ]
