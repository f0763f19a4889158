"""The timeout of a streamed response that stops sending."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from delta_agents.models.base import ModelError

_TIMER_SLACK = 1.01
"""The timer is set this much too late, so that most chunks of a stream need not move it."""


@asynccontextmanager
async def limit_idle_time(timeout_ms: int | None) -> AsyncIterator[Callable[[], None]]:
    """Yield a function that starts or restarts the timer, to call whenever a stream has data.

    Raises:
        ModelError: `timeout_ms` passed after the last call. None means no limit.
    """
    loop = asyncio.get_running_loop()
    timeout = asyncio.timeout(None)

    def restart_timer() -> None:
        if timeout_ms and not timeout.expired():
            now, seconds = loop.time(), timeout_ms / 1000
            if now + seconds > (timeout.when() or 0):
                timeout.reschedule(now + seconds * _TIMER_SLACK)

    try:
        async with timeout:
            yield restart_timer
    except TimeoutError:
        if not timeout.expired():
            raise
        raise ModelError(
            f"the stream sent nothing for {timeout_ms:,} ms; if the model needs longer to reason, "
            "raise the task's duration_ms or pass stream_idle_timeout_ms= to the model"
        ) from None
