"""Guards that prevent a tree from repeating the side effects of incomplete work.

An equal call of an idempotent action gets the earlier one's idempotency key. Any other needs
approval.
"""

import operator
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from delta_agents.definitions.action import CallTarget
from delta_agents.errors import InvalidArgumentError
from delta_agents.governance.gateway import Arguments
from delta_agents.runtime.journal.call_state import Call, CallStatus
from delta_agents.runtime.journal.loader import load_projection
from delta_agents.runtime.lifecycle.resolution_notices import (
    has_unsent_confirmation,
    is_conversation_turn,
)
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.driver import Tx
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks import guards
from delta_agents.store.tasks.decision_rows import find_blocking_unknown
from delta_agents.store.tasks.guards import Guard
from delta_agents.store.tasks.task import Task
from delta_agents.text import canonicalize_json

_MAY_RUN_VERDICTS = ("allowed", "approved", "approval_needed")


def iter_started_calls(session: TaskSession, task: Task, first_call: int = 0) -> Iterator[Call]:
    """The actions that the task and its descendants started, from one of its calls on."""
    projection = load_projection(session, task)
    for subtask in projection.subtasks.values():
        in_range = subtask.call_index >= first_call
        if in_range and subtask.task_id and (child := session.find_task(subtask.task_id)):
            yield from iter_started_calls(session, child)
    for call in projection.calls[first_call:]:
        has_started = call.admitted or call.is_undone
        if has_started and call.state is not CallStatus.NEW and not call.read_only:
            yield call


def guard_action(unit_of_work: UnitOfWork, task: Task, action: str) -> None:
    _add_guards(unit_of_work, task, [Guard(action, None, None)])


def guard_effects(unit_of_work: UnitOfWork, task: Task, effects: Iterable[Call]) -> None:
    """An undone call and the call that undid it cancel out, so neither is guarded."""
    found = (
        Guard(c.name, c.arguments, None if c.non_idempotent else c.idempotency_key)
        for c in effects
        if not (c.compensates or c).is_undone
    )
    _add_guards(unit_of_work, task, list(dict.fromkeys(found)))


def guard_repeat(unit_of_work: UnitOfWork, task: Task, call: Call) -> None:
    """An equal call needs approval in the tree, and in later turns of its conversation."""
    guard_effects(unit_of_work, task, [call])
    root = unit_of_work.get_task(task.root_id)
    if is_conversation_turn(unit_of_work, root):
        guard = Guard(call.name, call.arguments, None)
        guards.add_guards(unit_of_work.tx, guards.get_conversation_scope(root), root, [guard])


def list_conversation_guards(
    unit_of_work: UnitOfWork, task: Task, target: CallTarget, arguments: Arguments
) -> list[Guard]:
    scope = guards.get_conversation_scope(unit_of_work.get_task(task.root_id))
    found = guards.list_guards(unit_of_work.tx, scope, target.names)
    return [guard for guard in found if _is_equal(guard, target, arguments)]


def lift_conversation_guards(
    unit_of_work: UnitOfWork, task: Task, target: CallTarget, arguments: Arguments
) -> None:
    """Delete the guards of an approved repeat, which would otherwise last as long as the key."""
    scope = guards.get_conversation_scope(unit_of_work.get_task(task.root_id))
    for guard in list_conversation_guards(unit_of_work, task, target, arguments):
        guards.delete_guard(unit_of_work.tx, scope, guard)


def guard_skipped_calls(
    unit_of_work: UnitOfWork, task: Task, call: Call, rejoined: Collection[str]
) -> bool:
    """Guard earlier delegations, since a rerun's new delegation may be a reworded duplicate.

    Returns False if that is not possible yet, because such a subtask is still active.
    """
    projection = load_projection(unit_of_work, task)
    skipped = {
        ref: subtask
        for ref, subtask in projection.subtasks.items()
        if ref not in rejoined
        and projection.calls[subtask.call_index].idempotency_key == call.idempotency_key
    }
    if not projection.open_subtasks.isdisjoint(skipped):
        return False
    for subtask in skipped.values():
        # A subtask with any other status was guarded when it ended.
        if subtask.task_id and subtask.end_entry and subtask.end_entry.status == "completed":
            guard_effects(
                unit_of_work,
                task,
                iter_started_calls(unit_of_work, unit_of_work.get_task(subtask.task_id)),
            )
    return True


