from datetime import UTC, datetime
from decimal import Decimal

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

from delta_agents.errors import ConfigurationError, InvalidArgumentError
from delta_agents.models import OpenAIChat, Price, Usage, listed_price, resolve_model
from delta_agents.models.catalog import ListedPrice, find_listing, find_price
from delta_agents.models.providers.anthropic import _read_usage

USAGES = [Usage(1000, 200), Usage(9000, 1, 4000, 3000), Usage(300_000, 50, 100_000, 1000)]


def test_a_price_is_exact_and_per_million_tokens():
    price = Price(input=0.1, output="2", cached_input="0.01", cache_write="0.125", currency="eur")
    assert price.cost(Usage(1_000_000, 500_000, 200_000, 400_000)) == Decimal("1.092")
    assert price.dearest_rates(1) == (Decimal("0.125e-6"), Decimal("2e-6"))
    assert price.currency == "EUR"
    assert Price(input=3, output=0).cost(Usage(10**6, 9, 500, 500)) == 3


@pytest.mark.parametrize("rate", [-1, float("nan"), float("inf"), "cheap", None])
def test_a_rate_that_is_no_amount_is_refused(rate):
    with pytest.raises(InvalidArgumentError, match="the output price"):
        Price(input=1, output=rate)


def test_every_listed_price_agrees_with_the_library_and_is_covered_by_its_hold():
    now = datetime.now(UTC)
    compared = 0
    for provider in get_snapshot().providers:
        for listing in provider.models:
            if not find_price(provider.id, listing.id):
                continue
            price = ListedPrice(find_listing(provider.id, listing.id), now.timestamp)
            for usage in USAGES:
                theirs = genai_prices.Usage(
                    input_tokens=usage.input_tokens,
                    output_tokens=usage.output_tokens,
                    cache_read_tokens=usage.cached_tokens,
                    cache_write_tokens=usage.cache_write_tokens,
                )
                expected = genai_prices.calc_price(
                    theirs, listing.id, provider_id=provider.id, genai_request_timestamp=now
                )
                per_input, per_output = price.dearest_rates(usage.input_tokens)
                hold = per_input * usage.input_tokens + per_output * usage.output_tokens
                assert expected.total_price == price.cost(usage) <= hold, listing.id
                compared += 1
    assert compared > 1000


def test_a_hold_covers_a_price_that_rises_during_the_call():
    clock = [datetime(2025, 6, 1, 0, 20, tzinfo=UTC).timestamp()]
    price = ListedPrice(find_listing("deepseek", "deepseek-chat"), lambda: clock[0])
    held, off_peak = price.dearest_rates(1000)[0] * 1000, price.cost(Usage(1000, 0))
    clock[0] += 20 * 60
    assert off_peak < price.cost(Usage(1000, 0)) == held


def test_a_vendors_model_has_its_listed_price_and_window():
    model = resolve_model("anthropic:claude-haiku-4-5-20251001")
    assert model.pricing().cost(Usage(10**5, 0)) == Decimal("0.1")
    assert model.pricing().dearest_rates(10**5)[0] == Decimal("1.25e-6") * Decimal("1.1")
    assert (model.context_window, model.max_output_tokens) == (200_000, 16_000)
    assert resolve_model("anthropic:claude-haiku-4-5", context_window=9).context_window == 9


@pytest.mark.parametrize(
    "model",
    [
        lambda: resolve_model("anthropic:claude-haiku-4-5-turbo-max"),
        lambda: resolve_model("openai:gpt-nothing"),
        lambda: resolve_model("openai:moderation"),
        lambda: resolve_model("openai:gpt-5-mini", settings={"service_tier": "priority"}),
        lambda: resolve_model("azure:gpt-5-mini", base_url="https://a.openai.azure.com/openai/v1"),
        lambda: resolve_model("openrouter:openai/gpt-5-mini"),
        lambda: OpenAIChat("gpt-5-mini", base_url="https://gateway.example/v1"),
        lambda: OpenAIChat("gpt-5-mini", base_url="https://gateway.example/v1", host="openai"),
    ],
)
def test_no_price_is_assumed_where_it_could_be_wrong(model):
    assert model().pricing() is None


def test_a_listed_price_can_be_asked_for_by_name():
    assert listed_price("openai:gpt-5-mini").cost(Usage(10**6, 0)) == Decimal("0.25")
    with pytest.raises(ConfigurationError, match="did you mean 'gpt-5-mini'"):
        listed_price("openai:gpt-5-mimi")


def test_a_regions_address_is_not_assumed_to_cost_the_list_price():
    assert OpenAIChat("gpt-6-luna", base_url="https://api.openai.com/v1").pricing()
    assert OpenAIChat("gpt-6-luna", base_url="https://eu.api.openai.com/v1").pricing() is None


def test_anthropic_is_held_at_its_regional_price_and_charged_where_it_ran():
    listed = listed_price("anthropic:claude-haiku-4-5")
    price = resolve_model("anthropic:claude-haiku-4-5").pricing()
    anywhere, in_the_us = (
        _read_usage({"input_tokens": 1000, "output_tokens": 200, "inference_geo": place})
        for place in ("global", "us")
    )
    assert price.cost(anywhere) == listed.cost(anywhere)
    assert price.cost(in_the_us) == listed.cost(anywhere) * Decimal("1.1")
    assert price.dearest_rates(1000)[1] == listed.dearest_rates(1000)[1] * Decimal("1.1")
