"""Tables that fit the terminal without ever cropping an id or a figure."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Table
from rich.text import Text

from delta_agents.cli.rendering.output import format_one_line

_GAP = 2
_MIN_TEXT_WIDTH = 18


def render_preview(text: str) -> Text:
    """As much of a text's start as fits on one line of a table."""
    return Text(format_one_line(text, 80), no_wrap=True, overflow="ellipsis")


class ResponsiveTable:
    """Where the columns do not fit, the `spare` ones go, and then each row becomes a paragraph.

    A heading that starts with > aligns right, and one that starts with * is of prose, which may
    wrap. A column with nothing in it is left out.
    """

    def __init__[T](
        self,
        items: Sequence[T],
        columns: Mapping[str, Callable[[T], str | Text | None]],
        optional_columns: Sequence[str] = (),
    ) -> None:
        cells = {
            name: [_render_cell(read(item)) for item in items] for name, read in columns.items()
        }
        self._columns = {heading: column for heading, column in cells.items() if any(column)}
        self._optional_columns = optional_columns

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        for dropped in range(len(self._optional_columns) + 1):
            visible_columns = [
                column
                for column in self._columns
                if _format_title(column) not in self._optional_columns[:dropped]
            ]
            if (
                sum(self._get_min_width(column) + _GAP for column in visible_columns) - _GAP
                <= options.max_width
            ):
                yield self._render_columns(visible_columns)
                return
        yield self._render_stacked()

    def _get_min_width(self, heading: str) -> int:
        widest = max(
            len(_format_title(heading)), *(cell.cell_len for cell in self._columns[heading])
        )
        return min(widest, _MIN_TEXT_WIDTH) if heading.startswith("*") else widest

    def _render_columns(self, headings: Sequence[str]) -> Table:
        table = Table(
            box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, _GAP - 1, 0, 0),
            header_style="bold", border_style="dim",
        )  # fmt: skip
        for heading in headings:
            table.add_column(
                _format_title(heading),
                justify="right" if heading.startswith(">") else "left",
                no_wrap=not heading.startswith("*"),
                overflow="fold",
            )
        for row in zip(*(self._columns[heading] for heading in headings), strict=True):
            table.add_row(*row)
        return table

    def _render_stacked(self) -> Table:
        grid = Table.grid(padding=(0, _GAP))
        grid.add_column(style="dim", no_wrap=True)
        grid.add_column(overflow="fold")
        for row in zip(*self._columns.values(), strict=True):
            if grid.row_count:
                grid.add_row()
            for heading, cell in zip(self._columns, row, strict=True):
                if cell:
                    grid.add_row(_format_title(heading), cell)
        return grid


def _format_title(heading: str) -> str:
    return heading.lstrip("*>")


def _render_cell(value: str | Text | None) -> Text:
    return value if isinstance(value, Text) else Text(format_one_line(value or ""))
