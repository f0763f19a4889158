"""`schedules`: commands that list and remove recurring goals."""

from collections.abc import Sequence
from typing import Annotated

from typer import Argument

from delta_agents import ScheduleState
from delta_agents.cli import options
from delta_agents.cli.rendering.output import print_listing, print_record
from delta_agents.cli.rendering.tables import ResponsiveTable
from delta_agents.cli.stores import open_client


async def list_schedules(
    key: options.Key = None,
    limit: options.Limit = 100,
    after: options.After = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """List schedules with their next occurrence."""
    async with open_client(store) as delta:
        schedules = await delta.list_schedules(key=key, limit=limit, after=after)
    print_listing(schedules, as_json, _render_schedule_table, "No schedules.")


def _render_schedule_table(schedules: Sequence[ScheduleState]) -> ResponsiveTable:
    return ResponsiveTable(
        schedules,
        {
            "*Name": lambda each: each.name,
            "*Key": lambda each: each.key,
            "*Agent": lambda each: each.agent,
            "*Cron": lambda each: f"{each.cron} {each.timezone}",
            "Next (UTC)": lambda each: f"{each.next_at:%Y-%m-%d %H:%M}",
            "Skipped": lambda each: each.skip_reason and f"{each.skip_count} ({each.skip_reason})",
        },
        optional_columns=["Skipped"],
    )


async def remove_schedule(
    name: Annotated[str, Argument(metavar="NAME", help="The schedule's name.")],
    key: options.Key = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Stop a schedule. Goals that it has started continue."""
    async with open_client(store) as delta:
        schedule = await delta.remove_schedule(name, key=key)
    print_record(schedule, as_json, f"Removed {schedule.name}.")


COMMANDS = {"list": list_schedules, "remove": remove_schedule}
