"""Converting holds to spend, for normal, lost and late outcomes."""

from collections.abc import Sequence

from delta_agents.governance.accounts import Balance
from delta_agents.governance.amount import ZERO, Amount
from delta_agents.governance.ledger import CALL_KINDS, Hold
from delta_agents.runtime.billing.hook_costs import settle_hook_request
from delta_agents.runtime.billing.unconfirmed import add_charge
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.call_state import Call
from delta_agents.runtime.journal.loader import load_projection
from delta_agents.runtime.journal.result_attachments import store_result_attachments
from delta_agents.runtime.lifecycle.resolution_notices import queue_notices
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.billing import balances, spend
from delta_agents.store.tasks.decision_rows import DecisionRow, unknowns
from delta_agents.store.tasks.task import Task
from delta_agents.store.teams import mail
from delta_agents.text import compute_digest, load_exact_json

MODEL_HOLD = "model"


def format_call_hold(n: int) -> str:
    return f"call {n}"


def format_subtask_hold(ref: str) -> str:
    return f"subtask {ref}"


def format_compensation_hold(call_index: int | None) -> str:
    return f"compensation {call_index}"


def derive_unknown_id(task_id: str, attempt: int) -> str:
    return f"call_{compute_digest(task_id, attempt)}"


def charge_if_lost(held: Amount) -> Amount:
    """The whole hold except latency, which is measured and ends with the call."""
    return held.replace_latency(0)


def settle_hold(
    unit_of_work: UnitOfWork, task: Task, name: str, cost: Amount, unconfirmed: Amount = ZERO
) -> Hold:
    hold = task.ledger.settle_hold(name, cost)
    if task.is_funded_per_call:
        unit_of_work.accounts.settle_hold(task, name, cost)
    is_model = hold.kind == "model"
    if unconfirmed.tokens:
        add_charge(unit_of_work, task, hold.name, unconfirmed)
    spend.record_spend(
        unit_of_work.tx,
        task,
        unit_of_work.now,
        hold.name if is_model else "",
        int(is_model),
        cost,
        unconfirmed,
    )
    return hold


def transfer_hold(task: Task, old_name: str, new_name: str, hold: Hold) -> None:
    """Rename a hold. No limit is checked, since its amount is unchanged."""
    del task.ledger.holds[old_name]
    task.ledger.holds[new_name] = hold
    for allocation in task.allocations:
        if old_name in allocation.holds:
            allocation.holds[new_name] = allocation.holds.pop(old_name)


def release_compensations(
    unit_of_work: UnitOfWork, task: Task, call_index: int | None = None
) -> None:
    """Release the hold for undoing the call `call_index`, or by default all such holds."""
    for name, hold in list(task.ledger.holds.items()):
        if hold.kind == "compensation" and call_index in (None, index := int(name.split()[1])):
            settle_hold(unit_of_work, task, name, ZERO)
            unit_of_work.append_entry(task, entries.CompensationReleased(call_index=index))


def charge_task(unit_of_work: UnitOfWork, task: Task, cost: Amount) -> None:
    """Charge spend that needs no hold because it occurs within this transaction."""
    task.ledger.add_hold("now", Hold("action", "", cost))
    settle_hold(unit_of_work, task, "now", cost)


def record_lost_model_call(
    unit_of_work: UnitOfWork,
    task: Task,
    failure: entries.ModelFailure,
    billed: bool = True,
    latency_ms: int = 0,
) -> None:
    held = task.ledger.holds[MODEL_HOLD].amount
    cost = (held if billed else ZERO).replace_latency(latency_ms)
    settle_hold(unit_of_work, task, MODEL_HOLD, cost, held if billed else ZERO)
    unread_ids = () if billed else _return_mail_to_inbox(unit_of_work, task)
    unit_of_work.append_entry(
        task,
        entries.ModelFailed(
            failure=failure, cost=cost, is_unconfirmed=billed, unread_message_ids=unread_ids
        ),
    )


def _return_mail_to_inbox(unit_of_work: UnitOfWork, task: Task) -> Sequence[str]:
    """Mark the mail of a refused request as unread, since no model got it. Return its ids."""
    message_ids = [
        message_id
        for message_id in load_projection(unit_of_work, task).request.read_message_ids
        if mail.mark_unread(unit_of_work.tx, message_id, task.id)
    ]
    if not message_ids:
        return ()
    task.has_mail = True
    return message_ids


def record_lost_call(
    unit_of_work: UnitOfWork,
    task: Task,
    call: Call,
    reason: str,
    running_on: str | None,
    timeout_ms: int | None = None,
    latency_ms: int = 0,
) -> None:
    """Charge a call's whole hold. Unless it may run again, its outcome is now unknown.

    `timeout_ms` is how long the call ran, if it timed out.
    """
    name = format_call_hold(call.n)
    cost = charge_if_lost(task.ledger.holds[name].amount).replace_latency(latency_ms)
    unknown_id = None
    if settle_hold(unit_of_work, task, name, cost).kind == "action":
        unknown_id = derive_unknown_id(task.id, call.attempt)
        open_unknown(unit_of_work, unknown_id, task, call, reason, cost, running_on)
    entry = entries.CallLost(
        call_index=call.n,
        action=call.name,
        reason=reason,
        timed_out=timeout_ms is not None,
        duration_ms=timeout_ms,
        unknown_id=unknown_id,
        cost=cost,
    )
    unit_of_work.append_entry(task, entry)


