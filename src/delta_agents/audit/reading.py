"""Reading tables of any size, and comparing the amounts in them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from delta_agents.governance.amount import Amount
from delta_agents.governance.ledger import COUNTED_AXES
from delta_agents.store.driver import Row, Tx, format_placeholders
from delta_agents.store.tasks.task import Task
from delta_agents.text import load_json

DECODE_ERRORS = (ValueError, LookupError, TypeError, ArithmeticError, AttributeError)
"""What decoding a damaged record may raise."""
_PAGE_SIZE = 100


def iter_rows(
    tx: Tx, select: str, order: Mapping[str, int], where: str = "1 = 1", *parameters: Any
) -> Iterator[Row]:
    """Yield every row, in pages. `order` maps a unique key's columns to their indexes in a row."""
    columns, after, last = ", ".join(order), "", list[Any]()
    while True:
        sql = f"{select} WHERE {where}{after} ORDER BY {columns} LIMIT {_PAGE_SIZE}"
        page = tx.fetch_all(sql, (*parameters, *last))
        yield from page
        if len(page) < _PAGE_SIZE:
            return
        after = f" AND ({columns}) > ({format_placeholders(order)})"
        last = [page[-1][index] for index in order.values()]


def iter_entries(tx: Tx, task: Task) -> Iterator[tuple[int, str, dict[str, Any]]]:
    """The position, kind and data of each of a task's journal entries."""
    select = "SELECT seq, kind, data FROM journal"
    for seq, kind, data in iter_rows(tx, select, {"seq": 0}, "task = ?", task.n):
        yield seq, kind, load_json(data)


class AxisTotals:
    """An amount by axis, where each currency is an axis of its own."""

    __slots__ = ("axes",)

    def __init__(self, *amounts: Amount) -> None:
        self.axes: defaultdict[str, int | Decimal] = defaultdict(int)
        for amount in amounts:
            for axis in COUNTED_AXES:
                self.axes[axis] += getattr(amount, axis)
            for currency, value in amount.money.items():
                self.axes[currency] += value

    @staticmethod
    def decode(data: Mapping[str, Any] | None) -> AxisTotals:
        return AxisTotals(Amount.from_stored(data))

    def __add__(self, other: AxisTotals) -> AxisTotals:
        total = AxisTotals()
        total.axes.update(self.axes)
        for axis, value in other.axes.items():
            total.axes[axis] += value
        return total

    def get_excess_over(self, other: AxisTotals) -> AxisTotals:
        """Return the difference from `other` on each axis where this amount is larger."""
        excess = AxisTotals()
        for axis in {**self.axes, **other.axes}:
            if (difference := self.axes.get(axis, 0) - other.axes.get(axis, 0)) > 0:
                excess.axes[axis] = difference
        return excess

    def exclude_axes(self, *axes: str) -> AxisTotals:
        remainder = AxisTotals()
        remainder.axes.update(
            {axis: value for axis, value in self.axes.items() if axis not in axes}
        )
        return remainder

    def differs_from(self, other: AxisTotals) -> bool:
        return bool(self.get_excess_over(other) or other.get_excess_over(self))

    def __bool__(self) -> bool:
        return any(self.axes.values())

    def __str__(self) -> str:
        parts = [f"{value:,} {axis}" for axis, value in self.axes.items() if value]
        return " and ".join(parts) or "nothing"
