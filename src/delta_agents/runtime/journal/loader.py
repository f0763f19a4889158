"""Rebuilding a task's projection from its journal and from those of the tasks that it retries."""

from collections.abc import Iterator, Sequence
from typing import cast

from delta_agents.runtime.journal import (
    entries,
    handlers,  # noqa: F401 (registers the handlers)
    reader,
)
from delta_agents.runtime.journal.projection import TaskProjection
from delta_agents.runtime.journal.result_attachments import load_result_attachments
from delta_agents.runtime.journal.task_spec import TaskSpec
from delta_agents.runtime.journal.turn_log import TurnLog
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks import attachments
from delta_agents.store.tasks.task import Task


def load_projection(
    session: TaskSession, task: Task, earlier: TaskProjection | None = None
) -> TaskProjection:
    """The task's projection, which `session` then updates on each `append_entry`.

    `earlier` is an older projection of the task. Only the entries after it are read.
    """
    if task.projection is not None:
        return cast(TaskProjection, task.projection)
    if task.seq != task.saved_seq:
        session.flush_changes()
    projection = earlier
    for attempt in list_attempts(session, task) if earlier is None else [task]:
        if earlier is not None and earlier.seq == attempt.seq:
            break
        if attempt.seq != attempt.saved_seq:
            session.flush_changes()
        for entry, _ in reader.read_entries(session.tx, attempt, earlier.seq if earlier else 0):
            if projection is None:
                projection = create_projection(
                    session, attempt, cast(entries.TaskCreated, entry).spec
                )
            projection.apply_entry(load_result_attachments(session.tx, task.key, entry))
    task.projection = projection
    return cast(TaskProjection, projection)


def fold_ended_tasks(
    session: TaskSession, ended: Sequence[Task]
) -> Iterator[tuple[Task, TaskProjection]]:
    """Return each task's projection as of its end entry, ignoring later entries."""
    journals = reader.read_journals(session.tx, list(ended))
    for task in ended:
        yield task, _fold_attempts(session, task, journals, task.end_seq)


def fold_until(session: TaskSession, task: Task, seq: int) -> TaskProjection:
    """The task's projection just after its entry `seq`."""
    return fold_entries(session, task, reader.read_journals(session.tx, [task])[task.n][:seq])


def fold_entries(session: TaskSession, task: Task, prefix: list[entries.Entry]) -> TaskProjection:
    """The task's projection just after `prefix`, the first entries of its journal."""
    return _fold_attempts(session, task, {task.n: prefix}, len(prefix))


def _fold_attempts(
    session: TaskSession, task: Task, journals: dict[int, list[entries.Entry]], seq: int | None
) -> TaskProjection:
    attempts = list_attempts(session, task)
    if task.retry_of:
        journals |= reader.read_journals(session.tx, attempts[:-1])
    created = cast(entries.TaskCreated, journals[attempts[0].n][0])
    projection = create_projection(session, attempts[0], created.spec)
    for attempt in attempts:
        for entry in journals[attempt.n][: seq if attempt is task else None]:
            projection.apply_entry(load_result_attachments(session.tx, task.key, entry))
    return projection


def list_attempts(session: TaskSession, task: Task) -> list[Task]:
    """The tasks that this one retries, oldest first, and then itself."""
    attempts = [task]
    while attempts[0].retry_of:
        attempts.insert(0, session.get_task(attempts[0].retry_of))
    return attempts


def create_projection(session: TaskSession, first: Task, spec: TaskSpec) -> TaskProjection:
    """Return an empty projection for `first`, a task that is not a retry."""
    digests = [ref["digest"] for ref in spec.get("attachments", ())]
    files = [attachments.read_attachment(session.tx, first.key, digest) for digest in digests]
    return TaskProjection(first.id, files, TurnLog(first.id.removeprefix("task_")[:8]))
