"""Splitting CSV and JSONL text into records. A malformed record affects no other."""

import csv
import io
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any, NamedTuple

from delta_agents import InvalidArgumentError
from delta_agents.cli.options import parse_json
from delta_agents.text import truncate_text

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"
"""Decoded text has no NUL, so a file of one column may contain any delimiter unquoted."""
_HEADER_SEARCH_LINES = 50


class Record(NamedTuple):
    line: int
    fields: dict[str, Any]
    """By names that `normalize_name` has converted."""
    error: str | None = None


def normalize_name(name: str) -> str:
    return " ".join(name.split()).casefold()


def iter_jsonl_records(text: str) -> Iterator[Record]:
    if text.lstrip().startswith(("[", "{\n")):
        raise InvalidArgumentError(
            "the file is one JSON document, not JSONL; write one item per line"
        )
    for number, line in enumerate(io.StringIO(text), 1):
        # Files that were concatenated have a byte order mark at the start of each.
        if not (source := line.removeprefix("\ufeff").strip()):
            continue
        try:
            value = parse_json(source, "the line")
        except InvalidArgumentError as error:
            yield Record(number, {}, str(error))
            continue
        if isinstance(value, str):
            yield Record(number, {"goal": value})
        elif not isinstance(value, dict):
            yield Record(number, {}, "the line must be a JSON object or string")
        elif len(fields := {normalize_name(name): value[name] for name in value}) < len(value):
            yield Record(number, {}, "two of its names differ only in case or spacing")
        else:
            yield Record(number, fields)


def iter_csv_records(text: str, required_names: Collection[str]) -> Iterator[Record]:
    """The header is the row with `required_names`, which also determines the delimiter."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    lines = io.StringIO(text)
    delimiter, header_line, names = _find_header(lines, required_names)
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InvalidArgumentError(
            f"line {header_line}: the header has two columns named {repeated[0]!r}; rename one"
        )
    column_count = max(index for index, name in enumerate(names, 1) if name)
    lines.seek(0)
    line = len(list(islice(lines, header_line))) + 1
    while True:
        offset = lines.tell()
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error:
            yield Record(line, {}, 'a quote is unclosed or misplaced; write one in a cell as ""')
            lines.seek(offset)  # The quoted cell has consumed the rows that follow it.
            lines.readline()
            line += 1
            continue
        if not any(cells) or list(map(normalize_name, cells)) == names:
            pass
        elif len(cells) < column_count or any(cells[len(names) :]):
            problem = f"it has {len(cells)} cells, but the header has {len(names)}"
            yield Record(line, {}, f"{problem}; add empty cells, or quote one with {delimiter!r}")
        else:
            yield Record(line, dict(zip(names, cells, strict=False)))
        line += reader.line_num


def _find_header(lines: io.StringIO, required_names: Collection[str]) -> tuple[str, int, list[str]]:
    """The delimiter, line number and names of the first widest row with `required_names`."""
    first_lines = list(islice(lines, _HEADER_SEARCH_LINES))
    candidates = []
    for number, line in enumerate(first_lines, 1):
        for delimiter in _NO_DELIMITER + _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = list(map(normalize_name, cells))
            if set(required_names) <= set(names):
                candidates.append((delimiter, number, names))
    if not candidates:
        start = truncate_text(next(filter(str.strip, first_lines), "").strip(), 80)
        raise InvalidArgumentError(
            f"no header in the first {_HEADER_SEARCH_LINES} lines has the columns "
            f"{', '.join(map(repr, sorted(required_names)))} (the file starts with {start!r}); add "
            "a header, or name its columns in a template, as in --goal 'Summarise {text}'"
        )
    return max(candidates, key=lambda candidate: sum(map(bool, candidate[2])))
