"""A task drawn as a tree, with its spend against its budget."""

import json
from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text
from rich.tree import Tree

from delta_agents import Execution, Status, TaskState, Turn
from delta_agents.cli.rendering import formats
from delta_agents.cli.rendering.gauges import Gauges
from delta_agents.cli.rendering.output import format_one_line, format_value
from delta_agents.text import loads_for_display

_RECENT_CALLS = 4
_MAX_LINE_LENGTH = 300


def render_task_tree(task: TaskState, *, full: bool = False) -> Tree:
    """`full` shows every call with its result and every model turn, and cuts nothing."""
    tree = Tree(Group(*_render_heading(task, full)), guide_style="dim")
    children = list(task.children)
    hidden = 0 if full else max(len(task.executions) - _RECENT_CALLS, 0)
    if hidden:
        tree.add(Text(f"… {formats.format_count(hidden, 'earlier call')}", "dim"))
    for index, call in enumerate(task.executions):
        if child := _find_subtask(call, children):
            children.remove(child)
            if index >= hidden or not child.status.ended:
                tree.children.append(render_task_tree(child, full=full))
        elif index >= hidden:
            tree.add(_render_call(call, full))
    tree.children += [render_task_tree(child, full=full) for child in children]
    if full and task.turns:
        turns = tree.add(Text("model turns", "dim"))
        for turn in task.turns:
            turns.add(_render_turn(turn))
    return tree


def _render_heading(task: TaskState, full: bool) -> Iterator[RenderableType]:
    details = [formats.format_short_id(task.id)]
    details += [task.code] if task.code and task.status is Status.FAILED else []
    details += [f"key {task.key}"] if task.key and not task.parent_id else []
    details += [f"phase {task.phase}"] if task.phase else []
    details += [f"account {task.account}"] if task.account and not task.parent_id else []
    details += [f"retry of {formats.format_short_id(task.retry_of)}"] if task.retry_of else []
    if task.retried_by:
        details.append(f"retried as {formats.format_short_id(task.retried_by)}")
    yield Text.assemble(
        formats.format_status_icon(task.status),
        (f" {format_one_line(task.agent)} ", "bold"),
        formats.format_status(task.status),
        (f"  {format_one_line(' · '.join(details))}", "dim"),
    )
    yield _render_line(
        Text(format_one_line(task.goal, None if full else _MAX_LINE_LENGTH), "italic"), full
    )
    yield Gauges(task.budget, task.spent, task.held)
    if task.unconfirmed:
        yield Text(f"{task.unconfirmed.tokens:,} of the spent tokens are unconfirmed")
    if count := sum(turn.estimated for turn in task.turns):
        yield Text(
            f"The input size of {formats.format_count(count, 'model call')} was estimated.", "dim"
        )
    if task.reason and (task.status.ended or task.status is Status.WAITING or full):
        colour = "red" if task.status.ended else "yellow"
        yield Text(format_one_line(formats.format_reason(task.reason, task.waiting_until)), colour)
    if full and task.parent_id and task.status is Status.COMPLETED:
        yield Text(f"→ {format_one_line(format_value(task.output))}", "dim")


def _render_line(text: Text, full: bool) -> Text:
    if not full:
        text.no_wrap, text.overflow = True, "ellipsis"
    return text


def _parse_arguments(call: Execution) -> dict[str, Any] | None:
    try:
        arguments = loads_for_display(call.arguments)
    except ValueError:  # They are as the model wrote them.
        return None
    return arguments if isinstance(arguments, dict) else None


def _find_subtask(call: Execution, children: list[TaskState]) -> TaskState | None:
    if call.action != "delegate" or call.status == "refused":
        return None
    arguments = _parse_arguments(call) or {}
    agent_and_goal = (arguments.get("agent"), arguments.get("goal"))
    return next((child for child in children if (child.agent, child.goal) == agent_and_goal), None)


def _render_call(call: Execution, full: bool) -> RenderableType:
    arguments, length = _parse_arguments(call), None if full else _MAX_LINE_LENGTH
    written = call.arguments
    if arguments is not None:
        written = ", ".join(
            f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in arguments.items()
        )
    verdict = "" if call.verdict in (None, "allowed") else f" {call.verdict}".replace("_", " ")
    line = Text.assemble(
        formats.format_status_icon(call.status),
        f" {format_one_line(call.action, length)}",
        (f"({format_one_line(written, length)})", "dim"),
        (verdict, "green" if call.verdict == "approved" else "yellow"),
    )
    if call.result and (full or call.status != "succeeded"):
        result = Text(f"  → {format_one_line(call.result, length)}", "dim")
        return Group(_render_line(line, full), _render_line(result, full))
    return _render_line(line, full)


def _render_turn(turn: Turn) -> Text:
    cost = f"{turn.cost.tokens:,} tokens" if turn.cost else "in flight"
    cost += " (unconfirmed)" if turn.unconfirmed else ""
    cost += " (input size estimated)" if turn.estimated else ""
    cost += " (summary of old messages)" if turn.purpose == "summary" else ""
    summary = turn.error or " ".join([turn.text, *(f"{name}()" for name in turn.calls)]).strip()
    return Text.assemble(
        (
            f"{turn.at:%H:%M:%S} {format_one_line(turn.model)} {cost}, {turn.held.tokens:,} held  ",
            "dim",
        ),
        (format_one_line(summary), "red" if turn.error else ""),
    )
