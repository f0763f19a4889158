"""Ending an engine cleanly. One signal drains it, and a second ends the process."""

import asyncio
import signal
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from delta_agents import Delta
from delta_agents.cli.rendering.output import print_notice
from delta_agents.signals import restore_handlers, set_stop_handler


@contextmanager
def set_event_on_signal(stop: asyncio.Event) -> Iterator[None]:
    """SIGINT and SIGTERM set `stop`. The store survives a second one, as it does a crash."""
    loop = asyncio.get_running_loop()

    def on_signal(number: int, _: object) -> None:
        # Here and not on the loop, which an action may have stalled.
        set_stop_handler(signal.SIG_DFL)
        if stop.is_set():
            signal.raise_signal(number)
        loop.call_soon_threadsafe(stop.set)

    previous_handlers = set_stop_handler(on_signal)
    try:
        yield
    finally:
        if stop.is_set():
            # Python may yet wait for an action's thread, and a signal must end that too.
            set_stop_handler(signal.SIG_DFL)
        else:
            restore_handlers(previous_handlers)


async def run_unless_stopped[T](coroutine: Coroutine[Any, Any, T], stop: asyncio.Event) -> T | None:
    """Run `coroutine`. If `stop` is set first, cancel it and return None."""
    working, stopped = asyncio.create_task(coroutine), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([working, stopped], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        stopped.cancel()
        await asyncio.wait([working, stopped])
    return None if working.cancelled() else working.result()


async def run_service(
    engine: Delta, service: Callable[[Delta], Coroutine[Any, Any, object]], stop: asyncio.Event
) -> None:
    """Keep the engine open until the service returns or a signal comes."""
    with set_event_on_signal(stop):
        async with engine as delta:
            await run_unless_stopped(service(delta), stop)
            print_notice("Draining: calls in flight may settle. Signal again to stop at once.", "")
        print_notice("Stopped. Unfinished tasks go on in the next engine.", "")
