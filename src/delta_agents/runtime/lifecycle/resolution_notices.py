"""Notifying a model of how an unknown outcome was resolved, or how a deferred call ended.

Sent messages never change, so the resolution is a new message in the model's next request.
"""

from collections.abc import Collection

from delta_agents.governance.status import Status
from delta_agents.runtime.journal import entries, model_text, reader
from delta_agents.runtime.journal.call_state import CallStatus
from delta_agents.runtime.journal.loader import load_projection
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.history.notices import Notice, get_recipient, insert_notices, list_notices
from delta_agents.store.tasks.decision_rows import DecisionRow
from delta_agents.store.tasks.task import Task
from delta_agents.text import dump_json, truncate_text

_NOTICES_PER_REQUEST = 8
_RESULT_LENGTH = 2000


def is_conversation_turn(unit_of_work: UnitOfWork, root: Task) -> bool:
    """Whether the model will see this root task again in its agent's later tasks."""
    profile = unit_of_work.find_conversation_profile(root)
    return bool(profile and profile.history and root.key)


def queue_notices(
    unit_of_work: UnitOfWork, task: Task, unknown: DecisionRow, outcome: entries.Resolution
) -> None:
    """Queue a notice for each model that has seen the call as unknown. `task` has the call."""
    lineage = unit_of_work.get_lineage(task)
    root, call = lineage[-1], load_projection(unit_of_work, task).calls[unknown.call]
    recipients: list[tuple[str, bool]] = []
    if root.status not in (Status.COMPLETED, Status.ABORTED):
        # It is running again if `outcome` contradicts an earlier `happened=False`.
        if call.done or call.state is CallStatus.RUNNING:
            recipients += [(get_recipient(member), False) for member in lineage]
        elif task.status.ended and not (task.code or "").startswith("parent_"):
            # Its parent received a failure. A task that a retry resumes gets the result.
            recipients += [(get_recipient(member), False) for member in lineage[1:]]
    # The task of a deferred call reports when it ends.
    if is_conversation_turn(unit_of_work, root) and not (root.slot and not root.status.ended):
        recipients.append((root.conversation_agent, True))
    result, happened = outcome.result, outcome.is_success
    text = model_text.describe_resolution(
        call.name, call.arguments, happened, result.text if result else None
    )
    notices = (
        Notice(unknown.id, agent, root.tree, int(for_conversation), call.name, int(happened), text)
        for agent, for_conversation in recipients
    )
    insert_notices(unit_of_work.tx, task.key, notices)
    if recipients:
        for member in unit_of_work.active.values():
            member.guarded = True


def select_notices(unit_of_work: UnitOfWork, task: Task) -> tuple[list[str], list[Notice]]:
    """The texts for the next request of `task`, and the notices to delete once it has them."""
    pending = list_notices(unit_of_work.tx, task)
    unknown_ids = list(dict.fromkeys(pending_item.unknown_id for pending_item in pending))[
        :_NOTICES_PER_REQUEST
    ]
    selected = [pending_item for pending_item in pending if pending_item.unknown_id in unknown_ids]
    return [
        selected_notice.text for selected_notice in selected if _is_unseen(selected_notice, task)
    ], selected


def has_unsent_confirmation(
    unit_of_work: UnitOfWork, task: Task, action_names: Collection[str]
) -> bool:
    """Whether a model in the lineage chose its calls without knowing that this action happened."""
    return any(
        notice.happened
        and notice.action in action_names
        and _is_unseen(notice, member)
        and "workflow" not in reader.read_task_spec(unit_of_work.tx, member)
        for member in unit_of_work.get_lineage(task)
        for notice in list_notices(unit_of_work.tx, member)
    )


def _is_unseen(notice: Notice, task: Task) -> bool:
    """The calling tree needs no conversation notice: it has its own, or the call's result."""
    return not (notice.for_conversation and notice.tree == task.tree)


def queue_deferred_outcome(unit_of_work: UnitOfWork, task: Task, reason: str | None) -> None:
    """Queue the outcome of a deferred call, whose task is ending, for its conversation."""
    (call,) = load_projection(unit_of_work, task).calls
    if call.done:
        verb = "was approved and ran" if call.admitted else "did not run"
        outcome = f"{verb}. Result: {dump_json(truncate_text(call.result, _RESULT_LENGTH))}"
    elif call.admitted and call.state is not CallStatus.NEW:
        outcome = f"was approved and started, but its outcome is unknown. {reason}"
    else:
        outcome = f"did not run. {reason}"
    text = (
        f"The call {call.name} {truncate_text(call.arguments, 300)} that awaited approval {outcome}"
    )
    notice = Notice(task.id, task.conversation_agent, task.tree, 1, call.name, int(call.ok), text)
    insert_notices(unit_of_work.tx, task.key, [notice])
    for member in unit_of_work.active.values():
        member.guarded = True
