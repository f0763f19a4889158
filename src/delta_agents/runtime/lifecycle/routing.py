"""Routing the goals of a conversation to its active agent after a handoff."""

from delta_agents.governance.sizing import UNLIMITED
from delta_agents.runtime.journal.task_spec import TaskSpec
from delta_agents.runtime.registry.directory import Directory
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.driver import Tx
from delta_agents.store.history import handoff_rows
from delta_agents.store.teams import mail
from delta_agents.text import load_json


def get_active_agent(tx: Tx, directory: Directory, key: str, agent: str) -> str:
    """The agent that answers goals for `agent`. A deploy that removes a handoff ends it."""
    profile = directory.profiles.get(agent)
    if not key or (profile and not profile.handoffs):
        return agent
    active_agent = handoff_rows.find_active_agent(tx, key, agent) or agent
    return agent if directory.is_handoff_removed(agent, active_agent) else active_agent


def route_goal(unit_of_work: UnitOfWork, spec: TaskSpec) -> TaskSpec:
    """Return `spec`, addressed to the active agent of its conversation."""
    if not (unit_of_work.key and (agent := get_conversation_agent(spec))):
        return spec
    recipient = get_active_agent(unit_of_work.tx, unit_of_work.directory, unit_of_work.key, agent)
    if recipient == spec["agent"]:
        return spec
    return {**spec, "agent": recipient, "conversation": agent}


def reroute_message(unit_of_work: UnitOfWork, goal: mail.MessageRow) -> str:
    """Move a stored goal to the queue of its conversation's active agent, and return that name."""
    spec = route_goal(unit_of_work, load_json(goal.task_spec or ""))
    if spec["agent"] != goal.recipient:
        handoff_rows.readdress_goal(unit_of_work.tx, goal.id, spec["agent"], spec)
        unit_of_work.topics.append(goal.id)
    return spec["agent"]


def switch_active_agent(unit_of_work: UnitOfWork, agent: str, old: str, new: str) -> None:
    """Route the conversation of `agent` to `new`, with the goals that are queued for `old`."""
    tx, key = unit_of_work.tx, unit_of_work.key
    handoff_rows.set_active_agent(tx, key, agent, new)
    for goal in mail.list_unread(tx, key, old, mail.QUEUED_GOAL, UNLIMITED):
        if get_conversation_agent(load_json(goal.task_spec or "")) == agent:
            reroute_message(unit_of_work, goal)


def switch_to_retried_agent(unit_of_work: UnitOfWork, spec: TaskSpec) -> str | None:
    """Return the conversation to the agent that a retry continues, since its calls are open.

    `spec` is about to start, so no turn of its conversation is active.

    Returns:
        That agent, or None if `spec` is to start where it is.
    """
    if not (unit_of_work.key and "retry_of" in spec and (first := get_conversation_agent(spec))):
        return None
    agent, directory = unit_of_work.get_task(spec["retry_of"]).agent, unit_of_work.directory
    if agent == spec["agent"] or directory.is_handoff_removed(first, agent):
        return None
    switch_active_agent(unit_of_work, first, spec["agent"], agent)
    return agent


def get_conversation_agent(spec: TaskSpec) -> str | None:
    """The agent that the goal was sent to, or None if only that agent can run it."""
    if "parent_id" in spec or "workflow" in spec:
        return None
    return spec.get("conversation", spec["agent"])
