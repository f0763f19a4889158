"""Deferring the end of a task or workflow until its finished steps are undone."""

from delta_agents.governance.status import Status
from delta_agents.governance.waits import Wait, WaitReason
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.loader import load_projection
from delta_agents.runtime.lifecycle.finalize import void_approvals
from delta_agents.runtime.lifecycle.settlement import interrupt_calls
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.tasks.task import Task


def has_steps_to_undo(unit_of_work: UnitOfWork, task: Task) -> bool:
    """Whether a step with a compensating action has had its effect, or may have."""
    if all(hold.kind != "compensation" for hold in task.ledger.holds.values()):
        return False
    workflow_state = load_projection(unit_of_work, task).workflow_state
    if workflow_state is None:
        return False
    if (
        workflow_state.call
        and workflow_state.call.compensation
        and workflow_state.call.may_have_happened
    ):
        return True
    return workflow_state.find_call_to_undo() is not None


def begin_compensation(
    unit_of_work: UnitOfWork, task: Task, status: Status | None, outcome: entries.TaskOutcome
) -> None:
    """Stop the task's work and have a runner undo its steps.

    Args:
        change: The transaction.
        task: An active task. If it is compensating already, that continues unchanged.
        status: How the task ends afterwards. None if only the model's workflow call fails.
        outcome: The code and reason of that end.
    """
    entry = entries.CompensationStarted(status=status and status.value, outcome=outcome)
    if task.is_compensating:
        started = load_projection(unit_of_work, task).compensation
        if started and started.status is None:
            unit_of_work.append_entry(task, entry)
        return
    interrupt_calls(unit_of_work, task, f"its task {status}", task.owner)
    void_approvals(unit_of_work, task)
    unit_of_work.append_entry(task, entry)
    task.is_compensating, task.recoveries, task.phase = True, 0, "compensating"
    unit_of_work.end_wait(task, WaitReason.PAUSED)
    replace_runner(unit_of_work, task)


def block_compensation(unit_of_work: UnitOfWork, task: Task, cause: str | None) -> None:
    """Block a compensating task on an error that would fail any other task."""
    interrupt_calls(unit_of_work, task, "its compensation stopped", task.owner)
    message = (
        f"Undoing the task's steps stopped: {cause} Resume the task to continue, or abort it to "
        "leave the remaining steps as they are."
    )
    task.recoveries = 0
    unit_of_work.start_wait(task, Wait(WaitReason.COMPENSATION_FAILED, message))
    replace_runner(unit_of_work, task)


def is_compensation_stuck(task: Task) -> bool:
    """Whether no runner will continue the compensation, so that `abort` abandons it."""
    reasons = (WaitReason.COMPENSATION_FAILED, WaitReason.NO_WORKER)
    return task.is_compensating and task.wait is not None and task.wait.reason in reasons


def replace_runner(unit_of_work: UnitOfWork, task: Task) -> None:
    """A runner's deadline is fixed when it claims the task, and compensation has its own."""
    if task.owner:
        unit_of_work.step_requests[task.id] = None
    unit_of_work.release_task(task)
    if task.wait and task.wait.reason.policy.ended_only_by_resume:
        return
    if task.wait:
        unit_of_work.clear_wait(task)
    unit_of_work.offer_task(task)
