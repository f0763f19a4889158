"""Subscriptions to a task: its result or its events."""

import asyncio
from collections.abc import AsyncGenerator, Hashable
from contextlib import aclosing

from delta_agents.engine.runtime import Runtime
from delta_agents.errors import DeltaError, StoreError
from delta_agents.governance.status import Status
from delta_agents.governance.waits import should_return
from delta_agents.records import Event, Result, to_datetime
from delta_agents.runtime.journal import reader
from delta_agents.runtime.queries import views
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks import task_rows
from delta_agents.store.tasks.task import Task
from delta_agents.store.teams import mail

_TERMINAL_KINDS = {status.value for status in Status if status.ended}
_STORE_RETRY_SECONDS = 0.25


def is_stopped(runtime: Runtime, result: Result) -> bool:
    """Whether to return `result` to a caller. A wait that is already due is about to end."""
    until = result.waiting_until
    is_due = until is not None and until <= to_datetime(runtime.clock.now())
    return should_return(result.status, result.code) and not is_due


async def wait_for_result(
    runtime: Runtime, target: str, until_started: bool = False, until_ended: bool = False
) -> Result:
    """Wait until `is_stopped`. A store outage only delays the result."""
    topics: list[Hashable] = [target]

    def read_result(session: TaskSession) -> tuple[Result, list[Hashable]]:
        result = views.read_result(session, target, runtime.output_agents)
        message = mail.find_message(session.tx, target) if result.message_id else None
        if message and not message.started_task_id:
            return result, [target, (message.key, message.recipient)]
        return result, [result.task_id]

    # A local runner notifies watchers when it stops, so no initial query is needed.
    run = runtime.dispatcher.runners.get(target)
    if run and not (run.had_input or run.blocking_error or until_started):
        with runtime.watchers.watch_topics(target) as changed:
            if completion := await changed:
                return views.build_completed_result(*completion, runtime.output_agents)

    while True:
        if runtime.closed:
            raise DeltaError(
                f"the engine closed first; {target} is stored, and any engine can continue it"
            )
        with runtime.watchers.watch_topics(*topics) as changed:
            try:
                result, next_topics = await runtime.run_query(read_result)
            except StoreError as error:
                if error.permanent:
                    raise
                await asyncio.sleep(_STORE_RETRY_SECONDS)
                continue
            if result.status.ended or (is_stopped(runtime, result) and not until_ended):
                return result
            if until_started and next_topics == [result.task_id]:
                return result
            if (run := runtime.dispatcher.runners.get(result.task_id)) and run.blocking_error:
                raise run.blocking_error
            if next_topics == topics:
                await changed
            topics = next_topics


async def iter_events(
    runtime: Runtime, task_id: str | None, key: str | None, after: int, follow: bool
) -> AsyncGenerator[Event]:
    """A task's events include its descendants', and stop when it ends."""
    root_id, subtree_ids = None, set[str]()
    if task_id and find_running_root(runtime, task_id):
        root_id = task_id
    elif task_id is not None:
        root_id, subtree_ids, ended = await runtime.run_query(
            lambda session: _read_subtree(session, task_id)
        )
        follow = follow and not ended
    read = runtime.feed.follow_rows if follow else runtime.feed.iter_stored_rows
    async with aclosing(read(after, root_id, key)) as rows:
        async for row in rows:
            event = reader.build_event(row)
            if event.kind == "subtask_started" and event.task_id in subtree_ids:
                subtree_ids.add(event.data["task_id"])
            if task_id in (None, root_id) or event.task_id in subtree_ids:
                yield event
            if follow and event.task_id == task_id and event.kind in _TERMINAL_KINDS:
                return


def find_running_root(runtime: Runtime, task_id: str) -> Task | None:
    """Return the task, with no query, if it has no parent and this engine is running it."""
    runner = runtime.dispatcher.runners.get(task_id)
    return (
        runner.task if runner and not (runner.task.parent_id or runner.task.status.ended) else None
    )


def _read_subtree(session: TaskSession, task_id: str) -> tuple[str, set[str], bool]:
    task, subtree_ids = session.get_task(task_id), {task_id}
    for subtask in task_rows.list_subtasks(session.tx, task.root_id) if task.parent_id else ():
        if subtask.parent_id in subtree_ids:
            subtree_ids.add(subtask.id)
    return task.root_id, subtree_ids, task.status.ended
