"""Reading the store into the records that callers get."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, Protocol, cast

from delta_agents.definitions.agent import Agent
from delta_agents.errors import InvalidArgumentError, NotFoundError
from delta_agents.governance.amount import Amount
from delta_agents.governance.cost import Cost
from delta_agents.governance.status import Status
from delta_agents.governance.waits import WaitReason
from delta_agents.records import (
    Approval,
    Effect,
    Execution,
    Result,
    TaskState,
    TaskSummary,
    Turn,
    Unresolved,
    to_datetime,
    to_optional_datetime,
)
from delta_agents.runtime.journal import entries, reader
from delta_agents.runtime.journal.call_state import Call, CallStatus
from delta_agents.runtime.journal.loader import fold_entries
from delta_agents.runtime.lifecycle.finalize import describe_effects
from delta_agents.runtime.lifecycle.questions import list_questions
from delta_agents.runtime.lifecycle.repeat_guards import iter_started_calls
from delta_agents.runtime.operations.messaging import UNSENT
from delta_agents.runtime.queries.scheduled_views import build_scheduled_result
from delta_agents.runtime.transaction.derived_status import get_stored_status, inherit_status
from delta_agents.runtime.transaction.task_clock import get_clamped_time
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks import task_rows
from delta_agents.store.tasks.decision_rows import DecisionRow, DecisionTable, approvals, unknowns
from delta_agents.store.tasks.task import Task
from delta_agents.store.teams import mail
from delta_agents.text import load_exact_json


class AgentHolder(Protocol):
    """Supplies the definition whose `output_type` decodes a task's answer."""

    @property
    def agent(self) -> Agent[Any]: ...


ResolvedAgents = Mapping[str, AgentHolder]


def read_result(session: TaskSession, target: str, agents: ResolvedAgents) -> Result:
    """Read the current result of a task or a queued goal."""
    if not target.startswith("msg_"):
        return _build_task_result(session, session.get_task(target), agents)
    message_row = mail.find_message(session.tx, target)
    if message_row is None or not message_row.is_goal:
        raise NotFoundError(f"no queued goal has the id {target!r}")
    if message_row.started_task_id:
        return replace(read_result(session, message_row.started_task_id, agents), message_id=target)
    if message_row.unsent_at:
        return replace(
            read_ended_result(message_row.task_id or target, Status.ABORTED, UNSENT, Cost(), None),
            message_id=target,
        )
    if message_row.is_goal == mail.SCHEDULED_GOAL:
        return build_scheduled_result(message_row)
    ahead = session.get_active_tasks(message_row.key)[message_row.recipient]
    if ahead.status is Status.RUNNING:
        return Result(ahead.id, WaitReason.BUSY_AGENT.policy.status, message_id=target)
    status, code, reason, until = inherit_status(ahead, get_stored_status(ahead))
    return Result(
        ahead.id, status, reason=reason, code=code, message_id=target,
        waiting_until=to_optional_datetime(until), questions=list_questions(session, ahead),
    )  # fmt: skip


def read_latest_result(session: TaskSession, target: str, agents: ResolvedAgents) -> Result:
    """Read the current result of a goal, following its retries."""
    result = read_result(session, target, agents)
    while result.status is Status.FAILED and (retry := session.get_task(result.task_id).retried_by):
        result = read_result(session, retry, agents)
    return result


def read_ended_result(
    task_id: str,
    status: Status,
    outcome: entries.TaskOutcome,
    spent: Cost,
    agent: AgentHolder | None,
) -> Result:
    return Result(
        task_id,
        status,
        _decode_output(outcome, agent),
        spent,
        outcome.reason,
        outcome.code,
        outcome.partial_output,
        effects=tuple(Effect(*cast(Any, effect)) for effect in outcome.effects),
    )


def build_completed_result(
    task: Task, outcome: entries.TaskOutcome, agents: ResolvedAgents
) -> Result:
    spent = _build_cost(task, task.ledger.spent, task.duration_ms)
    result = read_ended_result(task.id, task.status, outcome, spent, agents.get(task.agent))
    return replace(result, unconfirmed=_get_unconfirmed(task)) if task.unconfirmed else result


