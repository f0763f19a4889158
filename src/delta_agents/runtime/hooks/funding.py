"""Holding budget for the requests that hooks make or change."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from delta_agents.errors import BudgetError, ConfigurationError, ConflictError, StoreError
from delta_agents.governance.amount import ZERO, Amount
from delta_agents.governance.ledger import Hold, Ledger, decode_budget
from delta_agents.governance.sizing import MIN_OUTPUT, AvailableBudget, compute_worst_case
from delta_agents.models.base import Model
from delta_agents.runtime.billing import submission_funds
from delta_agents.runtime.billing.funds import resize_hold, retry_while_held
from delta_agents.runtime.billing.hook_costs import encode_submission_request, settle_hook_request
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.task_spec import TaskSpec
from delta_agents.runtime.lifecycle.settlement import MODEL_HOLD
from delta_agents.runtime.planner.turns import compute_actual_cost
from delta_agents.runtime.prompts.request_builder import get_rates
from delta_agents.runtime.transaction.commands import RequestModel
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.worker.worker_context import RunnerHandle, WorkerContext
from delta_agents.store.billing import accounts
from delta_agents.store.billing.submission_holds import SubmissionHold
from delta_agents.store.tasks.task import Task

_STORE_RETRY_SECONDS = 0.25


class CallbackAbandonedError(ConflictError):
    """The task was aborted, timed out or moved to another engine while its callback ran."""


class Funds(Protocol):
    """The budget that `ask_model` requests draw on."""

    runner: RunnerHandle | None

    async def add_hold(self, hold_name: str, model: Model, input_bound: int, cap: int) -> None:
        """Raises `BudgetError` if the worst case does not fit."""

    async def settle_hold(self, hold_name: str, cost: Amount | None) -> None:
        """Charge `cost`, or with None the whole hold. Does nothing if there is no such hold."""


def is_cancelling() -> bool:
    job = asyncio.current_task()
    return bool(job and job.cancelling())


async def _retry_until_stored[T](write: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await write()
        except StoreError as error:
            if error.permanent or is_cancelling():
                raise
            await asyncio.sleep(_STORE_RETRY_SECONDS)


def _check_price(currency: str | None, model: Model) -> None:
    if currency and model.pricing() is None:
        raise ConfigurationError(
            f"a money budget needs prices, and model {model.name!r} has none; give it price="
        )


def _build_hold(ledger: Ledger, model: Model, input_bound: int, cap: int, subject: str) -> Hold:
    _check_price(ledger.currency, model)
    rates = get_rates(model, input_bound)
    amount = compute_worst_case(input_bound, cap, rates)
    if shortfall := ledger.find_shortfall(amount):
        raise BudgetError(shortfall.format_refusal(subject))
    return Hold("model", model.name, amount)


class TaskFunds:
    """The ledger of a running task.

    Args:
        runner: The task's runner.
        request: The model request that the callbacks run around, if any. Its hold may be most of
            the budget, so `ask_model` first reduces that to what the request has cost so far.
    """

    def __init__(self, runner: RunnerHandle, request: RequestModel | None = None) -> None:
        self.runner: RunnerHandle | None = runner
        self._runner, self._request = runner, request

    async def add_hold(self, hold_name: str, model: Model, input_bound: int, cap: int) -> None:
        def reduce_request_hold(
            request: RequestModel, unit_of_work: UnitOfWork, task: Task
        ) -> None:
            cost, held = compute_actual_cost(request, 0), task.ledger.holds[MODEL_HOLD].amount
            if cost is not None and cost.tokens < held.tokens and self._get_overrun(task) == ZERO:
                self._replace_request_hold(
                    unit_of_work, task, Hold("model", request.model.name, cost)
                )

        def hold_request(unit_of_work: UnitOfWork, task: Task) -> None:
            if hold_name in task.ledger.holds:
                return  # An attempt that raised `StoreError` has committed.
            ledger = replace(task.ledger, spent=task.ledger.spent.plus(self._get_overrun(task)))
            hold = _build_hold(ledger, model, input_bound, cap, "its model request")
            _check_price(task.currency, model)
            resize_hold(unit_of_work, task, hold_name, hold.amount)
            task.ledger.add_hold(hold_name, hold)
            entry = entries.HookModelCall(hold_name=hold_name, model=model.name, hold=hold.amount)
            unit_of_work.append_entry(task, entry)

        if self._request:
            await self._write_as_owner(partial(reduce_request_hold, self._request))
        await retry_while_held(partial(self._write_as_owner, hold_request))

    async def settle_hold(self, hold_name: str, cost: Amount | None) -> None:
        def settle_if_held(unit_of_work: UnitOfWork) -> None:
            task = unit_of_work.find_task(self._runner.task.id)
            if task and hold_name in task.ledger.holds:
                settle_hook_request(unit_of_work, task, hold_name, cost)
                unit_of_work.step_requests[task.id] = None

        # The task cannot end while the hold is open, so a store outage must not skip this.
        await _retry_until_stored(partial(self._run_transaction, settle_if_held))

    async def rebound_request(self, model: Model, input_bound: int, max_cap: int) -> int:
        """Replace the hold of the surrounding request, and return the output cap that it covers.

        Raises:
            BudgetError: The budget covers no output tokens after the input.
        """

        def replace_hold(unit_of_work: UnitOfWork, task: Task) -> int:
            other_holds = {k: hold for k, hold in task.ledger.holds.items() if k != MODEL_HOLD}
            ledger = replace(task.ledger, holds=other_holds)
            available = AvailableBudget(ledger, get_rates(model, input_bound))
            cap = min(max_cap, max(available.get_max_output_tokens(input_bound), MIN_OUTPUT))
            hold = _build_hold(ledger, model, input_bound, cap, "the request that a hook changed")
            _check_price(task.currency, model)
            self._replace_request_hold(unit_of_work, task, hold)
            return cap

        return await retry_while_held(partial(self._write_as_owner, replace_hold))

    def _get_overrun(self, task: Task) -> Amount:
        """How far the surrounding request's cost exceeds its hold. Its step will record that."""
        cost = compute_actual_cost(self._request, 0) if self._request else None
        return cost.get_excess_over(task.ledger.holds[MODEL_HOLD].amount) if cost else ZERO

    def _replace_request_hold(self, unit_of_work: UnitOfWork, task: Task, hold: Hold) -> None:
        difference = hold.amount.minus(task.ledger.holds[MODEL_HOLD].amount)
        resize_hold(unit_of_work, task, MODEL_HOLD, difference)
        task.ledger.holds[MODEL_HOLD] = hold
        unit_of_work.append_entry(task, entries.ModelHoldChanged(model=hold.name, hold=hold.amount))
        unit_of_work.after_commit(partial(setattr, self._request, "held", hold.amount))

    async def _write_as_owner[T](self, work: Callable[[UnitOfWork, Task], T]) -> T:
        def run_if_owner(unit_of_work: UnitOfWork) -> T:
            task = unit_of_work.get_task(self._runner.task.id)
            if not self._runner.owns_task(task) or (self._request and self._request.abandoned):
                raise CallbackAbandonedError(f"task {task.id} no longer waits for this callback")
            return work(unit_of_work, task)

        # As for a step, a store outage stalls the task and does not fail it.
        return await _retry_until_stored(partial(self._run_transaction, run_if_owner))

    async def _run_transaction[T](self, work: Callable[[UnitOfWork], T]) -> T:
        return await self._runner.worker.transactions.run_transaction(self._runner.task.key, work)


