"""Asking a person at a terminal to decide an approval, while the engine keeps running."""

import asyncio
import os
import sys
from collections.abc import Mapping
from typing import Any
lazy import termios  # Only POSIX has it.

from rich.console import Console
from rich.text import Text

from delta_agents import Approval, ConflictError, Delta, InvalidArgumentError, Question
from delta_agents.cli.options import get_operator_name, parse_json
from delta_agents.cli.rendering.output import format_one_line, format_value
from delta_agents.cli.rendering.views import render_decision_panel
from delta_agents.text import dump_json

_POLL_SECONDS = 0.25


def can_prompt(console: Console) -> bool:
    # Only on POSIX can an event loop watch a terminal.
    return os.name == "posix" and bool(sys.stdin) and sys.stdin.isatty() and console.file.isatty()


def parse_typed_value(name: str, text: str, present: Mapping[str, Any]) -> Any:
    """An argument that is text stays text, so that the order 0042 does not become a number."""
    return text if isinstance(present[name], str) else parse_json(text, f"the value of {name}")


async def prompt_for_approval(delta: Delta, approval: Approval, console: Console) -> bool:
    """Returns False if the person left it for later. Someone else may decide it meanwhile."""
    console.print(render_decision_panel(approval))
    dialogue = asyncio.create_task(_run_dialog(delta, approval, console))
    try:
        while not (await asyncio.wait([dialogue], timeout=_POLL_SECONDS))[0]:
            pending = await delta.approvals(task_id=approval.task_id)
            if all(pending_approval.id != approval.id for pending_approval in pending):
                # This process's decision may commit just before the prompt task returns.
                if (await asyncio.wait([dialogue], timeout=_POLL_SECONDS))[0]:
                    break
                console.print("\nIt was settled elsewhere.", style="dim")
                return True
        return dialogue.result()
    except ConflictError as error:
        console.print(format_one_line(str(error)), style="dim")
        return True
    except EOFError:
        console.print()
        return False
    finally:
        dialogue.cancel()
        await asyncio.wait([dialogue])


async def prompt_for_answer(delta: Delta, question: Question, console: Console) -> bool:
    """Returns False if the user left the question open."""
    console.print(format_one_line(f"{question.agent} asks: {question.text}"), style="yellow")
    try:
        if text := await _read_line(console, "Answer (empty for later): "):
            await delta.answer(question, text)
    except ConflictError as error:
        console.print(format_one_line(str(error)), style="dim")
    except EOFError:
        console.print()
        return False
    return bool(text)


async def _run_dialog(delta: Delta, approval: Approval, console: Console) -> bool:
    by = get_operator_name(None)
    while True:
        choice = await _read_line(console, "Approve? [y]es, [n]o, [e]dit, [l]ater: ")
        try:
            match choice.lower():
                case "y" | "yes":
                    await delta.approve(approval.id, by=by)
                case "n" | "no":
                    reason = await _read_line(console, "Reason, for the model (optional): ")
                    await delta.reject(approval.id, reason=reason or None, by=by)
                case "e" | "edit":
                    await delta.approve(
                        approval.id, by=by, arguments=await _prompt_for_edits(approval, console)
                    )
                case "l" | "later":
                    return False
                case _:
                    continue
        except InvalidArgumentError as error:
            console.print(format_one_line(str(error)), style="red")
        else:
            return True


async def _prompt_for_edits(approval: Approval, console: Console) -> dict[str, Any]:
    edits = {}
    for name, value in approval.arguments.items():
        if typed := await _read_line(
            console, f"  {name} [{format_one_line(format_value(value), 60)}]: "
        ):
            edits[name] = parse_typed_value(name, typed, approval.arguments)
    confirmation = await _read_line(console, f"Approve with {dump_json(edits)}? [y]es, [n]o: ")
    if confirmation.lower() not in ("y", "yes"):
        raise InvalidArgumentError("The changes were dropped. The approval is still pending.")
    return edits


async def _read_line(console: Console, prompt: str) -> str:
    loop, terminal, typed = asyncio.get_running_loop(), sys.stdin.fileno(), asyncio.Event()
    # Discard input that was typed before the prompt appeared.
    termios.tcflush(terminal, termios.TCIFLUSH)
    console.print(Text(format_one_line(prompt), "bold"), end="", soft_wrap=True)
    loop.add_reader(terminal, typed.set)
    try:
        await typed.wait()
    finally:
        loop.remove_reader(terminal)
    if not (line := os.read(terminal, 65_536)):
        raise EOFError
    return line.decode(sys.stdin.encoding, "replace").strip()
