"""Outages, rate limits and silent streams of model providers."""

import asyncio
import time

import pytest
from support.provider import Provider, Turn

from delta_agents import Account, Agent, Budget, ConflictError
from delta_agents.governance.providers.rate_limits import RateLimits
from delta_agents.models import ModelError
from delta_agents.models.client.errors import build_status_error, classify_bad_gateway
from delta_agents.models.client.idle_timeout import limit_idle_time
from delta_agents.models.client.rate_headers import parse_rate_limits
from delta_agents.testing import ScriptedModel
from proving.simulator.outage import simulate_outage
from proving.simulator.planted import Edit


@pytest.mark.parametrize("status", [502, 503])
async def test_goals_outlast_an_outage_at_no_cost(engine, status):
    recovery_time = time.monotonic() + 1.5
    with Provider(
        lambda seen: Turn("Done") if time.monotonic() > recovery_time else Turn(status=status)
    ) as provider:
        async with engine([Agent("desk")], provider.create_model()) as delta:
            results = await asyncio.gather(*(delta.send("Go", key=str(n)) for n in range(8)))
    assert [result.output for result in results] == ["Done"] * 8
    assert {result.unconfirmed for result in results} == {None}
    assert sum(result.spent.tokens for result in results) == provider.billed


async def test_retry_continues_a_task_that_passed_provider_wait_ms(engine):
    replies = [ModelError("down", fault="overloaded", billed=False)]
    async with engine([Agent("desk")], ScriptedModel(lambda request: replies[-1])) as delta:
        failed = await delta.send("Go", provider_wait_ms=200)
        replies.append("Done")
        await asyncio.sleep(0.4)  # The cooldown is at most twice the time spent failing.
        retried = await delta.wait(await delta.retry(failed))
    assert (failed.code, retried.output) == ("provider_unavailable", "Done")


@pytest.mark.parametrize(("options", "bound"), [({}, "60,000"), ({"provider_wait_ms": 50}, "50")])
async def test_a_retry_keeps_the_provider_wait_of_its_goal(engine, options, bound):
    error = ModelError("down", fault="overloaded", billed=False, retry_after=3000)
    async with engine([Agent("desk")], ScriptedModel([error])) as delta:
        retried = await delta.wait(await delta.retry(await delta.send("Go", **options)))
    assert f"provider_wait_ms ({bound} ms)" in retried.reason


async def test_an_address_that_never_answered_is_not_waited_for(engine):
    error = ModelError("refused", fault="overloaded", billed=False, connected=False)
    model = ScriptedModel(lambda request: error)
    async with engine([Agent("desk")], model) as delta:
        result = await delta.wait(await delta.submit("Go"))
    assert (result.code, model.request_count) == ("model_error", 5)


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_batch_uses_the_rate_limit_through_an_outage(is_declared):
    report = simulate_outage(goal_count=150, limit=40, is_declared=is_declared)
    assert report.completed_count == 150
    assert report.limit_used >= 0.9
    assert report.max_probes_in_flight == 1
    assert report.chat_seconds < 15
    assert report.rejected_count <= (0 if is_declared else 1)


@pytest.mark.parametrize(("seconds", "is_billed"), [(2, False), (2.1, True)])
def test_only_a_quick_502_is_free(seconds, is_billed):
    error = build_status_error(502, "bad gateway", {}, "")
    classify_bad_gateway(error, seconds)
    assert error.billed is is_billed


def test_rate_limit_headers_are_parsed_and_invalid_values_ignored():
    headers = {
        "x-ratelimit-limit-requests": "500",
        "x-ratelimit-remaining-requests": "-1",
        "anthropic-ratelimit-tokens-limit": "9000",
        "anthropic-ratelimit-tokens-remaining": "10",
    }
    assert parse_rate_limits(headers) == RateLimits(500, 9000, None, 10)
    assert parse_rate_limits({"x-ratelimit-limit-tokens": "many"}) is None


async def test_a_silent_stream_fails_as_transient():
    with pytest.raises(ModelError, match="sent nothing for 10 ms") as raised:
        async with limit_idle_time(10) as restart_timer:
            restart_timer()
            await asyncio.Event().wait()
    assert raised.value.fault == "transient"


async def test_released_spend_returns_to_the_task_and_its_account(engine):
    model = ScriptedModel([ModelError("the connection was dropped"), "Done"])
    accounts = [Account("team", Budget(tokens=500_000))]
    async with engine([Agent("desk")], model, accounts=accounts) as delta:
        result = await delta.send("Go", account="team")
        released = await delta.release_unconfirmed(result, reason="Not on the invoice", by="ops")
        state, [account] = await delta.inspect(result), await delta.accounts()
        with pytest.raises(ConflictError, match="no unconfirmed spend"):
            await delta.release_unconfirmed(result, reason="Again")
    assert released == result.unconfirmed
    assert state.unconfirmed is None
    assert state.spent.tokens == account.spent.tokens == result.spent.tokens - released.tokens > 0


def test_the_simulation_detects_a_breaker_that_allows_several_probes():
    function = "governance.providers.circuit_breaker.CircuitBreaker.compute_start_time"
    with Edit(function, ">= self.concurrency", "> self.concurrency").applied():
        assert simulate_outage(90, 40, is_declared=True).max_probes_in_flight > 1


def test_the_simulation_detects_a_rate_window_that_admits_too_many():
    function = "governance.providers.rate_limits.RateWindow.compute_start_time"
    with Edit(function, "< limits.requests", "< 2 * limits.requests").applied():
        assert simulate_outage(90, 40, is_declared=True).rejected_count > 0
