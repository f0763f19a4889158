"""Replays, exported tests and evaluations. None of them may run an action."""

from datetime import timedelta

import pytest
from pydantic import BaseModel

from delta_agents import (
    Agent,
    Budget,
    Context,
    Delta,
    InvalidArgumentError,
    NotFoundError,
    Phase,
    Sleep,
    SyncDelta,
    WaitForSignal,
    Workflow,
    action,
    evals,
)  # fmt: skip
from delta_agents.testing import ScriptedModel, call


class Totals(BaseModel):
    refunded: int = 0


@action(approval=True, trusted_arguments=["order"])
def refund(ctx: Context, order: str, amount: int = 30) -> str:
    """Refund an order."""
    ctx.resources.append(amount)
    ctx.state.refunded += amount
    return f"Refunded {amount}."


def create_model(amount=30):
    def choose_reply(request):
        if (last := request.messages[-1]).role == "tool":
            return last.text
        if request.agent == "triage":
            return call("delegate", agent="billing", goal="Refund A-7")
        return call("refund", order="A-7", amount=amount)

    return ScriptedModel(choose_reply, max_output_tokens=300)


def create_team():
    def describe_totals(ctx):
        return f"Total {ctx.state.refunded}, replay {ctx.is_replay}"

    billing = Agent("billing", describe_totals, actions=[refund], state_type=Totals, history=True)
    return [Agent("triage"), billing]


async def run_refund(delta, agent="billing", **edits):
    blocked = await delta.send("Refund A-7", agent=agent, key="customer")
    await delta.approve(blocked.pending_approvals[0].id, arguments=edits)
    return (await delta.wait(blocked)).raise_for_status()


@pytest.fixture
def refunds():
    return []


@pytest.fixture
async def delta(refunds):
    async with Delta(create_team(), create_model(), ":memory:", resources=refunds) as delta:
        yield delta


async def test_replay_has_the_history_and_state_of_its_day_and_writes_nothing(engine, refunds):
    model = create_model()
    async with engine(create_team(), model, resources=refunds) as delta:
        _, task, _ = [await run_refund(delta) for _ in range(3)]
        recorded_request, last_event_id = model.requests[2], await delta.last_event_id()
        result = await delta.replay(task)
        assert (result.differences, result.output) == ((), "Refunded 30.")
        replayed, recorded = (
            [(message.role, message.text) for message in request.messages]
            for request in (model.requests[-2], recorded_request)
        )
        assert replayed == recorded
        assert model.requests[-2].instructions == "Total 30, replay True"
        assert result.billed.tokens == result.spent.tokens > 0
        assert await delta.last_event_id() == last_event_id
        assert await delta.get_state("billing", key="customer") == Totals(refunded=90)
    assert refunds == [30] * 3


async def test_new_call_of_a_subtask_diverges_unless_it_has_a_stub(delta, refunds):
    task = await run_refund(delta, "triage", amount=20)
    assert (await delta.replay(task)).differences == ()
    diverged = await delta.replay(task, model=create_model(90))
    assert (diverged.status, diverged.code) == ("failed", "replay_diverged")
    assert diverged.calls[-1].change == "changed" and diverged.billed.tokens > 0
    stubs = {"refund": lambda order, amount: f"Stub {amount}"}
    assert "Stub 90" in (await delta.replay(task, model=create_model(90), stubs=stubs)).output
    for stubs in ({"refund": refund}, {"refund": refund.function}, {"refnud": 1}):
        with pytest.raises(InvalidArgumentError):
            await delta.replay(task, stubs=stubs)
    assert refunds == [20]


async def test_fork_reuses_earlier_replies_and_replaces_a_result(delta):
    task, model = await run_refund(delta), create_model(90)
    result = await delta.replay(
        task, from_turn=2, model=model, instructions="Be brief.", results={"refund": "Declined."}
    )
    assert (result.output, model.request_count) == ("Declined.", 1)
    assert model.requests[0].instructions.startswith("Be brief.")
    assert 0 < result.billed.tokens < result.spent.tokens
    assert (await delta.replay(task, budget=Budget(tokens=5))).code == "budget_exhausted"


