"""Operator actions on tasks: approve, reject, resolve, abort, pause, resume and retry."""

from dataclasses import replace
from typing import Any

from delta_agents.definitions.schemas.signature import as_json, to_json_text
from delta_agents.errors import ConflictError, InvalidArgumentError, NotFoundError
from delta_agents.governance.amount import ZERO
from delta_agents.governance.cost import Budget, apply_default_budget
from delta_agents.governance.ledger import decode_budget, encode_budget
from delta_agents.governance.status import Status
from delta_agents.governance.waits import PAUSE, WaitReason
from delta_agents.records import Approval, Unresolved, to_datetime
from delta_agents.runtime.journal import entries, reader
from delta_agents.runtime.lifecycle.repeat_guards import guard_action
from delta_agents.runtime.lifecycle.settlement import close_unknown
from delta_agents.runtime.lifecycle.start import start_or_queue_goal
from delta_agents.runtime.lifecycle.terminate import end_task
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.tasks.decision_rows import DecisionRow, DecisionTable, approvals, unknowns
from delta_agents.store.tasks.task import Task
from delta_agents.text import dump_json, load_exact_json


def approve_call(
    unit_of_work: UnitOfWork, approval_id: str, by: str | None, edits: dict[str, Any]
) -> Approval:
    question = _get_pending_approval(unit_of_work, approval_id)
    details = load_exact_json(question.details)
    arguments = details["runs"]
    shown = details["arguments"]
    if edits := {
        name: new for name, new in edits.items() if name not in shown or shown[name] != new
    }:
        arguments = to_json_text({**load_exact_json(details["runs"]), **edits})
        member = unit_of_work.services.agents.get(question.agent)
        if action := member and (member.actions | member.aliases | member.compensations).get(
            question.action
        ):
            try:
                action.parse(arguments)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"{error} The approval is still pending.") from None
        question = question._replace(
            details=dump_json({**details, "arguments": shown | as_json(edits)})
        )
    approved = entries.ApprovedArguments(
        schema_digest=details["schema"], arguments=arguments, edited=bool(edits)
    )
    return _record_decision(unit_of_work, question, "approved", by, approved)


def reject_call(
    unit_of_work: UnitOfWork, approval_id: str, by: str | None, reason: str | None
) -> Approval:
    return _record_decision(
        unit_of_work,
        _get_pending_approval(unit_of_work, approval_id),
        "rejected",
        by,
        entries.Rejection(reason=reason),
    )


def expire_approval(unit_of_work: UnitOfWork, approval_id: str) -> None:
    question = approvals.find_decision(unit_of_work.tx, approval_id)
    if question and question.state == "pending":
        _record_decision(
            unit_of_work,
            question,
            "expired",
            None,
            entries.Rejection(reason="nobody decided in time."),
        )


def resolve_call(
    unit_of_work: UnitOfWork, unknown_id: str, outcome: entries.Resolution
) -> Unresolved:
    unknown = _get_open_decision(unit_of_work, unknowns, unknown_id)
    happened = outcome.happened
    if (
        not happened
        and unknown.extra
        and unit_of_work.services.driver.filter_live_engines(unit_of_work.tx, [unknown.extra])
    ):
        raise ConflictError(
            f"the call of {unknown.action} is still running, so it may yet happen; "
            "its outcome will be recorded when it ends"
        )
    return close_unknown(unit_of_work, unknown, outcome, None if happened else ZERO).to_unresolved()


def abort_task(unit_of_work: UnitOfWork, task: Task, reason: str) -> None:
    """Aborting a task that has ended changes nothing."""
    if not task.status.ended:
        end_task(
            unit_of_work, task, Status.ABORTED, entries.TaskOutcome(code="aborted", reason=reason)
        )


