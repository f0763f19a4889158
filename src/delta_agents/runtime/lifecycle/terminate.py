"""Ending a task: its descendants are aborted, and each freed agent starts its next goal."""

from delta_agents import limits
from delta_agents.governance.amount import ZERO
from delta_agents.governance.status import Status
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.loader import load_projection
from delta_agents.runtime.lifecycle import compensation
from delta_agents.runtime.lifecycle.finalize import close_task
from delta_agents.runtime.lifecycle.settlement import (
    format_subtask_hold,
    interrupt_calls,
    release_compensations,
)
from delta_agents.runtime.lifecycle.start import start_next_goal
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.tasks import delegations
from delta_agents.store.tasks.task import Task
from delta_agents.store.teams import mail


def end_task(
    unit_of_work: UnitOfWork, task: Task, status: Status, outcome: entries.TaskOutcome
) -> None:
    """End the task, or start the compensation that must come first."""
    freed: list[str] = []
    if status is Status.COMPLETED or _stop_task(unit_of_work, task, status, outcome, freed):
        freed.insert(0, task.agent)
        _close_and_report(unit_of_work, task, status, outcome)
    for agent in freed:
        start_next_goal(unit_of_work, agent)


def fail_task(unit_of_work: UnitOfWork, task: Task, code: str, reason: str) -> None:
    if task.is_compensating:
        compensation.block_compensation(unit_of_work, task, reason)
    else:
        end_task(unit_of_work, task, Status.FAILED, entries.TaskOutcome(code=code, reason=reason))


def recover_tasks(unit_of_work: UnitOfWork, orphans: list[Task]) -> None:
    """Release the tasks of a dead runner, so that another runner can claim them."""
    # Every clock stops first, so that none counts the time since the engine died.
    for task in orphans:
        # Another engine may only have lost its lease, and then its calls are still running.
        running_on = None if task.owner == unit_of_work.services.engine_id else task.owner
        unit_of_work.release_task(task, at=task.active_at)
        interrupt_calls(unit_of_work, task, "its engine stopped", running_on)
        task.recoveries += 1
        unit_of_work.append_entry(task, entries.TaskRecovered(recovery_count=task.recoveries))
    for task in orphans:
        if task.recoveries > limits.RECOVERIES and not task.status.ended:
            reason = (
                f"Its engine died {task.recoveries} times running it, with no progress between."
            )
            fail_task(unit_of_work, task, "crash_loop", reason)
    for task in orphans:
        if not task.status.ended:
            unit_of_work.schedule_task(task)


def _close_and_report(
    unit_of_work: UnitOfWork, task: Task, status: Status, outcome: entries.TaskOutcome
) -> None:
    parent = unit_of_work.get_task(task.parent_id) if task.parent_id else None
    if (
        parent
        and parent.is_compensating
        and task.ref not in load_projection(unit_of_work, parent).open_subtasks
    ):
        close_task(unit_of_work, task, status, outcome, notify_parent=False)
        delegations.remove_delegation(unit_of_work.tx, parent, task.ref or "")
        unit_of_work.schedule_task(parent)
    else:
        close_task(unit_of_work, task, status, outcome)


def _stop_task(
    unit_of_work: UnitOfWork,
    task: Task,
    status: Status,
    outcome: entries.TaskOutcome,
    freed: list[str],
) -> bool:
    """Abort the task's descendants. False if it or one of them must undo steps before it ends."""
    if not task.is_compensating or compensation.is_compensation_stuck(task):
        is_abandoned, task.is_compensating = task.is_compensating, False
        cause = outcome
        if outcome.code not in ("parent_failed", "parent_aborted"):
            reason = f"Its ancestor, {task.agent}'s task {task.id}, {status}."
            cause = entries.TaskOutcome(code=f"parent_{status}", reason=reason)
        if is_abandoned:
            release_compensations(unit_of_work, task)
        has_ended_all = _abort_descendants(unit_of_work, task, cause, freed)
        if has_ended_all and not compensation.has_steps_to_undo(unit_of_work, task):
            return True
    compensation.begin_compensation(unit_of_work, task, status, outcome)
    return False


def _abort_descendants(
    unit_of_work: UnitOfWork, parent: Task, outcome: entries.TaskOutcome, freed: list[str]
) -> bool:
    """False if a subtask stays active to undo its steps."""
    compensating_refs = []
    for child in [
        member for member in unit_of_work.active.values() if member.parent_id == parent.id
    ]:
        if not _stop_task(unit_of_work, child, Status.ABORTED, outcome, freed):
            compensating_refs.append(child.ref or "")
            continue
        # The parent is not notified, so that a retry finds the delegation open and resumes it.
        close_task(unit_of_work, child, Status.ABORTED, outcome, notify_parent=False)
        freed.append(child.agent)
    for delegation in delegations.list_delegations(
        unit_of_work.tx, parent, True, limits.SUBTASK_SLOTS
    ):
        is_held = format_subtask_hold(delegation.ref) in parent.ledger.holds
        if delegation.message_id and is_held and delegation.ref not in compensating_refs:
            parent.ledger.settle_hold(format_subtask_hold(delegation.ref), ZERO)
            mail.mark_unsent(unit_of_work.tx, delegation.message_id, unit_of_work.now)
            unit_of_work.topics.append(delegation.message_id)
    delegations.remove_all(unit_of_work.tx, parent, compensating_refs)
    return not compensating_refs
