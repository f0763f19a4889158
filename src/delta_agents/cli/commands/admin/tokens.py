"""`tokens`: commands that manage access to the HTTP API and the console."""

from collections.abc import Sequence
from typing import Annotated

from rich.text import Text
from typer import Argument, Option

from delta_agents import Budget
from delta_agents.cli import options
from delta_agents.cli.amounts import parse_budget
from delta_agents.cli.options import parse_json, text_option
from delta_agents.cli.rendering.formats import format_timestamp
from delta_agents.cli.rendering.output import print_listing, print_notice, print_record
from delta_agents.cli.rendering.tables import ResponsiveTable
from delta_agents.cli.stores import open_client
from delta_agents.server import tokens as access


async def create_token(
    name: Annotated[str, Argument(metavar="NAME", help="Recorded on what it approves.")],
    role: Annotated[access.Role, Option(help="What it may do.")] = "viewer",
    key: Annotated[str | None, text_option("--key", "KEY", "The only key that it sees.")] = None,
    allow: options.Allow = None,
    deps: options.Deps = None,
    open_deps: Annotated[
        list[str] | None,
        text_option("--open-dep", "NAME", "A name in deps that it may set. Repeatable."),
    ] = None,
    tokens: options.Tokens = None,
    time: options.Time = None,
    money: options.MoneyLimit = None,
    latency: options.Latency = None,
    memory: options.Memory = None,
    account: options.Account = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Make a token, and print its secret once.

    For a sender, the budget options and --allow are the most that it may ask for.
    """
    max_budget = parse_budget(tokens, time, money, latency, memory)
    fixed = None if deps is None else parse_json(deps, "--deps")
    async with open_client(store) as delta:
        token, secret = await access.create(
            delta, name, role, key=key, max_budget=None if max_budget == Budget() else max_budget,
            allow=allow or None, account=account, deps=fixed, open_deps=open_deps or (),
        )  # fmt: skip
    print_record({"token": token, "secret": secret}, as_json, secret)
    print_notice("Keep the secret now: only its hash is stored.")


async def list_tokens(store: options.Store = None, as_json: options.Json = False) -> None:
    """List tokens, revoked ones included. Secrets cannot be shown."""
    async with open_client(store) as delta:
        tokens = await access.list(delta)
    print_listing(
        tokens, as_json, _render_token_table, "No tokens. Make one with: delta-agents tokens create"
    )


def _render_token_table(tokens: Sequence[access.Token]) -> ResponsiveTable:
    return ResponsiveTable(
        tokens,
        {
            "*Name": lambda token: token.name,
            "Role": lambda token: token.role,
            "*Key": lambda token: token.key,
            "Created": lambda token: (
                format_timestamp(token.created_at) if token.created_at else None
            ),
            "State": lambda t: Text("revoked", "dim") if t.revoked_at else Text("active", "green"),
        },
        optional_columns=["Created"],
    )


async def revoke_token(
    name: Annotated[str, Argument(metavar="NAME", help="The token's name or id.")],
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """End a token, with its console sessions and event streams."""
    async with open_client(store) as delta:
        token = await access.revoke(delta, name)
    print_record(token, as_json, f"Revoked {token.name}.")


COMMANDS = {"create": create_token, "list": list_tokens, "revoke": revoke_token}
