"""Agents' memories, searched by the database's own full-text index."""

from collections.abc import Iterator
from typing import Any

from delta_agents.records import Memory, to_datetime
from delta_agents.store.driver import Tx, format_placeholders
from delta_agents.text import compute_digest, dump_json, load_json
lazy from delta_agents.search_terms import iter_search_terms

_QUERY_TERMS = 64
_SELECT = "SELECT n, id, created_at, text FROM memories WHERE key = ? AND agent = ?"


def add_memory(
    tx: Tx, memory_id: str, key: str, agent: str, text: str, now: int, task_id: str
) -> Memory:
    tx.execute(
        "INSERT INTO memories (id, key, agent, created_at, text, terms, task_id)"
        " VALUES (?, ?, ?, ?, ?, ?, ?)",
        (
            memory_id,
            key,
            agent,
            now,
            dump_json(text),
            " ".join(_iter_terms(key, agent, text)),
            task_id,
        ),
    )
    return Memory(memory_id, agent, key or None, text, to_datetime(now))


def find_memory(tx: Tx, key: str, agent: str, memory_id: str) -> Memory | None:
    return next(iter(_select_memories(tx, key, agent, "AND id = ?", memory_id).values()), None)


def find_author(tx: Tx, memory_id: str) -> str | None:
    """The id of the task that stored the memory, if that was recorded."""
    row = tx.fetch_one("SELECT task_id FROM memories WHERE id = ?", (memory_id,))
    return row[0] if row else None


def search_memories(tx: Tx, key: str, agent: str, query: str, limit: int) -> list[Memory]:
    terms = list(dict.fromkeys(_iter_terms(key, agent, query[:10_000])))[:_QUERY_TERMS]
    ranked = tx.search_memories(terms, limit) if terms else []
    if not ranked:
        return []
    rows = tx.fetch_all(
        f"SELECT n, id, created_at, text, key, agent FROM memories"
        f" WHERE n IN ({format_placeholders(ranked)})",
        ranked,
    )
    memories_by_id = {
        row[0]: _build_memory(key, agent, row) for row in rows if row[4:] == (key, agent)
    }
    return [memories_by_id[n] for n in ranked if n in memories_by_id]


def list_newest(tx: Tx, key: str, agent: str, before: int, limit: int) -> dict[int, Memory]:
    return _select_memories(tx, key, agent, "AND n < ? ORDER BY n DESC LIMIT ?", before, limit)


def remove_memory(tx: Tx, memory_id: str) -> None:
    tx.execute("DELETE FROM memories WHERE id = ?", (memory_id,))


def _select_memories(
    tx: Tx, key: str, agent: str, sql_suffix: str, *parameters: Any
) -> dict[int, Memory]:
    rows = tx.fetch_all(f"{_SELECT} {sql_suffix}", (key, agent, *parameters))
    return {row[0]: _build_memory(key, agent, row) for row in rows}


def _build_memory(key: str, agent: str, row: tuple[Any, ...]) -> Memory:
    return Memory(row[1], agent, key or None, load_json(row[3]), to_datetime(row[2]))


def _iter_terms(key: str, agent: str, text: str) -> Iterator[str]:
    """Letters and digits only, so that any text is a valid query on either database.

    Each term starts with a digest of its owner, so a search never reads another key's entries.
    """
    owner = compute_digest(agent, key)[:12]
    return (owner + term for term in iter_search_terms(text))
