"""`accounts` lists accounts, and `account` has the commands that read or change one."""

from collections.abc import Sequence
from typing import Annotated, Literal

from rich.console import Group, RenderableType
from rich.text import Text
from typer import Argument, Option

from delta_agents import Account, AccountChange, AccountState, Budget, InvalidArgumentError
from delta_agents.cli import options
from delta_agents.cli.amounts import parse_budget
from delta_agents.cli.options import flag_option, get_operator_name, text_option
from delta_agents.cli.rendering.formats import format_timestamp
from delta_agents.cli.rendering.gauges import Gauges
from delta_agents.cli.rendering.output import (
    create_console,
    format_one_line,
    print_json,
    print_listing,
)
from delta_agents.cli.rendering.tables import ResponsiveTable
from delta_agents.cli.stores import open_client

Name = Annotated[str, Argument(metavar="NAME", help="An account, or a family like 'customer:*'.")]
By = Annotated[str | None, text_option("--by", "NAME", "Who does it. By default, your login name.")]


async def list_accounts(
    parent: Annotated[str | None, text_option("--parent", "NAME", "Only its children.")] = None,
    limit: options.Limit = 100,
    after: options.After = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Show each account's spend against its ceiling, in the current period."""
    async with open_client(store) as delta:
        states = await delta.accounts(parent=parent, limit=limit, after=after)
    print_listing(
        states, as_json, _render_account_gauges, "No app has recorded an account in this store."
    )


async def show_account(
    name: Name, store: options.Store = None, as_json: options.Json = False
) -> None:
    """Show one account's spend against its ceiling."""
    async with open_client(store) as delta:
        _print_account(await delta.get_account(name), as_json)


async def create_account(
    name: Name,
    tokens: options.Tokens = None,
    money: options.MoneyLimit = None,
    period: Annotated[
        Literal["day", "week", "month", "none"], Option(help="When the ceiling resets.")
    ] = "day",
    parent: Annotated[
        str | None, text_option("--parent", "NAME", "An account that calls must also fit.")
    ] = None,
    time_zone: Annotated[
        str, text_option("--time-zone", "ZONE", "Such as Europe/Paris. By default, UTC.")
    ] = "UTC",
    thresholds: Annotated[
        list[int] | None,
        text_option("--threshold", "PERCENT", "Record an event at this spend. Repeatable."),
    ] = None,
    by: By = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Create an account, or a family if the name ends in *."""
    account = Account(
        name, _parse_amount(tokens, money), None if period == "none" else period,
        parent=parent, time_zone=time_zone, thresholds=thresholds or (),
    )  # fmt: skip
    async with open_client(store) as delta:
        _print_account(await delta.create_account(account, by=get_operator_name(by)), as_json)


async def set_limit(
    name: Name,
    tokens: options.Tokens = None,
    money: options.MoneyLimit = None,
    reset: Annotated[bool, flag_option("--reset", help="Restore the declared limit.")] = False,
    by: By = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Replace an account's limit, for this period and later ones."""
    if reset and (tokens or money):
        raise InvalidArgumentError("--reset takes no --tokens or --money; pass one or the other")
    budget = None if reset else _parse_amount(tokens, money)
    async with open_client(store) as delta:
        state = await delta.set_account_limit(name, budget, by=get_operator_name(by))
    _print_account(state, as_json)


async def top_up_account(
    name: Name,
    tokens: options.Tokens = None,
    money: options.MoneyLimit = None,
    idempotency_key: Annotated[
        str | None, text_option("--idempotency-key", "KEY", "A repeat with it adds nothing.")
    ] = None,
    by: By = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Add to an account's limit until its period ends, or for good if it has no period."""
    amount = _parse_amount(tokens, money)
    async with open_client(store) as delta:
        state = await delta.top_up_account(
            name, amount, by=get_operator_name(by), idempotency_key=idempotency_key
        )
    _print_account(state, as_json)


async def close_account(
    name: Name, by: By = None, store: options.Store = None, as_json: options.Json = False
) -> None:
    """Refuse new goals and further calls on an account and its descendants."""
    async with open_client(store) as delta:
        _print_account(await delta.close_account(name, by=get_operator_name(by)), as_json)


async def reopen_account(
    name: Name, by: By = None, store: options.Store = None, as_json: options.Json = False
) -> None:
    """Undo a close."""
    async with open_client(store) as delta:
        _print_account(await delta.reopen_account(name, by=get_operator_name(by)), as_json)


async def list_changes(
    name: Name,
    limit: options.Limit = 100,
    after: options.After = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """List who changed an account at run time, oldest first."""
    async with open_client(store) as delta:
        changes = await delta.account_changes(name, limit=limit, after=after)
    print_listing(changes, as_json, _render_change_table, "Nobody has changed this account.")


def _parse_amount(tokens: str | None, money: str | None) -> Budget:
    if tokens is None and money is None:
        raise InvalidArgumentError("give an amount with --tokens, --money or both")
    return parse_budget(tokens, None, money, None, None)


def _print_account(state: AccountState, as_json: bool) -> None:
    if as_json:
        print_json(state)
    else:
        create_console().print(_render_account_gauges([state]))


def _render_account_gauges(states: Sequence[AccountState]) -> Group:
    lines: list[RenderableType] = []
    for account in states:
        details = [account.period or "no period"]
        details += [f"in {format_one_line(account.parent)}"] if account.parent else []
        details += ["closed"] if account.closed_at else []
        name = format_one_line(account.name)
        lines.append(Text.assemble((name, "bold"), (f" {', '.join(details)}", "dim")))
        lines.append(Gauges(account.budget, account.spent, account.held))
        if unconfirmed := account.unconfirmed:
            amount = _format_amount(Budget(tokens=unconfirmed.tokens, money=unconfirmed.money))
            lines.append(Text(f"Of the spend, unconfirmed: {amount}"))
    return Group(*lines)


def _render_change_table(changes: Sequence[AccountChange]) -> ResponsiveTable:
    return ResponsiveTable(
        changes,
        {
            "When": lambda change: format_timestamp(change.changed_at),
            "Change": lambda change: change.kind.replace("_", " "),
            "Amount": lambda change: _format_amount(change.budget or Budget()),
            "*By": lambda change: change.changed_by,
        },
    )


def _format_amount(budget: Budget) -> str:
    parts = [] if budget.tokens is None else [f"{budget.tokens:,} tokens"]
    return ", ".join([*parts, str(budget.money)] if budget.money else parts)


COMMANDS = {
    "show": show_account,
    "create": create_account,
    "set-limit": set_limit,
    "top-up": top_up_account,
    "close": close_account,
    "reopen": reopen_account,
    "changes": list_changes,
}
