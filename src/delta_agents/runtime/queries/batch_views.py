"""Reading batches and their items into the records that callers get."""

from dataclasses import replace
from decimal import Decimal

from delta_agents.governance.amount import Amount
from delta_agents.governance.status import Status
from delta_agents.governance.waits import WaitReason, should_return
from delta_agents.records import BatchProgress, BatchResult, to_datetime
from delta_agents.runtime.journal import reader
from delta_agents.runtime.queries import views
from delta_agents.store.billing import accounts, balances
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks import batch_rows
from delta_agents.store.tasks.batch_rows import BatchRow, ItemRow
from delta_agents.text import load_json

_MONEY_STEP = Decimal("1e-8")
_REASONS = {
    "budget_exhausted": (
        "The batch's ceiling, or an account above it, cannot fund another call. Raise it, and "
        "retry the failed items."
    ),
    "account_closed": "An account of the batch is closed. Reopen it, and retry the failed items.",
    "items_blocked": "Every running item waits for a person or a signal, and no other can start.",
    "items_failed": "Every item has ended, and some did not complete.",
    "items_loading": "Its items are being stored. If their submitter died, submit them again.",
}


def read_progress(session: TaskSession, batch: BatchRow) -> BatchProgress:
    tx, period = session.tx, (batch.id, "")
    chain = accounts.read_chain(tx, batch.id)
    balance = balances.read_balance(tx, period)
    currency = accounts.find_currency(chain)
    blocked_count = sum(
        _awaits_input(status, facts)
        for _, _, status, facts in batch_rows.list_running_tasks(tx, batch.id)
    )
    status, code = _derive_status(session, batch, blocked_count)
    projected = balance.spent if status.ended else _project_spend(batch, balance.spent)
    return BatchProgress(
        id=batch.id,
        name=batch.name,
        agent=batch.agent,
        key=batch.key or None,
        account=batch.account or None,
        created_by=batch.created_by,
        created_at=to_datetime(batch.created_at),
        status=status,
        code=code,
        reason=_REASONS.get(code or ""),
        concurrency=batch.concurrency,
        total=sum(getattr(batch, state) for state in batch_rows.ITEM_STATES),
        queued=batch.queued,
        running=batch.running,
        completed=batch.completed,
        failed=batch.failed,
        aborted=batch.aborted,
        blocked=blocked_count,
        budget=balance.build_ledger(chain[0].terms.budget).budget,
        spent=balance.spent.as_cost(0, currency),
        projected=projected.as_cost(0, currency) if projected else None,
    )


def is_stopped(progress: BatchProgress) -> bool:
    return progress.status.ended or progress.status is Status.BLOCKED


def read_item_result(
    session: TaskSession, item: ItemRow, agents: views.ResolvedAgents
) -> BatchResult:
    label = item.label and load_json(item.label)
    result = BatchResult(item.item_index, label, item.key, None, Status(item.state), item.task_id)
    if not item.key:
        return replace(result, task_id=None, code="pruned", reason="Its task was erased.")
    if item.task_id is None:
        if item.task_spec:
            return replace(result, goal=load_json(item.task_spec)["goal"])
        return replace(result, code="aborted", reason="Its batch was aborted.")
    if (task := session.find_task(item.task_id)) is None:
        return replace(result, code="pruned", reason="Its task was pruned, with its output.")
    result = replace(result, goal=reader.read_task_spec(session.tx, task)["goal"])
    if item.state == "queued":
        return result
    latest = views.read_result(session, task.id, agents)
    return replace(
        result, status=latest.status, output=latest.output, spent=latest.spent,
        code=latest.code, reason=latest.reason,
    )  # fmt: skip


def _awaits_input(status: str, facts: str) -> bool:
    code = load_json(facts).get("code")
    return status == "paused" or (should_return(Status(status), code) and code != WaitReason.TIMER)


def _derive_status(
    session: TaskSession, batch: BatchRow, blocked_count: int
) -> tuple[Status, str | None]:
    is_drained = not batch.queued + batch.running
    if batch.state == "aborted":
        return (Status.ABORTED, "aborted") if is_drained else (Status.RUNNING, None)
    if is_drained and not batch.is_loading:
        if batch.failed + batch.aborted:
            return Status.FAILED, batch.code or "items_failed"
        return Status.COMPLETED, None
    if batch.state == "paused":
        return Status.PAUSED, None
    if blocked_count == batch.running:
        if batch.state == "blocked":
            return Status.BLOCKED, batch.code
        if blocked_count >= batch.concurrency or (
            blocked_count
            and not batch.is_loading
            and not batch_rows.list_startable(session.tx, batch, 1)
        ):
            return Status.BLOCKED, "items_blocked"
    return Status.RUNNING, "items_loading" if batch.is_loading else None


def _project_spend(batch: BatchRow, spent: Amount) -> Amount | None:
    if not batch.completed:
        return None
    sample = Amount.from_stored(load_json(batch.completed_spent))
    item_count = batch.completed + batch.failed + batch.queued + batch.running
    projected = Amount(
        sample.tokens * item_count // batch.completed,
        money={
            currency: (value * item_count / batch.completed / _MONEY_STEP).to_integral_value()
            * _MONEY_STEP
            for currency, value in sample.money.items()
        },
    )
    return spent.plus(projected.get_excess_over(spent))
