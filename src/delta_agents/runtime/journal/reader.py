"""Reading journal rows as typed entries and as public events."""

from typing import cast

from delta_agents.governance.ledger import format_axis_names
from delta_agents.records import Event, to_datetime
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.task_spec import TaskSpec
from delta_agents.store.driver import Row, Tx
from delta_agents.store.tasks import journal
from delta_agents.store.tasks.task import Task
from delta_agents.store.tasks.task_rows import FACT_KEYS
from delta_agents.text import load_json


def read_entries(tx: Tx, task: Task, after_seq: int = 0) -> list[tuple[entries.Entry, int]]:
    """Return each entry after `after_seq`, with its time in epoch milliseconds."""
    rows = journal.read_entries(tx, task, after_seq)
    return [(entries.decode_entry(kind, data), at) for kind, data, at in rows]


def read_journals(tx: Tx, tasks: list[Task]) -> dict[int, list[entries.Entry]]:
    """Return all entries of `tasks`, by task number."""
    journals = journal.read_journals(tx, [task.n for task in tasks])
    return {n: [entries.decode_entry(*row) for row in rows] for n, rows in journals.items()}


def read_task_spec(tx: Tx, task: Task) -> TaskSpec:
    return entries.TaskCreated.from_stored(journal.read_entry(tx, task, 1)).spec


def read_end_entry(tx: Tx, task: Task) -> entries.EndEntry:
    """Return the entry that ended `task`, which must have ended."""
    data = journal.read_entry(tx, task, task.end_seq)
    return cast(entries.EndEntry, entries.decode_entry(task.status.value, data))


def build_event(row: Row) -> Event:
    """Return the event of a journal row, without the private fields of its entry."""
    event_id, task_id, seq, root_id, agent, key, kind, at, text, facts = row
    if facts:
        earlier_agents = FACT_KEYS.decode_fields(load_json(facts)).get("earlier_agents", ())
        agent = next((name for last_seq, name in earlier_agents if seq <= last_seq), agent)
    data = load_json(text)
    for private_key in entries.ENTRY_CLASSES.get(kind, entries.Entry).private_keys:
        data.pop(private_key, None)
    if kind == entries.TaskCreated.kind:
        data["budget"] = format_axis_names(data["budget"])
    return Event(event_id, task_id, seq, root_id, agent, key or None, kind, to_datetime(at), data)
