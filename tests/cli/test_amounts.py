from contextlib import suppress
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from delta_agents import Budget, InvalidArgumentError, Money
from delta_agents.cli.amounts import (
    parse_count,
    parse_day,
    parse_duration,
    parse_money,
    parse_size,
)
from delta_agents.cli.options import parse_json

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
AXES = {
    "tokens": parse_count,
    "duration_ms": parse_duration,
    "memory": parse_size,
    "money": parse_money,
}
READINGS = {
    parse_count: {
        20_000: ["20000", "20k", "20K", " 20 k ", "20,000", "20.000", "20_000", "20\u202f000"],
        1_500_000: ["1.5M", "1,5m", "1'500'000", "1,500,000", "1500k"],
        0: ["0"],
    },
    parse_duration: {
        90_000: ["90s", "90 seconds", "1.5m", "1m30s", "1 min 30 sec", "90,000ms", "90S"],
        5_400_000: ["1h30m", "1,5 h", "90min"],
        2_592_000_000: ["30d", "30 days", "4w2d"],
    },
    parse_size: {64_000: ["64kB", "64 KB", "64000"], 2**21: ["2MiB"]},
    parse_money: {
        Money("0.50", "USD"): ["0.50 USD", "0,50 usd", "USD 0.5", "$0.50", "$.50", "0.50USD"],
        Money("1234.50", "EUR"): ["1.234,50 €", "€1,234.50", "1 234,5 EUR"],
        Money("5", "CAD"): ["$5 CAD"],
        Money("0.005", "GBP"): ["£0.005"],
    },
}


@pytest.mark.parametrize("parse", READINGS, ids=lambda parse: parse.__name__)
def test_amounts_are_read_as_people_write_them(parse):
    expected = {text: value for value, texts in READINGS[parse].items() for text in texts}
    assert {text: parse(text, "--x") for text in expected} == expected


@pytest.mark.parametrize(
    ("parse", "text", "cause"),
    [
        (parse_count, "-5", "negative"),
        (parse_count, "10-20k", "a range"),
        (parse_count, "1.5", "not a whole number"),
        (parse_count, "1,500k", "for thousands type 1500, and for a fraction 1.5000"),
        (parse_count, "20,00,0", "not thousands"),
        (parse_count, "20 tokns", "unknown unit"),
        (parse_count, "nan", "cannot be read"),
        (parse_count, "1e3", "cannot be read"),
        (parse_count, "", "cannot be read"),
        (parse_count, "9" * 20, "too large"),
        (parse_count, "9" * 100_000, "too long"),
        (parse_duration, "90", "needs a unit"),
        (parse_duration, "1h30", "needs a unit"),
        (parse_duration, "3M", "for months"),
        (parse_duration, "3 months", "unknown unit"),
        (parse_duration, "30s1h", "largest first"),
        (parse_duration, "1:30", "cannot be read"),
        (parse_money, "0.50", "needs a currency"),
        (parse_money, "bash.50", "cannot be read"),  # What a shell makes of "$0.50".
        (parse_money, "1,000 USD", "ambiguous"),
        (parse_money, "€5 USD", "two currencies"),
        (parse_money, "-$5", "negative"),
        (parse_money, "5k USD", "cannot be read"),
        (parse_day, "01/02/2026", "year first"),
    ],
    ids=lambda value: str(getattr(value, "__name__", value))[:20],
)
def test_what_could_be_misread_is_refused_with_the_cause_and_an_example(parse, text, cause):
    with pytest.raises(InvalidArgumentError, match=rf"^--x (?=.*{cause})(?=.*Write it like)"):
        parse(text, "--x")


PIECES = [*"0123456789.,_' -+$€£\n\0\u0663\u00b2\u00a0", "000", "k", "M", "ms", "s", "h", "USD"]


@settings(seeded, max_examples=600)
@given(st.lists(st.sampled_from(PIECES), max_size=9).map("".join) | st.text())
def test_any_text_gives_a_valid_budget_or_a_refusal(text):
    for axis, parse in AXES.items():
        try:
            value = parse(text, "--x")
        except InvalidArgumentError as error:
            assert str(error).startswith("--x ") and str(error).isprintable()
        else:
            assert getattr(Budget(**{axis: value}), axis) == value
            assert "-" not in text
    for parse in (parse_day, parse_json):
        with suppress(InvalidArgumentError):
            parse(text, "--x")


@seeded
@given(st.integers(0, 10**13), st.sampled_from([",.", ".,", " ,", "'.", "_."]))
def test_a_number_means_the_same_in_each_national_style(number, marks):
    style = str.maketrans(",.", marks)
    assert parse_count(f"{number:,}".translate(style), "--x") == number
    value = Decimal(number) / 100
    assert parse_money(f"{value:,.2f} EUR".translate(style), "--x") == Money(value, "EUR")


@seeded
@given(
    st.dictionaries(st.sampled_from(["d", "h", "m", "s", "ms"]), st.integers(0, 999), min_size=1)
)
def test_a_duration_is_the_sum_of_its_parts(parts):
    lengths = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
    text = "".join(f"{parts[unit]}{unit}" for unit in lengths if unit in parts)
    assert parse_duration(text, "--x") == sum(lengths[unit] * n for unit, n in parts.items())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"a": 1, "a": 2}', "'a' is given twice"),
        ("1e-99999999999999999999999", "exponent"),
        ("NaN", "not a finite number"),
        ("[" * 100_000, "nested too deeply"),
        ("{'a': 1}", "double quotes"),
    ],
    ids=lambda text: text[:20],
)
def test_json_is_taken_exactly_or_refused(text, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        parse_json(text, "--deps")
