"""Commands that keep an app running: a worker, the HTTP server and the MCP server."""

import asyncio
import logging
import os
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any

from typer import Option

from delta_agents import Budget, ConfigurationError, Delta
from delta_agents.cli import options
from delta_agents.cli.amounts import parse_budget, parse_duration
from delta_agents.cli.apps import load_app
from delta_agents.cli.health_endpoint import serve_health_endpoint
from delta_agents.cli.options import flag_option, parse_json, text_option
from delta_agents.cli.rendering.output import print_notice
from delta_agents.cli.shutdown import run_service
from delta_agents.cli.stores import is_shared
lazy from delta_agents.mcp import serve as run_mcp_server
lazy from delta_agents.server import serve as serve_http

Drain = Annotated[
    str | None, text_option("--drain", "SPAN", "How long calls in flight get to settle at the end.")
]
RetentionDays = Annotated[
    int | None, Option(metavar="N", min=1, help="Prune in the background what is older than this.")
]
Host = Annotated[str, Option("--host", metavar="HOST", help="The address to listen on.")]


def run_worker(
    app: options.App,
    concurrency: options.Concurrency = None,
    drain: Drain = None,
    retention_days: RetentionDays = None,
    health_port: Annotated[
        int | None,
        Option(metavar="PORT", min=0, max=65535, help="Answer GET /healthz on this port."),
    ] = None,
    health_host: Annotated[
        str, Option(metavar="HOST", help="The address for the health check.")
    ] = "127.0.0.1",
    store: options.AppStore = None,
) -> None:
    """Run an app's tasks until SIGTERM or Ctrl-C, then let calls in flight settle."""
    engine = _build_service_engine(app, store, concurrency, drain, True, retention_days)
    if not engine.agents:
        raise ConfigurationError(f"{app} has no agents, so a worker would have nothing to run")
    stop = asyncio.Event()

    async def wait_forever(delta: Delta) -> None:
        if not await is_shared(delta):
            raise ConfigurationError(
                "no goal could reach a worker on a :memory: store; give a path with --store"
            )
        names = ", ".join(agent.name for agent in delta.agents)
        print_notice(f"Working for {names} on {(await delta.health()).store}", "")
        await stop.wait()

    async def run_until_stopped() -> None:
        with ExitStack() as stack:
            # Bind first, so that a port in use fails before any task is claimed.
            if health_port is not None:
                probe = serve_health_endpoint(engine, health_host, health_port, stop)
                print_notice(f"Health check at {stack.enter_context(probe)}")
            await run_service(engine, wait_forever, stop)

    asyncio.run(run_until_stopped())


def serve_http_api(
    app: options.App,
    host: Host = "127.0.0.1",
    port: Annotated[
        int, Option(metavar="PORT", min=0, max=65535, help="0 takes a free one.")
    ] = 8000,
    allowed_hosts: Annotated[
        list[str] | None,
        text_option("--allowed-host", "NAME", "A name that it is reached by. Repeatable."),
    ] = None,
    webhook_url: Annotated[
        str | None,
        text_option(
            "--webhook-url", "URL", "Told when a person is needed. Set $DELTA_WEBHOOK_SECRET too."
        ),
    ] = None,
    allow: options.Allow = None,
    tokens: options.Tokens = None,
    time: options.Time = None,
    money: options.MoneyLimit = None,
    latency: options.Latency = None,
    memory: options.Memory = None,
    open_browser: Annotated[
        bool, flag_option("--open", help="Open the console in a browser.")
    ] = False,
    no_work: Annotated[bool, flag_option("--no-work", help="Leave the tasks to workers.")] = False,
    concurrency: options.Concurrency = None,
    drain: Drain = None,
    retention_days: RetentionDays = None,
    store: options.AppStore = None,
) -> None:
    """Serve the HTTP API and the web console, with a worker.

    The budget options and --allow are the most that any sender may ask for.
    """
    max_budget = parse_budget(tokens, time, money, latency, memory)
    engine = _build_service_engine(
        app, store, concurrency, drain, False if no_work else None, retention_days
    )
    stop = asyncio.Event()

    async def run_server(delta: Delta) -> None:
        await serve_http(
            delta, host, port, allowed_hosts=allowed_hosts or (), allow=allow or None,
            max_budget=None if max_budget == Budget() else max_budget, webhook_url=webhook_url,
            open_browser=open_browser,
        )  # fmt: skip
        stop.set()  # It returns only on a signal, which it does not propagate.

    asyncio.run(run_service(engine, run_server, stop))


def serve_mcp(
    app: options.App,
    agents: Annotated[
        list[str] | None, text_option("--agent", "NAME", "Offer only this agent. Repeatable.")
    ] = None,
    key: Annotated[
        str | None, text_option("--key", "KEY", "All that clients see. By default, mcp.")
    ] = None,
    allow: options.Allow = None,
    deps: options.Deps = None,
    tokens: options.Tokens = None,
    time: options.Time = None,
    money: options.MoneyLimit = None,
    latency: options.Latency = None,
    memory: options.Memory = None,
    account: options.Account = None,
    import_history: Annotated[
        bool, options.flag_option("--import-history", help="Let clients replace the conversation.")
    ] = False,
    port: Annotated[
        int | None,
        Option(
            metavar="PORT",
            min=1,
            max=65535,
            help="Serve HTTP, to bearers of $DELTA_MCP_TOKEN, not stdio.",
        ),
    ] = None,
    host: Host = "127.0.0.1",
    store: options.AppStore = None,
) -> None:
    """Offer an app's team to MCP clients. The budget options limit each goal."""
    budget, token = parse_budget(tokens, time, money, latency, memory), os.getenv("DELTA_MCP_TOKEN")
    if port is not None and len(token or "") < 16:
        raise ConfigurationError(
            "--port needs $DELTA_MCP_TOKEN: a secret of 16 characters or more, which clients send "
            "as a bearer token"
        )
    server_options = {
        "agents": agents or None,
        "key": key,
        "budget": None if budget == Budget() else budget,
        "account": account,
        "import_history": import_history,
        "allow": allow or None,
        "deps": None if deps is None else parse_json(deps, "--deps"),
    }
    terms: dict[str, Any] = {
        name: value for name, value in server_options.items() if value is not None
    }
    engine = _build_service_engine(app, store, None, None, work=None)
    run_server = partial(run_mcp_server, port=port, host=host, token=token, **terms)
    asyncio.run(run_service(engine, run_server, asyncio.Event()))


def _build_service_engine(
    app: str,
    store: str | None,
    concurrency: int | None,
    drain: str | None,
    work: bool | None,
    retention_days: int | None = None,
) -> Delta:
    drain_ms = None if drain is None else parse_duration(drain, "--drain")
    engine = load_app(
        app,
        store=store,
        concurrency=concurrency,
        drain_ms=drain_ms,
        work=work,
        retention_days=retention_days,
    )
    # After the import, so that an app's logging configuration takes precedence.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    return engine
