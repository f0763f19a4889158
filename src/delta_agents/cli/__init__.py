"""The `delta-agents` command: thin layers over the public API."""

import asyncio
import gc
import re
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from io import TextIOWrapper
from pkgutil import resolve_name
from typing import Annotated, Any
lazy from importlib.metadata import version

import typer

from delta_agents.cli.exit_codes import get_error_exit_code
from delta_agents.cli.options import flag_option
from delta_agents.cli.rendering.output import print_error
from delta_agents.errors import DeltaError

_SECTIONS = {
    "Start": {
        "demo": "delta_agents.cli.commands.demo:run_demo",
        "init": "delta_agents.cli.commands.init:init_project",
        "run": "delta_agents.cli.commands.run:run_goal",
        "batch": "delta_agents.cli.commands.batches:run_batch",
        "chat": "delta_agents.cli.commands.chat:run_chat",
    },
    "Tasks": {
        "tasks": "delta_agents.cli.commands.tasks:list_tasks",
        "inspect": "delta_agents.cli.commands.tasks:inspect_task",
        "request": "delta_agents.cli.commands.history:print_request",
        "events": "delta_agents.cli.commands.tasks:print_events",
        "attach": "delta_agents.cli.commands.attach:attach_to_task",
        "wait": "delta_agents.cli.commands.tasks:wait_for_task",
        "abort": "delta_agents.cli.commands.tasks:abort_task",
        "release": "delta_agents.cli.commands.tasks:release_unconfirmed",
        "pause": "delta_agents.cli.commands.tasks:pause_task",
        "resume": "delta_agents.cli.commands.tasks:resume_task",
        "retry": "delta_agents.cli.commands.tasks:retry_task",
        "signal": "delta_agents.cli.commands.task_inputs:send_signal",
        "answer": "delta_agents.cli.commands.task_inputs:answer_question",
    },
    "Replay": {
        "replay": "delta_agents.cli.commands.replay:replay_task",
        "export": "delta_agents.cli.commands.replay:export_tasks",
        "eval": "delta_agents.cli.commands.replay:evaluate_app",
    },
    "Decisions": {
        "approvals": "delta_agents.cli.commands.approvals:list_approvals",
        "approve": "delta_agents.cli.commands.approvals:approve_call",
        "reject": "delta_agents.cli.commands.approvals:reject_call",
        "unresolved": "delta_agents.cli.commands.approvals:list_unresolved",
        "resolve": "delta_agents.cli.commands.approvals:resolve_call",
    },
    "Team": {
        "roster": "delta_agents.cli.commands.team:show_roster",
        "inbox": "delta_agents.cli.commands.team:list_inbox",
        "outbox": "delta_agents.cli.commands.team:list_outbox",
        "message": "delta_agents.cli.commands.team:send_message",
        "unsend": "delta_agents.cli.commands.team:unsend_message",
    },
    "Reports": {
        "spend": "delta_agents.cli.commands.admin.reports:report_spend",
        "accounts": "delta_agents.cli.commands.admin.accounts:list_accounts",
        "health": "delta_agents.cli.commands.admin.reports:report_health",
    },
    "Customer data": {
        "erase": "delta_agents.cli.commands.erasure:erase_customer",
    },
    "Services": {
        "worker": "delta_agents.cli.commands.admin.services:run_worker",
        "serve": "delta_agents.cli.commands.admin.services:serve_http_api",
        "mcp": "delta_agents.cli.commands.admin.services:serve_mcp",
    },
}
"""For each section of the help, the name of each command and the path of its function."""
_GROUPS = {
    "account": (
        "delta_agents.cli.commands.admin.accounts:COMMANDS",
        "Create and change an account.",
    ),
    "batches": ("delta_agents.cli.commands.batches:COMMANDS", "List, pause and abort batches."),
    "history": (
        "delta_agents.cli.commands.history:COMMANDS",
        "Read, import and clear conversations.",
    ),
    "schedules": ("delta_agents.cli.commands.schedules:COMMANDS", "List and remove schedules."),
    "store": ("delta_agents.cli.commands.admin.store:COMMANDS", "Check, prune and copy a store."),
    "tokens": ("delta_agents.cli.commands.admin.tokens:COMMANDS", "Manage the server's tokens."),
}
"""For each group, the path of its table of commands, and its summary."""
_KEYWORD = re.compile(r"(?<!\S)(agent|key|sender|store|after|account)=(?=[ .,;]|$)")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command, and exit with its code."""
    # A model may write what the terminal's encoding lacks.
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    words = sys.argv[1:] if arguments is None else list(arguments)
    app = _build_application(command_name=words[0] if words else "")
    if not (app.registered_commands or app.registered_groups):
        app = _build_application(command_name=None)
    if arguments is None:  # This command owns the process.
        gc.freeze()  # Walking its modules at exit takes 30 ms.
        gc.set_threshold(50_000)  # By default, collecting takes a third of a busy worker's time.
    app(words, prog_name="delta-agents")


def _build_application(command_name: str | None) -> typer.Typer:
    """Importing and building just the command that was named keeps start-up short."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_parse_root_options)
    for section, commands in _SECTIONS.items():
        for name, path in commands.items():
            if command_name in (None, name):
                app.command(name, rich_help_panel=section)(_wrap_command(resolve_name(path)))
    for name, (path, summary) in _GROUPS.items():
        if command_name in (None, name):
            group = typer.Typer(no_args_is_help=True, help=summary)
            for verb, function in resolve_name(path).items():
                group.command(verb)(_wrap_command(function))
            app.add_typer(group, name=name, rich_help_panel="Upkeep")
    return app


def _wrap_command(function: Callable[..., Any]) -> Callable[..., None]:
    """A command returns its exit code, or None for success. It may be a coroutine function."""

    @wraps(function)
    def run_command(**options: Any) -> None:
        try:
            outcome = function(**options)
            code = asyncio.run(outcome) if asyncio.iscoroutine(outcome) else outcome
        except DeltaError as error:
            # The engine names its keyword arguments, which are options here.
            print_error(_KEYWORD.sub(r"--\1", str(error)))
            code = get_error_exit_code(error)
        raise typer.Exit(int(code or 0))

    return run_command


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"delta-agents {version('delta-agents')}")
        raise typer.Exit


def _parse_root_options(
    version: Annotated[
        bool,
        flag_option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run and operate teams of LLM agents. New here? Try `delta-agents demo`."""
