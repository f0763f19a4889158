"""The active agent of a conversation, and the rows that a handoff reassigns."""

from delta_agents.store.driver import Tx
from delta_agents.text import dump_json


def find_active_agent(tx: Tx, key: str, agent: str) -> str | None:
    row = tx.fetch_one(
        "SELECT active_agent FROM handoffs WHERE key = ? AND agent = ?", (key, agent)
    )
    return row[0] if row else None


def set_active_agent(tx: Tx, key: str, agent: str, active_agent: str) -> None:
    tx.execute("DELETE FROM handoffs WHERE key = ? AND agent = ?", (key, agent))
    if active_agent != agent:
        tx.execute(
            "INSERT INTO handoffs (key, agent, active_agent) VALUES (?, ?, ?)",
            (key, agent, active_agent),
        )


def readdress_goal(tx: Tx, message_id: str, recipient: str, task_spec: object) -> None:
    tx.change_one(
        "UPDATE messages SET recipient = ?, assignment = ? WHERE id = ? AND read_at IS NULL",
        (recipient, dump_json(task_spec), message_id),
    )
