"""Routes for accounts. A name may be any text, so it is a query parameter and not in the path."""

from typing import Annotated, Literal

from fastapi import Header, Query, Response
from pydantic import Field

from delta_agents.definitions.account import Account
from delta_agents.errors import ConfigurationError, InvalidArgumentError
from delta_agents.governance.cost import Budget
from delta_agents.records import AccountChange, AccountState, Page
from delta_agents.server.api.schemas import (
    After,
    Body,
    BudgetBody,
    Limit,
    Listing,
    Name,
    as_budget,
    build_listing_response,
    build_response,
)
from delta_agents.server.web.routing import CurrentCaller, Routes

routes = Routes(tags=["accounts"])
AccountName = Annotated[str, Query(description="The name of the account.")]


class AccountBody(Body):
    name: Name
    """One that ends in `*` declares a family."""
    budget: BudgetBody
    period: Literal["day", "week", "month"] | None = "day"
    parent: Name | None = None
    time_zone: Name = "UTC"
    thresholds: Annotated[tuple[int, ...], Field(max_length=100)] = ()


class AccountLimitBody(Body):
    budget: BudgetBody | None
    """Null restores the declared limit."""


class TopUpBody(Body):
    amount: BudgetBody


@routes("GET", "/v1/accounts", "read", name="list_accounts", response_model=Listing[AccountState])
async def list_accounts(
    caller: CurrentCaller, parent: str | None = None, limit: Limit = 1000, after: After = None
) -> Response:
    """Accounts by name. A bound token gets its own, or with `parent` the children of one."""
    if caller.token.account and parent is None:
        return build_listing_response(Page([await caller.delta.get_account(caller.token.account)]))
    await caller.require_own_account(parent or "")
    return build_listing_response(
        await caller.delta.accounts(parent=parent, limit=limit, after=after)
    )


@routes(
    "POST",
    "/v1/accounts",
    "manage",
    name="create_account",
    response_model=AccountState,
    status_code=201,
)
async def create_account(caller: CurrentCaller, body: AccountBody) -> Response:
    """Create an account or a family. A repeat with equal terms changes nothing."""
    try:
        account = Account(
            body.name, as_budget(body.budget) or Budget(), body.period,
            parent=body.parent, time_zone=body.time_zone, thresholds=body.thresholds,
        )  # fmt: skip
    except ConfigurationError as error:
        raise InvalidArgumentError(str(error)) from None
    return build_response(await caller.delta.create_account(account, by=caller.token.name), 201)


@routes("GET", "/v1/account", "read", name="get_account", response_model=AccountState)
async def get_account(caller: CurrentCaller, name: AccountName) -> Response:
    """One account in its current period."""
    await caller.require_own_account(name)
    return build_response(await caller.delta.get_account(name))


@routes(
    "GET",
    "/v1/account/changes",
    "read",
    name="list_account_changes",
    response_model=Listing[AccountChange],
)
async def list_account_changes(
    caller: CurrentCaller, name: AccountName, limit: Limit = 100, after: After = None
) -> Response:
    """The run-time changes to an account and who made them, oldest first."""
    await caller.require_own_account(name)
    return build_listing_response(
        await caller.delta.account_changes(name, limit=limit, after=after)
    )


@routes("PUT", "/v1/account/limit", "manage", name="set_account_limit", response_model=AccountState)
async def set_account_limit(
    caller: CurrentCaller, name: AccountName, body: AccountLimitBody
) -> Response:
    """Change the limit, for this period and later ones."""
    return build_response(
        await caller.delta.set_account_limit(name, as_budget(body.budget), by=caller.token.name)
    )


@routes("POST", "/v1/account/top-up", "manage", name="top_up_account", response_model=AccountState)
async def top_up_account(
    caller: CurrentCaller,
    name: AccountName,
    body: TopUpBody,
    idempotency_key: Annotated[str | None, Header(description="A repeat adds nothing.")] = None,
) -> Response:
    """Add to the limit until the period ends, or permanently if the account has no period."""
    amount = as_budget(body.amount) or Budget()
    return build_response(
        await caller.delta.top_up_account(
            name, amount, by=caller.token.name, idempotency_key=idempotency_key
        )
    )


@routes("POST", "/v1/account/close", "manage", name="close_account", response_model=AccountState)
async def close_account(caller: CurrentCaller, name: AccountName) -> Response:
    """Refuse new goals on an account and its descendants, and fail their tasks' next calls."""
    return build_response(await caller.delta.close_account(name, by=caller.token.name))


@routes("POST", "/v1/account/reopen", "manage", name="reopen_account", response_model=AccountState)
async def reopen_account(caller: CurrentCaller, name: AccountName) -> Response:
    """Undo a close."""
    return build_response(await caller.delta.reopen_account(name, by=caller.token.name))
