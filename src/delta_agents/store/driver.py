"""The interface between the store's shared SQL and a database."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol
from uuid import uuid4

BACKLOG_SIZE = 128

type Row = tuple[Any, ...]
type Query = tuple[str, tuple[Any, ...]]
"""A statement and the values of its placeholders."""
type RowId = tuple[str, str]


class Increment(NamedTuple):
    """An addition to a row that all keys share."""

    row_id: RowId
    value: Any
    """A driver may add the values for one row with their method `plus`."""
    build_query: Callable[[RowId, Any], Query]
    """Builds the statement that adds a value to a row."""
    check: Query | None
    """For a driver with concurrent writers: raises if the row is not as the work assumed."""


class Tx(Protocol):
    """One transaction. SQL uses `?` for parameters."""

    is_postgres: ClassVar[bool]

    def list_columns(self, table: str, /) -> list[str]:
        """Return the names of the columns of `table`, in order."""

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> object:
        """Run a statement. A driver may buffer it until a later statement needs a result.

        Args:
            sql: The statement.
            parameters: The values of its placeholders.
        """

    def execute_many(self, sql: str, rows: Sequence[Sequence[Any]], /) -> object:
        """Run a statement once per row of parameters.

        Args:
            sql: The statement.
            rows: The values of its placeholders, for each run.
        """

    def fetch_one(self, sql: str, parameters: Sequence[Any] = (), /) -> Row | None:
        """Run a query.

        Args:
            sql: The statement.
            parameters: The values of its placeholders.

        Returns:
            Its first row, or None if it has none.
        """

    def fetch_all(self, sql: str, parameters: Sequence[Any] = (), /) -> list[Row]:
        """Run a query.

        Args:
            sql: The statement.
            parameters: The values of its placeholders.

        Returns:
            All its rows.
        """

    def fetch_shared(self, sql: str, parameters: tuple[Any, ...], /) -> list[Row]:
        """Like `fetch_all`, for rows that all keys share and that the transaction has not locked.

        A driver may return the rows from earlier in the transaction, unless it has since written
        to their tables or acquired a lock.
        """

    def change_one(self, sql: str, parameters: Sequence[Any], /) -> None:
        """Run a conditional write. Unless it changes exactly one row, nothing commits.

        Args:
            sql: The statement.
            parameters: The values of its placeholders.
        """

    def has_version(self, task_n: int, task_id: str, version: int, /) -> bool:
        """Check a task's row version.

        A driver may assume a match, verify it on commit, and rerun the transaction on a mismatch.

        Args:
            task_n: The task's row number.
            task_id: Compared too, since a store that has lost commits reuses row numbers.
            version: The expected version.

        Returns:
            Whether the row has that id and version.
        """

    def execute_shared(self, sql: str, parameters: Sequence[Any], /) -> object:
        """Write a row that all keys share. A driver may defer and sort these to avoid deadlock.

        Args:
            sql: The statement.
            parameters: The values of its placeholders.
        """

    def apply_increment(self, increment: Increment, /) -> None:
        """A driver may defer it to the commit, and run the work again if its check fails."""

    def get_pending_increment(self, row_id: RowId, /) -> Increment | None:
        """The sum of a row's deferred increments, which reads do not see."""

    def acquire_lock(self, name: str, /) -> None:
        """Lock a resource that keys share, until the transaction ends.

        Args:
            name: The resource's name.
        """

    def hint_runnable(self, task_id: str, agent: str, /) -> None:
        """Notify other machines, on commit, that a task needs a runner.

        Args:
            task_id: The runnable task.
            agent: Its agent, which selects the engines to notify.
        """

    def schedule_timer(self, delay_ms: int, /) -> None:
        """Have some engine's `handle_scheduled_job` called within `delay_ms`, if it has jobs."""

    def announce_commit(self) -> None:
        """Mark this commit as one that other engines should be notified of immediately."""

    def search_memories(self, terms: Sequence[str], limit: int, /) -> list[int]:
        """Search the full-text index of memories.

        Args:
            terms: Index terms, any of which may match.
            limit: The maximum number of matches.

        Returns:
            The `n` of each matching memory, best first.
        """


class Listener(Protocol):
    """The engine's callbacks, which a driver calls on the event loop."""

    def notify_store_changed(self) -> None:
        """Another process may have committed something."""

    def handle_scheduled_job(self) -> None:
        """A wait may be due. The job is consumed, so the engine schedules the next one."""

    def is_busy(self) -> bool:
        """Whether several tasks are running here."""

    async def offer_task(self, task_id: str) -> None:
        """A hint that a task is runnable. Returns once it is claimed, or cannot be."""


