"""`replay`, `export` and `eval`: running stored tasks again with no action."""

import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any

from typer import Argument, Option

from delta_agents import Delta, InvalidArgumentError, NotFoundError
from delta_agents.cli import options
from delta_agents.cli.amounts import parse_budget
from delta_agents.cli.apps import load_app
from delta_agents.cli.commands.erasure import export_key
from delta_agents.cli.exit_codes import ExitCode
from delta_agents.cli.options import flag_option, parse_json, text_option
from delta_agents.cli.rendering.formats import format_count
from delta_agents.cli.rendering.output import (
    format_one_line,
    format_value,
    print_json,
    print_notice,
    print_result,
)
from delta_agents.cli.stores import open_client
from delta_agents.cli.targets import resolve_task_id, resolve_task_or_goal_id
from delta_agents.engine.replay.options import ReplayOptions
from delta_agents.engine.replay.results import format_cost, format_status
from delta_agents.replay import ReplayResult, render_pytest

ModelName = Annotated[str | None, text_option("--model", "MODEL", "Replaces every agent's model.")]
Instructions = Annotated[
    str | None, text_option("--instructions", "TEXT", "Replaces the agent's instructions.")
]
Stubs = Annotated[
    list[str] | None,
    text_option("--stub", "ACTION=JSON", "The result of calls with no recorded one. Repeatable."),
]
Results = Annotated[
    list[str] | None,
    text_option("--result", "ACTION=JSON", "Replaces recorded results too. Repeatable."),
]
Offline = Annotated[bool, flag_option("--offline", help="Use the recorded replies, not a model.")]


async def replay_task(
    app: options.App,
    task: options.Task,
    model: ModelName = None,
    instructions: Instructions = None,
    from_turn: Annotated[
        int, Option("--from-turn", metavar="N", help="Earlier turns keep their recorded replies.")
    ] = 1,
    stub: Stubs = None,
    result: Results = None,
    offline: Offline = False,
    tokens: options.Tokens = None,
    time: options.Time = None,
    money: options.MoneyLimit = None,
    store: options.AppStore = None,
    as_json: options.Json = False,
) -> int:
    """Run a stored task on today's code, with no action. Exits with 1 if it diverges."""
    engine = load_app(app, store=store)
    replay_options = _build_options(model, instructions, stub, result, offline)
    replay_options["from_turn"] = from_turn
    if tokens or time or money:
        replay_options["budget"] = parse_budget(tokens, time, money)
    async with open_client(engine._constructor_arguments["store"]) as client:
        recording = await client.get_recording(await resolve_task_id(client, task))
    with redirect_stdout(sys.stderr):  # Stdout is for the command's result.
        replayed = await engine.replay(recording, **replay_options)
    (print_json if as_json else _print_replay)(replayed)
    return ExitCode.FAILED if replayed.has_diverged else ExitCode.OK


async def export_tasks(
    tasks: Annotated[list[str] | None, Argument(metavar="TASK...", help="Task ids.")] = None,
    key: Annotated[str | None, text_option("--key", "KEY", "Print all its data as JSON.")] = None,
    as_pytest: Annotated[bool, flag_option("--pytest", help="Write a regression test.")] = False,
    as_dataset: Annotated[bool, flag_option("--dataset", help="Write a dataset for eval.")] = False,
    app: Annotated[
        str, Option("--app", metavar="MODULE:APP", help="The engine that the test imports.")
    ] = "app:app",
    output: Annotated[str | None, text_option("--output", "FILE", "A new file to write.")] = None,
    store: options.Store = None,
) -> None:
    """Write a task as an offline test or tasks as a dataset, or print a key's data."""
    if key is not None and not (tasks or as_pytest or as_dataset or output):
        await export_key(key, store)
        return
    if key is not None or not tasks or as_pytest == as_dataset or (as_pytest and len(tasks) > 1):
        raise InvalidArgumentError("pass one of: TASK --pytest, TASK... --dataset, or --key KEY")
    async with open_client(store) as client:
        task_id = await resolve_task_id(client, tasks[0]) if as_pytest else ""
        path = Path(output or (f"test_{task_id[:13]}.py" if as_pytest else "dataset.json"))
        if path.exists():
            raise InvalidArgumentError(f"{path} exists; delete it, or name another with --output")
        if as_dataset:
            evals = _import_evals()
            task_ids = [await _expand_if_stored(client, task) for task in tasks]
            dataset = await evals.build_dataset(
                client, task_ids, name=path.stem, on_skipped=_print_skipped_task
            )
            evals.save_dataset(dataset, path)
        else:
            source = render_pytest(await client.get_recording(task_id), app)
            try:
                path.write_text(source, encoding="utf-8")
            except OSError as error:
                raise InvalidArgumentError(f"cannot write {path}: {error.strerror}") from None
    print_result(str(path))
    print_notice("The file has the customer's data. Read it before you commit it.")


