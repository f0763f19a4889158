"""Sending and unsending messages, for callers, models and actions."""

from contextlib import suppress

from delta_agents.errors import ConflictError, NotFoundError
from delta_agents.governance.amount import ZERO
from delta_agents.records import Message, to_datetime
from delta_agents.runtime.journal import entries
from delta_agents.runtime.lifecycle.finalize import finish_subtask
from delta_agents.runtime.lifecycle.start import trim_inbox
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.tasks import wait_rows
from delta_agents.store.teams import mail
from delta_agents.text import dump_json, load_exact_json, load_json, truncate_text

UNSENT = entries.TaskOutcome(code="unsent", reason="The goal was unsent before it started.")


def send_mail(
    unit_of_work: UnitOfWork,
    message_id: str,
    payload: str,
    sender: str | None,
    to: str,
    task_id: str | None,
    guard_marker: str | None = None,
) -> Message:
    """`guard_marker` names the guardrails that `payload` has passed."""
    if sender is None:
        unit_of_work.directory.get_profile(to)
    else:
        unit_of_work.directory.get_peer(sender, to)
    message_row = mail.MessageRow(
        0,
        message_id,
        unit_of_work.key,
        0,
        sender,
        to,
        task_id,
        unit_of_work.now,
        payload,
        guard_marker,
    )
    mail.add_message(unit_of_work.tx, message_row)
    trim_inbox(unit_of_work, to)
    if reader := unit_of_work.active.get(to):
        reader.has_mail = True
    return message_row.to_message()


def decode_mail_text(payload: str) -> str:
    """Return a payload as a guardrail gets it: a string as it is, and any other value as JSON."""
    value = load_exact_json(payload)
    return value if isinstance(value, str) else dump_json(value)


def encode_mail_text(original_payload: str, text: str) -> str:
    """Reverse `decode_mail_text`. A JSON value becomes a string if `text` no longer parses."""
    if not original_payload.startswith('"'):
        with suppress(ValueError):
            return dump_json(load_exact_json(text))
    return dump_json(text)


def unsend_message(
    unit_of_work: UnitOfWork, message_id: str, only_from: str | None = None
) -> Message:
    """Idempotent. `only_from` restricts an agent to its own messages."""
    message_row = (
        mail.find_message(unit_of_work.tx, message_id) if message_id.isprintable() else None
    )
    if (
        message_row is None
        or message_row.key != unit_of_work.key
        or only_from not in (None, message_row.sender)
    ):
        owner = f" from {only_from!r}" if only_from else ""
        raise NotFoundError(f"no message{owner} has the id {truncate_text(message_id, 80)!r}")
    if message_row.read_at is not None:
        when = to_datetime(message_row.read_at).isoformat(timespec="milliseconds")
        remedy = (
            f"; abort task {message_row.started_task_id} instead"
            if message_row.started_task_id
            else ""
        )
        raise ConflictError(
            f"message {message_row.id} was read at {when}, so it cannot be unsent{remedy}"
        )
    if message_row.unsent_at is not None:
        return message_row.to_message()
    mail.mark_unsent(unit_of_work.tx, message_row.id, unit_of_work.now)
    unit_of_work.topics.append(message_row.id)
    if message_row.is_goal == mail.SCHEDULED_GOAL:
        wait_rows.delete_wait(unit_of_work.tx, message_row.id)
    spec = load_json(message_row.task_spec or "{}")
    if "parent_id" in spec:
        entry = entries.SubtaskFinished(
            ref=spec["ref"], status="aborted", outcome=UNSENT, cost=ZERO
        )
        finish_subtask(unit_of_work, unit_of_work.get_task(spec["parent_id"]), entry)
    elif "retry_of" in spec:
        unit_of_work.get_task(spec["retry_of"]).retried_by = None
    return message_row._replace(unsent_at=unit_of_work.now).to_message()
