"""`run`: send a goal to an app, and follow it to its result."""

import asyncio
import sys
from contextlib import redirect_stdout
from typing import Annotated, Literal

from rich.console import Console
from typer import Argument, Option

from delta_agents import ConfigurationError, Delta, Result, Status
from delta_agents.cli import options
from delta_agents.cli.amounts import parse_budget, parse_time
from delta_agents.cli.approval_prompt import can_prompt, prompt_for_answer, prompt_for_approval
from delta_agents.cli.apps import load_app
from delta_agents.cli.exit_codes import ExitCode
from delta_agents.cli.live_view import render_progress, wait_until_unblocked, watch_goal
from delta_agents.cli.options import flag_option, parse_json, text_option
from delta_agents.cli.outcomes import print_outcome, suggest_next_commands
from delta_agents.cli.rendering.formats import format_short_id
from delta_agents.cli.rendering.output import (
    create_console,
    format_one_line,
    print_notice,
    print_record,
)
from delta_agents.cli.rendering.views import render_decision_panels
from delta_agents.cli.shutdown import run_unless_stopped, set_event_on_signal
from delta_agents.cli.stores import format_store_option, is_shared
from delta_agents.cli.worker_warnings import warn_if_unserved
from delta_agents.definitions.attachment import read_attachment
from delta_agents.engine.submission import GoalOptions, create_key_option


def run_goal(
    app: options.App,
    goal: Annotated[str, Argument(metavar="GOAL", help="What to do.", show_default=False)] = "",
    agent: Annotated[
        str | None,
        text_option("--agent", "NAME", "Who gets it. By default, the app's first agent."),
    ] = None,
    key: options.Key = None,
    tokens: options.Tokens = None,
    time: options.Time = None,
    money: options.MoneyLimit = None,
    latency: options.Latency = None,
    memory: options.Memory = None,
    account: options.Account = None,
    allow: options.Allow = None,
    attach: Annotated[
        list[str] | None,
        text_option("--attach", "FILE", "Text, Word, Excel, an image or a PDF. Repeatable."),
    ] = None,
    encoding: Annotated[
        str | None, text_option("--encoding", "NAME", "Of attached text. By default, detected.")
    ] = None,
    workflow: Annotated[str | None, text_option("--workflow", "NAME", "Run this workflow.")] = None,
    input_json: Annotated[
        str | None, text_option("--input", "JSON", "The workflow's input.")
    ] = None,
    deps: options.Deps = None,
    idempotency_key: Annotated[
        str | None, text_option("--idempotency-key", "KEY", "Running it again rejoins the goal.")
    ] = None,
    if_busy: Annotated[
        Literal["queue", "merge", "reject"], Option(help="If the agent has a task already.")
    ] = "queue",
    start_at: Annotated[
        str | None,
        text_option("--start-at", "TIME", "Start no earlier, such as 2030-01-31T09:00Z."),
    ] = None,
    wait: Annotated[
        bool, flag_option("--wait", help="Keep running while the task is blocked or waiting.")
    ] = False,
    detach: Annotated[
        bool, flag_option("--detach", help="Only store the goal, for a worker to run.")
    ] = False,
    store: options.AppStore = None,
    as_json: options.Json = False,
) -> ExitCode:
    """Give an app a goal, watch its tree and spend, and decide its approvals."""
    budget = parse_budget(tokens, time, money, latency, memory)
    workflow_input = None if input_json is None else parse_json(input_json, "--input")
    dependencies = None if deps is None else parse_json(deps, "--deps")
    engine = load_app(app, store=store, work=not detach)
    if agent is None and engine.agents:
        agent = engine.agents[0].name
    max_bytes = engine.settings.max_attachment_bytes
    attachments = [read_attachment(path, max_bytes, encoding) for path in attach or ()]
    stop = asyncio.Event()

    async def carry_out(delta: Delta) -> Result | None:
        if detach and not await is_shared(delta):
            raise ConfigurationError(
                "no worker could find a goal in a :memory: store; give a path with --store"
            )
        goal_options = GoalOptions(
            agent=agent, budget=budget, allow=allow or None, workflow=workflow,
            input=workflow_input, attachments=attachments, deps=dependencies, account=account,
            idempotency_key=idempotency_key, if_busy=if_busy,
            start_at=parse_time(start_at, "--start-at"),
            interactive=not (detach or wait or start_at),
        )  # fmt: skip
        sent = await delta.submit(goal, **goal_options | create_key_option(key))
        if detach:
            await warn_if_unserved(delta, sent.task_id)
            return sent
        console, target = create_console(stderr=True, pipe_width=100), sent.id
        console.quiet = as_json
        if (
            result := await run_unless_stopped(
                _run_to_completion(delta, target, console, wait), stop
            )
        ) is None:
            await _print_unfinished_work(delta, target)
        return result

    async def in_engine() -> tuple[Result | None, list[str]]:
        with set_event_on_signal(stop):
            async with engine as delta:
                result = await carry_out(delta)
                return result, await suggest_next_commands(delta, result, app) if result else []

    with redirect_stdout(sys.stderr):  # What actions print must not mix with the answer.
        result, steps = asyncio.run(in_engine())
    if result is None:
        return ExitCode.INTERRUPTED
    if detach and not result.status.ended:
        print_record(result, as_json, result.id)
        return ExitCode.OK
    return print_outcome(result, steps, as_json, drawn=not detach)


async def _run_to_completion(delta: Delta, target: str, console: Console, wait: bool) -> Result:
    is_interactive = can_prompt(console) and not console.quiet
    while True:
        result = await watch_goal(delta, target, console)
        console.print(await render_progress(delta, result))
        if result.status.ended:
            return result
        # A goal may be queued behind the task whose approvals these are.
        is_blocked = result.status is Status.BLOCKED
        pending = await delta.approvals(task_id=result.task_id) if is_blocked else []
        if is_interactive and result.questions:
            if await prompt_for_answer(delta, result.questions[0], console):
                continue
            is_interactive = False
        if is_interactive and pending:
            if await prompt_for_approval(delta, pending[0], console):
                continue
            is_interactive = False
        else:
            console.print(render_decision_panels([*pending, *result.unresolved]))
        if not wait:
            return result
        console.print(f"Waiting. {format_one_line(result.reason or '')}", style="yellow")
        await wait_until_unblocked(delta, target, result)


async def _print_unfinished_work(delta: Delta, target: str) -> None:
    print_notice("\nStopping once calls in flight settle. Ctrl-C again stops at once.", "yellow")
    if await is_shared(delta):
        print_notice("The goal stays in the store, and goes on when the app next runs.", "yellow")
        print_notice(
            "To end it: delta-agents abort "
            f"{format_short_id(target)}{await format_store_option(delta)}"
        )