class Driver(ABC):
    """Runs transactions, and knows which engines are alive. Faults raise `StoreError`."""

    location: str
    """Identifies the store in messages. It never contains a password."""
    has_scheduled_jobs = False
    """Whether `Tx.schedule_timer` has an effect."""
    outlived_by: Callable[[], object] | None = None
    """Set before `close` if sync actions are still running; it blocks until they have ended.

    Until then the engine must count as live, so that their calls are not resolved as not having
    happened.
    """

    @abstractmethod
    async def open(self, listener: Listener) -> None:
        """Connect, and migrate the schema.

        Args:
            listener: Receives notifications until `close`.

        Raises:
            StoreError: The store cannot be opened or migrated.
        """

    @abstractmethod
    async def close(self) -> None:
        """Finish the queued writes, deregister the engine, and disconnect."""

    @abstractmethod
    async def run_transaction[T](
        self, key: str, work: Callable[[Tx], T], committed: Callable[[T], None]
    ) -> T:
        """Run `work` under a key's lock and commit it durably, possibly with other writes.

        Args:
            key: The key to lock.
            work: The transaction's body. It may run on another thread, and again after a rollback.
                If it raises, none of its writes commit.
            committed: Called with the result on the event loop, exactly once after the commit, even
                if the caller was cancelled.

        Returns:
            The result of `work`.

        Raises:
            StoreError: Nothing was committed. If the response to a commit is lost, the driver
                determines its outcome first.
        """

    def write_step[T](
        self, key: str, work: Callable[[Tx], T], committed: Callable[[T], None], urgent: bool
    ) -> Awaitable[T]:
        """Like `run_transaction`, for a task's runner, which already yields between its steps.

        Args:
            key: The key to lock.
            work: The transaction's body.
            committed: Called with the result after the commit.
            urgent: Whether a driver under load may run it before other steps.

        Returns:
            An awaitable of the result of `work`.
        """
        return self.run_transaction(key, work, committed)

    def call_after_backlog(self, callback: Callable[[], None]) -> None:
        """Call `callback` in a later iteration of the event loop.

        Args:
            callback: If there is a backlog, it is delayed until the queued steps have run.
        """
        if not self.has_backlog():
            asyncio.get_running_loop().call_soon(callback)
            return
        write = self.write_step(str(uuid4()), lambda _: None, lambda _: None, False)
        marker = asyncio.ensure_future(write)
        marker.add_done_callback(asyncio.Future.exception)  # The steps report a store error.
        marker.add_done_callback(lambda _: callback())

    def has_backlog(self) -> bool:
        """Whether the driver is open and at least `BACKLOG_SIZE` writes are ready to run."""
        return False

    @abstractmethod
    async def run_query[T](self, work: Callable[[Tx], T], *, slow: bool = False) -> T:
        """Run read-only `work` on one snapshot.

        Args:
            work: The query's body.
            slow: Whether to keep it off the event loop.

        Returns:
            The result of `work`.

        Raises:
            StoreError: The store cannot be read.
        """

    @abstractmethod
    async def register_engine(self, engine_id: str, agents: Collection[str]) -> None:
        """Mark an engine as live, until `close` or process exit.

        Args:
            engine_id: The id of its row in `engines`.
            agents: The names of the agents that it serves.
        """

    @abstractmethod
    def filter_live_engines(self, tx: Tx, engine_ids: Collection[str]) -> set[str]:
        """Check which engines are live.

        Args:
            tx: The current transaction.
            engine_ids: The engines to check.

        Returns:
            The ids of the live ones.
        """

    async def store_exists(self) -> bool:
        """Whether the store already exists. It needs no `open`, and creates nothing."""
        return True

    async def vacuum_store(self) -> None:  # noqa: B027
        """Remove the bytes of deleted rows from the store's files, unless a server manages them."""

    def holds_lease(self) -> bool:
        """Return False if other engines may consider this one dead. Checked before every call."""
        return True

    async def get_journal_horizon(self) -> int:
        """A journal id at or below which no more entries can appear."""
        row = await self.run_query(lambda tx: tx.fetch_one("SELECT max(id) FROM journal"))
        return (row and row[0]) or 0


def format_placeholders(values: Collection[object]) -> str:
    return ", ".join("?" * len(values))
