"""The holds that let a workflow undo its steps even after its budget has run out."""

from delta_agents.definitions.action import Action, CallTarget
from delta_agents.governance.amount import Amount
from delta_agents.governance.ledger import Hold
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.call_state import Call
from delta_agents.runtime.lifecycle.settlement import (
    format_call_hold,
    format_compensation_hold,
    release_compensations,
    transfer_hold,
)
from delta_agents.runtime.transaction.step import StepContext


def estimate_compensation(step: StepContext, call: Call, target: CallTarget) -> Hold | None:
    """The hold to add along with that of `call`, if it is a workflow step that can be undone."""
    if not isinstance(target, Action) or target.compensate is None:
        return None
    workflow_state = step.projection.workflow_state
    if workflow_state is None or workflow_state.call is not call or call.compensation:
        return None
    amount, _ = step.estimator.estimate_hold(
        step.unit_of_work.tx, target.compensate, step.task.currency
    )
    return Hold("compensation", target.compensate.name, amount)


def add_compensation_hold(step: StepContext, call: Call, hold: Hold) -> None:
    step.task.ledger.add_hold(format_compensation_hold(call.n), hold)
    step.append_entry(
        entries.CompensationHeld(call_index=call.n, action=hold.name, hold=hold.amount)
    )


def settle_failed_try(step: StepContext, failed: Call, next_try: Call) -> None:
    """Release the compensation hold of `failed`, or transfer it if the effect may have happened."""
    if not failed.is_inconclusive:
        release_compensations(step.unit_of_work, step.task, failed.n)
    elif hold := step.task.ledger.holds.get(name := format_compensation_hold(failed.n)):
        transfer_hold(step.task, name, format_compensation_hold(next_try.n), hold)
        step.append_entry(entries.CompensationReleased(call_index=failed.n))
        step.append_entry(
            entries.CompensationHeld(call_index=next_try.n, action=hold.name, hold=hold.amount)
        )


def find_reserved_amount(step: StepContext, call: Call) -> Amount | None:
    """Return the unused amount held in advance for a compensating or deferred `call`."""
    if call.compensates:
        hold = step.task.ledger.holds.get(format_compensation_hold(call.compensates.n))
    else:
        hold = step.task.ledger.holds.get(format_call_hold(call.n)) if step.task.slot else None
    return hold.amount if hold else None
