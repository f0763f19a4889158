"""Callers who wait for a task or a queued goal to change."""

import asyncio
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

from delta_agents.runtime.journal import entries
from delta_agents.store.driver import Tx
from delta_agents.store.tasks import task_rows
from delta_agents.store.tasks.task import Task
from delta_agents.store.teams import mail

Completion = tuple[Task, entries.TaskOutcome]
"""A task that completed in this engine, and its outcome, which save its caller a query."""
_CHUNK_SIZE = 500


class Watchers[Value = Completion]:
    """The engine's topics are a task's id, a message's id, or a stalled task's key and agent."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, dict[asyncio.Future[Value | None], None]] = {}

    @contextmanager
    def watch_topics(self, *topics: Hashable) -> Iterator[asyncio.Future[Value | None]]:
        """Start watching before reading the state, so that no intermediate change is missed."""
        future: asyncio.Future[Value | None] = asyncio.get_running_loop().create_future()
        for topic in topics:
            self._waiting.setdefault(topic, {})[future] = None
        try:
            yield future
        finally:
            for topic in topics:
                del self._waiting[topic][future]
                if not self._waiting[topic]:
                    del self._waiting[topic]

    def notify_topics(self, topics: Iterable[Hashable], value: Value | None = None) -> None:
        for topic in topics:
            for future in self._waiting.get(topic, ()):
                if not future.done():
                    future.set_result(value)

    def list_topics(self) -> list[Hashable]:
        return list(self._waiting)


def find_changed_topics(tx: Tx, topics: list[Hashable]) -> list[str]:
    """Return the topics that another process has changed."""
    found: list[str] = []
    for prefix, query in (("task_", task_rows.filter_stopped), ("msg_", mail.find_dequeued_goals)):
        ids = [topic for topic in topics if isinstance(topic, str) and topic.startswith(prefix)]
        for start in range(0, len(ids), _CHUNK_SIZE):
            found += query(tx, ids[start : start + _CHUNK_SIZE])
    return found
