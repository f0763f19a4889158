"""Commands for the roster and the mailboxes."""

from typing import Annotated

from typer import Argument

from delta_agents.cli import options
from delta_agents.cli.options import flag_option, parse_json, text_option
from delta_agents.cli.rendering.formats import format_short_id
from delta_agents.cli.rendering.output import print_listing, print_record
from delta_agents.cli.rendering.views import render_mail_table, render_roster_table
from delta_agents.cli.stores import open_client
from delta_agents.cli.targets import resolve_task_id
from delta_agents.cli.worker_warnings import warn_about_agents

AgentName = Annotated[str, Argument(metavar="AGENT", help="An agent's name.")]


async def show_roster(
    team: Annotated[str | None, text_option("--team", "NAME", "Only this team's members.")] = None,
    key: options.Key = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Show what each agent is doing, and how much waits for it."""
    async with open_client(store) as delta:
        entries = await delta.roster(team=team, key=key)
        print_listing(
            entries, as_json, render_roster_table, "No app has recorded its agents in this store."
        )
        await warn_about_agents(
            delta, {entry.agent for entry in entries if entry.status == "running"}
        )


async def list_inbox(
    agent: AgentName,
    key: options.Key = None,
    limit: options.Limit = 50,
    after: options.After = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """List an agent's mail and queued goals, unread first, without marking them as read."""
    async with open_client(store) as delta:
        page = await delta.inbox(agent, key=key, limit=limit, after=after)
    print_listing(page, as_json, render_mail_table, "The inbox is empty.")


async def list_outbox(
    agent: Annotated[
        str | None, Argument(metavar="AGENT", help="By default, senders outside the team.")
    ] = None,
    key: options.Key = None,
    limit: options.Limit = 50,
    after: options.After = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """List what an agent has sent, newest first, with read receipts."""
    async with open_client(store) as delta:
        page = await delta.outbox(agent, key=key, limit=limit, after=after)
    print_listing(page, as_json, render_mail_table, "The outbox is empty.")


async def send_message(
    agent: AgentName,
    text: Annotated[str, Argument(metavar="TEXT", help="What to tell it.")],
    sender: Annotated[
        str | None, text_option("--sender", "AGENT", "By default, it is from outside the team.")
    ] = None,
    is_data: Annotated[bool, flag_option("--data", help="Read TEXT as JSON.")] = False,
    task: Annotated[str | None, text_option("--task", "TASK", "The task that it is about.")] = None,
    key: options.Key = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Mail an agent, who reads it on its next turn. Mail wakes nobody and grants nothing."""
    payload = parse_json(text, "with --data, TEXT") if is_data else text
    async with open_client(store) as delta:
        task_id = None if task is None else await resolve_task_id(delta, task)
        sent = await delta.message(payload, to=agent, sender=sender, key=key, task_id=task_id)
    print_record(
        sent, as_json, f"Sent {format_short_id(sent.id)}. {agent} reads it on its next turn."
    )


async def unsend_message(
    message_id: Annotated[
        str, Argument(metavar="MESSAGE", help="A message's id, or its first characters.")
    ],
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Withdraw an unread message or a queued goal."""
    async with open_client(store) as delta:
        unsent = await delta.unsend(await delta.expand_id(message_id, "msg"))
    print_record(
        unsent, as_json, f"Unsent {format_short_id(unsent.id)}. {unsent.recipient} will not see it."
    )