async def evaluate_app(
    app: options.App,
    path: Annotated[str, Argument(metavar="DATASET", help="A file from `export --dataset`.")],
    baseline: Annotated[
        str | None, text_option("--baseline", "MODULE:APP", "A version to compare with.")
    ] = None,
    model: ModelName = None,
    instructions: Instructions = None,
    stub: Stubs = None,
    result: Results = None,
    offline: Offline = False,
    repeat: Annotated[int, Option("--repeat", metavar="N", help="Runs of each case.")] = 1,
    tokens: options.Tokens = None,
    money: options.MoneyLimit = None,
    as_json: options.Json = False,
) -> int:
    """Replay a dataset under one ceiling (200k tokens). Exits with 1 if a case fails."""
    evals = _import_evals()
    arguments: dict[str, Any] = {**_build_options(model, instructions, stub, result, offline)}
    if tokens or money:
        arguments["ceiling"] = parse_budget(tokens, None, money)
    if baseline:
        arguments["baseline"] = load_app(baseline)
    with redirect_stdout(sys.stderr):
        evaluation = await evals.evaluate_dataset(
            load_app(app), evals.load_dataset(path), repeat=repeat, **arguments
        )
    if as_json:
        print_json(evaluation.summarize_cases())
    else:
        print_result(evaluation.render_table())
    return int(evaluation.exit_code)


async def _expand_if_stored(client: Delta, prefix: str) -> str:
    """An unknown id stays as it is, and `build_dataset` skips it."""
    with suppress(NotFoundError):
        return await resolve_task_or_goal_id(client, prefix)
    return prefix


def _print_skipped_task(task_id: str, error: Exception) -> None:
    print_notice(format_one_line(f"Skipped {task_id}: {error}"), "yellow")


def _import_evals() -> Any:
    """`replay` and `export --pytest` must work without the extra."""
    return resolve_name("delta_agents.evals:")


def _build_options(
    model: str | None,
    instructions: str | None,
    stubs: list[str] | None,
    results: list[str] | None,
    offline: bool,
) -> ReplayOptions:
    return ReplayOptions(
        model=model,
        instructions=instructions,
        stubs=_parse_stubs(stubs, "--stub"),
        results=_parse_stubs(results, "--result"),
        offline=offline,
    )


def _parse_stubs(texts: list[str] | None, option: str) -> dict[str, Any]:
    stubs = {}
    for name, separator, value in (text.partition("=") for text in texts or ()):
        if not separator:
            raise InvalidArgumentError(f"{option} takes ACTION=JSON, such as refund='\"Done.\"'")
        stubs[name] = parse_json(value, f"the value of {option} {name}")
    return stubs


def _print_replay(result: ReplayResult) -> None:
    lines = [f"Status    {format_status(result.recorded)} -> {format_status(result)}"]
    lines += [f"Reason    {result.reason}"] if result.reason else []
    lines += [f"Call      {call}" for call in result.calls]
    if result.is_output_changed and result.recorded.output is not None:
        lines.append(f"Recorded  {format_value(result.recorded.output)}")
    lines += [] if result.output is None else [f"Answer    {format_value(result.output)}"]
    lines.append(f"Cost      {format_cost(result.recorded.spent)} -> {format_cost(result.spent)}")
    lines.append(f"Billed    {format_cost(result.billed)}")
    lines.append(f"{format_count(len(result.differences), 'difference')}. No action ran.")
    print_result("\n".join(map(format_one_line, lines)))
