"""For operators: spend, health, Prometheus metrics and pruning."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date, timedelta

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from delta_agents.engine import Delta
from delta_agents.records import AccountState, Estimate, Health, Spend
from delta_agents.server.api.schemas import (
    Listing,
    PruneBody,
    build_listing_response,
    build_response,
)
from delta_agents.server.problems import ProblemError
from delta_agents.server.web.routing import CurrentCaller, Routes
from delta_agents.store.billing.spend import Dimension
from delta_agents.store.maintenance.pruning import Pruned

routes = Routes(tags=["operations"])


@routes("GET", "/v1/spend", "read", name="get_spend", response_model=Listing[Spend])
async def get_spend(
    caller: CurrentCaller,
    by: Dimension = "agent",
    key: str | None = None,
    account: str | None = None,
    since: date | None = None,
    until: date | None = None,
    limit: int = 1_000,
    after: str | None = None,
) -> Response:
    """Spend, grouped. `since` and `until` are UTC days, both included."""
    if caller.bound_account:
        account = account or caller.bound_account
        await caller.require_own_account(account)
    return build_listing_response(
        await caller.delta.spend(
            by,
            key=caller.resolve_listing_key(key),
            account=account,
            since=since,
            until=until,
            limit=limit,
            after=after,
        )
    )


@routes(
    "GET",
    "/v1/estimates/{name}",
    "read",
    name="get_estimate",
    every_key=True,
    response_model=Estimate,
)
async def get_estimate(
    caller: CurrentCaller, name: str, agent: str | None = None, key: str | None = None
) -> Response:
    """The declared and the learned cost of an action, tool or workflow."""
    return build_response(await caller.delta.estimate(name, agent=agent, key=key))


@routes("GET", "/v1/health", "read", name="get_health", every_key=True, response_model=Health)
async def get_health(caller: CurrentCaller) -> Response:
    """Served agents, active tasks and pending decisions. Only an admin gets the store location."""
    health = await caller.delta.health()
    return build_response(health if caller.has_permission("manage") else replace(health, store=""))


@routes("POST", "/v1/prune", "manage", name="prune", response_model=Pruned)
async def prune(caller: CurrentCaller, body: PruneBody) -> Response:
    """Remove the trees that ended at least this long ago. Spend totals stay."""
    return build_response(await caller.delta.prune(timedelta(milliseconds=body.older_than_ms)))


@routes("GET", "/healthz", None, name="probe", response_model=dict[str, bool])
async def probe(request: Request) -> Response:
    """For load balancers: it needs no token, and tells nothing but whether the engine works."""
    delta: Delta = request.app.state.delta
    if not (await delta.health()).ok:
        raise ProblemError(503, "unavailable", "the engine is not keeping up with its store")
    return build_response({"ok": True})


@routes(
    "GET", "/metrics", "read", name="get_metrics", every_key=True, response_class=PlainTextResponse
)
async def get_metrics(caller: CurrentCaller) -> Response:
    """Prometheus metrics. All but `up` and `running_here` cover the whole store."""
    delta = caller.delta
    # A series for each member of a family would grow with the number of customers.
    accounts = await delta.accounts(include_members=False)
    snapshot = _Snapshot(await delta.health(), await delta.spend("agent"), accounts)
    return Response(generate_latest(snapshot), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@dataclass(frozen=True, slots=True)
class _Snapshot:
    health: Health
    spend: list[Spend]
    accounts: list[AccountState]

    def collect(self) -> Iterator[Metric]:
        health = self.health
        for name, description, value in (
            ("up", "1 if this engine is keeping up with its store.", health.ok),
            ("running_here", "Tasks executing in this process.", health.running_here),
            ("served_agents", "Agents that a live engine runs.", len(health.served_agents)),
            ("pending_approvals", "Calls that wait for approval.", health.pending_approvals),
            ("unresolved_calls", "Calls whose outcome is unknown.", health.unresolved),
        ):
            yield GaugeMetricFamily(f"delta_{name}", description, value)
        tasks = GaugeMetricFamily("delta_tasks", "Active tasks.", labels=["status"])
        for status, number in health.tasks.items():
            tasks.add_metric([status], number)
        yield tasks
        yield from self._collect_spend()
        yield self._collect_accounts()

    def _collect_spend(self) -> Iterator[Metric]:
        # A late correction can lower a total, which Prometheus would take for a counter's reset.
        tokens = GaugeMetricFamily("delta_spent_tokens", "Tokens spent.", labels=["agent"])
        money = GaugeMetricFamily("delta_spent_money", "Money spent.", labels=["agent", "currency"])
        calls = CounterMetricFamily("delta_model_calls", "Requests to models.", labels=["agent"])
        for line in self.spend:
            tokens.add_metric([line.name or ""], line.tokens)
            calls.add_metric([line.name or ""], line.model_calls)
            for amount in line.money:
                money.add_metric([line.name or "", amount.currency], float(amount.value))
        yield from (tokens, money, calls)

    def _collect_accounts(self) -> Metric:
        remaining_gauge = GaugeMetricFamily(
            "delta_account_remaining", "What is left this period.", labels=["account", "unit"]
        )
        for account in self.accounts:
            if (tokens := account.remaining.tokens) is not None:
                remaining_gauge.add_metric([account.name, "tokens"], tokens)
            if money := account.remaining.money:
                remaining_gauge.add_metric([account.name, money.currency], float(money.value))
        return remaining_gauge
