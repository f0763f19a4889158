"""Arguments and options that several commands share."""

import getpass
import json
import math
from collections import Counter
from decimal import Decimal
from typing import Annotated, Any

from typer import Argument, Option

from delta_agents import InvalidArgumentError
from delta_agents.json_numbers import parse_number
from delta_agents.text import truncate_text


def text_option(name: str, metavar: str, summary: str, panel: str | None = None) -> Any:
    return Option(name, metavar=metavar, help=summary, show_default=False, rich_help_panel=panel)


def flag_option(*names: str, help: str, **options: Any) -> Any:
    """Typer's help would show `<bool>` after it, as if it took a value."""
    return Option(*names, metavar="", help=help, **options)


_STORE = "A SQLite path or a postgresql:// URL. By default"
Store = Annotated[
    str | None, text_option("--store", "STORE", f"{_STORE} $DELTA_STORE, else .delta/delta.db.")
]
AppStore = Annotated[str | None, text_option("--store", "STORE", f"{_STORE} the app's own.")]
Json = Annotated[bool, flag_option("--json", help="Print JSON.")]
App = Annotated[
    str, Argument(metavar="MODULE:APP", help="An unopened Delta or a SyncDelta, such as app:app.")
]
Task = Annotated[str, Argument(metavar="TASK", help="A task's id, or its first characters.")]
OfTask = Annotated[str | None, text_option("--task", "TASK", "Only this task and its subtasks.")]
Key = Annotated[
    str | None, text_option("--key", "KEY", "One instance of the team, such as a customer's.")
]
Limit = Annotated[int, Option("--limit", metavar="N", help="List at most this many.")]
After = Annotated[str | None, text_option("--after", "CURSOR", "Continue an earlier listing.")]
By = Annotated[str | None, text_option("--by", "NAME", "Who decides. By default, your login name.")]
Concurrency = Annotated[
    int | None, Option("--concurrency", metavar="N", min=1, help="Tasks that execute at once.")
]
Allow = Annotated[
    list[str] | None, text_option("--allow", "ACTION", "Allow only this action. Repeatable.")
]
Deps = Annotated[str | None, text_option("--deps", "JSON", "Reaches ctx.deps.")]

Since = Annotated[str | None, text_option("--since", "YYYY-MM-DD", "The first day, in UTC.")]
Until = Annotated[str | None, text_option("--until", "YYYY-MM-DD", "The last day, in UTC.")]
AccountFilter = Annotated[
    str | None, text_option("--account", "NAME", "Only what this account funded.")
]

Account = Annotated[
    str | None, text_option("--account", "NAME", "The account that funds it.", "Budget")
]
Tokens = Annotated[str | None, text_option("--tokens", "COUNT", "Such as 20k.", "Budget")]
Time = Annotated[str | None, text_option("--time", "SPAN", "Such as 90s or 1h30m.", "Budget")]
MoneyLimit = Annotated[
    str | None, text_option("--money", "AMOUNT", "Such as '0.50 USD'.", "Budget")
]
Latency = Annotated[
    str | None, text_option("--latency", "SPAN", "Time spent waiting on calls.", "Budget")
]
Memory = Annotated[
    str | None, text_option("--memory", "SIZE", "Stored or recalled, such as 64kB.", "Budget")
]


def get_operator_name(by: str | None) -> str | None:
    try:
        return getpass.getuser() if by is None else by
    except KeyError, OSError:  # A container's user may have no name.
        return None


def parse_json(text: str, subject: str) -> Any:
    """What `json` would silently change is refused: a repeated name, or an overflow."""

    def parse_decimal(number: str) -> float:
        if not math.isfinite(float(number)):
            raise ValueError(f"{truncate_text(number, 40)} is not a finite number")
        Decimal(number)  # Raises if the exponent is out of range.
        return parse_number(number)

    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for name, uses in Counter(name for name, _ in pairs).items():
            if uses > 1:
                raise ValueError(f"{truncate_text(name, 40)!r} is given twice")
        return dict(pairs)

    try:
        return json.loads(
            text,
            parse_constant=parse_decimal,
            parse_float=parse_decimal,
            object_pairs_hook=reject_duplicate_keys,
        )
    except (ValueError, ArithmeticError) as error:
        reason = error if isinstance(error, ValueError) else "an exponent is too large"
        raise InvalidArgumentError(f"{subject} must be JSON: {reason}") from None
    except RecursionError:
        raise InvalidArgumentError(f"{subject} is nested too deeply; flatten it") from None
