"""Each stored wait can end, and a task that has one uses no engine."""

from collections.abc import Iterator

from delta_agents.audit.problem import Problem
from delta_agents.governance.status import Status
from delta_agents.governance.waits import WaitReason
from delta_agents.store.driver import Tx
from delta_agents.store.tasks import signal_rows, wait_rows
from delta_agents.store.tasks.task import Task

_ORPHANED_WAITS = (
    "SELECT target_id FROM waits w WHERE NOT EXISTS (SELECT 1 FROM tasks t"
    " WHERE t.id = w.target_id AND t.key = w.key AND t.ended_at IS NULL)"
    " AND NOT EXISTS (SELECT 1 FROM schedules s WHERE s.id = w.target_id)"
    " AND NOT EXISTS (SELECT 1 FROM messages m WHERE m.id = w.target_id AND m.is_goal = 2"
    " AND m.unsent_at IS NULL) LIMIT 100"
)
_GOALS_WITHOUT_TIMER = (
    "SELECT id FROM messages m WHERE is_goal = 2 AND unsent_at IS NULL"
    " AND NOT EXISTS (SELECT 1 FROM waits w WHERE w.target_id = m.id) LIMIT 100"
)
_SCHEDULES_WITHOUT_TIMER = (
    "SELECT id FROM schedules s WHERE next_at <= last_at OR NOT EXISTS (SELECT 1 FROM waits w"
    " WHERE w.target_id = s.id AND w.key = s.key AND w.due_at = s.next_at) LIMIT 100"
)


def check_wait(tx: Tx, task: Task) -> Iterator[Problem]:
    if task.status.ended:
        return
    wait = task.wait
    if wait_rows.read_trigger(tx, task.id) != ((wait.topic, wait.due_at) if wait else (None, None)):
        yield Problem("wait", task.id, "Its wait's topic or due time differs from the waits table.")
    if wait and task.status is Status.RUNNING:
        yield Problem("wait", task.id, f"It is running, but has a wait for {wait.reason}.")
    if wait and wait.reason.policy.status is Status.WAITING:
        has_call = task.ledger.has_call_in_flight
        if not has_call and (task.owner or task.runnable or task.clock_running):
            yield Problem("wait", task.id, "It is waiting, but has an engine or a running clock.")
    if wait and wait.reason is WaitReason.SIGNAL:
        signal = signal_rows.find_oldest(tx, task.tree, wait.subject or "", [task.id])
        if signal and signal.created_at <= (wait.due_at or signal.created_at):
            yield Problem("wait", task.id, "It waits for a signal that has already arrived.")


def find_orphaned_waits(tx: Tx) -> Iterator[Problem]:
    for (target_id,) in tx.fetch_all(_ORPHANED_WAITS):
        yield Problem("wait", target_id, "It has a row in the waits table, but is not active.")
    for (schedule_id,) in tx.fetch_all(_SCHEDULES_WITHOUT_TIMER):
        yield Problem("wait", schedule_id, "It has no timer for an occurrence after its last one.")
    for (goal_id,) in tx.fetch_all(_GOALS_WITHOUT_TIMER):
        yield Problem("wait", goal_id, "The goal has a start time, but no row in the waits table.")
