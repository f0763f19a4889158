"""Commands that inspect and control tasks."""

from collections.abc import Sequence
from contextlib import aclosing
from typing import Annotated

from typer import Argument, Option

from delta_agents import Event, Status, TaskSummary
from delta_agents.cli import options
from delta_agents.cli.amounts import parse_budget, parse_day, parse_duration
from delta_agents.cli.exit_codes import ExitCode
from delta_agents.cli.options import flag_option, text_option
from delta_agents.cli.outcomes import format_outcome, print_outcome, suggest_next_commands
from delta_agents.cli.rendering.formats import (
    format_age,
    format_money_spent,
    format_short_id,
    format_status,
    format_timestamp,
)
from delta_agents.cli.rendering.output import (
    create_console,
    escape_unprintable,
    format_one_line,
    format_value,
    print_json,
    print_listing,
    print_notice,
    print_record,
    print_result,
)
from delta_agents.cli.rendering.tables import ResponsiveTable, render_preview
from delta_agents.cli.rendering.tree import render_task_tree
from delta_agents.cli.rendering.views import render_decision_panels
from delta_agents.cli.stores import open_client
from delta_agents.cli.targets import resolve_task_id, resolve_task_or_goal_id
from delta_agents.cli.worker_warnings import warn_about_agents, warn_if_unserved
from delta_agents.runtime.queries.compaction_text import describe_compaction