def open_unknown(
    unit_of_work: UnitOfWork,
    new_id: str,
    task: Task,
    call: Call,
    reason: str,
    charged: Amount = ZERO,
    running_on: str | None = None,
) -> None:
    details = {
        "arguments": load_exact_json(call.arguments or "{}"),
        "idempotency_key": call.idempotency_key,
        "why": reason,
        "charged": charged.to_stored(),
        "charged_to": task.id,
    }
    unknowns.add_decision(
        unit_of_work.tx, new_id, task, call.n, call.name, details, unit_of_work.now, running_on
    )
    for member in unit_of_work.active.values():
        member.guarded = True


def interrupt_calls(
    unit_of_work: UnitOfWork, task: Task, reason: str, running_on: str | None
) -> None:
    """Abandon every call in flight."""
    for name, hold in list(task.ledger.holds.items()):
        if hold.kind == "model" and name != MODEL_HOLD:
            settle_hook_request(unit_of_work, task, name, None)
        elif hold.kind == "model":
            record_lost_model_call(
                unit_of_work, task, entries.ModelFailure(fault="interrupted", message=reason)
            )
        elif hold.kind in CALL_KINDS:
            call = load_projection(unit_of_work, task).calls[int(name.split()[1])]
            record_lost_call(unit_of_work, task, call, reason, running_on)


def adjust_cost(
    unit_of_work: UnitOfWork,
    task: Task,
    difference: Amount,
    model: str = "",
    confirmed: Amount = ZERO,
) -> None:
    """Adjust a settled call's cost in each ledger of the lineage that includes its old cost.

    `confirmed` is the earlier unconfirmed charge that this correction replaces.
    """
    unconfirmed = ZERO if confirmed is ZERO else ZERO.minus(confirmed)
    spend.record_spend(unit_of_work.tx, task, unit_of_work.now, model, 0, difference, unconfirmed)
    if not difference.to_stored():
        return
    if task.allocations:
        unit_of_work.accounts.correct_spend(task, difference)
    for member in unit_of_work.get_lineage(task):
        member.ledger.spent = member.ledger.spent.plus(difference)
        unit_of_work.append_entry(
            member, entries.CostCorrected(difference=difference, task_id=task.id)
        )
        if not member.status.ended:
            if member.ledger.find_shortfall():
                unit_of_work.schedule_task(member)
            return
        if member.account and member.period:
            balances.post_change(
                unit_of_work.tx, (member.account, member.period), Balance(difference)
            )


def _find_latest_retry(unit_of_work: UnitOfWork, task: Task) -> Task:
    while task.successor and (successor := unit_of_work.find_task(task.successor)):
        task = successor
    return task


def record_resolution(
    unit_of_work: UnitOfWork, task: Task, call: int, outcome: entries.Resolution, correction: Amount
) -> None:
    """Append a lost call's resolution to the latest retry of `task`, and schedule it if active."""
    task = _find_latest_retry(unit_of_work, task)
    if outcome.result:
        store_result_attachments(unit_of_work.tx, task, outcome.result)
    unit_of_work.append_entry(
        task, entries.CallResolved(call_index=call, resolution=outcome, correction=correction)
    )
    if not task.status.ended:
        unit_of_work.schedule_task(task)


def close_unknown(
    unit_of_work: UnitOfWork, unknown: DecisionRow, outcome: entries.Resolution, cost: Amount | None
) -> DecisionRow:
    """Settle an unknown outcome. With no `cost`, the existing charge is unchanged."""
    details = load_exact_json(unknown.details)
    task = unit_of_work.get_task(details["charged_to"])
    difference = ZERO
    if cost is not None:
        charged = charge_if_lost(Amount.from_stored(details["charged"]))
        # A resolution with `happened=False` was refunded, and the late outcome may contradict it.
        difference = cost if unknown.state == "not_happened" else cost.minus(charged)
        adjust_cost(unit_of_work, task, difference)
    if unknown.state == "not_happened" and not outcome.is_success:
        return unknown  # The call may have started again, and this is not that attempt's outcome.
    if unknown.state != "happened":
        queue_notices(unit_of_work, _find_latest_retry(unit_of_work, task), unknown, outcome)
    if unknown.state == "unknown" or outcome.happened:
        record_resolution(unit_of_work, task, unknown.call, outcome, difference)
    state = "happened" if outcome.happened else "not_happened"
    return unknowns.close_decision(
        unit_of_work.tx,
        unknown,
        state,
        outcome.resolver.name if outcome.resolver else None,
        unit_of_work.now,
    )
