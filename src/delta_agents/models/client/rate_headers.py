"""The rate limits that a response's headers report."""

from collections.abc import Mapping

from delta_agents.governance.providers.rate_limits import RateLimits

_HEADER_FORMATS = (
    "x-ratelimit-{field}-{unit}",
    "x-ratelimit-{field}-{unit}-minute",
    "anthropic-ratelimit-{unit}-{field}",
)
_HEADER_NAMES = [
    [
        (text.format(field="limit", unit=unit), text.format(field="remaining", unit=unit))
        for text in _HEADER_FORMATS
    ]
    for unit in ("requests", "tokens")
]
_MAX_DIGITS = 15


def parse_rate_limits(headers: Mapping[str, str]) -> RateLimits | None:
    """Return None if `headers`, whose names are in lower case, have no valid limit."""
    found = {name: value for name, value in headers.items() if "ratelimit" in name}
    if not found:
        return None
    (requests, requests_left), (tokens, tokens_left) = (
        _find_limit(found, names) for names in _HEADER_NAMES
    )
    return RateLimits(requests, tokens, requests_left, tokens_left) if requests or tokens else None


def _find_limit(
    headers: Mapping[str, str], names: list[tuple[str, str]]
) -> tuple[int | None, int | None]:
    for limit_name, remaining_name in names:
        if limit := _parse_count(headers.get(limit_name, "")):
            return limit, _parse_count(headers.get(remaining_name, ""))
    return None, None


def _parse_count(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) <= _MAX_DIGITS else None
