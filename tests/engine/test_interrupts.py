"""Ctrl-C fails the task that `send` waits for, so that running the script again repeats nothing."""

import asyncio
import signal
import threading
from contextlib import suppress

import pytest
from support.single_agent import make_clerk, make_per_task_model, make_refund_action

from delta_agents import Delta, SyncDelta, action
from delta_agents.testing import call


@pytest.fixture(autouse=True)
def default_sigint_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


class Script:
    """A script whose first action receives a real SIGINT, and whose second action pays."""

    def __init__(self, store):
        self.lookup_count = 0
        self.interrupted = threading.Event()

        @action
        async def look_up() -> str:
            self.lookup_count += 1
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.to_thread(self.interrupted.wait)
            await asyncio.sleep(0.1)
            return "found"

        refund, self.paid = make_refund_action()
        model = make_per_task_model(call("look_up"), call("refund", amount=7), "Done")
        self.arguments = (make_clerk(look_up, refund), model, store)

    def run_sync(self, use_engine):
        with SyncDelta(*self.arguments) as delta:
            try:
                use_engine(delta)
            finally:
                self.interrupted.set()

    def run_async(self, use_engine):
        async def main():
            async with Delta(*self.arguments) as delta:
                try:
                    await use_engine(delta)
                finally:
                    self.interrupted.set()

        asyncio.run(main())


def send_and_exit(delta):
    try:
        delta.send("Pay")
    except KeyboardInterrupt:
        raise SystemExit(130) from None


async def consume_stream(delta):
    async for _ in delta.stream("Pay"):
        pass


@pytest.mark.parametrize(
    ("run_script", "use_engine"),
    [
        (Script.run_sync, lambda delta: delta.send("Pay")),
        (Script.run_sync, lambda delta: list(delta.stream("Pay"))),
        (Script.run_sync, send_and_exit),
        (Script.run_async, lambda delta: delta.send("Pay")),
        (Script.run_async, consume_stream),
    ],
    ids=["sync_send", "sync_stream", "sync_exit", "async_send", "async_stream"],
)
def test_sigint_fails_the_awaited_task_and_retry_continues_it(store, run_script, use_engine):
    script = Script(store)
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        run_script(script, use_engine)
    with SyncDelta(*script.arguments) as delta:
        [task] = delta.tasks()
        result = delta.wait(task.id)
        assert (result.status, result.code, script.paid) == ("failed", "interrupted", [])
        assert not delta.unresolved()
        assert delta.wait(delta.retry(task.id)).output == "Done"
    assert (script.lookup_count, script.paid) == (1, [7])


@pytest.mark.parametrize(
    "use_engine",
    [
        lambda delta: delta.send("Pay", idempotency_key="invoice-7"),
        lambda delta: delta.wait(delta.submit("Pay")),
    ],
    ids=["idempotency_key", "submit"],
)
def test_sigint_releases_other_tasks_and_next_engine_logs_them(store, caplog, use_engine):
    script = Script(store)
    with pytest.raises(KeyboardInterrupt):
        script.run_sync(use_engine)
    with SyncDelta(*script.arguments) as delta:
        [task] = delta.tasks()
        assert delta.wait(task.id).output == "Done"
    assert script.paid == [7]
    assert f"resuming task {task.id} of agent clerk from an earlier process" in caplog.text


def test_sigint_withdraws_a_queued_goal(store):
    async def send_twice(delta):
        await asyncio.gather(delta.send("Pay"), delta.send("Pay"))

    script = Script(store)
    with pytest.raises(KeyboardInterrupt):
        script.run_async(send_twice)
    with SyncDelta(*script.arguments) as delta:
        assert [task.status for task in delta.tasks()] == ["failed"]


async def test_cancellation_without_sigint_releases_the_task(engine):
    @action
    async def cancel_caller() -> None:
        caller.cancel()
        await asyncio.sleep(0.1)

    agents, model = make_clerk(cancel_caller), make_per_task_model(call("cancel_caller"), "Done")

    async def send_goal():
        async with engine(agents, model) as delta:
            await delta.send("Go")

    caller = asyncio.create_task(send_goal())
    with suppress(asyncio.CancelledError):
        await caller
    async with engine(agents, model) as delta:
        [task] = await delta.tasks()
        assert (await delta.wait(task.id)).output == "Done"
