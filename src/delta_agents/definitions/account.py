"""An account: a ceiling that many tasks share, alone or in a tree."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from zoneinfo import ZoneInfo

from delta_agents import limits
from delta_agents.errors import ConfigurationError
from delta_agents.governance.accounts import PERIOD_FORMATS, AccountTerms, Period
from delta_agents.governance.cost import Budget
from delta_agents.text import replace_surrogates


@dataclass(frozen=True, slots=True)
class Account:
    """Funds each call of the goals that name it or one of its descendants.

    Args:
        name: Any text that a key may be. A name that ends in `*` declares a family: each name
            with that prefix is an account with these terms, created on first use.
        budget: The ceiling for each period: tokens, money or both.
        period: `day`, `week` (from Monday) or `month`. With None the ceiling never resets.
        parent: An account that every call must also fit.
        time_zone: The IANA time zone in which periods start.
        thresholds: Percentages of the ceiling. Spend that reaches one records an
            `account_threshold` event, once in each period.

    Raises:
        ConfigurationError: An argument is invalid.
    """

    name: str
    budget: Budget
    period: Period | None = "day"
    _: KW_ONLY
    parent: str | None = None
    time_zone: str = "UTC"
    thresholds: Sequence[int] = ()

    def __post_init__(self) -> None:
        for name in (self.name,) if self.parent is None else (self.name, self.parent):
            _check_account_name(name)
        if self.period not in (None, *PERIOD_FORMATS):
            raise ConfigurationError(
                f"the period of account {self.name!r} is 'day', 'week', 'month' or None, "
                f"not {self.period!r}"
            )
        if not is_account_budget(self.budget):
            raise ConfigurationError(
                f"account {self.name!r} needs a Budget of tokens, money or both, and no other axis"
            )
        try:
            if self.time_zone != "UTC":
                ZoneInfo(self.time_zone)
        except KeyError, ValueError, TypeError, OSError:
            raise ConfigurationError(
                f"the time_zone of account {self.name!r} must be an IANA name such as "
                f"'Europe/Paris', not {self.time_zone!r}"
            ) from None
        if not isinstance(self.thresholds, list | tuple) or not all(
            type(percent) is int and 1 <= percent <= 100 for percent in self.thresholds
        ):
            raise ConfigurationError(
                f"the thresholds of account {self.name!r} must be whole percentages from 1 to "
                f"100, such as [80, 95], not {self.thresholds!r}"
            )
        object.__setattr__(self, "thresholds", tuple(sorted(set(self.thresholds))))


def get_terms(account: Account) -> AccountTerms:
    return AccountTerms(
        account.period, account.budget, account.parent, account.time_zone, (*account.thresholds,)
    )


def is_account_budget(budget: object) -> bool:
    return (
        isinstance(budget, Budget)
        and budget != Budget()
        and budget == Budget(tokens=budget.tokens, money=budget.money)
    )


def _check_account_name(name: object) -> None:
    if not (
        isinstance(name, str)
        and name.strip()
        and len(name) <= limits.NAME_LENGTH
        and "\0" not in name
        and replace_surrogates(name) == name
    ):
        raise ConfigurationError(
            f"{name!r:.80} cannot name an account: use 1 to {limits.NAME_LENGTH} characters of "
            "valid Unicode, without NUL"
        )
