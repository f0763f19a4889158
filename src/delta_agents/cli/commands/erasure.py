"""`erase` and `export`: commands on all the data of one customer."""

import asyncio
from typing import Annotated

from typer import confirm

from delta_agents import Erased, InvalidArgumentError
from delta_agents.cli import options
from delta_agents.cli.approval_prompt import can_prompt
from delta_agents.cli.options import flag_option, text_option
from delta_agents.cli.rendering.output import create_console, print_json, print_record
from delta_agents.cli.stores import open_client


def erase_customer(
    key: Annotated[str | None, text_option("--key", "KEY", "The key to erase.")] = None,
    account: Annotated[
        str | None, text_option("--account", "NAME", "The account to erase, with its descendants.")
    ] = None,
    yes: Annotated[bool, flag_option("--yes", help="Do not ask for confirmation.")] = False,
    no_vacuum: Annotated[
        bool, flag_option("--no-vacuum", help="Leave rewriting a SQLite file to a later erase.")
    ] = False,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Abort a customer's work and permanently delete all its data."""
    subjects = [] if key is None else [f"key {key!r}"]
    subjects += [] if account is None else [f"account {account!r} with its descendants"]
    if not subjects:
        raise InvalidArgumentError("name what to erase with --key, --account or both")
    if not yes:
        if not can_prompt(create_console(stderr=True)):
            raise InvalidArgumentError("erasing cannot be undone; outside a terminal, add --yes")
        confirm(f"Permanently erase {' and '.join(subjects)}?", abort=True, err=True)

    async def run_erase() -> Erased:
        async with open_client(store) as delta:
            return await delta.erase(key=key, account=account, vacuum=not no_vacuum)

    erased = asyncio.run(run_erase())
    print_record(erased, as_json, erased.format_summary())


async def export_key(key: str, store: str | None) -> None:
    """Print all the data of a key as JSON."""
    async with open_client(store) as delta:
        print_json(await delta.export_key(key))
