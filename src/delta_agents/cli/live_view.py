"""Following a goal on screen until it ends or needs a person."""

import asyncio

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from delta_agents import Delta, Result
from delta_agents.cli.rendering.formats import format_short_id
from delta_agents.cli.rendering.output import format_one_line
from delta_agents.cli.rendering.tree import render_task_tree
from delta_agents.cli.targets import is_queued
from delta_agents.governance.waits import should_return

_FRAME_MS = 100
_BLOCKED_POLL_SECONDS = 0.2


async def watch_goal(delta: Delta, target: str, console: Console) -> Result:
    """Like `wait`, with a live tree on a terminal. It leaves no trace on the screen."""
    if not console.is_terminal:
        return await delta.wait(target)
    with Live(console=console, auto_refresh=False, transient=True) as live:
        while True:
            result = await delta.wait(target, timeout_ms=_FRAME_MS)
            if should_return(result.status, result.code):
                return result
            live.update(await render_progress(delta, result), refresh=True)


async def wait_until_unblocked(delta: Delta, target: str, previous: Result) -> None:
    """Return once the goal no longer has the status and reason of `previous`."""
    while True:
        current = await delta.wait(target, timeout_ms=0)
        if (current.status, current.reason) != (previous.status, previous.reason):
            return
        await asyncio.sleep(_BLOCKED_POLL_SECONDS)


async def render_progress(delta: Delta, result: Result) -> RenderableType:
    if result.code == "unsent":
        return Text(format_one_line(result.reason or ""), "red")
    task = await delta.inspect(result.task_id)
    if is_queued(result):
        note = f"◌ Goal {format_short_id(result.message_id or '')} is queued behind this task:"
        return Group(Text(note, "blue"), render_task_tree(task))
    return render_task_tree(task)
