"""Storing a signal for a goal, and waking the tasks that wait for it."""

from typing import NamedTuple

from delta_agents import limits
from delta_agents.errors import ConflictError, LimitError, NotFoundError
from delta_agents.governance.waits import WaitReason
from delta_agents.runtime.journal import reader
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks import signal_rows
from delta_agents.store.teams import mail
from delta_agents.text import canonicalize_json, compute_digest, load_json


class Recipient(NamedTuple):
    id: str
    """The latest retry of the addressed task, or a goal that has not started."""
    agent: str
    workflow: str | None
    tree: str
    subtask_id: str = ""
    end_status: str | None = None


def find_recipient(session: TaskSession, target_id: str) -> Recipient:
    if target_id.startswith("msg_"):
        goal = mail.find_message(session.tx, target_id)
        if goal is None or not goal.is_goal:
            raise NotFoundError(f"no queued goal has the id {target_id!r}")
        if goal.started_task_id:
            return find_recipient(session, goal.started_task_id)
        spec = load_json(goal.task_spec or "{}")
        tree = session.get_task(spec["retry_of"]).tree if "retry_of" in spec else goal.id
        end_status = "aborted" if goal.unsent_at else None
        return Recipient(goal.id, goal.recipient, spec.get("workflow"), tree, "", end_status)
    task = session.get_task(target_id)
    if task.retried_by:
        return find_recipient(session, task.retried_by)
    return Recipient(
        task.id,
        task.agent,
        reader.read_task_spec(session.tx, task).get("workflow"),
        task.tree,
        task.id if task.parent_id else "",
        task.status if task.status.ended else None,
    )


def store_signal(
    unit_of_work: UnitOfWork, recipient: Recipient, name: str, payload: str, idempotency_key: str
) -> None:
    tx, tree = unit_of_work.tx, recipient.tree
    fingerprint = compute_digest(recipient.subtask_id, canonicalize_json(payload))
    if idempotency_key and (
        stored := signal_rows.find_fingerprint(tx, tree, name, idempotency_key)
    ):
        if stored != fingerprint:
            raise ConflictError(
                f"idempotency_key {idempotency_key!r} was already used for signal {name!r} with "
                "another payload or subtask; use a new one for a new signal"
            )
        return
    if recipient.end_status:
        remedy = "; retry it, then send the signal" if recipient.end_status == "failed" else ""
        raise ConflictError(
            f"{recipient.id} is {recipient.end_status}, so it cannot receive a signal{remedy}"
        )
    if signal_rows.count_pending(tx, tree, name) >= limits.PENDING_SIGNALS:
        raise LimitError(
            f"{recipient.id} has {limits.PENDING_SIGNALS:,} unconsumed signals named {name!r}; "
            "send more once it has consumed some"
        )
    row = signal_rows.SignalRow(
        unit_of_work.key, tree, recipient.subtask_id, name, payload, unit_of_work.now,
        idempotency_key or None, fingerprint,
    )  # fmt: skip
    signal_rows.insert_signal(tx, row)
    for task in list(unit_of_work.active.values()):
        if task.tree == tree and task.wait and task.wait.subject == name:
            unit_of_work.end_wait(task, WaitReason.SIGNAL)