def test_sync_replay_supplies_answers_and_mail_across_a_handoff():
    specialist = Agent("specialist", ask_user=True)
    script = [call("hand_off", agent="specialist"), call("ask_user", question="Which?"), "Done."]
    model = ScriptedModel(script * 2)
    with SyncDelta([Agent("front", handoffs=[specialist]), specialist], model, ":memory:") as delta:
        delta.message("A note", to="front", key="customer")
        task = delta.wait(delta.answer(delta.send("Help", agent="front", key="customer"), "Blue"))
        assert delta.replay(task).differences == ()
        texts = [message.text for message in model.requests[-1].messages]
        assert "Blue" in texts and any("A note" in text for text in texts)


async def test_workflow_replay_gets_its_signal_and_skips_its_timer():
    def create_agent(*steps):
        return Agent("clerk", workflows=[Workflow("collect", [Phase("wait", list(steps))])])

    async with Delta([create_agent(WaitForSignal("paid"))], store=":memory:") as delta:
        task = await delta.wait(
            await delta.send_signal(await delta.send(workflow="collect"), "paid", 5)
        )
        assert (await delta.replay(task)).differences == ()
        recording = await delta.get_recording(task)
    result = await Delta([create_agent(Sleep(10**9), WaitForSignal("paid"))]).replay(recording)
    assert (result.status, [c.change for c in result.calls]) == ("completed", ["added", "same"])
    assert (await Delta([create_agent(WaitForSignal("other"))]).replay(recording)).has_diverged


async def test_evaluation_runs_no_refund_and_stays_under_its_ceiling(delta, refunds, tmp_path):
    dataset = await evals.build_dataset(delta, [await run_refund(delta)])
    for evaluator in (
        evals.Called("refund", {"amount": 30}, 1),
        evals.SameOutput(),
        evals.OutputContains("refunded"),
        evals.MaxCost(ratio=1.5),
    ):
        dataset.add_evaluator(evaluator)
    evals.save_dataset(dataset, tmp_path / "cases.yaml")
    dataset = evals.load_dataset(tmp_path / "cases.yaml")
    passed = await evals.evaluate_dataset(delta, dataset, repeat=40)
    assert (passed.failures, passed.exit_code, len(passed.report.cases)) == ({}, 0, 40)
    capped = await evals.evaluate_dataset(delta, dataset, repeat=20, ceiling=Budget(tokens=3000))
    assert capped.exit_code == 1 and 0 < capped.billed.tokens <= 3000
    compared = await evals.evaluate_dataset(delta, dataset, baseline=delta, model=create_model(90))
    assert compared.exit_code == 1
    assert all(text in compared.render_table() for text in ("1 of 1 passed", "0 of 1 passed"))
    assert refunds == [30]


async def test_spend_reports_have_what_replays_were_billed_but_no_key_or_account_does(
    engine, refunds
):
    def fail_stub(arguments):
        raise RuntimeError("a bug in the stub")

    async def read_replay_tokens():
        lines = {line.name: line.tokens for line in await delta.spend("agent")}
        return lines.get("billing (replay)", 0)

    app = engine(create_team(), create_model(), resources=refunds)
    async with app as delta:
        task = await run_refund(delta)
        own_spend, recording = await delta.spend(key="customer"), await delta.get_recording(task)
        await delta.replay(task, offline=True)
        assert await read_replay_tokens() == 0
        results = [
            await delta.replay(task, from_turn=2),
            await delta.replay(task, model=create_model(90)),
            await app.replace().replay(recording),
        ]
        billed_tokens = sum(result.billed.tokens for result in results)
        assert await read_replay_tokens() == billed_tokens > 0
        with pytest.raises(Exception, match="stub"):
            await delta.replay(task, results={"refund": fail_stub})
        assert await read_replay_tokens() > billed_tokens
        assert await delta.spend(key="customer") == own_spend


async def test_a_dataset_skips_a_pruned_or_active_task_unless_it_has_no_other(delta):
    pruned = await run_refund(delta)
    await delta.prune(timedelta(0))
    kept = await run_refund(delta)
    active = await delta.send("Refund A-7", agent="billing", key="other")
    errors = {}
    dataset = await evals.build_dataset(
        delta, [pruned, kept.id[:13], active], on_skipped=errors.__setitem__
    )
    assert ([case.name for case in dataset.cases], list(errors)) == (
        [kept.id],
        [pruned.id, active.id],
    )
    with pytest.raises(NotFoundError):
        await evals.build_dataset(delta, [pruned])
