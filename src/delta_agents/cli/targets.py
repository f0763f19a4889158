"""Resolution of a typed id to a task, or to a goal that may not have started."""

from delta_agents import ConflictError, Delta, NotFoundError, Result, Status
from delta_agents.cli.rendering.formats import format_short_id


async def resolve_task_or_goal_id(delta: Delta, prefix: str) -> str:
    """A goal that was queued has a message's id, and keeps it once it has a task."""
    try:
        return await delta.expand_id(prefix)
    except NotFoundError as no_task:
        try:
            return await delta.expand_id(prefix, "msg")
        except NotFoundError:
            raise no_task from None


async def resolve_task_id(delta: Delta, prefix: str) -> str:
    target = await resolve_task_or_goal_id(delta, prefix)
    if target.startswith("task_"):
        return target
    result = await delta.wait(target, timeout_ms=0)
    if result.code == "unsent":
        raise ConflictError(f"goal {format_short_id(target)} was withdrawn, and never had a task")
    if is_queued(result):
        raise ConflictError(
            f"goal {format_short_id(target)} has no task yet: it is queued behind task "
            f"{format_short_id(result.task_id)}. Use `wait` to "
            "follow it, or `abort` to withdraw it."
        )
    return result.task_id


def is_queued(result: Result) -> bool:
    """Whether `result.task_id` is only the task that the goal waits behind."""
    # A goal behind a blocked or waiting task has that status, and a reason that names the task.
    is_behind = result.status in (Status.BLOCKED, Status.WAITING) and result.task_id in (
        result.reason or ""
    )
    return result.message_id is not None and (result.status is Status.QUEUED or is_behind)
