"""How tasks and hooks share an endpoint's limits. The virtual clock makes the minutes instant."""

import asyncio
import random
from contextlib import closing

import pytest

from delta_agents import Agent, Delta, Guardrail, Hooks, StoreError, audit
from delta_agents.models import ModelError
from delta_agents.testing import ScriptedModel
from proving.simulator.loops import Loop, Scheduler
from proving.simulator.process import Database, SimulatedClock, SimulatedDriver


class Simulation:
    def __init__(self):
        self.scheduler, self.errors = Scheduler(), []
        self.database = Database(self.scheduler, random.Random(0))
        self.loop = Loop(self.scheduler, float, self.errors.append)
        self.requests = []
        """The virtual time and the goal of each request to a recording model."""

    def create_model(self, recovery_time=0, **options):
        def reply_or_refuse(request):
            self.requests.append((self.scheduler.now, request.messages[0].text))
            if self.scheduler.now < recovery_time:
                return ModelError("HTTP 503", fault="overloaded", billed=False)
            return "Done"

        return ScriptedModel(reply_or_refuse, name="recording", **options)

    def run_goals(self, agents, model, goals):
        """`goals` are the keyword arguments of `submit`. Returns their results."""

        async def submit_and_wait():
            driver = SimulatedDriver(self.database, self.loop, None)
            clock = SimulatedClock(self.database)
            async with Delta(agents, model, driver, clock=clock, on_error=print) as delta:
                submitted = await asyncio.gather(*(delta.submit(**goal) for goal in goals))
                return [await delta.wait(each) for each in submitted]

        main = self.loop.create_task(submit_and_wait())
        self.scheduler.run(main)
        assert not self.errors
        assert not list(audit.iter_problems(self.database.tx, pruned=False))
        return main.result()

    def count_busiest_minute(self):
        times = [time for time, _ in self.requests]
        return max(sum(start <= time < start + 59.9 for time in times) for start in times)


@pytest.fixture
def simulation():
    simulation = Simulation()
    with closing(simulation.database.connection):
        yield simulation


def list_goals(count, text="Go"):
    return [{"goal": text, "key": str(index)} for index in range(count)]


def create_asking_agent(point, classifier):
    async def ask_classifier(ctx, text):
        await ctx.ask_model("Is it safe?", model=classifier)
        return text

    return Agent("desk", guardrails=[Guardrail(**{point: ask_classifier})])


def test_no_minute_exceeds_tokens_per_minute(simulation):
    model = simulation.create_model(tokens_per_minute=10_000, max_output_tokens=100)
    results = simulation.run_goals([Agent("desk")], model, list_goals(30, "word " * 600))
    [tokens_per_request] = {result.spent.tokens for result in results}
    assert {result.output for result in results} == {"Done"}
    assert 30 * tokens_per_request > 20_000
    assert 5000 < simulation.count_busiest_minute() * tokens_per_request <= 10_000


def test_a_key_with_many_tasks_takes_turns_with_later_keys(simulation):
    agents = [Agent(f"agent{index}") for index in range(8)]
    goals = [{"goal": "bulk", "key": "bulk", "agent": agent} for agent in agents]
    goals += [{"goal": key, "key": key, "agent": agents[0]} for key in ("second", "third")]
    simulation.run_goals(agents, simulation.create_model(requests_per_minute=1), goals)
    keys = [text.split()[0] for _, text in simulation.requests]
    # One request starts at once, and one is in the round that is under way when the others arrive.
    assert keys == [*["bulk"] * 3, "second", "third", *["bulk"] * 5]


def test_a_healthy_endpoint_adds_no_statement_to_a_request(simulation):
    statements = []
    simulation.database.connection.set_trace_callback(statements.append)
    model = simulation.create_model()
    simulation.run_goals([create_asking_agent("on_output", model)], model, list_goals(10))
    # The sweep's read of the flags, and the record of a first answer, do not grow with requests.
    others = [sql for sql in statements if "endpoint" in sql and "has_answered, is_r" not in sql]
    assert (len(simulation.requests), others) == (20, [])
    assert sum("endpoint" in sql for sql in statements) < 10


@pytest.mark.parametrize("point", ["on_goal", "on_output"])
def test_a_guardrails_requests_count_against_the_rate_limit(simulation, point):
    model = simulation.create_model(requests_per_minute=6)
    results = simulation.run_goals([create_asking_agent(point, model)], model, list_goals(8))
    assert {result.output for result in results} == {"Done"}
    assert simulation.count_busiest_minute() == 6


def test_a_guardrail_outlasts_an_outage_with_one_probe_at_a_time(simulation):
    model = simulation.create_model(recovery_time=40)
    results = simulation.run_goals([create_asking_agent("on_goal", model)], model, list_goals(8))
    assert {result.output for result in results} == {"Done"}
    assert sum(20 < time < 40 for time, _ in simulation.requests) <= 2


def test_a_guardrail_refuses_once_an_outage_passes_provider_wait_ms(simulation):
    model = simulation.create_model(recovery_time=1000)
    goal = {"goal": "Go", "provider_wait_ms": 5000}
    [result] = simulation.run_goals([create_asking_agent("on_goal", model)], model, [goal])
    assert result.code == "guardrail_tripped"
    assert 5 <= simulation.scheduler.now < 10


def test_a_hook_inside_a_probe_does_not_wait_for_that_probe(simulation):
    async def ask_on_retry(ctx, request):
        if len(simulation.requests) >= 3:
            await ctx.ask_model("Which language?")

    agent = Agent("desk", hooks=[Hooks(before_model=ask_on_retry)])
    [result] = simulation.run_goals([agent], simulation.create_model(10), list_goals(1))
    assert result.output == "Done"


def test_a_rerouted_request_counts_against_its_new_models_limit(simulation):
    limited = simulation.create_model(requests_per_minute=3)

    async def route_request(ctx, request):
        return request.replace(model=limited)

    agent = Agent("desk", hooks=[Hooks(before_model=route_request)])
    results = simulation.run_goals([agent], ScriptedModel([]), list_goals(7))
    assert {result.output for result in results} == {"Done"}
    assert simulation.count_busiest_minute() == 3


def test_a_failed_write_delays_a_guardrails_rate_limited_request(simulation, monkeypatch):
    classifier = simulation.create_model(requests_per_minute=60)
    run_transaction, pending_failures = SimulatedDriver.run_transaction, []

    async def fail_if_pending(*arguments):
        if pending_failures:
            raise pending_failures.pop()
        return await run_transaction(*arguments)

    async def ask_classifier(ctx, text):
        pending_failures.append(StoreError("the disk is full"))
        await ctx.ask_model("Is it safe?", model=classifier)
        return text

    monkeypatch.setattr(SimulatedDriver, "run_transaction", fail_if_pending)
    agent = Agent("desk", guardrails=[Guardrail(on_output=ask_classifier)])
    [result] = simulation.run_goals([agent], ScriptedModel(["Done"]), list_goals(1))
    assert (result.output, len(simulation.requests), pending_failures) == ("Done", 1, [])
