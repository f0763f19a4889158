"""`store`: commands that maintain a whole store."""

import asyncio
from datetime import timedelta
from typing import Annotated

from typer import Argument, confirm

from delta_agents import Pruned
from delta_agents.cli import options
from delta_agents.cli.amounts import parse_duration
from delta_agents.cli.approval_prompt import can_prompt
from delta_agents.cli.exit_codes import ExitCode
from delta_agents.cli.options import flag_option, text_option
from delta_agents.cli.rendering.formats import format_count, format_duration
from delta_agents.cli.rendering.output import (
    create_console,
    format_one_line,
    print_json,
    print_notice,
    print_record,
    print_result,
)
from delta_agents.cli.stores import open_client, require_existing_store
lazy from delta_agents import copy_store
lazy from delta_agents.audit import MAX_PROBLEMS, check_store


async def audit_store(store: options.Store = None, as_json: options.Json = False) -> ExitCode:
    """Audit a store against the engine's invariants. Exits with 1 if it finds a problem."""
    problems = await check_store(await require_existing_store(store))
    if as_json:
        print_json({"ok": not problems, "problems": problems})
    elif problems:
        for problem in problems:
            print_result(format_one_line(str(problem)))
        truncation_note = ", and stopped looking" if len(problems) == MAX_PROBLEMS else ""
        print_notice(f"Found {format_count(len(problems), 'problem')}{truncation_note}.", "red")
    else:
        print_result("The store is sound.")
    return ExitCode.FAILED if problems else ExitCode.OK


def prune_store(
    older_than: Annotated[
        str,
        text_option("--older-than", "SPAN", "How long ago a tree must have ended, such as 30d."),
    ],
    yes: Annotated[bool, flag_option("--yes", help="Do not ask, even in a terminal.")] = False,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Remove finished trees and read mail. Live work, unread mail and spend totals stay."""
    age_ms = parse_duration(older_than, "--older-than")
    if not yes and can_prompt(create_console(stderr=True)):
        prompt = f"Remove for good all work that ended over {format_duration(age_ms)} ago?"
        confirm(prompt, abort=True, err=True)

    async def run_prune() -> Pruned:
        async with open_client(store) as delta:
            return await delta.prune(timedelta(milliseconds=age_ms))

    pruned = asyncio.run(run_prune())
    amounts = {
        "task": pruned.tasks,
        "event": pruned.events,
        "message": pruned.messages,
        "attachment": pruned.attachments,
    }
    print_record(
        pruned,
        as_json,
        f"Removed {', '.join(format_count(n, noun) for noun, n in amounts.items())}.",
    )


async def copy_to_postgres(
    source: Annotated[str, Argument(metavar="SRC", help="The path of a SQLite store.")],
    target: Annotated[str, Argument(metavar="DST", help="An empty postgresql:// store.")],
    as_json: options.Json = False,
) -> None:
    """Move a SQLite store to PostgreSQL, all of it or nothing. Stop its engines first."""
    rows = await copy_store(await require_existing_store(source), target)
    print_record(rows, as_json, f"Copied {format_count(sum(rows.values()), 'row')}.")
    print_notice(
        "Point every engine at the copy. One left on the source would repeat unfinished work."
    )


COMMANDS = {"check": audit_store, "prune": prune_store, "copy": copy_to_postgres}
