"""Spend reports as CSV that a spreadsheet opens without evaluating any cell."""

import csv
import io
import unicodedata
from collections.abc import Sequence

from delta_agents.governance.cost import Money
from delta_agents.records import Spend


def format_spend_csv(headings: Sequence[str], lines: Sequence[tuple[Sequence[str], Spend]]) -> str:
    """Return CSV with exact amounts and one column per currency.

    Args:
        headings: The names of the label columns, such as `month` and `key`.
        lines: For each row, its labels and its spend.
    """
    currencies = sorted({amount.currency for _, line in lines for amount in line.money})

    def format_amounts(amounts: Sequence[Money]) -> list[str]:
        values = {amount.currency: f"{amount.value:f}" for amount in amounts}
        return [values.get(currency, "") for currency in currencies]

    output = io.StringIO()
    writer = csv.writer(output, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerow([
        *headings, "tokens", "model_calls", *currencies, "unconfirmed_tokens",
        *(f"unconfirmed_{currency}" for currency in currencies), "unpriced_tokens",
    ])  # fmt: skip
    for labels, line in lines:
        writer.writerow([
            *map(escape_formula, labels), line.tokens, line.model_calls,
            *format_amounts(line.money), line.unconfirmed_tokens,
            *format_amounts(line.unconfirmed_money), line.unpriced_tokens,
        ])  # fmt: skip
    return output.getvalue()


def escape_formula(text: str) -> str:
    """Prefix an apostrophe if `text` starts like a formula, which quoting does not disable."""
    is_formula = unicodedata.normalize("NFKC", text).lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula else text
