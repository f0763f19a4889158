"""One transaction's view of a key's tasks: each is loaded once and saved if it changed."""

from typing import Any

from delta_agents.errors import NotFoundError
from delta_agents.governance.status import TRANSITIONS, Status
from delta_agents.store.billing import spend
from delta_agents.store.driver import Row, Tx
from delta_agents.store.tasks import journal, task_rows
from delta_agents.store.tasks.task import Task
from delta_agents.text import dump_json


class TaskSession:
    def __init__(self, tx: Tx, now: int) -> None:
        self.tx = tx
        self.now = now
        self.recorded: list[tuple[Task, int, Any]] = []
        self._tasks: dict[str, Task] = {}
        self._live: dict[str, dict[str, Task]] = {}
        self.changed_tasks = False
        self._written_count = 0

    def find_task(self, task_id: str) -> Task | None:
        """Load a task, at most once per session.

        Args:
            task_id: The task's id.

        Returns:
            The task, or None if it does not exist.
        """
        if task_id in self._tasks:
            return self._tasks[task_id]
        row = self.tx.fetch_one(f"{task_rows.SELECT} WHERE id = ?", (task_id,))
        return self._load_task(row) if row else None

    def get_task(self, task_id: str) -> Task:
        """Load a task that must exist.

        Args:
            task_id: The task's id.

        Returns:
            The task.

        Raises:
            NotFoundError: No task has the id `task_id`.
        """
        if task := self.find_task(task_id):
            return task
        raise NotFoundError(f"no task has the id {task_id!r}; tasks() lists them")

    def refresh_task(self, task: Task) -> Task | None:
        """Bring a task from an earlier transaction into this session.

        Args:
            task: The cached task.

        Returns:
            `task` if its row is unchanged, else the reloaded task, or None if it was deleted.
        """
        if not self.tx.has_version(task.n, task.id, task.version):
            return self.find_task(task.id)
        self._tasks[task.id] = task
        return task

    def get_active_tasks(self, key: str) -> dict[str, Task]:
        """Load a key's active tasks.

        Args:
            key: The team instance.

        Returns:
            The tasks by agent name, and those of deferred calls by id.
        """
        if key not in self._live:
            rows = self.tx.fetch_all(f"{task_rows.SELECT} WHERE {task_rows.ACTIVE_IN_KEY}", (key,))
            self._live[key] = {task.slot or task.agent: task for task in map(self._load_task, rows)}
        return self._live[key]

    def get_lineage(self, task: Task) -> list[Task]:
        """Load a task's ancestors.

        Args:
            task: The task to start from.

        Returns:
            `task`, then each ancestor up to the root.
        """
        lineage = [task]
        while task.parent_id:
            task = self.get_task(task.parent_id)
            lineage.append(task)
        return lineage

    def add_task(self, task: Task) -> None:
        """Track a new task as its agent's active task.

        Args:
            task: The new task.
        """
        self.get_active_tasks(task.key)[task.slot or task.agent] = self._tasks[task.id] = task

    def reassign_task(self, task: Task, agent: str) -> None:
        """Make a task the active task of another agent.

        Args:
            task: A task with no owner, so that its spend so far is attributed to its current agent.
            agent: An agent with no active task.
        """
        active = self.get_active_tasks(task.key)
        self.flush_changes()
        active[agent] = active.pop(task.agent)
        task.earlier_agents = [*(task.earlier_agents or ()), [task.seq, task.agent]]
        task.conversation, task.agent = task.conversation_agent, agent
        task_rows.save_assignment(self.tx, task)

    def append_entry(self, task: Task, entry: journal.StorableEntry) -> None:
        """Append an entry to a task's journal and apply it to its projection.

        Args:
            task: The task that owns the journal.
            entry: The entry, which `flush_changes` writes.
        """
        task.seq += 1
        self.recorded.append((task, task.seq, entry))
        if task.projection is not None:
            task.projection.apply_entry(entry)

    def set_status(self, task: Task, status: Status, code: str | None, reason: str | None) -> None:
        """Change a task's status. No other code does.

        Args:
            task: The task to change.
            status: The new status.
            code: The machine-readable cause, if any.
            reason: The human-readable cause, if any.

        Raises:
            AssertionError: `TRANSITIONS` does not allow the change.
        """
        if status not in TRANSITIONS[task.status]:
            raise AssertionError(f"a {task.status} task cannot become {status}")
        if status.ended:
            del self.get_active_tasks(task.key)[task.slot or task.agent]
            task.ended_at = self.now
        task.status, task.code, task.reason = status, code, reason

    def flush_changes(self) -> None:
        """Write the pending changes, oldest task first, so that an agent's slot is freed first."""
        tx = self.tx
        for task in self._tasks.values():
            if task.owner is None and task.unbooked:
                spend.book_spend(tx, task)
            if task_rows.save_task(tx, task):
                self.changed_tasks = True
        rows = [
            (task.n, seq, self.now, entry.kind, dump_json(entry.to_stored()))
            for task, seq, entry in self.recorded[self._written_count :]
        ]
        if rows:
            tx.execute_many(journal.INSERT, rows)
            self._written_count += len(rows)

    def _load_task(self, row: Row) -> Task:
        if row[1] not in self._tasks:
            self._tasks[row[1]] = task_rows.from_row(row)
        return self._tasks[row[1]]