def build_summary(session: TaskSession, task: Task) -> TaskSummary:
    return TaskSummary(
        task.id, task.agent, task.key or None, task.goal, task.status, task.reason, task.code,
        task.root_id, task.parent_id, task.ledger.budget, _compute_spent(session, task),
        to_datetime(task.created_at), to_optional_datetime(task.ended_at),
        waiting_until=to_optional_datetime(task.waiting_until), is_deferred_call=bool(task.slot),
        unconfirmed=_get_unconfirmed(task),
    )  # fmt: skip


def read_task_state(
    session: TaskSession, task: Task, agents: ResolvedAgents, detail: bool
) -> TaskState:
    children: dict[str | None, list[Task]] = {}
    for subtask in task_rows.list_subtasks(session.tx, task.root_id):
        children.setdefault(subtask.parent_id, []).append(subtask)
    pending, unknown = _read_open_decisions(session, task)

    def build_state(node: Task) -> TaskState:
        child_states = tuple(map(build_state, children.get(node.id, ())))
        summary, ledger = build_summary(session, node), node.ledger
        first = reader.read_task_spec(session.tx, node)
        ended = _read_outcome(session, node) if node.status.ended else entries.TaskOutcome()
        executions, turns = _read_history(session, node) if detail else ((), ())
        shared = {
            field_info.name: getattr(summary, field_info.name) for field_info in fields(summary)
        }
        shared["goal"] = first["goal"]
        held = ledger.get_committed().minus(_list_subtree(session, node))
        return TaskState(
            **shared,
            held=replace(held, content=None, cache=None).as_cost(0, node.currency),
            remaining=ledger.get_remaining(summary.spent.duration_ms),
            output=_decode_output(ended, agents.get(node.agent)),
            partial_output=ended.partial_output,
            phase=node.phase,
            account=node.account,
            scope=tuple(f"{agent}.{n}" for agent, names in first["scope"].items() for n in names),
            retry_of=node.retry_of,
            retried_by=node.retried_by,
            executions=executions,
            turns=turns,
            questions=list_questions(session, node),
            children=child_states,
            pending_approvals=tuple(
                pending_item
                for pending_item in pending
                if _is_in_subtree(session, pending_item.task_id, node)
            ),
            unresolved=tuple(
                unknown_call
                for unknown_call in unknown
                if _is_in_subtree(session, unknown_call.task_id, node)
            ),
        )

    return build_state(task)


def _build_task_result(session: TaskSession, task: Task, agents: ResolvedAgents) -> Result:
    spent = _compute_spent(session, task)
    if task.status.ended:
        result = read_ended_result(
            task.id, task.status, _read_outcome(session, task), spent, agents.get(task.agent)
        )
    else:
        until = to_optional_datetime(task.waiting_until)
        result = Result(
            task.id, task.status, None, spent, task.reason, task.code, waiting_until=until
        )
    if task.unconfirmed:
        result = replace(result, unconfirmed=_get_unconfirmed(task))
    if task.status is Status.RUNNING or (
        task.status is Status.COMPLETED and not (result.effects or task.deferred_ids)
    ):
        return result
    pending, unknown = _read_open_decisions(session, task)
    if unknown and not task.status.ended:
        effects: list[Any] = describe_effects(list(iter_started_calls(session, task)))
        result = replace(result, effects=tuple(Effect(*effect) for effect in effects))
    return replace(
        result,
        pending_approvals=pending,
        unresolved=unknown,
        questions=list_questions(session, task),
    )


def _read_outcome(session: TaskSession, task: Task) -> entries.TaskOutcome:
    outcome = reader.read_end_entry(session.tx, task).outcome
    if any(method == "unknown" for _, _, method in outcome.effects):
        # The call may have been resolved since the task ended.
        return replace(outcome, effects=describe_effects(list(iter_started_calls(session, task))))
    return outcome


def _decode_output(outcome: entries.TaskOutcome, agent: AgentHolder | None) -> Any:
    text = outcome.output
    if text is None or not outcome.is_json:
        return text
    if agent and agent.agent.output and outcome.workflow is None:
        with suppress(InvalidArgumentError):  # The type has changed; the JSON is still valid.
            return agent.agent.output.load_value(text)
    return load_exact_json(text)


