"""Estimates of cost and risk: a key's own calls, with a cross-key estimate as their prior."""

from collections.abc import Iterable, Sequence

from delta_agents.definitions.action import CallTarget
from delta_agents.governance.amount import Amount
from delta_agents.governance.cost_statistics import (
    WINDOW_SIZE,
    CostStatistics,
    Observation,
    combine_samples,
)
from delta_agents.runtime.registry.agents import ResolvedAgent
from delta_agents.runtime.settings import Clock
from delta_agents.store.billing import statistics
from delta_agents.store.driver import Tx
from delta_agents.text import compute_digest
from delta_agents.values import define_value

_CACHE_TTL_SECONDS = 1
"""How long other engines' samples may be missing from this engine's cross-key estimate."""
_DURATION_ONLY = frozenset({"duration_ms"})
"""The axes of calls that have reported no cost."""


@define_value
class CostSample:
    name: str
    amounts: Observation
    failed: bool = False
    prior: Observation | None = None
    """Set for a refused call. `amounts` then has the declared cost on the axis that did not fit."""

    def apply_to(self, cost_statistics: CostStatistics) -> None:
        if self.prior is None:
            cost_statistics.add_sample(self.amounts, self.failed)
            return
        for axis, declared in self.amounts.items():
            cost_statistics.decay_estimate(axis, declared, self.prior.get(axis))


@define_value
class _CacheEntry:
    expires_at: float
    samples: dict[str, Observation]
    prior: Observation


class Estimator:
    """An engine's cache of cross-key estimates.

    Entries are replaced and never mutated, since transactions may run on other threads.
    """

    def __init__(self, members: Iterable[ResolvedAgent], clock: Clock) -> None:
        self._read_monotonic = clock.monotonic
        self._cache: dict[str, _CacheEntry] = {}
        self.names: dict[CallTarget, str] = {}
        by_name: dict[str, dict[CallTarget, str]] = {}
        for member in members:
            for target in (*member.actions.values(), *member.workflows.values()):
                by_name.setdefault(target.name, {}).setdefault(target, member.agent.name)
        for name, owners in by_name.items():
            for target, agent in owners.items():
                self.names[target] = name if len(owners) == 1 else f"{agent}.{name}"

    def get_prior(self, tx: Tx, name: str) -> Observation:
        entry, now = self._cache.get(name), self._read_monotonic()
        if entry is None or entry.expires_at <= now:
            samples = statistics.read_samples(tx, name)
            entry = _CacheEntry(
                now + _CACHE_TTL_SECONDS, samples, combine_samples(samples.values())
            )
            self._cache[name] = entry
        return entry.prior

    def clear_cache(self) -> None:
        self._cache = {}

    def update_sample(self, key: str, name: str, sample: Observation) -> None:
        """Apply a sample that this engine has committed, without waiting for the cache's TTL."""
        if entry := self._cache.get(name):
            samples = entry.samples.copy()
            samples.pop(key, None)
            samples[key] = sample
            if len(samples) > WINDOW_SIZE:
                del samples[next(iter(samples))]
            self._cache[name] = _CacheEntry(
                entry.expires_at, samples, combine_samples(samples.values())
            )


