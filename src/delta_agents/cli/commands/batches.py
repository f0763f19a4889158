"""`batch` runs a file or directory of goals, and `batches` operates on stored batches."""

import asyncio
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text
from typer import Argument

from delta_agents import (
    Batch,
    BatchProgress,
    BatchResult,
    Budget,
    ConfigurationError,
    Cost,
    Delta,
    Status,
)
from delta_agents.cli import options
from delta_agents.cli.amounts import parse_budget, parse_count, parse_duration, parse_money
from delta_agents.cli.apps import load_app
from delta_agents.cli.batch_files.reader import ItemReader
from delta_agents.cli.batch_files.writer import build_row, check_output, write_results
from delta_agents.cli.exit_codes import ExitCode, get_result_exit_code
from delta_agents.cli.options import flag_option, text_option
from delta_agents.cli.rendering.formats import format_count, format_money
from delta_agents.cli.rendering.output import (
    create_console,
    format_one_line,
    print_json,
    print_listing,
    print_notice,
    print_record,
)
from delta_agents.cli.shutdown import run_unless_stopped, set_event_on_signal
from delta_agents.cli.stores import format_store_option, is_shared, open_client
from delta_agents.runtime.queries.batch_views import is_stopped

_FRAME_MS = 250
BatchId = Annotated[str, Argument(metavar="BATCH", help="A batch's id, or its first characters.")]


def run_batch(
    app: options.App,
    source: Annotated[
        Path, Argument(metavar="INPUT", help="A .csv or .jsonl file, or a directory of files.")
    ],
    goal: Annotated[
        str | None, text_option("--goal", "TEMPLATE", "Such as 'Summarise {text}', for a column.")
    ] = None,
    output: Annotated[
        Path | None, text_option("--output", "FILE", "A .csv or .jsonl file. By default, stdout.")
    ] = None,
    agent: Annotated[
        str | None, text_option("--agent", "NAME", "By default, the app's first agent.")
    ] = None,
    tokens: options.Tokens = None,
    money: options.MoneyLimit = None,
    item_tokens: Annotated[
        str | None, text_option("--item-tokens", "COUNT", "For each item.", "Budget")
    ] = None,
    item_money: Annotated[
        str | None, text_option("--item-money", "AMOUNT", "For each item.", "Budget")
    ] = None,
    item_time: Annotated[
        str | None, text_option("--item-time", "SPAN", "For each item.", "Budget")
    ] = None,
    account: options.Account = None,
    concurrency: options.Concurrency = None,
    allow: options.Allow = None,
    workflow: Annotated[str | None, text_option("--workflow", "NAME", "Run this workflow.")] = None,
    name: Annotated[
        str | None, text_option("--name", "NAME", "Add only new items to the batch of this name.")
    ] = None,
    encoding: Annotated[
        str | None, text_option("--encoding", "NAME", "Of the input. By default, detected.")
    ] = None,
    retry_failed: Annotated[
        bool, flag_option("--retry-failed", help="Continue the items that failed.")
    ] = False,
    detach: Annotated[
        bool, flag_option("--detach", help="Only store the items, for workers to run.")
    ] = False,
    store: options.AppStore = None,
) -> ExitCode:
    """Run a file of goals under one ceiling. Running it again continues, and repeats nothing."""
    ceiling = None if tokens is None and money is None else parse_budget(tokens, None, money)
    item_budget = Budget(
        tokens=None if item_tokens is None else parse_count(item_tokens, "--item-tokens"),
        duration_ms=None if item_time is None else parse_duration(item_time, "--item-time"),
        money=None if item_money is None else parse_money(item_money, "--item-money"),
    )
    reader = ItemReader(source, goal, encoding, has_workflow=workflow is not None)
    if output:
        check_output(output, source)
    engine = load_app(app, store=store, work=not detach)
    if agent is None and engine.agents:
        agent = engine.agents[0].name
    stop, stdout = asyncio.Event(), sys.stdout
    statuses: set[Status] = set()
    started_at = datetime.now(UTC)

    async def submit_and_follow(delta: Delta) -> BatchProgress:
        if detach and not await is_shared(delta):
            raise ConfigurationError(
                "no worker could find a batch in a :memory: store; give a path with --store"
            )
        batch = await delta.submit_batch(
            reader.iter_items(engine.settings.max_attachment_bytes, output),
            agent=agent, budget=ceiling, item_budget=item_budget, concurrency=concurrency,
            name=name, account=account, allow=allow or None, workflow=workflow,
            on_invalid=reader.report_invalid, if_overlapping="extend",
        )  # fmt: skip
        if retry_failed:
            await batch.retry_failed(item_budget=item_budget)
        if detach:
            print(batch.id, file=stdout)
            return await batch.get_progress()
        progress = await _follow_batch(batch, started_at)
        results = _iter_input_results(batch, statuses)
        if output:
            await write_results(results, output)
        else:
            async for result in results:
                with redirect_stdout(stdout):
                    print_json(build_row(result))
        return progress

    async def run_in_engine() -> BatchProgress | None:
        with set_event_on_signal(stop):
            async with engine as delta:
                progress = await run_unless_stopped(submit_and_follow(delta), stop)
                if progress is None:
                    await _print_interruption(delta)
                return progress

    with redirect_stdout(sys.stderr):  # What actions print must not mix with the results.
        progress = asyncio.run(run_in_engine())
    if progress is None:
        return ExitCode.INTERRUPTED
    # The batch also keeps the items of rows that were edited or removed since an earlier run.
    is_input_completed = statuses == {Status.COMPLETED}
    _print_summary(progress, reader.invalid_count, is_input_completed)
    code = ExitCode.OK if detach or is_input_completed else get_result_exit_code(progress.status)
    return ExitCode.FAILED if code is ExitCode.OK and reader.invalid_count else code


