"""Commands that report spend and health."""

import sys
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

from typer import Option

from delta_agents import InvalidArgumentError, limits
from delta_agents.cli import options
from delta_agents.cli.amounts import parse_day
from delta_agents.cli.exit_codes import ExitCode
from delta_agents.cli.options import flag_option, text_option
from delta_agents.cli.rendering.formats import format_count
from delta_agents.cli.rendering.output import (
    format_one_line,
    print_json,
    print_listing,
    print_notice,
    print_result,
)
from delta_agents.cli.rendering.views import render_spend_table
from delta_agents.cli.stores import open_client
from delta_agents.runtime.queries.spend_csv import format_spend_csv


async def report_spend(
    by: Annotated[
        Literal["agent", "model", "key", "account", "day", "month"],
        Option(help="What to group by."),
    ] = "agent",
    since: options.Since = None,
    until: options.Until = None,
    key: options.Key = None,
    account: options.AccountFilter = None,
    limit: options.Limit = 1_000,
    after: options.After = None,
    as_csv: Annotated[bool, flag_option("--csv", help="Print all pages as CSV.")] = False,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Report tokens and money, running and pruned tasks included."""
    if as_csv and as_json:
        raise InvalidArgumentError("give either --csv or --json")
    first, last = parse_day(since, "--since"), parse_day(until, "--until")
    if first and last and first > last:
        raise InvalidArgumentError("--since is after --until; swap them")
    async with open_client(store) as delta:
        read_page = partial(delta.spend, by, key=key, account=account, since=first, until=last)
        lines = await read_page(limit=limit, after=after)
        while as_csv and lines.next:
            page = await read_page(limit=limits.PAGE_SIZE, after=lines.next)
            lines.extend(page)
            lines.next = page.next
    if as_csv:
        rows = [([format_one_line(line.name or "")], line) for line in lines]
        sys.stdout.write(format_spend_csv([by], rows))
    else:
        print_listing(lines, as_json, partial(render_spend_table, by), "Nothing was spent.")


async def report_health(
    agents: Annotated[
        list[str] | None,
        text_option("--agent", "NAME", "Require a live engine for this agent. Repeatable."),
    ] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> ExitCode:
    """Check that the store answers and an engine is live. Exits with 1 if none is."""
    async with open_client(store) as delta:
        state = await delta.health()
    missing = sorted(set(agents or ()) - set(state.served_agents))
    ok = state.ok and bool(state.served_agents) and not missing
    if as_json:
        print_json(replace(state, ok=ok))
    else:
        active = ", ".join(f"{count:,} {status}" for status, count in state.tasks.items() if count)
        print_result(f"Store:    {state.store}")
        print_result(f"Served:   {', '.join(state.served_agents) or 'no agents'}")
        print_result(f"Tasks:    {active or 'none active'}")
        print_result(
            f"Waiting:  {format_count(state.pending_approvals, 'approval')}, "
            f"{format_count(state.unresolved, 'unknown outcome')}"
        )
    if missing or not state.served_agents:
        print_notice(
            f"No live engine runs {', '.join(missing) or 'any agent'}. "
            "Start one with: delta-agents worker module:app",
            "yellow",
        )
    return ExitCode.OK if ok else ExitCode.FAILED
