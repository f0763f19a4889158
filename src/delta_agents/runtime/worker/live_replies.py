"""Model replies in progress, for the streams of this process and, through the store, of others."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from delta_agents.errors import StoreError
from delta_agents.store.driver import Driver, Tx
from delta_agents.store.tasks import stream_rows
from delta_agents.store.tasks.stream_rows import ReaderRow, ReplyRow
from delta_agents.store.tasks.task import Task

ANSWER_TOOL_NAME = "final_answer"
PUBLISH_INTERVAL_SECONDS = 0.05
_CHARACTERS_PER_SECOND = 200_000
"""A row is rewritten whole, so a long reply is published less often."""


class LocalReader(Protocol):
    def notify_reply(self, reply: LiveReply) -> None:
        """`reply` has started or grown."""


@dataclass(slots=True, eq=False)
class LiveReply:
    task: Task
    seq: int
    may_store: bool
    on_change: Callable[[LiveReply], None]
    text_chunks: list[str] = field(default_factory=list)
    answer_chunks: list[str] = field(default_factory=list)

    def add_text(self, text: str) -> None:
        self.text_chunks.append(text)
        self.on_change(self)

    def add_arguments(self, tool_name: str, text: str) -> None:
        if tool_name == ANSWER_TOOL_NAME:
            self.answer_chunks.append(text)
            self.on_change(self)


class LiveReplies:
    """A request is streamed only if its goal was sent with `stream` or its tree has a reader."""

    def __init__(self, driver: Driver, engine_id: str) -> None:
        self._driver, self._engine_id = driver, engine_id
        self._replies: set[LiveReply] = set()
        self._local_readers: dict[str, set[LocalReader]] = {}
        """By root id, or by the stream token of a goal that may have no task yet."""
        self._remote_readers: dict[str, set[str]] = {}
        """Reader ids by root id."""
        self._unpublished: set[LiveReply] = set()
        self._publish_requested = asyncio.Event()

    def open_reply(self, task: Task, seq: int, may_store: bool) -> LiveReply | None:
        """Return None if the request need not be streamed."""
        root_id = task.root_id
        if not (task.stream or root_id in self._local_readers or root_id in self._remote_readers):
            return None
        reply = LiveReply(task, seq, may_store, self._handle_change)
        self._replies.add(reply)
        self._notify_local_readers(reply)
        return reply

    def close_reply(self, reply: LiveReply) -> None:
        """Readers get the remaining text from the journal."""
        self._replies.discard(reply)
        self._unpublished.discard(reply)

    def add_reader(self, topic: str, reader: LocalReader) -> None:
        self._local_readers.setdefault(topic, set()).add(reader)
        for reply in self._replies:
            if reply.task.root_id == topic:
                reader.notify_reply(reply)

    def remove_reader(self, topic: str, reader: LocalReader) -> None:
        self._local_readers[topic].remove(reader)
        if not self._local_readers[topic]:
            del self._local_readers[topic]

    async def update_remote_readers(self, rows: list[ReaderRow], now: int) -> None:
        """Adopt the stored readers, and delete those that have expired."""
        previous, self._remote_readers = self._remote_readers, {}
        for row in rows:
            if row.expires_at > now and row.engine_id != self._engine_id:
                self._remote_readers.setdefault(row.root_id, set()).add(row.id)
        for reply in self._replies if self._remote_readers != previous else ():
            if self._remote_readers.get(reply.task.root_id) != previous.get(reply.task.root_id):
                self._request_publish(reply)
        for row in rows:
            if row.expires_at <= now:
                await self.run_write(row.key, partial(stream_rows.delete_reader, reader=row))

    async def run_write(self, key: str, work: Callable[[Tx], None]) -> None:
        """Ignore a store fault: it only delays text until its reply is in the journal."""
        with suppress(StoreError):
            await self._driver.run_transaction(key, work, lambda _: None)

    async def run_forever(self) -> None:
        while True:
            await self._publish_requested.wait()
            self._publish_requested.clear()
            replies, self._unpublished = self._unpublished, set()
            sizes = await asyncio.gather(*map(self._publish_reply, replies))
            delay_seconds = max(sizes, default=0) / _CHARACTERS_PER_SECOND
            await asyncio.sleep(PUBLISH_INTERVAL_SECONDS + delay_seconds)

    async def _publish_reply(self, reply: LiveReply) -> int:
        task = reply.task
        row = ReplyRow(task.id, reply.seq, "".join(reply.text_chunks), "".join(reply.answer_chunks))
        await self.run_write(task.key, lambda tx: stream_rows.save_reply(tx, task.root_id, row))
        return len(row.text) + len(row.answer)

    def _handle_change(self, reply: LiveReply) -> None:
        self._notify_local_readers(reply)
        self._request_publish(reply)

    def _notify_local_readers(self, reply: LiveReply) -> None:
        for topic in (reply.task.root_id, reply.task.stream or ""):
            for reader in self._local_readers.get(topic, ()):
                reader.notify_reply(reply)

    def _request_publish(self, reply: LiveReply) -> None:
        if reply.may_store and reply.task.root_id in self._remote_readers:
            self._unpublished.add(reply)
            self._publish_requested.set()
