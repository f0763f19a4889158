"""Per-key cost statistics of an action, tool or workflow, and their aggregation."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Context, Decimal
from typing import Any

from delta_agents.governance.cost import MAX_AMOUNT, Cost, Money

WINDOW_SIZE = 40
_MIN_SAMPLE_COUNT = 10
_MARGIN = 0.15
_MIN_KEY_COUNT = 3
_TWO_DIGITS = Context(prec=2, rounding=ROUND_CEILING)
_RECENT_CALLS = 8
_RISK_BY_FAILURES = (1, 1, 1, 2, 3, 4, 5, 5, 5)

type Observation = dict[str, float]
"""Amounts by axis. Money goes under its currency code."""


def combine_samples(samples: Collection[Observation]) -> Observation:
    """The cross-key estimate: on each axis, the median of one sample per key, with a margin.

    One key cannot move it outside the range of the others, however many calls it makes. It is
    rounded up to two significant digits, so that it does not repeat a key's exact amount.

    Args:
        samples: One sample per key.

    Returns:
        The estimate on each axis that at least `_MIN_KEY_COUNT` keys have a sample for.
    """
    combined: Observation = {}
    for axis in sorted(set[str]().union(*samples)):
        amounts = sorted([sample[axis] for sample in samples if axis in sample])
        if len(amounts) >= _MIN_KEY_COUNT:
            estimate = min((1 + _MARGIN) * amounts[(len(amounts) - 1) // 2], amounts[-2])
            combined[axis] = min(float(_TWO_DIGITS.create_decimal(f"{estimate:.12g}")), MAX_AMOUNT)
    return combined


@dataclass(slots=True)
class CostStatistics:
    windows: dict[str, list[float]] = field(default_factory=dict)
    failures: list[bool] = field(default_factory=list)
    inherited_axes: list[str] = field(default_factory=list)
    """Axes whose window holds a decayed cross-key estimate, and no call of this key."""

    def add_sample(self, amounts: Observation, failed: bool) -> None:
        """Record one finished call.

        Args:
            amounts: Its cost by axis.
            failed: Whether it failed, which raises the learned risk.
        """
        for axis, amount in amounts.items():
            if axis in self.inherited_axes:
                self.inherited_axes.remove(axis)
                del self.windows[axis]
            window = self.windows.setdefault(axis, [])
            window.append(amount)
            del window[:-WINDOW_SIZE]
        self.failures.append(failed)
        del self.failures[:-_RECENT_CALLS]

    def decay_estimate(self, axis: str, declared: float, prior: float | None) -> None:
        """Move each sample above `declared` a third of the way down to it.

        A call refused for budget produces no sample, so a high estimate would otherwise persist.

        Args:
            axis: The exceeded axis, or a currency code.
            declared: The declared cost on `axis`.
            prior: The cross-key estimate, used if this key has no samples on `axis`.
        """
        if not self.windows.get(axis):
            if prior is None or prior <= declared:
                return
            self.windows[axis] = [prior]
            self.inherited_axes.append(axis)
        self.windows[axis] = [
            amount - (amount - declared) / 3 if amount > declared else amount
            for amount in self.windows[axis]
        ]

    def get_sample(self) -> Observation:
        """This key's one input to `combine_samples`."""
        return {
            axis: self.get_upper_estimate(axis, 0)
            for axis, window in self.windows.items()
            if window
        }

    def get_risk(self, declared: int) -> int:
        """Compute the risk from the number of recent failures.

        Args:
            declared: The declared risk, which is the minimum.

        Returns:
            A risk from 1 to 5.
        """
        return max(declared, _RISK_BY_FAILURES[sum(self.failures)])

    def get_upper_estimate(self, axis: str, declared: float) -> float:
        """Estimate roughly the 95th percentile of cost, robustly against one outlier.

        Args:
            axis: An axis name or a currency code.
            declared: The declared cost on `axis`.

        Returns:
            The estimate, or `declared` if there are no samples.
        """
        window = self.windows.get(axis)
        if not window:
            return declared
        if len(window) == 1:
            return min(window[0], 10 * declared) if declared else window[0]
        ordered = sorted(window)
        highest, second = ordered[-1], ordered[-2]
        if len(window) < _MIN_SAMPLE_COUNT:
            return min(highest, 4 * max(second, declared))
        # The margin covers drift. A cost that never varies needs none.
        return min(second + min(_MARGIN * second, second - ordered[0]), MAX_AMOUNT)

    def estimate_cost(
        self, declared: Cost, prior: Observation, currency: str | None = None
    ) -> Cost:
        """Estimate the cost of the next call.

        Args:
            declared: The declared cost. Its money is a lower bound.
            prior: The cross-key estimate, used on axes where this key has no samples.
            currency: The currency to estimate if `declared` has no money.

        Returns:
            The learned cost.
        """
        counted = {
            axis: math.ceil(self.estimate_axis(axis, getattr(declared, axis), prior))
            for axis in ("tokens", "duration_ms", "latency_ms", "memory")
        }
        money = declared.money
        currency = money.currency if money else currency or _find_currency([*self.windows, *prior])
        if currency is not None and (self.windows.get(currency) or currency in prior):
            floor = money.value if money else Decimal(0)
            learned = Decimal(f"{self.estimate_axis(currency, float(floor), prior):.12g}")
            money = Money(max(learned, floor), currency)
        return Cost(
            counted["tokens"],
            counted["duration_ms"],
            counted["latency_ms"],
            counted["memory"],
            money,
        )

    def estimate_axis(self, axis: str, declared: float, prior: Observation) -> float:
        """Estimate the cost of the next call on one axis.

        Args:
            axis: An axis name or a currency code.
            declared: The declared cost on `axis`.
            prior: The cross-key estimate.

        Returns:
            This key's estimate, else the prior, else `declared`.
        """
        if self.windows.get(axis):
            return self.get_upper_estimate(axis, declared)
        return prior.get(axis, declared)

    def to_stored(self) -> list[Any]:
        return [self.windows, self.failures, self.inherited_axes]


def _find_currency(axes: Iterable[str]) -> str | None:
    return next((axis for axis in axes if axis.isupper()), None)
