"""Determines whether a value is trusted in a task, and the origin of an untrusted value."""

from collections.abc import Hashable, Iterator
from functools import partial

from delta_agents.governance.provenance import Source, SourceIndex, Trust
from delta_agents.governance.value_matching import Value
from delta_agents.runtime.provenance.journal_sources import JournalSources
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.history import conversations
from delta_agents.store.tasks import task_rows
from delta_agents.store.tasks.task import Task
from delta_agents.store.teams import memories

_MAX_RELAYS = 16
"""The maximum number of other trees that one value is traced through, via mail and memory."""
_MEMORIES_SEARCHED = 10


class SourceLookup:
    """Trust belongs to values, not to the texts that carry them.

    A task shares the sources of its tree, or of its whole conversation. So a trusted value stays
    trusted when a model passes it on, and passing on any other value changes nothing.
    """

    def __init__(self, unit_of_work: UnitOfWork, task: Task) -> None:
        self._unit_of_work = unit_of_work
        self._task = task
        self._loaded: dict[str, JournalSources] = {}

    def is_trusted(self, value: Value) -> bool:
        pending, visited = [self._task], set[JournalSources]()
        while pending and len(visited) <= _MAX_RELAYS:
            sources = self._load_sources(pending.pop())
            if sources in visited:
                continue
            visited.add(sources)
            if sources.index.is_trusted(value):
                return True
            authors = {source.author_task_id for source in self._iter_carriers(sources, value)}
            pending += filter(
                None, map(self._unit_of_work.find_task, sorted(filter(None, authors)))
            )
        return False

    def find_origin(self, value: Value) -> Source | None:
        """The earliest untrusted text that has the value."""
        return next(self._iter_carriers(self._load_sources(self._task), value), None)

    def _iter_carriers(self, sources: JournalSources, value: Value) -> Iterator[Source]:
        yield from sources.index.iter_untrusted(value)
        notes, tx = SourceIndex(), self._unit_of_work.tx
        for agent in sorted(sources.memory_readers):
            for memory in memories.search_memories(
                tx, self._task.key, agent, str(value), _MEMORIES_SEARCHED
            ):
                author = memories.find_author(tx, memory.id)
                notes.add_source(Source("a memory", memory.text, Trust.NONE, author_task_id=author))
        yield from notes.iter_untrusted(value)

    def _load_sources(self, task: Task) -> JournalSources:
        if task.root_id not in self._loaded:
            self._loaded[task.root_id] = self._update_sources(task)
        return self._loaded[task.root_id]

    def _update_sources(self, task: Task) -> JournalSources:
        unit_of_work, services = self._unit_of_work, self._unit_of_work.services
        unit_of_work.flush_changes()
        tx, root = unit_of_work.tx, unit_of_work.get_task(task.root_id)
        profile = unit_of_work.find_conversation_profile(root)
        first_n = None
        if task.key and profile and profile.history:
            start_after = conversations.get_conversation(
                tx, task.key, root.conversation_agent
            ).start_after
            first_n = task_rows.find_first_number(tx, task.key, start_after)
        if first_n is not None and first_n <= root.n:
            # Clearing, pruning and erasing all change the first task, and so start a new index.
            sources = self._take_sources((task.key, root.conversation_agent, first_n))
            tasks = task_rows.list_by_key(tx, task.key, max(sources.first_unread_task_n, first_n))
        else:
            sources, tasks = self._take_sources(root.tree), self._list_tree(root)
        sources.read_journals(tx, tasks)
        for name in sources.agents & services.agents.keys():
            instructions = services.agents[name].agent.instructions
            sources.index.add_source(Source("the instructions", instructions, Trust.CALLER))
        return sources

    def _take_sources(self, scope: Hashable) -> JournalSources:
        unit_of_work, cache = self._unit_of_work, self._unit_of_work.services.source_indexes
        sources = unit_of_work.checkouts.get(scope)
        if not isinstance(sources, JournalSources):
            cached = cache.take_value(scope)
            sources = cached if isinstance(cached, JournalSources) else JournalSources()
            unit_of_work.checkouts[scope] = sources
            unit_of_work.after_commit(partial(self._put_sources, scope, sources))
        return sources

    def _put_sources(self, scope: Hashable, sources: JournalSources) -> None:
        cache = self._unit_of_work.services.source_indexes
        cache.put_value(scope, sources, sources.index.size_bytes)

    def _list_tree(self, root: Task) -> list[Task]:
        """With the trees of the tasks that `root` retries."""
        tasks = [root, *task_rows.list_subtasks(self._unit_of_work.tx, root.id)]
        if root.retry_of:
            tasks += self._list_tree(self._unit_of_work.get_task(root.retry_of))
        return tasks
