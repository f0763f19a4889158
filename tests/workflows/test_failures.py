"""Failure policies, crashes and deploys."""

import asyncio
import signal

import pytest
from support.running import start_python_process, wait_until
from support.single_agent import read_journal
from support.team import LARGE_BUDGET, SteppedClock, echo_results, make_pay_action, make_team_model

from delta_agents import (
    ActionError,
    Agent,
    Budget,
    Context,
    Delegate,
    Phase,
    Retry,
    Step,
    Workflow,
    action,
)
from delta_agents.models import ModelError
from delta_agents.testing import call

FIVE = {"amount": 5}


def flaky_after_paying(failures, policy, idempotent=True):
    """An agent whose workflow pays, and then calls an action that fails so many times."""
    (pay, paid), keys = make_pay_action(), []

    @action(idempotent=idempotent)
    async def ship(ctx: Context) -> str:
        keys.append(ctx.idempotency_key)
        if len(keys) <= failures:
            raise ActionError("no van")
        return "shipped"

    workflow = Workflow("w", [Phase("fulfil", [Step(pay, FIVE), ship], on_failure=policy)])
    return Agent("a", actions=[pay, ship], workflows=[workflow]), paid, keys


async def test_a_failed_step_fails_the_task_and_a_retry_goes_on_from_that_step(engine):
    agent, paid, _ = flaky_after_paying(1, "fail")
    async with engine([agent]) as delta:
        failed = await delta.send(workflow="w")
        assert failed.code == "workflow_failed"
        assert all(word in failed.reason for word in ("fulfil", "ship", "no van"))
        assert (await delta.wait(await delta.retry(failed.task_id))).output == "shipped"
    assert paid == [5]


@pytest.mark.parametrize(
    ("failures", "status", "idempotent"), [(2, "completed", False), (3, "failed", True)]
)
async def test_retry_repeats_only_the_failed_step_with_backoff(
    engine, failures, status, idempotent
):
    agent, paid, keys = flaky_after_paying(failures, Retry(2, backoff_ms=20), idempotent)
    async with engine([agent]) as delta:
        result = await delta.send(workflow="w")
    assert (result.status, paid, len(keys)) == (status, [5], 3)
    assert len(set(keys)) == (1 if idempotent else 3)
    assert result.spent.duration_ms >= 55, "backoff counts, and doubles"


async def test_a_backoff_cannot_outlast_the_duration_budget(engine):
    agent, _, keys = flaky_after_paying(1, Retry(backoff_ms=3_600_000))
    async with engine([agent]) as delta:
        result = await delta.send(workflow="w", budget=Budget(duration_ms=600_000))
    assert (result.code, len(keys)) == ("budget_exhausted", 1)
    assert "waiting to retry step ship" in result.reason


async def test_a_backoff_continues_after_a_restart(engine):
    agent, _, keys = flaky_after_paying(1, Retry(backoff_ms=3_600_000))
    clock = SteppedClock()

    async def is_backing_off():
        return "backoff_started" in [each.kind for each in await read_journal(delta, task.task_id)]

    async with engine([agent], clock=clock) as delta:
        task = await delta.submit(workflow="w", budget=Budget(duration_ms=7_200_000))
        await wait_until(is_backing_off)
    clock.advance_time(3_599_900)
    async with engine([agent], clock=clock) as delta:
        assert ((await delta.wait(task)).output, len(keys)) == ("shipped", 2)


@pytest.mark.parametrize(
    ("policy", "failures"), [("escalate", 1), (Retry(1, backoff_ms=0, then="escalate"), 2)]
)
@pytest.mark.parametrize(("verdict", "status"), [("approve", "completed"), ("reject", "failed")])
async def test_escalating_asks_a_person_whether_to_try_again(
    engine, policy, failures, verdict, status
):
    agent, paid, keys = flaky_after_paying(failures, policy)
    async with engine([agent]) as delta:
        blocked = await delta.send(workflow="w")
    [approval] = blocked.pending_approvals
    assert "no van" in approval.why and len(keys) == failures
    async with engine([agent]) as delta:
        await getattr(delta, verdict)(approval.id)
        assert ((await delta.wait(blocked)).status, paid) == (status, [5])


