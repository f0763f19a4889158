"""Storing and recalling memories on a task's `memory` budget."""

from delta_agents.errors import InvalidArgumentError
from delta_agents.governance.amount import Amount
from delta_agents.governance.ledger import Shortfall
from delta_agents.governance.sizing import UNLIMITED
from delta_agents.records import Memory
from delta_agents.runtime.journal import entries
from delta_agents.runtime.lifecycle.settlement import charge_task
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.validation import check_size
from delta_agents.store.tasks.task import Task
from delta_agents.store.teams import memories
from delta_agents.text import count_bytes, replace_surrogates


def store_memory(
    unit_of_work: UnitOfWork, task: Task, memory_id: str, text: str
) -> Memory | Shortfall:
    if not isinstance(text, str) or not text.strip():
        raise InvalidArgumentError("a memory must be text that is not empty")
    check_size(text, "the memory", unit_of_work.services.settings.max_payload_bytes)
    text = replace_surrogates(text)
    return _charge_memory(unit_of_work, task, count_bytes(text)) or memories.add_memory(
        unit_of_work.tx, memory_id, task.key, task.agent, text, unit_of_work.now, task.id
    )


def recall_memories(
    unit_of_work: UnitOfWork, task: Task, query: str, limit: int
) -> list[Memory] | Shortfall:
    if not isinstance(query, str):
        raise InvalidArgumentError("the query must be text")
    matches = memories.search_memories(
        unit_of_work.tx, task.key, task.agent, replace_surrogates(query), limit
    )
    return _take_affordable(unit_of_work, task, matches)


def list_newest_memories(
    unit_of_work: UnitOfWork, task: Task, limit: int
) -> list[Memory] | Shortfall:
    matches = memories.list_newest(unit_of_work.tx, task.key, task.agent, UNLIMITED, limit)
    return _take_affordable(unit_of_work, task, list(matches.values()))


def _take_affordable(
    unit_of_work: UnitOfWork, task: Task, matches: list[Memory]
) -> list[Memory] | Shortfall:
    """Charge for and return the longest prefix of `matches` that the `memory` budget covers."""
    size = sum(count_bytes(memory.text) for memory in matches)
    while len(matches) > 1 and task.ledger.find_shortfall(Amount(memory=size)):
        size -= count_bytes(matches.pop().text)
    return _charge_memory(unit_of_work, task, size) or matches


def _charge_memory(unit_of_work: UnitOfWork, task: Task, size: int) -> Shortfall | None:
    cost = Amount(memory=size)
    if shortfall := task.ledger.find_shortfall(cost):
        return shortfall
    charge_task(unit_of_work, task, cost)
    unit_of_work.append_entry(task, entries.MemoryUsed(cost=cost))
    return None
