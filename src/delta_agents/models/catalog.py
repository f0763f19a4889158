"""Prices and context windows from the list that genai-prices ships. Nothing is fetched."""

import re
import time
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any
lazy from difflib import get_close_matches

lazy from genai_prices.data_snapshot import get_snapshot

from delta_agents.errors import ConfigurationError, format_unknown_name
from delta_agents.models.hosts import HOSTS
from delta_agents.models.messages import Usage
from delta_agents.models.price import Price

_VERSION = r"([-@](latest|\d{8}|\d{4}-\d\d-\d\d))?"
_RATES = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cached_input": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
}
# Charges that a request's token counts don't determine.
_UNCOUNTED = ("requests_kcount", "output_reasoning_mtok", "output_citation_mtok")
# Prices change on the quarter hour at the finest. A hold covers any that a long call may meet.
_PERIOD_SECONDS = 900
_LOOKAHEAD_PERIODS = 8

type Tiers = list[tuple[int, Price]]
"""Each price with the input size above which it applies, largest first."""


class ListedPrice:
    """A listed model's prices, which may depend on the request's size, the date and the hour."""

    currency = "USD"

    def __init__(self, listing: Any, clock: Callable[[], float] = time.time) -> None:
        self._listing = listing
        self._clock = clock
        self._period = -1.0
        self._upcoming_tiers: list[Tiers] = []

    def dearest_rates(self, input_tokens: int) -> tuple[Decimal, Decimal]:
        rates = [
            price.dearest_rates(input_tokens)
            for tiers in self._get_current_tiers()
            for start, price in tiers
            if input_tokens > start
        ]
        if len(rates) == 1:
            return rates[0]
        return max(rate[0] for rate in rates), max(rate[1] for rate in rates)

    def cost(self, usage: Usage) -> Decimal:
        # A long request is repriced as a whole, not just past the threshold.
        tiers = self._get_current_tiers()[0]
        return next(price for start, price in tiers if usage.input_tokens > start).cost(usage)

    def _get_current_tiers(self) -> list[Tiers]:
        """The prices now, then any others that apply soon."""
        period = self._clock() // _PERIOD_SECONDS
        if period != self._period:
            starts = (
                (period + period_offset) * _PERIOD_SECONDS
                for period_offset in range(_LOOKAHEAD_PERIODS + 1)
            )
            listed = [self._listing.get_prices(datetime.fromtimestamp(s, UTC)) for s in starts]
            self._upcoming_tiers = [
                _build_tiers(unique_price)
                for unique_price in {id(price): price for price in listed}.values()
            ]
            self._period = period
        return self._upcoming_tiers


def _build_tiers(listed: Any) -> Tiers:
    rates = {name: getattr(listed, key) for name, key in _RATES.items()}
    starts = {tier.start for rate in rates.values() for tier in getattr(rate, "tiers", ())}
    return [
        (start, Price(**{name: _get_rate_above(rate, start) for name, rate in rates.items()}))
        for start in sorted({-1, *starts}, reverse=True)
    ]


def _get_rate_above(rate: Any, start: int) -> Any:
    if not hasattr(rate, "tiers"):
        return rate
    return next((tier.price for tier in reversed(rate.tiers) if tier.start <= start), rate.base)


@lru_cache(maxsize=256)
def find_listing(catalog: str, name: str) -> Any:
    """The entry for exactly this model, or None."""
    try:
        _, listing = get_snapshot().find_provider_model(name, None, catalog, None)
    except LookupError:
        return None
    name = name.lower()
    exact = re.fullmatch(re.escape(listing.id) + _VERSION, name) or _matches_name(
        listing.match, name
    )
    return listing if exact else None


def _matches_name(clause: Any, name: str) -> bool:
    """Whether a clause names the model. The list's own matching takes any name with a prefix."""
    if stem := getattr(clause, "equals", None) or getattr(clause, "starts_with", None):
        return re.fullmatch(re.escape(stem.lower()) + _VERSION, name) is not None
    if pattern := getattr(clause, "regex", None):
        return re.fullmatch(pattern, name) is not None
    inner = getattr(clause, "or_", None) or getattr(clause, "and_", ())
    return any(_matches_name(subclause, name) for subclause in inner)


def find_catalog_for_url(url: str | None) -> str | None:
    """The price list of the vendor at an address, if it is a vendor's."""
    providers = get_snapshot().providers if url else []
    return next(
        (provider.id for provider in providers if re.match(provider.api_pattern, f"{url}/")), None
    )


def find_price(catalog: str, name: str) -> ListedPrice | None:
    listing = find_listing(catalog, name)
    if listing is None:
        return None
    schedule = listing.prices
    for listed in (
        [entry.prices for entry in schedule] if isinstance(schedule, list) else [schedule]
    ):
        # Some paid models are listed at zero.
        if not (listed.input_mtok and listed.output_mtok):
            return None
        if any(getattr(listed, key) for key in _UNCOUNTED):
            return None
    return ListedPrice(listing)


def listed_price(model: str) -> ListedPrice:
    """Look up a vendor's list price.

    Args:
        model: A model string of the form `prefix:name`.

    Returns:
        A price to pass as `price=` to a model that has no default one.

    Raises:
        ConfigurationError: The prefix or the model has no listed price.
    """
    prefix, _, name = model.partition(":")
    catalogs = {host.name: host.catalog for host in HOSTS.values() if host.catalog}
    if prefix not in catalogs:
        raise ConfigurationError(format_unknown_name("price list", prefix, catalogs))
    if price := find_price(catalogs[prefix], name):
        return price
    raise ConfigurationError(
        f"no price is listed for {model!r}{find_nearest_listed(catalogs[prefix], name)}; "
        "pass price=Price(input=..., output=...)"
    )


def find_nearest_listed(catalog: str, name: str) -> str:
    """Return a clause that suggests the closest listed name, or an empty string."""
    providers = [
        listed_provider
        for listed_provider in get_snapshot().providers
        if listed_provider.id == catalog
    ]
    names = [model.id for provider in providers for model in provider.models]
    nearest = get_close_matches(name, names, n=1)
    return f" (did you mean {nearest[0]!r}?)" if nearest and name not in names else ""