async def list_tasks(
    agent: Annotated[str | None, text_option("--agent", "NAME", "Only this agent's.")] = None,
    status: Annotated[
        str | None, text_option("--status", "STATUS", "Such as running, blocked or failed.")
    ] = None,
    key: options.Key = None,
    text: Annotated[
        str | None, text_option("--text", "WORDS", "In the goal, the answer or a call's arguments.")
    ] = None,
    since: options.Since = None,
    until: options.Until = None,
    code: Annotated[str | None, text_option("--code", "CODE", "Such as budget_exhausted.")] = None,
    account: options.AccountFilter = None,
    roots: Annotated[bool, flag_option("--roots", help="Leave out subtasks.")] = False,
    limit: options.Limit = 20,
    after: options.After = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """List tasks, newest first."""
    async with open_client(store) as delta:
        page = await delta.tasks(
            agent=agent,
            key=key,
            status=status,
            roots_only=roots,
            text=text,
            since=parse_day(since, "--since"),
            until=parse_day(until, "--until"),
            code=code,
            account=account,
            limit=limit,
            after=after,
        )
        print_listing(page, as_json, _render_task_table, "No tasks.")
        await warn_about_agents(delta, {t.agent for t in page if t.status is Status.RUNNING})


def _render_task_table(summaries: Sequence[TaskSummary]) -> ResponsiveTable:
    return ResponsiveTable(
        summaries,
        {
            "Id": lambda task: format_short_id(task.id),
            "Agent": lambda task: f"↳ {task.agent}" if task.parent_id else task.agent,
            "Key": lambda task: task.key and format_one_line(task.key, 20),
            "Status": lambda task: format_status(task.status),
            "Waits for": lambda task: task.code if task.status == "waiting" else None,
            ">Tokens": lambda task: f"{task.spent.tokens:,}",
            ">Money": lambda task: format_money_spent(task.spent),
            ">Started": lambda task: format_age(task.created_at),
            "*Goal": lambda task: render_preview(task.goal),
        },
        optional_columns=["Started", "Money", "Tokens", "Waits for"],
    )


async def inspect_task(
    task: options.Task,
    full: Annotated[
        bool, flag_option("--full", help="Show every call, result and model turn, uncut.")
    ] = False,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Show a task's tree, its spend against its budget, and what it waits for."""
    async with open_client(store) as delta:
        state = await delta.inspect(await resolve_task_id(delta, task))
        if as_json:
            print_json(state)
        else:
            console = create_console()
            console.print(render_task_tree(state, full=full))
            async for event in delta.events(state.id, follow=False):
                if description := describe_compaction(event.kind, event.data):
                    line = (
                        f"{event.agent} {format_short_id(event.task_id)}: {'. '.join(description)}"
                    )
                    console.print(format_one_line(line), style="dim")
            if state.reason and not (state.status.ended or state.status is Status.WAITING or full):
                console.print(format_one_line(state.reason), style="yellow")
            console.print(render_decision_panels([*state.pending_approvals, *state.unresolved]))
            for title, text in (("Answer", state.output), ("Partial answer", state.partial_output)):
                if text is not None:
                    console.print(f"\n{title}", style="bold")
                    console.print(escape_unprintable(format_value(text, indent=2)), soft_wrap=True)
        await warn_if_unserved(delta, state.id)


async def print_events(
    task: Annotated[
        str | None, Argument(metavar="TASK", help="Only this task and its subtasks.")
    ] = None,
    follow: Annotated[
        bool,
        flag_option(
            "--follow", "-f", help="Go on until the task ends. With no task, start from now."
        ),
    ] = False,
    after: Annotated[
        int | None, Option("--after", metavar="ID", help="Start after this event.")
    ] = None,
    key: options.Key = None,
    store: options.Store = None,
    as_json: Annotated[bool, flag_option("--json", help="Print one JSON object a line.")] = False,
) -> None:
    """Print the journal: every model turn, verdict, call and change of status."""
    async with open_client(store) as delta:
        task_id = None if task is None else await resolve_task_id(delta, task)
        if follow and task_id:
            await warn_if_unserved(delta, task_id)
        elif follow and after is None:
            after = await delta.last_event_id()
            print_notice("Following new events. For earlier ones too, add --after 0")
        async with aclosing(delta.events(task_id, after=after, key=key, follow=follow)) as feed:
            async for event in feed:
                if as_json:
                    print_json(event)
                else:
                    print_result(_format_event(event))


def _format_event(event: Event) -> str:
    return format_one_line(
        f"{event.id:>5} {format_timestamp(event.at)} "
        f"{format_short_id(event.task_id)} {event.agent} "
        f"{event.kind} {format_one_line(format_value(event.data), 200) if event.data else ''}"
    ).rstrip()


async def wait_for_task(
    task: options.Task,
    timeout: Annotated[str | None, text_option("--timeout", "SPAN", "Such as 30s.")] = None,
    until_ended: Annotated[
        bool, flag_option("--until-ended", help="Keep waiting while it is blocked or waiting.")
    ] = False,
    store: options.Store = None,
    as_json: options.Json = False,
) -> ExitCode:
    """Wait until a task or a queued goal ends, is blocked or needs input, and print its answer."""
    timeout_ms = None if timeout is None else parse_duration(timeout, "--timeout")
    async with open_client(store) as delta:
        target = await resolve_task_or_goal_id(delta, task)
        await warn_if_unserved(delta, (await delta.wait(target, timeout_ms=0)).task_id)
        result = await delta.wait(target, timeout_ms=timeout_ms, until_ended=until_ended)
        return print_outcome(result, await suggest_next_commands(delta, result), as_json)


async def release_unconfirmed(
    task: options.Task,
    reason: Annotated[str, text_option("--reason", "TEXT", "Why it was not billed.")],
    by: Annotated[str | None, text_option("--by", "NAME", "Who releases it.")] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> ExitCode:
    """Refund a task's unconfirmed spend, which the provider did not bill."""
    async with open_client(store) as delta:
        task_id = await resolve_task_or_goal_id(delta, task)
        released = await delta.release_unconfirmed(task_id, reason=reason, by=by)
    print_record(released, as_json, f"Released {released.tokens:,} unconfirmed tokens.")
    return ExitCode.OK


async def abort_task(
    task: options.Task,
    reason: Annotated[str | None, text_option("--reason", "TEXT", "Kept with the task.")] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> ExitCode:
    """End a task and all its subtasks, or withdraw a queued goal."""
    async with open_client(store) as delta:
        result = await delta.abort(await resolve_task_or_goal_id(delta, task), reason=reason)
        if not result.status.ended:
            message = f"The task ends once its steps are undone. {format_outcome(result)}"
            print_record(result, as_json, message)
            await warn_if_unserved(delta, result.task_id)
            return ExitCode.OK
    if result.status is not Status.ABORTED:
        print_record(result, as_json, f"Too late to abort. {format_outcome(result)}")
        return ExitCode.CONFLICT
    print_record(result, as_json, format_outcome(result))
    return ExitCode.OK


async def pause_task(
    task: options.Task, store: options.Store = None, as_json: options.Json = False
) -> None:
    """Let calls in flight settle, and start nothing more in a task's tree."""
    async with open_client(store) as delta:
        result = await delta.pause(await resolve_task_id(delta, task))
    print_record(result, as_json, format_outcome(result))


async def resume_task(
    task: options.Task, store: options.Store = None, as_json: options.Json = False
) -> None:
    """Resume a paused task."""
    async with open_client(store) as delta:
        result = await delta.resume(await resolve_task_id(delta, task))
        print_record(result, as_json, format_outcome(result))
        await warn_if_unserved(delta, result.task_id)


async def retry_task(
    task: options.Task,
    tokens: options.Tokens = None,
    time: options.Time = None,
    money: options.MoneyLimit = None,
    latency: options.Latency = None,
    memory: options.Memory = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Continue a failed task from where it stopped, as a new task with a fresh budget."""
    budget = parse_budget(tokens, time, money, latency, memory)
    async with open_client(store) as delta:
        result = await delta.retry(await resolve_task_id(delta, task), budget=budget)
        sentence = f"Retrying as task {format_short_id(result.task_id)}."
        if result.message_id:
            sentence = f"The retry is queued as goal {format_short_id(result.message_id)}."
        print_record(result, as_json, sentence)
        await warn_if_unserved(delta, result.task_id)
