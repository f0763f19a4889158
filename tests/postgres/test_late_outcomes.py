"""A call that continues in a worker which lost its lease, while an operator resolves it."""

import asyncio
import threading
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from support.postgres import with_options
from support.relay import Relay
from support.running import wait_until
from support.team import Gate

from delta_agents import ActionError, Agent, ConflictError, Delta, action
from delta_agents.audit import check_store
from delta_agents.testing import ScriptedModel, call

PAY = call("pay", order="A1")


def create_agents(handle_payment, **options):
    @action(**options)
    def pay(order: str) -> str:
        """Pay an order."""
        return handle_payment()

    return [Agent("clerk", actions=[pay])]


def decline_payment():
    raise ActionError("declined")


@asynccontextmanager
async def lose_lease(store, finish_first_attempt, other_agents, other_model):
    """Yield once another worker has recovered a task whose payment is still running."""
    has_started, may_finish = threading.Event(), threading.Event()

    def run_first_attempt():
        has_started.set()
        may_finish.wait()
        return finish_first_attempt()

    store = with_options(store, lease_seconds=1)
    agents = create_agents(run_first_attempt)
    async with Relay(store) as relay, Delta(agents, ScriptedModel([PAY]), relay.url) as first:
        sent = await first.submit("Pay A1")
        await asyncio.to_thread(has_started.wait)
        relay.stall()
        try:
            async with Delta(other_agents, other_model, store) as other:
                [unknown] = (await other.wait(sent)).unresolved
                yield SimpleNamespace(
                    first=first, other=other, relay=relay, may_finish=may_finish, unknown=unknown
                )
        finally:
            may_finish.set()
            relay.resume()
    assert await check_store(store) == []


async def record_late_outcome(run):
    """Closing the first worker waits for its thread, and commits the outcome."""
    run.may_finish.set()
    run.relay.resume()
    await run.first.close()


async def test_happened_false_is_refused_once_the_calling_worker_has_its_lease_again(own_store):
    agents, model = create_agents(decline_payment), ScriptedModel(["Paid."])
    async with lose_lease(own_store, lambda: "receipt 1", agents, model) as run:
        run.relay.resume()

        async def has_lease():
            return (await run.first.health()).ok

        await wait_until(has_lease)
        with pytest.raises(ConflictError, match="still running"):
            await run.other.resolve(run.unknown.id, happened=False)
        await record_late_outcome(run)
        assert await run.other.unresolved() == []


async def test_a_late_success_that_contradicts_the_operator_guards_the_next_payment(own_store):
    gate = Gate(call("pay", order="A2"))
    attempts = []

    def record_and_decline():
        attempts.append("declined")
        decline_payment()

    agents = create_agents(record_and_decline)
    async with lose_lease(own_store, lambda: "receipt 1", agents, ScriptedModel(gate)) as run:
        await run.other.resolve(run.unknown.id, happened=False)
        await gate.wait_for_arrivals()
        await record_late_outcome(run)
        gate.open_gate()
        [approval] = (await run.other.wait(run.unknown.task_id)).pending_approvals
        assert "an earlier call of pay did happen" in approval.why
        assert attempts == ["declined"]


async def test_a_late_error_is_not_the_outcome_of_a_later_attempt(own_store):
    may_return = threading.Event()
    agents = create_agents(may_return.wait, timeout_ms=50)
    try:
        async with lose_lease(own_store, decline_payment, agents, ScriptedModel(["Paid."])) as run:
            await run.other.resolve(run.unknown.id, happened=False)
            await wait_until(run.other.unresolved)
            await record_late_outcome(run)
            result = await run.other.wait(run.unknown.task_id)
            may_return.set()
            assert result.code == "outcome_unknown"
    finally:
        may_return.set()