async def test_retry_never_repeats_a_step_whose_outcome_is_unknown(engine):
    runs = []

    @action(timeout_ms=10)
    async def wire() -> None:
        runs.append(1)
        await asyncio.Event().wait()

    workflow = Workflow("w", [Phase("p", [wire], on_failure=Retry(backoff_ms=0))])
    async with engine([Agent("a", actions=[wire], workflows=[workflow])]) as delta:
        blocked = await delta.send(workflow="w")
        await delta.resolve(blocked.unresolved[0].id, happened=True, result={"ref": 7})
        assert ((await delta.wait(blocked)).output, runs) == ({"ref": 7}, [1])


async def test_retrying_a_delegation_that_paid_and_failed_needs_approval_to_pay_again(engine):
    pay, paid = make_pay_action()
    workflow = Workflow("w", [Phase("p", [Delegate("b", "Pay")], on_failure=Retry(backoff_ms=0))])
    model = make_team_model(
        b=[call("pay", **FIVE), ModelError("no", fault="permanent", billed=False)]
    )
    async with engine(
        [Agent("a", workflows=[workflow]), Agent("b", actions=[pay])], model
    ) as delta:
        result = await delta.send(agent="a", workflow="w", budget=LARGE_BUDGET)
    assert (result.status, paid) == ("blocked", [5])


async def test_a_retried_step_rejoins_the_subtask_that_it_had_finished(engine):
    (pay, paid), runs = make_pay_action(), []

    @action(idempotent=True)
    async def ask(ctx: Context) -> str:
        runs.append((await ctx.delegate("Pay", agent="b")).output)
        if len(runs) == 1:
            raise ActionError("could not file the answer")
        return runs[-1]

    workflow = Workflow("w", [Phase("p", [ask], on_failure=Retry(backoff_ms=0))])
    agents = [Agent("a", actions=[ask], workflows=[workflow]), Agent("b", actions=[pay])]
    async with engine(agents, make_team_model(b=[call("pay", **FIVE), echo_results])) as delta:
        result = await delta.send(agent="a", workflow="w", budget=LARGE_BUDGET)
    assert (result.output, paid) == ("paid 5", [5])


async def test_an_exception_in_a_workflows_own_function_fails_it_without_its_text(engine):
    pay, _ = make_pay_action()
    workflow = Workflow("w", [Phase("p", [Step(pay, lambda run: run.input["s3cret"])])])
    errors = []
    async with engine(
        [Agent("a", actions=[pay], workflows=[workflow])], on_error=errors.append
    ) as delta:
        result = await delta.send(workflow="w")
    assert "KeyError" in result.reason and "s3cret" not in result.reason
    assert isinstance(errors[0], KeyError)


