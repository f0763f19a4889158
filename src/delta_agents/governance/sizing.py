"""Sizing of a model call, so that its worst-case cost fits the remaining budget."""

from decimal import Decimal

from delta_agents.governance.amount import Amount
from delta_agents.governance.ledger import Ledger
from delta_agents.values import define_value

MIN_OUTPUT = 256
PREFERRED_OUTPUT = 1024
UNLIMITED = 2**62


@define_value
class Rates:
    """The highest price of one token."""

    currency: str
    input: Decimal
    output: Decimal


def compute_worst_case(input_tokens: int, cap: int, rates: Rates | None) -> Amount:
    """Compute the maximum cost of a model call.

    Args:
        input_tokens: The bound on its input.
        cap: Its maximum output tokens.
        rates: The highest token prices, or None if they are unknown.

    Returns:
        The amount to hold.
    """
    if rates is None:
        return Amount(input_tokens + cap)
    price = input_tokens * rates.input + cap * rates.output
    return Amount(input_tokens + cap, 0, 0, {rates.currency: price})


class AvailableBudget:
    """The tokens and money that a task has available for a model call."""

    __slots__ = ("_money", "_rates", "_tokens")

    def __init__(self, ledger: Ledger, rates: Rates | None) -> None:
        budget, used = ledger.budget, ledger.get_committed()
        self._tokens = UNLIMITED if budget.tokens is None else budget.tokens - used.tokens
        self._rates = rates if budget.money else None
        if budget.money:
            self._money = budget.money.value - used.money.get(budget.money.currency, 0)

    def get_max_input_tokens(self, output: int) -> int:
        """Compute the largest affordable input.

        Args:
            output: The call's output tokens.

        Returns:
            The token count, which is negative if `output` alone does not fit.
        """
        available_tokens = self._tokens - output
        if rates := self._rates:
            available_tokens = min(
                available_tokens,
                _count_affordable_tokens(self._money - output * rates.output, rates.input),
            )
        return available_tokens

    def get_max_output_tokens(self, input_tokens: int) -> int:
        """Compute the largest affordable output.

        Args:
            input_tokens: The call's input tokens.

        Returns:
            The token count, which is negative if the input alone does not fit.
        """
        available_tokens = self._tokens - input_tokens
        if rates := self._rates:
            available_tokens = min(
                available_tokens,
                _count_affordable_tokens(self._money - input_tokens * rates.input, rates.output),
            )
        return available_tokens

    def choose_output_cap(self, input_tokens: int, max_tokens: int) -> int:
        """Choose the output cap, reserving budget for one retry if the cap stays usable.

        Args:
            input_tokens: The call's input tokens.
            max_tokens: The model's own limit on output.

        Returns:
            The cap in tokens.
        """
        for_two_calls = self.get_max_output_tokens(2 * input_tokens)
        if for_two_calls - MIN_OUTPUT > min(max_tokens, PREFERRED_OUTPUT):
            return min(max_tokens, max(for_two_calls // 2, PREFERRED_OUTPUT + 1))
        return min(max_tokens, self.get_max_output_tokens(input_tokens))

    def divide_output_tokens(self, input_tokens: int, call_count: int) -> int:
        """Divide the affordable output among several calls.

        Args:
            input_tokens: The input tokens of each call.
            call_count: The number of calls.

        Returns:
            Each call's output cap, always above `PREFERRED_OUTPUT`.
        """
        share = self.get_max_output_tokens(call_count * input_tokens) // call_count
        return max(share, PREFERRED_OUTPUT + 1)


def _count_affordable_tokens(money: Decimal, rate: Decimal) -> int:
    if money < 0:
        return -1
    return UNLIMITED if money >= rate * UNLIMITED else int(money // rate)


def compute_fair_shares(sizes: list[int], available_tokens: int) -> list[int]:
    """Divide tokens max-min fairly: small claims in full, large ones equally.

    Args:
        sizes: The size of each claim.
        available_tokens: The total to divide.

    Returns:
        Each claim's share, in the order of `sizes`.
    """
    shares = [0] * len(sizes)
    for served, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[index] = min(sizes[index], max(available_tokens, 0) // (len(sizes) - served))
        available_tokens -= shares[index]
    return shares