def set_paused(unit_of_work: UnitOfWork, task: Task, paused: bool) -> None:
    verb = "paused" if paused else "resumed"
    if task.status.ended:
        raise ConflictError(f"task {task.id} is {task.status}, so it cannot be {verb}")
    if not paused and (
        above := [member for member in unit_of_work.get_lineage(task)[1:] if member.paused]
    ):
        raise ConflictError(f"task {task.id} is paused with its ancestor; resume {above[-1].id}")
    if paused:
        unit_of_work.start_wait(task, PAUSE)
        return
    unit_of_work.end_wait(task, WaitReason.PAUSED)
    if task.wait and task.wait.reason.policy.ended_by_resume:
        unit_of_work.end_wait(task, task.wait.reason)


def retry_task(
    unit_of_work: UnitOfWork, task: Task, budget: Budget | None, trace: str | None
) -> str:
    """Returns the id of the new task, or of its queued goal."""
    if task.parent_id:
        raise ConflictError(f"task {task.id} is a subtask; retry its root, {task.root_id}")
    if task.status is not Status.FAILED:
        raise ConflictError(f"task {task.id} is {task.status}; only a failed task can be retried")
    if task.slot:
        raise ConflictError(f"task {task.id} is a deferred call; have the agent make it again")
    if task.retried_by:
        raise ConflictError(f"task {task.id} was already retried, as {task.retried_by}")
    first = reader.read_task_spec(unit_of_work.tx, task)
    task_spec = first.copy()
    task_spec["retry_of"] = task.id
    if task.is_interactive:
        task_spec["interactive"] = True
    if task.provider_wait_ms is not None:
        task_spec["provider_wait_ms"] = task.provider_wait_ms
    if task.conversation:
        task_spec["agent"], task_spec["conversation"] = task.agent, task.conversation
    if trace:
        task_spec["trace"] = trace
    if budget:
        named = replace(decode_budget(first["budget"]), **dict.fromkeys(first.get("defaulted", ())))
        full_budget, task_spec["defaulted"] = apply_default_budget(budget.over(named))
        task_spec["budget"] = encode_budget(full_budget)
    task.retried_by = start_or_queue_goal(unit_of_work, task_spec).id
    return task.retried_by


def _get_open_decision(
    unit_of_work: UnitOfWork, kind: DecisionTable, question_id: str
) -> DecisionRow:
    question = kind.find_decision(unit_of_work.tx, question_id)
    if question is None:
        raise NotFoundError(f"nothing has the id {question_id!r}")
    if question.state == "void":
        raise ConflictError(f"{question_id} is void, because its task has ended")
    if question.state != kind.open_state:
        by = f" by {question.decided_by!r}" if question.decided_by else ""
        when = to_datetime(question.decided_at or 0).isoformat(timespec="seconds")
        state = question.state.replace("_", " ")
        raise ConflictError(f"{question_id} was already decided{by} at {when}: {state}")
    return question


def _get_pending_approval(unit_of_work: UnitOfWork, approval_id: str) -> DecisionRow:
    question = _get_open_decision(unit_of_work, approvals, approval_id)
    if question.extra <= unit_of_work.now:
        when = to_datetime(question.extra).isoformat(timespec="seconds")
        raise ConflictError(f"{approval_id} expired at {when}, which counts as a rejection")
    return question


def _record_decision(
    unit_of_work: UnitOfWork,
    question: DecisionRow,
    state: str,
    by: str | None,
    decision: entries.ApprovedArguments | entries.Rejection,
) -> Approval:
    task = unit_of_work.get_task(question.task_id)
    question = approvals.close_decision(unit_of_work.tx, question, state, by, unit_of_work.now)
    entry = entries.ApprovalDecided(
        call_index=question.call,
        action=question.action,
        approval_id=question.id,
        state=state,
        decided_by=by,
        approved=decision if isinstance(decision, entries.ApprovedArguments) else None,
        rejection=decision if isinstance(decision, entries.Rejection) else None,
    )
    unit_of_work.append_entry(task, entry)
    if state != "approved":
        guard_action(unit_of_work, task, question.action)
    unit_of_work.schedule_task(task)
    return question.to_approval()