WORKER = """
import asyncio, os, signal, sys
from delta_agents import Agent, Delta, Phase, Step, Workflow, action

store, fatal, idempotent = sys.argv[1:]

@action(idempotent=idempotent == "True")
def note(word: str) -> str:
    print(word, flush=True)
    if word == fatal:
        os.kill(os.getpid(), signal.SIGKILL)
    return word

one, two, three, four = (Step(note, {"word": word}, name=word) for word in "1234")
phases = [Phase("p", [one]), Phase("q", [two, three]), Phase("r", [four])]
workflow = Workflow("w", phases, output=lambda run: "".join(run.values()))

async def main():
    async with Delta([Agent("a", actions=[note], workflows=[workflow])], store=store) as delta:
        result = await delta.send(workflow="w", idempotency_key="once")
        print(result.output or result.code)

asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("idempotent", "resumed"), [(True, ["3", "4", "1234"]), (False, ["outcome_unknown"])]
)
def test_a_killed_workflow_resumes_at_the_step_that_it_reached(store, idempotent, resumed):
    with start_python_process(WORKER, store, "3", idempotent) as first:
        assert first.stdout.read().split() == ["1", "2", "3"]
        assert first.wait() == -signal.SIGKILL
    with start_python_process(WORKER, store, "none", idempotent) as second:
        assert second.stdout.read().split() == resumed


class TestADeployWhileAWorkflowWaits:
    """The workflow has paid, and waits for approval to ship."""

    @pytest.fixture(autouse=True)
    async def waiting(self, engine):
        self.pay, self.paid = make_pay_action()
        self.charge = Step(self.pay, FIVE)
        ship = action(name="ship", approval=True)(lambda: "shipped")
        self.engine = lambda *phases: engine(
            [
                Agent(
                    "a",
                    actions=[self.pay, ship],
                    workflows=[Workflow("w", phases)] if phases else [],
                )
            ]
        )
        self.original = (Phase("bill", [self.charge]), Phase("send", ["ship"]))
        async with self.engine(*self.original) as delta:
            self.blocked = await delta.send(workflow="w")

    async def deploy_and_approve(self, *phases):
        async with self.engine(*phases) as delta:
            await delta.approve(self.blocked.pending_approvals[0].id)
            return await delta.wait(self.blocked)

    async def test_a_step_added_further_on_runs(self):
        tip = Phase("tip", [Step(self.pay, {"amount": 1}, name="tip")])
        assert (await self.deploy_and_approve(*self.original, tip)).output == "paid 1"
        assert self.paid == [5, 1]

    @pytest.mark.parametrize("gone", ["workflow", "phase"])
    async def test_a_missing_definition_blocks_the_task_until_it_is_restored(self, gone):
        phases = () if gone == "workflow" else (self.original[0], Phase("post", ["ship"]))
        result = await self.deploy_and_approve(*phases)
        assert (result.status, result.code) == ("blocked", "code_changed")
        async with self.engine(*self.original) as delta:
            await delta.resume(result.task_id)
            assert (await delta.wait(result)).output == "shipped"
        assert self.paid == [5]

    async def test_a_finished_step_that_moves_is_not_repeated(self):
        await self.deploy_and_approve(Phase("send", [self.charge, "ship"]))
        assert self.paid == [5]

    async def test_a_finished_step_that_is_renamed_blocks_the_task(self):
        renamed = Phase("bill", [Step(self.pay, FIVE, name="charge")])
        result = await self.deploy_and_approve(renamed, self.original[1])
        assert (result.code, self.paid) == ("code_changed", [5])

    async def test_a_finished_phase_that_moves_is_not_repeated(self):
        await self.deploy_and_approve(*reversed(self.original))
        assert self.paid == [5]


async def test_a_step_confirmed_without_a_result_gives_later_steps_none(engine):
    @action(timeout_ms=10)
    async def wire() -> str:
        await asyncio.Event().wait()

    workflow = Workflow("w", [Phase("p", [wire])], output=lambda run: {"ref": run["wire"]})
    async with engine([Agent("a", actions=[wire], workflows=[workflow])]) as delta:
        blocked = await delta.send(workflow="w")
        await delta.resolve(blocked.unresolved[0].id, happened=True)
        assert (await delta.wait(blocked)).output == {"ref": None}


async def test_a_workflow_that_a_model_called_goes_on_after_a_restart(engine):
    pay, paid = make_pay_action()
    ship = action(name="ship", approval=True)(lambda: "shipped")
    workflow = Workflow("w", [Phase("bill", [Step(pay, FIVE)]), Phase("send", [ship])])
    agents = [Agent("a", actions=[pay, ship], workflows=[workflow])]
    model = make_team_model(a=[call("w"), echo_results])
    async with engine(agents, model) as delta:
        blocked = await delta.send("go")
    async with engine(agents, model) as delta:
        await delta.approve(blocked.pending_approvals[0].id)
        assert (await delta.wait(blocked)).output == "shipped"
    assert (paid, model.request_count) == ([5], 2)


async def test_a_rejected_step_is_not_retried(engine):
    pay, paid = make_pay_action(approval=True)
    workflow = Workflow("w", [Phase("p", [pay], on_failure=Retry(backoff_ms=0, then="escalate"))])
    async with engine([Agent("a", actions=[pay], workflows=[workflow])]) as delta:
        blocked = await delta.send(workflow="w", input=FIVE)
        await delta.reject(blocked.pending_approvals[0].id, reason="Not ours.")
        result = await delta.wait(blocked)
    assert (result.code, paid) == ("workflow_failed", []) and "Not ours." in result.reason
