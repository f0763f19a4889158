"""A Word document as text, with headings, lists, tables and footnotes in Markdown's notation."""

import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

import mammoth.docx
from mammoth import documents

_MAX_COLUMN_COUNT = 63
_MAX_LIST_LEVEL = 8


def iterate_document_text(file: IO[bytes]) -> Iterator[str]:
    """Yield the text of the document in `file` in fragments, with tracked changes accepted."""
    # mammoth's own writers build the whole output at once, so they cannot stop at a size limit.
    document = mammoth.docx.read(file).value
    notes: dict[tuple[str, str], None] = {}
    yield from _iterate_elements(document.children, notes, "\n")
    for note_type, note_id in list(notes):
        yield f"\n[^{note_type}{note_id}]:"
        yield from _iterate_elements(document.notes.find_note(note_type, note_id).body, notes, " ")


def _iterate_elements(
    elements: Iterable[Any], notes: dict[tuple[str, str], None], line_break: str
) -> Iterator[str]:
    """Yield the text of `elements`, and add the notes that they refer to to `notes`."""
    for element in elements:
        match element:
            case documents.Text():
                yield element.value
            case documents.Tab():
                yield "\t"
            case documents.Break():
                yield line_break
            case documents.Checkbox():
                yield "[x]" if element.checked else "[ ]"
            case documents.Image() if element.alt_text:
                yield f"[image: {element.alt_text}]"
            case documents.NoteReference():
                notes[element.note_type, element.note_id] = None
                yield f"[^{element.note_type}{element.note_id}]"
            case documents.Table():
                yield from _iterate_table(element, notes, line_break)
            case documents.Paragraph():
                yield line_break + _get_paragraph_prefix(element)
                yield from _iterate_elements(element.children, notes, line_break)
            case documents.HasChildren():
                opening, closing = _get_delimiters(element)
                yield opening
                yield from _iterate_elements(element.children, notes, line_break)
                yield closing


def _get_paragraph_prefix(paragraph: Any) -> str:
    if heading := re.fullmatch(r"heading ([1-9])", paragraph.style_name or "", re.IGNORECASE):
        return "#" * int(heading[1]) + " "
    if paragraph.numbering:
        return "  " * min(int(paragraph.numbering.level_index), _MAX_LIST_LEVEL) + "- "
    return ""


def _get_delimiters(element: Any) -> tuple[str, str]:
    """Mark the formatting without which the text would say something else."""
    match element:
        case documents.Hyperlink() if element.href and element.children:
            return "[", f"]({element.href})"
        case documents.Run(is_strikethrough=True):
            return "~~", "~~"
        case documents.Run(vertical_alignment="superscript", children=[documents.Text(), *_]):
            return "^", "^"
    return "", ""


def _iterate_table(
    table: Any, notes: dict[tuple[str, str], None], line_break: str
) -> Iterator[str]:
    """Write a merged cell once, and the other positions that it covers as empty cells."""
    merged_until_row: dict[int, int] = {}
    rows = (row for row in table.children if isinstance(row, documents.TableRow))
    for row_index, row in enumerate(rows):
        yield line_break + "|"
        column_index = 0
        for cell in (cell for cell in row.children if hasattr(cell, "colspan")):
            while merged_until_row.get(column_index, 0) > row_index:
                yield " |"
                column_index += 1
            yield from _iterate_elements(cell.children, notes, " ")
            for _ in range(min(cell.colspan, _MAX_COLUMN_COUNT)):
                yield " |"
                merged_until_row[column_index] = row_index + cell.rowspan
                column_index += 1
