"""Detects that the store has lost commits, as after a failover to an asynchronous standby."""

import logging
from collections import OrderedDict

from delta_agents.governance.waits import Wait, WaitReason
from delta_agents.runtime.lifecycle.settlement import interrupt_calls
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.tasks.task import Task

log = logging.getLogger("delta_agents")
_REMEMBERED_TASKS = 4096


class ReleasedTasks:
    """The journal length with which this engine last released each of its recent tasks."""

    def __init__(self) -> None:
        self._entry_counts: OrderedDict[str, int] = OrderedDict()

    def add_task(self, task: Task) -> None:
        self._entry_counts[task.id] = task.seq
        if len(self._entry_counts) > _REMEMBERED_TASKS:
            self._entry_counts.popitem(last=False)

    def get_entry_count(self, task_id: str) -> int:
        return self._entry_counts.get(task_id, 0)

    def remove_task(self, task_id: str) -> None:
        self._entry_counts.pop(task_id, None)


def block_rolled_back(unit_of_work: UnitOfWork, task: Task, committed_entry_count: int) -> None:
    """Stop a task whose row is older than a commit that this engine made. `resume` continues it."""
    if task.status.ended or (task.wait and task.wait.reason is WaitReason.STORE_ROLLED_BACK):
        return
    reason = (
        f"The store has {task.seq} journal entries of this task, but {committed_entry_count} were "
        "committed. It has lost commits, as after a failover to an asynchronous standby or a "
        "restore, so calls that it does not show may have happened. Check their effects, then "
        "abort the task, or resume it to continue from the stored state."
    )
    log.error("task %s is blocked. %s", task.id, reason)
    unit_of_work.release_task(task, at=task.active_at)
    interrupt_calls(unit_of_work, task, "the store lost commits", None)
    unit_of_work.start_wait(task, Wait(WaitReason.STORE_ROLLED_BACK, reason))


def report_lost_task(unit_of_work: UnitOfWork, task_id: str) -> None:
    log.warning(
        "task %s was running here, but is no longer in the store. Unless it was erased, or "
        "aborted and pruned, the store has lost commits; check the effects of the task's calls.",
        task_id,
    )
    unit_of_work.topics.append(task_id)