class SubmissionFunds:
    """The budget and account of a goal that is not stored yet. Its task takes over the charges."""

    def __init__(self, worker: WorkerContext, key: str, task_spec: TaskSpec) -> None:
        self.runner: RunnerHandle | None = None
        self.settled_requests: list[dict[str, Any]] = []
        self._run_transaction = partial(worker.transactions.run_transaction, key)
        self._agent, self._account = task_spec["agent"], task_spec.get("account", "")
        self._ledger = Ledger(decode_budget(task_spec["budget"]))
        self._stored_holds: dict[str, SubmissionHold] = {}

    async def add_hold(self, hold_name: str, model: Model, input_bound: int, cap: int) -> None:
        def store_hold(unit_of_work: UnitOfWork) -> SubmissionHold:
            if self._account:
                chain = unit_of_work.accounts.get_chain(self._account)
                _check_price(accounts.find_currency(chain), model)
            return submission_funds.open_hold(
                unit_of_work, hold_name, self._agent, model.name, self._account, hold.amount
            )

        hold = _build_hold(self._ledger, model, input_bound, cap, "its model request")
        self._ledger.add_hold(hold_name, hold)
        self._stored_holds[hold_name] = await retry_while_held(
            partial(self._run_transaction, store_hold)
        )

    async def settle_hold(self, hold_name: str, cost: Amount | None) -> None:
        if (hold := self._ledger.holds.get(hold_name)) is None:
            return
        self._ledger.settle_hold(hold_name, hold.amount if cost is None else cost)
        # An `add_hold` that raised or was cancelled may still have committed.
        settle = partial(submission_funds.settle_hold, hold_name, cost)
        await _retry_until_stored(partial(self._run_transaction, settle))
        if stored := self._stored_holds.pop(hold_name, None):
            self.settled_requests.append(encode_submission_request(stored, cost))
