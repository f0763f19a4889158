"""The roster, computed from tasks and messages and never stored."""

from typing import NamedTuple

from delta_agents import limits
from delta_agents.records import Overload
from delta_agents.store.driver import Tx
from delta_agents.store.tasks.task_rows import ACTIVE_IN_KEY, FACT_KEYS
from delta_agents.text import load_json


class Load(NamedTuple):
    task_id: str
    status: str
    goal: str
    phase: str | None
    active_subtasks: int
    queued: int
    code: str | None = None
    reason: str | None = None
    waiting_until: int | None = None

    @property
    def overloaded(self) -> bool:
        return self.active_subtasks >= limits.SUBTASK_SLOTS or self.queued > 0


def read_loads_by_agent(tx: Tx, key: str, excluded_task_id: str = "") -> dict[str, Load]:
    """The load of each busy agent. An agent with no task has no queue either."""
    rows = tx.fetch_all(
        "SELECT t.agent, t.id, t.status, t.goal, t.facts,"
        " (SELECT count(*) FROM delegations d WHERE d.parent_id = t.id AND d.funded = 1),"
        " (SELECT count(*) FROM delegations d WHERE d.parent_id = t.id AND d.funded = 0)"
        " + (SELECT count(*) FROM messages m WHERE m.key = t.key AND m.recipient = t.agent"
        " AND m.is_goal = 1 AND m.read_at IS NULL AND m.unsent_at IS NULL)"
        f" FROM tasks t WHERE {ACTIVE_IN_KEY} AND slot = '' AND agent <> ?",
        (key, excluded_task_id),
    )
    loads = {}
    for agent, task_id, status, goal, stored_facts, active, queued in rows:
        facts = FACT_KEYS.decode_fields(load_json(stored_facts))
        loads[agent] = Load(
            task_id, status, load_json(goal), facts.get("phase"), active, queued,
            facts.get("code"), facts.get("reason"), facts.get("waiting_until"),
        )  # fmt: skip
    return loads


def list_overloads(tx: Tx, key: str | None, limit: int) -> list[Overload]:
    """Longest queue first. It reads the queues, so its cost does not grow with idle tasks."""
    rows = tx.fetch_all(
        "SELECT agent, key, sum(queued), sum(active), sum(unclaimed) FROM ("
        " SELECT key, recipient AS agent, 1 AS queued, 0 AS active, 0 AS unclaimed FROM messages"
        " WHERE is_goal = 1 AND read_at IS NULL AND unsent_at IS NULL"
        " UNION ALL SELECT key, parent_agent, 1 - funded, funded, 0 FROM delegations"
        " UNION ALL SELECT key, agent, 0, 0, 1 FROM tasks"
        " WHERE runnable = 1 AND status || '' = 'running'"
        f") AS loads {'' if key is None else 'WHERE key = ?'} GROUP BY agent, key"
        " HAVING sum(queued + unclaimed) > 0 OR sum(active) >= ?"
        " ORDER BY sum(queued) DESC, agent, key LIMIT ?",
        (*(() if key is None else (key,)), limits.SUBTASK_SLOTS, limit),
    )
    return [
        Overload(agent, row_key or None, queued, active, bool(unclaimed))
        for agent, row_key, queued, active, unclaimed in rows
    ]
