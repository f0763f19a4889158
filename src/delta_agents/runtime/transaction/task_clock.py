"""Duration: a task's clock runs while it or any descendant executes, and at no other time."""

from itertools import takewhile

from delta_agents.store.session import TaskSession
from delta_agents.store.tasks.task import Task
from delta_agents.values import define_value

_COMPENSATION_ALLOWANCE_MS = 86_400_000


@define_value
class TaskClock:
    """One interval of execution, measured monotonically so that wall clock jumps have no effect."""

    started_at: int
    started_monotonic: float
    deadline: int
    limiter: str
    """The task or ancestor whose duration limit expires first."""

    def read_time(self, monotonic: float) -> int:
        return self.started_at + int((monotonic - self.started_monotonic) * 1000)


def get_clamped_time(session: TaskSession, task: Task) -> int:
    """Return the wall clock time, unless it is out of range for the tree's running clock.

    In that case the wall clock has jumped or differs from the runner's, and the time of the tree's
    last commit is used.
    """
    root = session.get_task(task.root_id)
    if not root.clock_users:
        return session.now
    tree = (
        member
        for member in session.get_active_tasks(task.key).values()
        if member.root_id == root.id
    )
    latest = max([root.clock_since, *(member.active_at for member in tree if member.clock_running)])
    deadline = root.clock_since + (root.ledger.budget.duration_ms or 0) - root.duration_ms
    return session.now if latest <= session.now <= deadline else latest


def start_clock(session: TaskSession, task: Task, now: int, monotonic: float) -> TaskClock:
    task.clock_running, task.active_at = True, now
    for member in session.get_lineage(task):
        if not member.clock_users:
            member.clock_since = now
        member.clock_users += 1
    remaining_ms, limiter = get_remaining_time(session, task, now)
    return TaskClock(now, monotonic, now + remaining_ms, limiter)


def get_remaining_time(session: TaskSession, task: Task, now: int) -> tuple[int, str]:
    """Return the lineage's minimum remaining time and its task. Ties go to the rootmost task."""
    # Compensation must outlast the duration of its task and of that task's ancestors.
    limited = takewhile(lambda each: not each.is_compensating, session.get_lineage(task))
    left, _, limiter = min(
        (
            (limit - limited_task.elapsed_ms(now), limited_task.depth, limited_task.id)
            for limited_task in limited
            if (limit := limited_task.ledger.budget.duration_ms) is not None
        ),
        default=(_COMPENSATION_ALLOWANCE_MS, 0, task.id),
    )
    return left, limiter


def stop_clock(session: TaskSession, task: Task, at: int) -> None:
    if not task.clock_running:
        return
    task.clock_running = False
    for member in session.get_lineage(task):
        member.duration_ms = member.elapsed_ms(at)
        member.clock_users -= 1
        member.clock_since = max(member.clock_since, at) if member.clock_users else 0