class KeyEstimator:
    """One runner's view of its key's cost statistics.

    Samples apply here immediately, and are stored in the commit that releases the task.
    """

    def __init__(self, shared: Estimator, key: str) -> None:
        self.cost_samples: list[CostSample] = []
        self._shared = shared
        self._key = key
        self._loaded: dict[str, CostStatistics] = {}
        self._applied_count = 0
        self._written: dict[str, CostStatistics] = {}

    def get_risk(self, tx: Tx, target: CallTarget) -> int:
        return self._get_statistics(tx, self._get_name(target)).get_risk(target.risk)

    def estimate_hold(
        self, tx: Tx, target: CallTarget, currency: str | None
    ) -> tuple[Amount, float]:
        """Return the amount to hold for a call, and its time allowance in milliseconds."""
        name, declared = self._get_name(target), target.estimated_cost
        known, prior = self._get_statistics(tx, name), self._shared.get_prior(tx, name)
        if _DURATION_ONLY.issuperset(known.windows) and _DURATION_ONLY.issuperset(prior):
            return target.declared, known.estimate_axis("duration_ms", declared.duration_ms, prior)
        learned = known.estimate_cost(declared, prior, currency)
        return Amount.from_cost(learned), learned.duration_ms

    def describe_call(
        self,
        target: CallTarget,
        duration_ms: int,
        cost: Amount | None,
        *,
        raised: bool,
        failed: bool,
    ) -> CostSample:
        """`cost` is None for a call that reported nothing. Only `failed` raises risk."""
        amounts: Observation = {"duration_ms": duration_ms}
        if cost is not None:
            amounts |= {"tokens": cost.tokens, "latency_ms": cost.latency_ms, "memory": cost.memory}
            amounts |= {currency: float(value) for currency, value in cost.money.items()}
        # The cost of a call that raises early is a poor predictor for a call that returns.
        return CostSample(
            self._get_name(target), {} if raised and cost is None else amounts, failed
        )

    def describe_refusal(
        self, tx: Tx, target: CallTarget, axis: str, currency: str | None
    ) -> tuple[CostSample, bool]:
        """Return the sample, and whether the refused amount derives from other keys' calls."""
        name, cost = self._get_name(target), target.estimated_cost
        if axis == "money":
            axis, declared = currency or "", float(cost.money.value) if cost.money else 0.0
        else:
            declared = getattr(cost, axis)
        known, prior = self._get_statistics(tx, name), self._shared.get_prior(tx, name)
        is_inherited = axis in known.inherited_axes or (
            not known.windows.get(axis) and prior.get(axis, 0) > declared
        )
        return CostSample(name, {axis: declared}, prior=prior), is_inherited

    def save_samples(self, tx: Tx, step_samples: Sequence[CostSample], now: int) -> None:
        cost_samples, self._written = [*self.cost_samples, *step_samples], {}
        for name in dict.fromkeys(cost_sample.name for cost_sample in cost_samples):
            # Another task of the key may have written the row since this runner loaded it.
            cost_statistics, new_count = merge_samples(tx, self._key, name, cost_samples)
            statistics.write_statistics(tx, self._key, name, new_count, cost_statistics, now)
            self._written[name] = cost_statistics

    def publish_samples(self) -> None:
        """Call this after the transaction of `save_samples` has committed."""
        self.cost_samples = []
        for name, cost_statistics in self._written.items():
            self._shared.update_sample(self._key, name, cost_statistics.get_sample())

    def _get_name(self, target: CallTarget) -> str:
        """An action of a per-task toolset is named per key, so that it has no cross-key prior."""
        return self._shared.names.get(target) or f"{compute_digest(self._key)}.{target.name}"

    def _get_statistics(self, tx: Tx, name: str) -> CostStatistics:
        while self._applied_count < len(self.cost_samples):
            cost_sample = self.cost_samples[self._applied_count]
            cost_sample.apply_to(self._load_statistics(tx, cost_sample.name))
            self._applied_count += 1
        return self._load_statistics(tx, name)

    def _load_statistics(self, tx: Tx, name: str) -> CostStatistics:
        if name not in self._loaded:
            self._loaded[name] = statistics.read_statistics(tx, self._key, name)
        return self._loaded[name]


def merge_samples(
    tx: Tx, key: str, name: str, cost_samples: Iterable[CostSample]
) -> tuple[CostStatistics, int]:
    """Return the stored statistics with `cost_samples` applied, and their number of calls."""
    cost_statistics = statistics.read_statistics(tx, key, name)
    matching = [cost_sample for cost_sample in cost_samples if cost_sample.name == name]
    for cost_sample in matching:
        cost_sample.apply_to(cost_statistics)
    return cost_statistics, sum(cost_sample.prior is None for cost_sample in matching)
