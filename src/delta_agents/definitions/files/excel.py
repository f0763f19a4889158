"""An Excel workbook as text: each sheet's name, then its cells as CSV."""

import re
from collections.abc import Iterator
from datetime import datetime, time
from typing import IO, Any

import openpyxl

from delta_agents.text import dump_json

_MAX_ROW_COUNT = 1_048_576
_NEEDS_QUOTES = re.compile(r'[",\r\n]')
_FORMAT_LITERAL = re.compile(r'"[^"]*"|\\.')


def iterate_workbook_text(file: IO[bytes]) -> Iterator[str]:
    """Yield the text of the workbook in `file`, at most one cell at a time."""
    # openpyxl gives either a formula or its saved result, and some programs save no result.
    values, formulas = (
        openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)
        for data_only in (True, False)
    )
    for value_sheet, formula_sheet in zip(values.worksheets, formulas.worksheets, strict=True):
        yield from _iterate_sheet_text(value_sheet, formula_sheet)


def _iterate_sheet_text(value_sheet: Any, formula_sheet: Any) -> Iterator[str]:
    # Some programs declare a smaller range than the sheet has, which would drop cells.
    value_sheet.reset_dimensions()
    formula_sheet.reset_dimensions()
    heading = f"\n\nSheet {dump_json(value_sheet.title)}"
    heading += ":" if value_sheet.sheet_state == "visible" else " (hidden):"
    last_row_number = 0
    rows = zip(value_sheet.rows, formula_sheet.rows, strict=True)
    for row_number, (value_row, formula_row) in enumerate(rows, start=1):
        if row_number > _MAX_ROW_COUNT:
            raise ValueError(f"row {row_number} is past the end of a sheet")
        last_column_index = None
        for column_index, cell in enumerate(formula_row):
            if cell.value is None or not (field := _format_cell(value_row[column_index], cell)):
                continue
            # Empty cells are written only before a value, to keep its row and column.
            if last_column_index is None:
                yield ("" if last_row_number else heading) + "\n" * (row_number - last_row_number)
            yield "," * (column_index - (last_column_index or 0))
            yield '"' + field.replace('"', '""') + '"' if _NEEDS_QUOTES.search(field) else field
            last_row_number, last_column_index = row_number, column_index


def _format_cell(cell: Any, formula_cell: Any) -> str:
    match value := cell.value:
        case None if cell.data_type == "str":
            return ""
        case None:
            return str(getattr(formula_cell.value, "text", formula_cell.value))
        case bool():
            return str(value).upper()
        case int() | float():
            return _format_number(value, cell.number_format)
        case datetime() if value.time() == time():
            return value.date().isoformat()
        case _:
            return str(value)


def _format_number(value: float, number_format: str) -> str:
    """Apply the formats that change a number's meaning. Excel keeps 15 significant digits."""
    if "%" in _FORMAT_LITERAL.sub("", number_format):
        return f"{value * 100:.15g}%"
    if set(number_format) == {"0"}:
        return f"{value:.15g}".zfill(len(number_format))
    return str(value) if isinstance(value, int) else f"{value:.15g}"
