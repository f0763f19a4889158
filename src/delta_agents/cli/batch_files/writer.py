"""Writing batch results as JSONL, or as CSV in which a spreadsheet evaluates no cell."""

import csv
from collections.abc import AsyncIterable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from delta_agents import BatchResult, InvalidArgumentError
from delta_agents.cli.rendering.output import format_value, print_json
from delta_agents.runtime.queries.spend_csv import escape_formula

_COLUMNS = (
    "index", "label", "goal", "status", "output", "code", "reason", "tokens", "money", "currency",
    "task_id",
)  # fmt: skip


def check_output(output: Path, source: Path) -> None:
    """Raise before anything is spent if the results could not be written to `output`."""
    if output.suffix.lower() not in (".csv", ".jsonl"):
        raise InvalidArgumentError(f"--output must end in .csv or .jsonl, not {output.name!r}")
    if output.resolve() == source.resolve():
        raise InvalidArgumentError("--output would overwrite the input; name another file")
    try:
        output.open("a").close()
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {output}: {error.strerror}") from None


async def write_results(results: AsyncIterable[BatchResult], output: Path) -> None:
    is_csv = output.suffix.lower() == ".csv"
    # Excel reads a file as UTF-8 only if it has a byte order mark.
    with output.open("w", encoding="utf-8-sig" if is_csv else "utf-8", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        if is_csv:
            writer.writerow(_COLUMNS)
        async for result in results:
            row = build_row(result)
            if is_csv:
                writer.writerow(map(_format_cell, row.values()))
            else:
                with redirect_stdout(file):
                    print_json(row)


def build_row(result: BatchResult) -> dict[str, Any]:
    money = result.spent.money
    values = (
        result.index, result.label, result.goal, result.status, result.output, result.code,
        result.reason, result.spent.tokens, money and f"{money.value:f}", money and money.currency,
        result.task_id,
    )  # fmt: skip
    return dict(zip(_COLUMNS, values, strict=True))


def _format_cell(value: Any) -> str:
    return "" if value is None else escape_formula(format_value(value))