async def list_batches(
    limit: options.Limit = 20,
    after: options.After = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """List batches, newest first."""

    def render_batches(page: Sequence[BatchProgress]) -> Text:
        return Text("\n".join(map(_format_progress, page)))

    async with open_client(store) as delta:
        page = await delta.batches(limit=limit, after=after)
    print_listing(page, as_json, render_batches, "There are no batches.")


async def pause_batch(
    batch: BatchId, store: options.Store = None, as_json: options.Json = False
) -> None:
    """Start no more items of a batch."""
    async with open_client(store) as delta:
        progress = await (await delta.get_batch(batch)).pause()
    print_record(progress, as_json, _format_progress(progress))


async def resume_batch(
    batch: BatchId, store: options.Store = None, as_json: options.Json = False
) -> None:
    """Start a batch's queued items again."""
    async with open_client(store) as delta:
        progress = await (await delta.get_batch(batch)).resume()
    print_record(progress, as_json, _format_progress(progress))


async def abort_batch(
    batch: BatchId, store: options.Store = None, as_json: options.Json = False
) -> None:
    """Abort a batch's running and queued items."""
    async with open_client(store) as delta:
        progress = await (await delta.get_batch(batch)).abort()
    print_record(progress, as_json, _format_progress(progress))


async def _iter_input_results(batch: Batch, statuses: set[Status]) -> AsyncIterator[BatchResult]:
    """Yield the result of each submitted item in input order, and add its status to `statuses`."""
    cached: dict[int, BatchResult] = {}
    for input_index, index in enumerate(batch.item_indexes or ()):
        if index not in cached:
            page = await batch.list_results(after=str(index - 1) if index else None)
            cached = {result.index: result for result in page}
        statuses.add(cached[index].status)
        yield replace(cached[index], index=input_index)


async def _follow_batch(batch: Batch, started_at: datetime) -> BatchProgress:
    console = create_console(stderr=True)
    description = TextColumn("{task.description}", markup=False)
    with Progress(
        BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), description,
        console=console, transient=True, disable=not console.is_terminal,
    ) as display:  # fmt: skip
        progress = await batch.get_progress()
        print_notice(f"Batch {batch.id}: {format_count(progress.total, 'item')}.")
        if progress.created_at < started_at and progress.completed:
            print_notice(
                f"{progress.completed:,} completed in an earlier run. To run them again, give a "
                "new --name."
            )
        bar = display.add_task("")
        while not is_stopped(progress):
            ended_count = progress.completed + progress.failed + progress.aborted
            text = f"{progress.status}, {progress.failed:,} failed, {_format_spend(progress)}"
            display.update(bar, total=progress.total, completed=ended_count, description=text)
            progress = await batch.wait(timeout_ms=_FRAME_MS)
    return progress


async def _print_interruption(delta: Delta) -> None:
    print_notice("\nStopping once calls in flight settle. Ctrl-C again stops at once.", "yellow")
    if await is_shared(delta):
        print_notice("Run the same command to continue. Any worker of the app also will.", "yellow")
        print_notice(
            f"To end it: delta-agents batches abort BATCH{await format_store_option(delta)}"
        )


def _print_summary(progress: BatchProgress, invalid_count: int, is_input_completed: bool) -> None:
    print_notice(_format_progress(progress), "green" if progress.status is Status.COMPLETED else "")
    if progress.reason:
        print_notice(progress.reason, "yellow")
    if progress.blocked:
        print_notice("See `delta-agents approvals` and `unresolved`, then run it again.", "yellow")
    if progress.failed and not is_input_completed and progress.status is not Status.ABORTED:
        print_notice("To continue the failed items, add --retry-failed.", "yellow")
    if invalid_count:
        print_notice(
            f"Skipped {format_count(invalid_count, 'invalid item')}. After a correction, run "
            "the same command. The others do not run again.",
            "yellow",
        )


def _format_progress(progress: BatchProgress) -> str:
    counts = "".join(
        f", {count:,} {state}"
        for state in ("failed", "aborted", "blocked", "queued")
        if (count := getattr(progress, state))
    )
    return format_one_line(
        f"{progress.id} is {progress.status}: {progress.completed:,} of {progress.total:,} "
        f"completed{counts}; {_format_spend(progress)}."
    )


def _format_spend(progress: BatchProgress) -> str:
    def format_cost(cost: Cost) -> str:
        return format_money(cost.money) if cost.money else format_count(cost.tokens, "token")

    text = f"spent {format_cost(progress.spent)}"
    if progress.projected and not progress.status.ended:
        text += f" of a projected {format_cost(progress.projected)}"
    return text


COMMANDS = {
    "list": list_batches,
    "pause": pause_batch,
    "resume": resume_batch,
    "abort": abort_batch,
}
