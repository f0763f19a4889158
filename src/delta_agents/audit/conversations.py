"""Checks of handoffs and of conversation state."""

from collections.abc import Iterator
from contextlib import suppress

from delta_agents import limits
from delta_agents.audit.problem import Problem
from delta_agents.audit.reading import DECODE_ERRORS, iter_entries, iter_rows
from delta_agents.store.driver import Tx
from delta_agents.store.history import handoff_rows
from delta_agents.store.tasks.task import Task
from delta_agents.text import load_json

_UNPAIRED_CHANGES = (
    "SELECT t.id, j.seq FROM journal j JOIN tasks t ON t.n = j.task WHERE j.kind = 'state_changed'"
    " AND NOT EXISTS (SELECT 1 FROM journal r WHERE r.task = j.task AND r.seq = j.seq - 1"
    " AND r.kind = 'call_finished') AND NOT EXISTS (SELECT 1 FROM journal r WHERE r.task = j.task"
    " AND r.seq < j.seq AND r.kind = 'call_lost') LIMIT 100"
)


def check_handoffs(tx: Tx, task: Task) -> Iterator[Problem]:
    if not task.conversation:
        return
    agents: list[str] = []
    for seq, kind, data in iter_entries(tx, task):
        if kind == "created":
            agents.append(data["agent"])
        elif kind == "handed_off":
            if data["from"] != agents[-1]:
                yield Problem("handoff", task.id, f"Entry {seq} hands off for another agent.")
            agents.append(data["to"])
    if task.agent != agents[-1]:
        yield Problem("handoff", task.id, f"Its agent is {task.agent}, and should be {agents[-1]}.")
    if len(agents) > limits.HANDOFFS_PER_TASK + 1:
        yield Problem("handoff", task.id, f"It has over {limits.HANDOFFS_PER_TASK} handoffs.")
    if task.key and len(agents) > 1 and not task.status.ended:
        active_agent = handoff_rows.find_active_agent(tx, task.key, task.conversation)
        if (active_agent or task.conversation) != task.agent:
            yield Problem("handoff", task.id, f"Later goals would not go to {task.agent}.")


def check_states(tx: Tx) -> Iterator[Problem]:
    """Each state is a JSON object, and each change of one comes with its call's result."""
    for key, text in iter_rows(tx, "SELECT key, fields FROM conversation_states", {"key": 0}):
        with suppress(*DECODE_ERRORS):
            if isinstance(load_json(text), dict):
                continue
        yield Problem("state", f"key {key!r}", "Its conversation state is not a JSON object.")
    for task_id, seq in tx.fetch_all(_UNPAIRED_CHANGES):
        yield Problem("state", task_id, f"Entry {seq} changes the state without a call's result.")
