"""Derives a task's status from pauses, its own wait, and the tasks that it waits for."""

from typing import NamedTuple

from delta_agents.governance.status import Status
from delta_agents.governance.waits import PAUSE, Wait, should_return
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks import delegations
from delta_agents.store.tasks.task import Task


class DerivedStatus(NamedTuple):
    status: Status
    code: str | None = None
    reason: str | None = None
    waiting_until: int | None = None


def get_stored_status(task: Task) -> DerivedStatus:
    return DerivedStatus(task.status, task.code, task.reason, task.waiting_until)


def inherit_status(awaited: Task, derived: DerivedStatus) -> DerivedStatus:
    """The status of a task or queued goal that waits for `awaited`, which is not running."""
    status, code, reason, waiting_until = derived
    return DerivedStatus(
        Status.WAITING if status is Status.WAITING else Status.BLOCKED,
        code,
        f"Waits for {awaited.agent}'s task {awaited.id}, which is {status}. {reason}",
        waiting_until,
    )


def derive_statuses(session: TaskSession, key: str) -> list[tuple[Task, DerivedStatus]]:
    """The status that each active task of `key` should have."""
    active = session.get_active_tasks(key)
    edges = delegations.list_wait_edges(session.tx, key, True) if len(active) > 1 else []
    statuses: dict[str, DerivedStatus] = {}

    def get_status(task: Task) -> DerivedStatus:
        if task.id not in statuses:
            statuses[task.id] = derive_status(task)
        return statuses[task.id]

    def derive_status(task: Task) -> DerivedStatus:
        if any(member.paused for member in session.get_lineage(task)):
            return _describe_wait(PAUSE)
        awaited = [active[to] for waiter, to in edges if waiter == task.agent and to in active]
        if task.slot:  # The edges are those of its agent's turn.
            awaited = []
        candidates = [_describe_wait(task.wait)] if task.wait else []
        has_running_subtask = False
        for other in awaited:
            if (derived := get_status(other)).status is Status.RUNNING:
                has_running_subtask = True
            else:
                candidates.append(inherit_status(other, derived))
        # A wait that needs no caller action is reported only if nothing else is executing.
        if has_running_subtask and not task.wait:
            candidates = [
                candidate
                for candidate in candidates
                if should_return(candidate.status, candidate.code)
            ]
        return min(candidates, key=_get_precedence, default=DerivedStatus(Status.RUNNING))

    return [(task, get_status(task)) for task in active.values()]


def _describe_wait(wait: Wait) -> DerivedStatus:
    return DerivedStatus(wait.reason.policy.status, wait.reason.value, wait.message, wait.due_at)


def _get_precedence(derived: DerivedStatus) -> tuple[bool, bool]:
    return derived.status is Status.WAITING, not should_return(derived.status, derived.code)
