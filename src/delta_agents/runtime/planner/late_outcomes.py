"""Outcomes that arrive after their task stopped waiting, even at a runner that lost ownership."""

import logging
from functools import partial

from delta_agents.governance.amount import ZERO
from delta_agents.runtime.billing.unconfirmed import remove_charge
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.loader import load_projection
from delta_agents.runtime.lifecycle.conversation_state import commit_state
from delta_agents.runtime.lifecycle.repeat_guards import guard_repeat
from delta_agents.runtime.lifecycle.settlement import (
    adjust_cost,
    charge_if_lost,
    close_unknown,
    derive_unknown_id,
    record_resolution,
)
from delta_agents.runtime.planner.turns import compute_actual_cost
from delta_agents.runtime.transaction.commands import Command, InvokeAction, RequestModel
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.tasks import decision_rows
from delta_agents.store.tasks.task import Task

log = logging.getLogger("delta_agents")


def settle_late_outcome(unit_of_work: UnitOfWork, task: Task, effect: Command) -> None:
    """Correct the charge for `effect`, whose whole hold was charged, if its cost is known."""
    if isinstance(effect, RequestModel):
        if (cost := compute_actual_cost(effect, 0)) is not None:
            # If an operator has released the hold, all of the cost is new.
            is_charged = remove_charge(unit_of_work, task, effect.model.name, effect.held)
            charged = effect.held if is_charged else ZERO
            adjust_cost(unit_of_work, task, cost.minus(charged), effect.model.name, charged)
    elif isinstance(effect, InvokeAction):
        _settle_call(unit_of_work, task, effect)


def _is_awaited(unit_of_work: UnitOfWork, task: Task, command: InvokeAction) -> bool:
    """Whether a call that changed the state still has no result, and has not started again."""
    if not (command.state and command.state.changes):
        return False
    while task.successor and (successor := unit_of_work.find_task(task.successor)):
        task = successor
    call = load_projection(unit_of_work, task).calls[command.call]
    return call.attempt == command.attempt and not call.done


def _settle_call(unit_of_work: UnitOfWork, task: Task, command: InvokeAction) -> None:
    charged = charge_if_lost(command.held)
    unknown = decision_rows.unknowns.find_decision(
        unit_of_work.tx, derive_unknown_id(task.id, command.attempt)
    )
    if unknown:
        decision_rows.mark_stopped(unit_of_work.tx, unknown.id)
    if command.started is None:
        outcome, cost = entries.Resolution(happened=False), ZERO
    elif command.outcome is not None and not command.is_uncertain:
        outcome = entries.Resolution(happened=True, result=command.outcome)
        cost = charge_if_lost(command.compute_cost())
    else:
        # Its outcome stays unknown, but it may have reported more than its hold.
        adjust_cost(
            unit_of_work, task, charge_if_lost(command.reported or ZERO).get_excess_over(charged)
        )
        return
    if _is_awaited(unit_of_work, task, command) and (
        conflict := commit_state(unit_of_work, task, command)
    ):
        log.warning("task %s: %s", task.id, conflict)
    is_contradiction = unknown and unknown.state == "not_happened" and outcome.is_success
    if is_contradiction:
        message = "task %s: a call of %s did happen, but was resolved with happened=False"
        unit_of_work.after_commit(partial(log.error, message, task.id, command.action.name))
    if command.guards_repeat or is_contradiction:
        guard_repeat(unit_of_work, task, load_projection(unit_of_work, task).calls[command.call])
    if unknown:
        close_unknown(unit_of_work, unknown, outcome, cost)
        return
    difference = cost.minus(charged)
    adjust_cost(unit_of_work, task, difference)
    record_resolution(unit_of_work, task, command.call, outcome, difference)
