"""Spend against a budget, as one bar for each axis that has a limit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from rich.console import Console, ConsoleOptions
from rich.text import Text

from delta_agents import Budget, Cost, Money
from delta_agents.cli.rendering import formats
from delta_agents.runtime.queries.compaction_text import describe_cache_usage

_LABEL_CELLS = 8
_MAX_BAR_WIDTH = 20
_MIN_BAR_WIDTH = 5
_NEARLY_SPENT = 0.8


@dataclass(frozen=True, slots=True)
class _Axis:
    name: str
    spent: int | Decimal
    held: int | Decimal
    limit: int | Decimal
    format_value: Callable[[Any], str]

    def render_values(self) -> Text:
        return Text.assemble(
            self.format_value(self.spent),
            (f" / {self.format_value(self.limit)}", "dim"),
            (f"  +{self.format_value(self.held)} held" if self.held else "", "cyan"),
        )

    def render_bar(self, length: int) -> Text:
        def count_cells(amount: int | Decimal) -> int:
            share = round(length * float(amount) / float(self.limit)) if self.limit else length
            return min(max(share, 1), length) if amount else 0

        used, used_cells = count_cells(self.spent), count_cells(self.spent + self.held)
        colour = "yellow" if self.spent > _NEARLY_SPENT * float(self.limit) else "green"
        return Text.assemble(
            ("━" * used, "red" if self.spent > self.limit else colour),
            ("╍" * (used_cells - used), "cyan"),
            ("─" * (length - used_cells), "bright_black"),
            " ",
        )


@dataclass(frozen=True, slots=True)
class Gauges:
    """Budget gauges. On a narrow terminal the bars are omitted."""

    budget: Budget
    spent: Cost
    held: Cost

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> Iterator[Text]:
        axes = list(self._iter_axes())
        widest = max((axis.render_values().cell_len for axis in axes), default=0)
        length = min(options.max_width - _LABEL_CELLS - widest - 1, _MAX_BAR_WIDTH)
        for axis in axes:
            bar = axis.render_bar(length) if length >= _MIN_BAR_WIDTH else ""
            yield Text.assemble(_render_label(axis.name), bar, axis.render_values())
        if self.budget.tokens is None and self.spent.tokens:
            yield Text.assemble(
                _render_label("tokens"), f"{self.spent.tokens:,}", (", no limit", "dim")
            )
        if not self.budget.money and (paid := formats.format_money_spent(self.spent)):
            yield Text.assemble(_render_label("money"), paid, (", no limit", "dim"))
        if description := describe_cache_usage(self.spent):
            yield Text.assemble(_render_label("cache"), description)

    def _iter_axes(self) -> Iterator[_Axis]:
        budget, spent, held = self.budget, self.spent, self.held
        if budget.tokens is not None:
            yield _Axis("tokens", spent.tokens, held.tokens, budget.tokens, "{:,}".format)
        if limit := budget.money:
            used, held_value = (
                cost.money.value if cost.money else Decimal(0) for cost in (spent, held)
            )

            def format_value(value: Decimal) -> str:
                return formats.format_money(Money(value, limit.currency)).partition(" ")[0]

            yield _Axis(limit.currency, used, held_value, limit.value, format_value)
        if budget.duration_ms is not None:
            yield _Axis("time", spent.duration_ms, 0, budget.duration_ms, formats.format_duration)
        if budget.latency_ms is not None:
            yield _Axis("latency", spent.latency_ms, 0, budget.latency_ms, formats.format_duration)
        if budget.memory is not None:
            yield _Axis("memory", spent.memory, held.memory, budget.memory, "{:,} B".format)


def _render_label(name: str) -> tuple[str, str]:
    return name.ljust(_LABEL_CELLS), "dim"
