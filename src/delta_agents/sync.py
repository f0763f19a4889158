"""`SyncDelta`: the same engine for scripts, notebooks and threads, with no logic of its own."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Coroutine, Iterable, Iterator
from contextlib import aclosing, closing
from functools import partial, wraps
from itertools import batched
from typing import Any, Concatenate, Self, Unpack

from delta_agents.engine import Delta
from delta_agents.engine.batches.handle import Batch
from delta_agents.engine.batches.loader import SLICE_SIZE, check_iterable
from delta_agents.engine.batches.options import BatchItem, BatchOptions
from delta_agents.engine_thread import EngineThread

_READ_AHEAD = 256
"""Items cross between threads together, since each crossing costs more than many items."""


class _Wrapper[Target]:
    _target: Target
    _engine_thread: EngineThread


def _copy_signature[**P](
    _: Callable[P, Delta],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Gives a constructor the signature of `Delta`'s."""
    return lambda constructor: constructor


def _wrap_blocking[Target, **P, T](
    method: Callable[Concatenate[Target, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[_Wrapper[Target], P], T]:
    @wraps(method)
    def call_blocking(self: _Wrapper[Target], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._engine_thread.run_coroutine(
            self._engine_thread.get_running_loop(), method(self._target, *args, **kwargs)
        )

    return call_blocking


def _wrap_iterator[Target, **P, T](
    method: Callable[Concatenate[Target, P], AsyncGenerator[T]],
) -> Callable[Concatenate[_Wrapper[Target], P], Iterator[T]]:
    @wraps(method)
    def iterate_blocking(
        self: _Wrapper[Target], /, *args: P.args, **kwargs: P.kwargs
    ) -> Iterator[T]:
        buffer: asyncio.Queue[list[T] | Exception] = asyncio.Queue(_READ_AHEAD)

        async def read_ahead() -> None:
            try:
                async with aclosing(method(self._target, *args, **kwargs)) as items:
                    async for item in items:
                        await buffer.put([item])
            except Exception as error:
                await buffer.put(error)
            else:
                await buffer.put([])

        async def take_all() -> list[list[T] | Exception]:
            return [await buffer.get(), *(buffer.get_nowait() for _ in range(buffer.qsize()))]

        loop = self._engine_thread.get_running_loop()
        reading = asyncio.run_coroutine_threadsafe(read_ahead(), loop)
        try:
            while not loop.is_closed():
                for batch in self._engine_thread.run_coroutine(loop, take_all()):
                    if isinstance(batch, Exception):
                        raise batch
                    if not batch:
                        return
                    yield batch[0]
        finally:
            reading.cancel()

    return iterate_blocking


class SyncBatch(_Wrapper[Batch]):
    """Offers the calls of `Batch`, blocking."""

    def __init__(self, engine: SyncDelta, batch: Batch) -> None:
        self.id, self.item_indexes = batch.id, batch.item_indexes
        self._target, self._engine_thread = batch, engine._engine_thread
        self._engine = engine  # An engine that nothing refers to closes.

    get_progress = _wrap_blocking(Batch.get_progress)
    wait = _wrap_blocking(Batch.wait)
    results = _wrap_iterator(Batch.results)
    list_results = _wrap_blocking(Batch.list_results)
    pause = _wrap_blocking(Batch.pause)
    resume = _wrap_blocking(Batch.resume)
    abort = _wrap_blocking(Batch.abort)
    retry_failed = _wrap_blocking(Batch.retry_failed)


class SyncDelta(_Wrapper[Delta]):
    """Takes `Delta`'s arguments and offers its calls, blocking. Any number of threads may share it.

    The engine runs on a thread of its own. Without `with`, it opens at the first call and closes
    when the program exits or nothing refers to it any more.
    """

    @_copy_signature(Delta)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._target = Delta(*args, **kwargs)
        self._engine_thread = EngineThread(self._target)
        # Else a notebook cell that is run again would leave its old code taking tasks.
        weakref.finalize(self, self._engine_thread.request_close).atexit = False

    def replace_with_async(self, **changes: Any) -> Delta:
        """Copy this engine's configuration to an asynchronous engine.

        Args:
            **changes: Constructor arguments to override.

        Returns:
            A new, unopened `Delta`.
        """
        return self._target.replace(**changes)

    def replace(self, **changes: Any) -> Self:
        """Copy this engine's configuration.

        Args:
            **changes: Constructor arguments to override.

        Returns:
            A new, unopened `SyncDelta`.
        """
        return type(self)(**self._target._constructor_arguments | changes)

    @property
    def is_open(self) -> bool:
        return self._target.is_open

    def open(self) -> Self:
        """Open the engine on a background thread. `with` calls this.

        Returns:
            This engine.

        Raises:
            StoreError: The store cannot be opened.
        """
        self._engine_thread.open_engine()
        return self

    def close(self) -> None:
        """Close the engine as `Delta.close` does, and stop its thread."""
        self._engine_thread.close_engine()

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit_batch(
        self,
        items: Iterable[str | BatchItem] | AsyncIterable[str | BatchItem],
        **options: Unpack[BatchOptions],
    ) -> SyncBatch:
        """Store a batch as `Delta.submit_batch` does.

        Args:
            items: A synchronous iterable is read on the calling thread, as a cursor may require.
            **options: The keyword arguments of `Delta.submit_batch`.

        Returns:
            The batch's handle.
        """
        check_iterable(items)
        if isinstance(items, AsyncIterable):
            submit = partial(self._target.submit_batch, items, **options)
            return SyncBatch(self, self._run_coroutine(submit))
        with closing(self._run_coroutine(self._target._create_batch_loader, options)) as loader:
            for items_slice in batched(items, SLICE_SIZE, strict=False):
                self._run_coroutine(loader.add_items, items_slice)
            batch_id = self._run_coroutine(loader.store_batch)
            return SyncBatch(self, Batch(self._target, batch_id, loader.item_indexes))

    def get_batch(self, batch_id: str) -> SyncBatch:
        """Find a batch that any process has submitted.

        Args:
            batch_id: Its id, or the start of its id.

        Returns:
            The batch's handle.

        Raises:
            NotFoundError: There is no such batch.
        """
        return SyncBatch(self, self._run_coroutine(self._target.get_batch, batch_id))

    def _run_coroutine[*Arguments, T](
        self, function: Callable[[*Arguments], Coroutine[Any, Any, T]], *arguments: *Arguments
    ) -> T:
        thread = self._engine_thread
        return thread.run_coroutine(thread.get_running_loop(), function(*arguments))

    batches = _wrap_blocking(Delta.batches)
    send = _wrap_blocking(Delta.send)
    submit = _wrap_blocking(Delta.submit)
    wait = _wrap_blocking(Delta.wait)
    inspect = _wrap_blocking(Delta.inspect)
    abort = _wrap_blocking(Delta.abort)
    pause = _wrap_blocking(Delta.pause)
    resume = _wrap_blocking(Delta.resume)
    replay = _wrap_blocking(Delta.replay)
    get_recording = _wrap_blocking(Delta.get_recording)
    retry = _wrap_blocking(Delta.retry)
    send_signal = _wrap_blocking(Delta.send_signal)
    set_schedule = _wrap_blocking(Delta.set_schedule)
    list_schedules = _wrap_blocking(Delta.list_schedules)
    remove_schedule = _wrap_blocking(Delta.remove_schedule)
    answer = _wrap_blocking(Delta.answer)
    tasks = _wrap_blocking(Delta.tasks)
    last_event_id = _wrap_blocking(Delta.last_event_id)
    expand_id = _wrap_blocking(Delta.expand_id)
    approvals = _wrap_blocking(Delta.approvals)
    approve = _wrap_blocking(Delta.approve)
    reject = _wrap_blocking(Delta.reject)
    unresolved = _wrap_blocking(Delta.unresolved)
    resolve = _wrap_blocking(Delta.resolve)
    roster = _wrap_blocking(Delta.roster)
    list_overloads = _wrap_blocking(Delta.list_overloads)
    message = _wrap_blocking(Delta.message)
    unsend = _wrap_blocking(Delta.unsend)
    inbox = _wrap_blocking(Delta.inbox)
    outbox = _wrap_blocking(Delta.outbox)
    memories = _wrap_blocking(Delta.memories)
    forget = _wrap_blocking(Delta.forget)
    get_request = _wrap_blocking(Delta.get_request)
    get_history = _wrap_blocking(Delta.get_history)
    get_active_agent = _wrap_blocking(Delta.get_active_agent)
    get_state = _wrap_blocking(Delta.get_state)
    set_state = _wrap_blocking(Delta.set_state)
    clear_state = _wrap_blocking(Delta.clear_state)
    set_history = _wrap_blocking(Delta.set_history)
    clear_history = _wrap_blocking(Delta.clear_history)
    spend = _wrap_blocking(Delta.spend)
    accounts = _wrap_blocking(Delta.accounts)
    get_account = _wrap_blocking(Delta.get_account)
    create_account = _wrap_blocking(Delta.create_account)
    set_account_limit = _wrap_blocking(Delta.set_account_limit)
    top_up_account = _wrap_blocking(Delta.top_up_account)
    close_account = _wrap_blocking(Delta.close_account)
    reopen_account = _wrap_blocking(Delta.reopen_account)
    account_changes = _wrap_blocking(Delta.account_changes)
    estimate = _wrap_blocking(Delta.estimate)
    health = _wrap_blocking(Delta.health)
    erase = _wrap_blocking(Delta.erase)
    export_key = _wrap_blocking(Delta.export_key)
    prune = _wrap_blocking(Delta.prune)
    release_unconfirmed = _wrap_blocking(Delta.release_unconfirmed)
    events = _wrap_iterator(Delta.events)
    stream = _wrap_iterator(Delta.stream)
    attach_stream = _wrap_iterator(Delta.attach_stream)
