"""Goals with a start time. Until then one is a message, which uses neither agent nor account."""

from delta_agents.governance.waits import Wait, WaitReason
from delta_agents.runtime.journal.task_spec import TaskSpec
from delta_agents.runtime.lifecycle.routing import reroute_message
from delta_agents.runtime.lifecycle.start import start_next_goal, store_goal_message
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.tasks import wait_rows
from delta_agents.store.teams import mail

START_MESSAGE = "Waits for its start time."


def schedule_goal(unit_of_work: UnitOfWork, task_spec: TaskSpec) -> mail.MessageRow:
    """Store a goal that joins its agent's queue at `task_spec["start_at"]`."""
    goal = store_goal_message(unit_of_work, task_spec, mail.SCHEDULED_GOAL, None, None)
    wait = Wait(WaitReason.TIMER, START_MESSAGE, due_at=task_spec["start_at"])
    wait_rows.insert_wait(unit_of_work.tx, unit_of_work.key, goal.id, wait)
    unit_of_work.schedule_timer(task_spec["start_at"])
    return goal


def enqueue_scheduled_goal(unit_of_work: UnitOfWork, goal_id: str) -> None:
    tx = unit_of_work.tx
    if mail.enqueue_scheduled(tx, goal_id) and (goal := mail.find_message(tx, goal_id)):
        start_next_goal(unit_of_work, reroute_message(unit_of_work, goal))
        unit_of_work.topics.append(goal_id)
