"""What a model's tokens cost."""

from dataclasses import dataclass, field
from decimal import Decimal

from delta_agents.governance.cost import parse_exact_amount, validate_currency
from delta_agents.models.messages import Usage

Amount = Decimal | int | float | str
_CACHE_WRITE_FACTOR = Decimal("1.25")


@dataclass(frozen=True, slots=True, init=False)
class Price:
    """Prices per million tokens.

    Args:
        input: An input token that the cache plays no part in.
        output: An output token, reasoning included.
        cached_input: An input token read from the provider's cache. By default, `input`.
        cache_write: An input token written to that cache. By default `input`, or 1.25 times
            that on `Anthropic`, on Claude at any host, and on GPT-5.6 and later.
        currency: An ISO 4217 code.
    """

    input: Decimal
    output: Decimal
    cached_input: Decimal | None
    cache_write: Decimal | None
    currency: str
    _per_token: tuple[Decimal, ...] = field(repr=False, compare=False)
    _max_rates: tuple[Decimal, Decimal] = field(repr=False, compare=False)

    def __init__(
        self,
        *,
        input: Amount,
        output: Amount,
        cached_input: Amount | None = None,
        cache_write: Amount | None = None,
        currency: str = "USD",
    ) -> None:
        plain = parse_exact_amount(input, "the input price")
        rates = {
            "input": plain,
            "cached_input": _parse_optional_rate(cached_input, "the cached_input price"),
            "cache_write": _parse_optional_rate(cache_write, "the cache_write price"),
            "output": parse_exact_amount(output, "the output price"),
        }
        per_token = tuple((plain if rate is None else rate).scaleb(-6) for rate in rates.values())
        for name, rate in rates.items():
            object.__setattr__(self, name, rate)
        object.__setattr__(self, "currency", validate_currency(currency))
        object.__setattr__(self, "_per_token", per_token)
        object.__setattr__(self, "_max_rates", (max(per_token[:3]), per_token[3]))

    def dearest_rates(self, input_tokens: int) -> tuple[Decimal, Decimal]:
        return self._max_rates

    def cost(self, usage: Usage) -> Decimal:
        plain, cached, written, output = self._per_token
        cost = plain * usage.input_tokens + output * usage.output_tokens
        if usage.cached_tokens:
            cost += (cached - plain) * usage.cached_tokens
        if usage.cache_write_tokens:
            cost += (written - plain) * usage.cache_write_tokens
        return cost


def add_cache_write_rate(price: Price) -> Price:
    """Return `price` with the usual surcharge for cache writes, unless it states their rate."""
    if price.cache_write is not None:
        return price
    return Price(
        input=price.input,
        output=price.output,
        cached_input=price.cached_input,
        cache_write=price.input * _CACHE_WRITE_FACTOR,
        currency=price.currency,
    )


def _parse_optional_rate(rate: Amount | None, name: str) -> Decimal | None:
    return None if rate is None else parse_exact_amount(rate, name)
