"""One limit on what all the replays of an evaluation are billed."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from delta_agents.engine.replay.results import ReplayResult
from delta_agents.errors import BudgetError, ConfigurationError, InvalidArgumentError, NotFoundError
from delta_agents.governance.amount import ZERO, Amount, as_money
from delta_agents.governance.cost import Budget, Cost


class Ceiling:
    """A replay holds its whole budget while it runs, and is then charged what it was billed."""

    def __init__(self, limit: Budget) -> None:
        if not isinstance(limit, Budget) or (limit.tokens is None and limit.money is None):
            raise InvalidArgumentError("ceiling must be a Budget(...) with tokens or money")
        self.billed = ZERO
        self._limit, self._held, self._hold_count = limit, ZERO, 0
        self._released = asyncio.Event()

    async def run_replay(
        self, budget: Budget, replay: Callable[[Budget], Awaitable[ReplayResult]]
    ) -> ReplayResult:
        """Wait until `budget` fits. If no hold is left to wait for, run on what remains."""
        while (granted := self._clamp_budget(budget)) != budget and self._hold_count:
            await self._released.wait()
        hold = Amount.from_cost(Cost(granted.tokens or 0, money=granted.money))
        self._held, self._hold_count = self._held.plus(hold), self._hold_count + 1
        try:
            result = await replay(granted)
        except BaseException as error:
            # These are raised before any request. Otherwise the bill is unknown.
            if not isinstance(error, InvalidArgumentError | ConfigurationError | NotFoundError):
                self.billed = self.billed.plus(hold)
            raise
        else:
            self.billed = self.billed.plus(Amount.from_cost(result.billed))
        finally:
            self._held, self._hold_count = self._held.minus(hold), self._hold_count - 1
            self._released.set()
            self._released = asyncio.Event()
        if granted != budget and result.code == "budget_exhausted":
            raise BudgetError("the evaluation's ceiling has too little left; raise the ceiling")
        return result

    def _clamp_budget(self, budget: Budget) -> Budget:
        used = self.billed.plus(self._held)
        if self._limit.tokens is not None:
            tokens = max(self._limit.tokens - used.tokens, 0)
            if budget.tokens is None or budget.tokens > tokens:
                budget = replace(budget, tokens=tokens)
        if limit := self._limit.money:
            money = as_money(limit.value - used.money.get(limit.currency, 0), limit.currency)
            own = budget.money
            if not (own and own.currency == money.currency and own.value <= money.value):
                budget = replace(budget, money=money)
        return budget