def check_unresolved(unit_of_work: UnitOfWork, task: Task, target: CallTarget) -> str | None:
    """Return the approval reason, for any arguments, if an earlier call is unresolved."""
    root_agent = unit_of_work.get_task(task.root_id).conversation_agent
    if unknown_id := find_blocking_unknown(unit_of_work.tx, task, root_agent, target.names):
        return f"an earlier call of {target.name} may have happened; {unknown_id} is unresolved"
    if has_unsent_confirmation(unit_of_work, task, target.names):
        return f"an earlier call of {target.name} did happen, and the model did not know that yet"
    return None


def check_duplicate(reply: Iterable[Call], call: Call, target: CallTarget) -> str | None:
    """Return the approval reason if an earlier call of the same reply has equal arguments."""
    for earlier in reply:
        if earlier is call:
            break
        # A call that is done with `approval_needed` was deferred, and runs in another task.
        was_refused = earlier.done and earlier.verdict not in _MAY_RUN_VERDICTS
        if _is_identical(earlier, call, target) and not was_refused:
            return f"the same reply already has an identical call of {target.name}"
    return None


def check_deferred(
    unit_of_work: UnitOfWork, task: Task, call: Call, target: CallTarget
) -> str | None:
    """Return the approval reason if the agent has a pending deferred call with equal arguments."""
    for other in unit_of_work.active.values():
        is_candidate = other.slot and other.agent == task.agent and other.id != task.id
        if is_candidate and _is_identical(
            load_projection(unit_of_work, other).calls[0], call, target
        ):
            return f"an identical call of {target.name} already awaits approval or is running"
    return None


def _is_identical(other: Call, call: Call, target: CallTarget) -> bool:
    if other.name not in target.names:
        return False
    keys = _get_comparison_key(other, target), _get_comparison_key(call, target)
    return any(map(operator.eq, *keys, strict=True))


def _get_comparison_key(call: Call, target: CallTarget) -> tuple[str, object]:
    """The JSON matches despite computed defaults, and the parsed value despite `5` and `5.0`."""
    if call.comparison_key is None:
        parsed = object()
        with suppress(InvalidArgumentError):
            parsed = target.parse(call.arguments)
        call.comparison_key = (
            canonicalize_json(call.proposed_arguments or call.arguments),
            parsed,
        )
    return call.comparison_key


def get_approval_reason(
    unit_of_work: UnitOfWork, task: Task, target: CallTarget, arguments: Arguments
) -> str | None:
    """Return the reason that the call requires approval, if any."""
    for guard in guards.list_guards(unit_of_work.tx, task.tree, target.names):
        if guard.arguments is None:
            return f"an earlier call of {target.name} was rejected"
        if guard.idempotency_key is None and _is_equal(guard, target, arguments):
            return f"work that did not complete may already have made this {target.name} call"
    if list_conversation_guards(unit_of_work, task, target, arguments):
        return f"an equal {target.name} call failed in an earlier turn, but may have happened"
    return None


def inherit_key(tx: Tx, task: Task, target: CallTarget, arguments: Arguments) -> str | None:
    """Each earlier call's key is inherited once, since two equal calls may both be intended."""
    for guard in guards.list_guards(tx, task.tree, target.names):
        if guard.idempotency_key and _is_equal(guard, target, arguments):
            guards.use_key(tx, task.tree, guard.idempotency_key)
            return guard.idempotency_key
    return None


def _is_equal(guard: Guard, target: CallTarget, arguments: Arguments) -> bool:
    with suppress(InvalidArgumentError):  # Its schema has changed since.
        return guard.arguments is not None and target.parse(guard.arguments) == arguments
    return False


def _add_guards(unit_of_work: UnitOfWork, task: Task, new: list[Guard]) -> None:
    if new:
        guards.add_guards(unit_of_work.tx, task.tree, task, new)
        for member in unit_of_work.active.values():
            if member.root_id == task.root_id:
                member.guarded = True
