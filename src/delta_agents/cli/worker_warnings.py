"""Warnings about tasks that no running engine serves."""

from collections.abc import Iterator

from delta_agents import Delta, TaskState
from delta_agents.cli.rendering.output import print_notice


async def warn_if_unserved(delta: Delta, task_id: str) -> None:
    """Warn if the task is unfinished and no live engine serves it."""
    task = await delta.inspect(task_id, detail=False)
    await warn_about_agents(delta, set(_get_served_agents(task)))


async def warn_about_agents(delta: Delta, agents: set[str]) -> None:
    if agents and (unserved := agents - set((await delta.health()).served_agents)):
        print_notice(
            f"No live engine runs {', '.join(sorted(unserved))}, so this work waits in the store. "
            "Start one with: delta-agents worker module:app",
            "yellow",
        )


def _get_served_agents(task: TaskState) -> Iterator[str]:
    if not task.status.ended:
        yield task.agent
        for child in task.children:
            yield from _get_served_agents(child)
