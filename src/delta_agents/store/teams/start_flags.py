"""Reads the flags that a new task inherits from its key, in one PostgreSQL round trip."""

from delta_agents.store.driver import Tx
from delta_agents.store.history import notices
from delta_agents.store.tasks.guards import get_conversation_scope
from delta_agents.store.tasks.task import Task
from delta_agents.store.teams import mail

_SELECT = (
    f"SELECT EXISTS (SELECT 1 FROM messages WHERE {mail.WAITING}),"
    " EXISTS (SELECT 1 FROM unknown_outcomes WHERE key = ? AND state = 'unknown')"
    f" OR EXISTS (SELECT 1 FROM resolution_notices WHERE {notices.VISIBLE})"
    " OR EXISTS (SELECT 1 FROM guards WHERE tree = ?)"
)


def load_start_flags(tx: Tx, task: Task) -> None:
    """Set `has_mail`, and `guarded` if an unknown outcome, a notice or a guard may affect it."""
    key, scope = task.key, get_conversation_scope(task)
    [(has_mail, needs_guarding)] = tx.fetch_all(
        _SELECT, (key, task.agent, 0, key, key, task.tree, scope)
    )
    task.has_mail, task.guarded = bool(has_mail), task.guarded or bool(needs_guarding)
