"""Ctrl-C: failing the tasks that `send` was waiting for, so that a rerun does not repeat them."""

import asyncio
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from delta_agents.engine.runtime import Runtime
from delta_agents.engine.submission import GoalOptions
from delta_agents.errors import StoreError
from delta_agents.governance.waits import should_return
from delta_agents.runtime.lifecycle.terminate import fail_task
from delta_agents.runtime.operations import messaging, operator_actions
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.validation import validate_name
from delta_agents.store.session import TaskSession
from delta_agents.store.teams import mail

log = logging.getLogger("delta_agents")
_POLL_SECONDS = 0.05
_REASON = "Ctrl-C closed the engine while its caller was waiting. retry() continues the task."


@dataclass(slots=True, eq=False)
class PendingSend:
    key: str
    target_id: str | None = None
    is_interrupted: bool = False

    def set_target(self, target_id: str) -> None:
        """Called inside the transaction, which commits even if the caller is cancelled."""
        self.target_id = target_id


def is_interrupting(error: BaseException | None) -> bool:
    """Whether `error` came from Ctrl-C, or `asyncio.run` has received one."""
    while error is not None:
        if isinstance(error, KeyboardInterrupt):
            return True
        error = error.__context__
    # `asyncio.run` turns Ctrl-C into a plain cancellation, and only its handler records the cause.
    runner = getattr(getattr(signal.getsignal(signal.SIGINT), "func", None), "__self__", None)
    return isinstance(runner, asyncio.Runner) and vars(runner)["_interrupt_count"] > 0


class PendingSends:
    """The calls of `send` and `stream` that have no `idempotency_key` and have not returned."""

    def __init__(self) -> None:
        self._sends: dict[PendingSend, None] = {}

    @contextmanager
    def track_send(self, options: GoalOptions) -> Iterator[PendingSend]:
        send = PendingSend(validate_name(options.get("key"), "key"))
        if options.get("idempotency_key") is None:
            self._sends[send] = None
        is_retained = False
        try:
            yield send
        except (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt) as error:
            is_retained = send.is_interrupted = send.is_interrupted or is_interrupting(error)
            raise
        finally:
            if not is_retained:
                self._sends.pop(send, None)

    async def mark_interrupted(self) -> None:
        for send in self._sends:
            send.is_interrupted = True

    async def fail_interrupted(self, runtime: Runtime) -> None:
        """Call this before the engine closes. Calls in flight get `drain_ms` to settle."""
        if is_interrupting(sys.exception()):
            await self.mark_interrupted()
        sends, self._sends = [send for send in self._sends if send.is_interrupted], {}
        if not sends:
            return
        deadline = runtime.dispatcher.begin_drain()
        await asyncio.gather(*(_interrupt_send(runtime, send, deadline) for send in sends))


async def _interrupt_send(runtime: Runtime, send: PendingSend, deadline: float) -> None:
    try:
        # The pause is durable, so no worker continues the tree even if this process dies now.
        task_id = await runtime.run_transaction(send.key, partial(_pause_target, send))
        if task_id is None:
            return
        loop = asyncio.get_running_loop()
        while loop.time() < deadline and await runtime.run_query(
            partial(_has_owner, send.key, task_id)
        ):
            await asyncio.sleep(_POLL_SECONDS)
        if await runtime.run_transaction(send.key, partial(_fail_if_active, task_id)):
            log.warning("task %s failed as interrupted; retry() continues it", task_id)
    except StoreError as error:
        log.warning("could not fail %s as interrupted: %s", send.target_id, error)


def _pause_target(send: PendingSend, unit_of_work: UnitOfWork) -> str | None:
    """Pause the task of `send` and return its id. For a queued goal, unsend it and return None."""
    if send.target_id is None:
        return None
    message_row = mail.find_message(unit_of_work.tx, send.target_id)
    if message_row and not message_row.started_task_id:
        messaging.unsend_message(unit_of_work, message_row.id)
        return None
    task = unit_of_work.find_task((message_row and message_row.started_task_id) or send.target_id)
    if task is None or should_return(task.status, task.code):
        return None  # `send` would have returned, so a rerun is not a repeat of an open request.
    operator_actions.set_paused(unit_of_work, task, True)
    return task.id


def _has_owner(key: str, root_id: str, session: TaskSession) -> bool:
    return any(
        task.owner for task in session.get_active_tasks(key).values() if task.root_id == root_id
    )


def _fail_if_active(task_id: str, unit_of_work: UnitOfWork) -> bool:
    task = unit_of_work.find_task(task_id)
    if task is None or task.status.ended:
        return False
    if task.is_compensating:  # The next engine continues it.
        operator_actions.set_paused(unit_of_work, task, False)
        return False
    fail_task(unit_of_work, task, "interrupted", _REASON)
    return task.status.ended
