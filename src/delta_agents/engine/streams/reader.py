"""One caller's stream of a task tree, whichever processes run it."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial

from delta_agents.engine.runtime import Runtime
from delta_agents.engine.streams.merger import OpenRequest, StreamItem, StreamMerger
from delta_agents.engine.subscriptions import (
    find_running_root,
    is_stopped,
    iter_events,
    wait_for_result,
)
from delta_agents.errors import StoreError
from delta_agents.records import Event, Result
from delta_agents.runtime.queries import views
from delta_agents.runtime.worker.live_replies import PUBLISH_INTERVAL_SECONDS, LiveReply
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks import stream_rows
from delta_agents.store.tasks.stream_rows import ReaderRow, ReplyRow
from delta_agents.store.tasks.task import Task
from delta_agents.store.teams import mail

_LEASE_MS = 30_000
"""How long workers keep publishing for a reader whose process was killed."""
_RENEWAL_SECONDS = 10
_CLEANUP_TIMEOUT_SECONDS = 3


class StreamReader:
    def __init__(
        self, runtime: Runtime, after: str | int | None = None, until_ended: bool = False
    ) -> None:
        self._runtime, self._until_ended = runtime, until_ended
        self._live_replies = runtime.worker.live_replies
        self._merger = StreamMerger(after, runtime.output_agents)
        self._id = runtime.clock.new_id("stream")
        self._topic = self._id
        """The stream token, until the root of the task's tree is known."""
        self._events: deque[Event] = deque()
        self._changed = asyncio.Event()
        self._task: Task | None = None
        self._registration: ReaderRow | None = None
        self._next_poll_time = self._next_renewal_time = 0.0

    def notify_reply(self, reply: LiveReply) -> None:
        self._merger.local_replies[reply.task.id, reply.seq] = reply
        self._changed.set()

    async def iter_items(
        self, target: str | Callable[[str], Awaitable[Result]]
    ) -> AsyncGenerator[StreamItem | Result]:
        """Yield the stream, then the `Result`.

        `target` is a task or goal id, or a function that submits a goal with a stream token.
        """
        self._live_replies.add_reader(self._topic, self)
        forwarder: asyncio.Task[Result] | None = None
        try:
            target_id = target if isinstance(target, str) else (await target(self._id)).id
            forwarder = asyncio.create_task(self._forward_events(target_id))
            forwarder.add_done_callback(lambda _: self._changed.set())
            while self._events or not forwarder.done():
                await self._wait_for_change()
                while self._events:
                    for item in self._merger.add_event(self._events.popleft()):
                        yield item
                for item in self._merger.read_local_replies():
                    yield item
                for request, row in () if forwarder.done() else await self._poll_store():
                    for item in self._merger.update_reply(request, row.text, row.answer):
                        yield item
        finally:
            await self._close_reader(forwarder)
        yield forwarder.result()

    async def _close_reader(self, forwarder: asyncio.Task[Result] | None) -> None:
        self._live_replies.remove_reader(self._topic, self)
        if forwarder and not forwarder.done():
            forwarder.cancel()
            await asyncio.wait([forwarder])
        if (row := self._registration) and not self._runtime.closed:
            with suppress(TimeoutError):  # The row expires.
                async with asyncio.timeout(_CLEANUP_TIMEOUT_SECONDS):
                    delete = partial(stream_rows.delete_reader, reader=row)
                    await self._live_replies.run_write(row.key, delete)

    async def _wait_for_change(self) -> None:
        deadline = self._next_renewal_time if self._registration else None
        if self._merger.list_remote_requests():
            deadline = self._next_poll_time
        if deadline is None:
            await self._changed.wait()
        else:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await self._changed.wait()
        self._changed.clear()

    async def _poll_store(self) -> list[tuple[OpenRequest, ReplyRow]]:
        """Renew the registration, and return the replies that other processes have extended."""
        requests, now = self._merger.list_remote_requests(), asyncio.get_running_loop().time()
        runners = self._runtime.dispatcher.runners
        is_remote = any(request.call.task_id not in runners for request in requests)
        if (is_remote or self._registration) and now >= self._next_renewal_time:
            await self._register_reader()
        if not requests or now < self._next_poll_time:
            return []
        self._next_poll_time = now + PUBLISH_INTERVAL_SECONDS

        def read_replies(session: TaskSession) -> list[tuple[OpenRequest, ReplyRow]]:
            rows = []
            for request in requests:
                call, size = request.call, len(request.text) + len(request.answer)
                row = stream_rows.read_reply(session.tx, call.root_id, call.task_id, call.seq, size)
                rows += [(request, row)] if row else []
            return rows

        with suppress(StoreError):  # The next poll reads the same rows.
            return await self._runtime.run_query(read_replies) if is_remote else []
        return []

    async def _register_reader(self) -> None:
        assert self._task
        runtime, task = self._runtime, self._task
        self._next_renewal_time = asyncio.get_running_loop().time() + _RENEWAL_SECONDS
        row = ReaderRow(
            self._id, task.key, task.root_id, runtime.id, runtime.clock.now() + _LEASE_MS
        )
        self._registration = row
        await self._live_replies.run_write(row.key, partial(stream_rows.save_reader, reader=row))

    async def _forward_events(self, target_id: str) -> Result:
        runtime = self._runtime
        if not (task := find_running_root(runtime, target_id)):
            started = await wait_for_result(
                runtime, target_id, until_started=True, until_ended=self._until_ended
            )
            task = await runtime.run_query(partial(_find_started_task, target_id=target_id))
            if task is None:  # It is unsent, or queued behind a stopped task.
                return started
        self._live_replies.remove_reader(self._topic, self)
        self._task, self._topic = task, task.root_id
        self._live_replies.add_reader(self._topic, self)
        if not (task.stream or task.status.ended):
            await self._register_reader()  # Workers stream its requests only once they see this.
            self._changed.set()
        with runtime.watchers.watch_topics(target_id) as changed:
            if result := await self._forward_until_stop(task.id, target_id):
                return result
        if changed.done() and (completion := changed.result()):
            return views.build_completed_result(*completion, runtime.output_agents)
        return await wait_for_result(runtime, target_id, until_ended=self._until_ended)

    async def _forward_until_stop(self, task_id: str, target_id: str) -> Result | None:
        """Return the result if the task waits, or None once it has ended."""
        async with aclosing(iter_events(self._runtime, task_id, None, 0, True)) as events:
            async for event in events:
                self._add_event(event)
                if event.task_id == task_id and (result := await self._read_stop(event, target_id)):
                    # `event` can be of an earlier stop than the one that `result` reports.
                    async for later in iter_events(self._runtime, task_id, None, event.id, False):
                        self._add_event(later)
                    return result
        return None

    async def _read_stop(self, event: Event, target_id: str) -> Result | None:
        """Return the result if `event` reports a wait, and the stream has to return it."""
        if self._until_ended or event.kind not in ("blocked", "waiting"):
            return None
        result = await self._runtime.run_query(
            lambda session: views.read_result(session, target_id, self._runtime.output_agents)
        )
        return result if not result.status.ended and is_stopped(self._runtime, result) else None

    def _add_event(self, event: Event) -> None:
        self._events.append(event)
        self._changed.set()


def _find_started_task(session: TaskSession, target_id: str) -> Task | None:
    message = mail.find_message(session.tx, target_id)
    task_id = message.started_task_id if message else target_id
    return session.get_task(task_id) if task_id else None
