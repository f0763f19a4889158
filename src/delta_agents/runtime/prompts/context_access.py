"""A running task's view of its messages, and changes to how it is compacted."""

from functools import partial
from typing import Any

from delta_agents.definitions.agent import Agent
from delta_agents.runtime.history.turn_loader import get_turn_limit, load_history_view
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.compaction_state import NO_COMPACTION
from delta_agents.runtime.journal.context_view import ContextView
from delta_agents.runtime.prompts.unsupported_media import can_read_media, remove_unsupported_media
from delta_agents.runtime.transaction.step import StepContext
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.history import conversations
from delta_agents.store.tasks.task import Task


def get_history_option(unit_of_work: UnitOfWork, task: Task, agent: Agent[Any]) -> bool | int:
    """The `history` of the conversation's first agent, or False unless `task` is a keyed root."""
    if task.parent_id or task.slot or not task.key:
        return False
    profile = unit_of_work.find_conversation_profile(task) if task.conversation else None
    return (profile or agent).history


def get_task_turn_limit(step: StepContext) -> int:
    """Return the number of earlier turns in the task's requests."""
    return get_turn_limit(get_history_option(step.unit_of_work, step.task, step.agent.agent))


def get_view(step: StepContext) -> ContextView:
    """The task's view, up to date with its journal."""
    projection = step.projection
    if view := projection.view:
        view.sync_messages()
        return view
    if turn_limit := get_task_turn_limit(step):
        task = step.task
        cached = step.unit_of_work.services.conversations.take_value(
            (task.key, task.conversation_agent)
        )
        view = load_history_view(step.unit_of_work, task, turn_limit, cached)
        projection.log.ordinal = task.n
        if task.retry_of:
            view = _inherit_compaction(step, view)
    else:
        # Positions with an ordinal above 0 date from a deploy in which the agent had history.
        had_history = (
            max(projection.compaction.results_before, projection.compaction.kept_from)[0] > 0
        )
        view = ContextView(NO_COMPACTION if had_history else projection.compaction)
    view.add_turn(projection.log)
    view = remove_unsupported_media(
        view, projection.turn, partial(can_read_media, step.agent.models)
    )
    projection.view = view
    return view


def _inherit_compaction(step: StepContext, view: ContextView) -> ContextView:
    """Move the compaction boundaries inside the retried turn to that turn's new ordinal.

    Otherwise its removed messages would return, bounded by usage that was reported without them.
    """
    task, current = step.task, view.compaction
    last_ordinal = view.turns[-1].ordinal if view.turns else 0
    results_before, kept_from = (
        (task.n, index) if ordinal > last_ordinal and index else (ordinal, index)
        for ordinal, index in (current.results_before, current.kept_from)
    )
    moved = current._replace(results_before=results_before, kept_from=kept_from)
    if moved == current:
        return view
    conversations.save_compaction(
        step.unit_of_work.tx, task.key, task.conversation_agent, moved.to_stored()
    )
    return view.apply_compaction(moved)


def record_compaction(step: StepContext, entry: entries.CompactionEntry) -> None:
    """Journal a change of compaction, which also applies to the conversation's later turns."""
    view, task, compaction = get_view(step), step.task, entry.compaction
    step.append_entry(entry)
    if view.revision is not None:
        conversations.save_compaction(
            step.unit_of_work.tx, task.key, task.conversation_agent, compaction.to_stored()
        )
    step.projection.view = (
        None if compaction is NO_COMPACTION else view.apply_compaction(compaction)
    )
