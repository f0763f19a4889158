"""Chooses the tools that a task's model is offered."""

from delta_agents.runtime.journal.projection import TaskProjection
from delta_agents.runtime.prompts.context_access import get_history_option
from delta_agents.runtime.registry.agents import ResolvedAgent, ResolvedTools
from delta_agents.runtime.registry.builtins import ToolConditions
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.tasks.task import Task


def resolve_tools(
    unit_of_work: UnitOfWork, task: Task, projection: TaskProjection, resolved_agent: ResolvedAgent
) -> ResolvedTools:
    agent, task_spec, directory = resolved_agent.agent, projection.task_spec, unit_of_work.directory
    has_history = bool(get_history_option(unit_of_work, task, agent))
    can_hand_off = not task.parent_id and (task.conversation or agent.handoffs)
    conditions = ToolConditions(
        agent,
        tuple(task_spec["scope"].get(task.agent, ())),
        has_peers=bool(directory.get_peers(task.agent)),
        is_below_max_depth=task.depth < unit_of_work.services.settings.max_depth,
        handoff_targets=(
            directory.list_handoff_targets(task.agent, task.conversation_agent)
            if can_hand_off
            else ()
        ),
        # The tools of a conversation must not change with one turn's budget or attachments.
        may_have_money=has_history or task.ledger.budget.money is not None,
        may_have_attachments=has_history or "attachments" in task_spec,
        may_have_long_input=has_history or task.has_mail or projection.has_read_mail,
    )
    return resolved_agent.resolve_tools(conditions)