def _read_open_decisions(
    session: TaskSession, task: Task
) -> tuple[tuple[Approval, ...], tuple[Unresolved, ...]]:
    pending, unknown = (list_open_in_subtree(session, kind, task) for kind in (approvals, unknowns))
    for deferred_id in task.deferred_ids or ():
        pending += approvals.list_open_in_tree(session.tx, deferred_id)
    return tuple(q.to_approval() for q in pending), tuple(q.to_unresolved() for q in unknown)


def list_open_in_subtree(
    session: TaskSession, kind: DecisionTable, task: Task
) -> list[DecisionRow]:
    """List the pending decisions of the task and its descendants."""
    result = kind.list_open_in_tree(session.tx, task.root_id)
    return [item for item in result if _is_in_subtree(session, item.task_id, task)]


def _is_in_subtree(session: TaskSession, task_id: str, ancestor: Task) -> bool:
    return ancestor.parent_id is None or any(
        member.id == ancestor.id for member in session.get_lineage(session.get_task(task_id))
    )


def _list_subtree(session: TaskSession, task: Task) -> Amount:
    """A subtask's spend reaches its parent's ledger only when it ends."""
    total = task.ledger.spent
    if any(hold.kind == "subtask" for hold in task.ledger.holds.values()):
        for child in session.get_active_tasks(task.key).values():
            if child.parent_id == task.id:
                total = total.plus(_list_subtree(session, child))
    return total


def _compute_spent(session: TaskSession, task: Task) -> Cost:
    now = get_clamped_time(session, task) if task.clock_users else session.now
    return _build_cost(task, _list_subtree(session, task), task.elapsed_ms(now))


def _get_unconfirmed(task: Task) -> Cost | None:
    if not task.unconfirmed:
        return None
    return Amount.from_stored(task.unconfirmed).as_cost(0, task.currency)


def _build_cost(task: Task, spent: Amount, duration_ms: int) -> Cost:
    return spent.plus(Amount.from_stored(task.attached)).as_cost(duration_ms, task.currency)


def _read_history(
    session: TaskSession, task: Task
) -> tuple[tuple[Execution, ...], tuple[Turn, ...]]:
    turns: list[Turn] = []
    journal = reader.read_entries(session.tx, task)
    for entry, at in journal:
        if isinstance(entry, entries.ModelCall):
            turns.append(
                Turn(
                    entry.model,
                    to_datetime(at),
                    entry.held.as_cost(),
                    entry.output_cap,
                    estimated=entry.is_estimated,
                    purpose=entry.purpose,
                )
            )
        elif isinstance(entry, entries.ModelReply | entries.ModelFailed):
            cost = entry.cost.as_cost(entry.cost.latency_ms)
            turn = replace(turns[-1], cost=cost, unconfirmed=entry.is_unconfirmed)
            if isinstance(entry, entries.ModelFailed):
                turns[-1] = replace(turn, error=entry.failure.message or None)
            else:
                names = tuple(name for _, name, _ in entry.calls)
                error = "cut off" if entry.stop == "cut" else None
                turns[-1] = replace(turn, text=entry.text, calls=names, error=error)
    calls = fold_entries(session, task, [entry for entry, _ in journal]).calls
    return tuple(_build_execution(call, task) for call in calls), tuple(turns)


def _build_execution(call: Call, task: Task) -> Execution:
    status: Any = "waiting"
    if call.done and call.verdict == "approval_needed":
        status = "deferred"
    elif call.done and call.exception:
        status = "succeeded" if call.happened else call.outcome
    elif call.done:
        ran = call.verdict in ("allowed", "approved")
        status = "succeeded" if call.ok else "failed" if ran else "refused"
    elif call.state in (CallStatus.UNKNOWN, CallStatus.LOST):
        status = "unknown"
    elif call.state in (CallStatus.RUNNING, CallStatus.DELEGATED, CallStatus.IN_WORKFLOW):
        status = "failed" if task.status.ended else "running"
    elif task.status.ended:
        status = "refused"
    result = call.result if call.done else None
    cost = call.cost.as_cost(call.duration_ms)
    return Execution(call.n, call.name, call.arguments, status, call.verdict, result, cost)
