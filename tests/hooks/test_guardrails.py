"""Guardrails run before anything is stored, and refuse when they cannot decide."""

import asyncio
import logging

import httpx
import pydantic
import pytest
from support.hook_agents import CARD, echo_last_message, list_events, make_model, redact_cards

from delta_agents import (
    Account,
    Agent,
    Attachment,
    Budget,
    ConfigurationError,
    Delta,
    Guardrail,
    Phase,
    Refusal,
    SyncDelta,
    TextDelta,
    Workflow,
    action,
    tool,
)
from delta_agents.models import ModelError, Reply
from delta_agents.server import serve
from delta_agents.testing import ScriptedModel, call

REDACTION = Guardrail(on_goal=redact_cards, on_result=redact_cards, on_output=redact_cards)
POINTS = ["on_goal", "on_result", "on_output"]


@tool
def get_customer() -> dict:
    return {"card": CARD}


def make_agent(*guardrails, **options):
    return Agent("a", tools=[get_customer], guardrails=guardrails, **options)


def make_leaking_model(**options):
    return make_model(call("get_customer"), Reply(f"It is {CARD}.", echo=[CARD]), **options)


def refuse_text(ctx, text):
    raise Refusal("not allowed")


def raise_with_text(ctx, text):
    raise ValueError(text)


async def test_a_redacted_number_is_in_no_request_event_file_or_log(audited, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    model, note = make_leaking_model(), Attachment(f"Card: {CARD}".encode(), name="note.txt")
    async with audited([make_agent(REDACTION)], model) as delta:
        result = await delta.send(f"Charge {CARD}", attachments=[note])
        events = await list_events(delta)
        stored = b"".join(path.read_bytes() for path in tmp_path.iterdir() if path.is_file())
    assert result.output == "It is [card]."
    goal, *_, tool_result = model.requests[-1].messages
    assert (goal.text.count("[card]"), tool_result.text) == (2, '{"card":"[card]"}')
    assert CARD not in repr((model.requests, events, caplog.text, stored))


@pytest.mark.parametrize("point", POINTS)
@pytest.mark.parametrize(
    ("guard", "reason"),
    [
        (refuse_text, "refused: not allowed"),
        (raise_with_text, "raised ValueError."),
        (lambda ctx, text: None, "returned NoneType; it must return str."),
    ],
)
async def test_a_guardrail_that_refuses_or_crashes_fails_the_task_without_the_text(
    audited, caplog, point, guard, reason
):
    others = {each: redact_cards for each in POINTS if each != point}
    agent = make_agent(Guardrail(**{point: guard}, **others))
    async with audited([agent], make_leaking_model()) as delta:
        result = await delta.send(f"Charge {CARD}")
        assert CARD not in repr(await list_events(delta)) + caplog.text
    assert (result.code, result.reason) == ("guardrail_tripped", f"The {point} guardrail {reason}")
    assert (result.spent.tokens > 0) == (point != "on_goal")


async def test_a_retry_does_not_repeat_the_action_whose_result_was_refused(audited):
    charges = []

    @action
    def charge() -> str:
        charges.append(1)
        return CARD

    agent = Agent("a", actions=[charge], guardrails=[Guardrail(on_result=refuse_text)])
    async with audited([agent], make_model(call("charge"), echo_last_message)) as delta:
        failed = await delta.send("Go")
        retried = await delta.wait(await delta.retry(failed))
    assert [effect.outcome for effect in failed.effects] == ["finished"]
    assert (charges, "withheld" in retried.output) == ([1], True)


async def test_a_refused_goal_stays_refused_on_retry(audited):
    model = make_model()
    async with audited([make_agent(Guardrail(on_goal=refuse_text))], model) as delta:
        retried = await delta.wait(await delta.retry(await delta.send("Go")))
    assert (retried.code, model.request_count) == ("guardrail_tripped", 0)


@pytest.mark.parametrize("point", ["on_result", "on_output"])
async def test_the_deadline_cancels_a_guardrail_and_its_text_is_not_stored(audited, point):
    async def wait_forever(ctx, text):
        await asyncio.Event().wait()

    others = {each: redact_cards for each in POINTS if each != point}
    agent = make_agent(Guardrail(**{point: wait_forever}, **others))
    async with audited([agent], make_leaking_model()) as delta:
        result = await delta.send("Go", budget=Budget(duration_ms=300))
    async with audited() as delta:
        assert CARD not in repr(await list_events(delta))
    assert result.code == "budget_exhausted"


@pytest.mark.parametrize(
    ("guard", "expected"), [(redact_cards, "It is [card]."), (refuse_text, "")]
)
async def test_a_stream_shows_only_text_that_has_passed(audited, guard, expected):
    agent = make_agent(Guardrail(on_output=guard))
    async with audited([agent], make_model(f"It is {CARD}.")) as delta:
        items = [item async for item in delta.stream("Go")]
    assert "".join(item.text for item in items if isinstance(item, TextDelta)) == expected
    assert CARD not in repr(items)


@pytest.mark.parametrize("reply", [Reply(invalid=CARD), ModelError(CARD, fault="invalid")])
async def test_the_output_that_an_invalid_reply_quotes_is_guarded(audited, reply):
    async with audited([make_agent(REDACTION)], make_model(reply, echo_last_message)) as delta:
        assert (await delta.send("Go")).output == "Nothing ran: [card]"
        assert CARD not in repr(await list_events(delta))


async def test_a_typed_answer_is_guarded(audited):
    class Receipt(pydantic.BaseModel):
        card: str

    model = make_model(call("final_answer", card=CARD))
    async with audited([make_agent(REDACTION, output_type=Receipt)], model) as delta:
        assert (await delta.send("Go")).output == Receipt(card="[card]")
        assert CARD not in repr(await list_events(delta))


async def test_the_input_and_output_of_a_workflow_are_guarded(audited):
    flow = Workflow("pay", [Phase("read", [get_customer])], output=lambda run: [run.input, CARD])
    async with audited([make_agent(REDACTION, workflows=[flow])]) as delta:
        result = await delta.send("Go", workflow="pay", input={"card": CARD})
        assert CARD not in repr(await list_events(delta))
    assert result.output == [{"card": "[card]"}, "[card]"]


async def test_a_delegated_goal_is_guarded_before_the_subtasks_first_request(audited):
    parent = Agent("p", model=make_model(call("delegate", agent="a", goal=f"Use {CARD}"), "Done."))
    model = make_model("OK")
    async with audited([parent, make_agent(REDACTION)], model) as delta:
        await delta.send("Go", agent="p", budget=Budget(tokens=100_000))
    assert model.requests[0].messages[0].text == "Use [card]"


async def test_only_a_client_with_the_agents_code_can_submit_a_guarded_goal(audited):
    async with audited([make_agent(REDACTION)], make_model(echo_last_message)):
        async with audited() as client:
            with pytest.raises(ConfigurationError, match="work=False"):
                await client.submit(CARD, agent="a")
            assert list(await client.tasks()) == []
        async with audited([make_agent(REDACTION)], work=False) as client:
            assert (await client.send(CARD)).output == "[card]"


async def test_a_text_file_in_a_result_is_guarded(audited):
    @tool
    def read_file() -> Attachment:
        return Attachment(CARD.encode(), name="card.txt")

    agent = Agent("a", tools=[read_file], guardrails=[REDACTION])
    async with audited([agent], make_model(call("read_file"), echo_last_message)) as delta:
        assert (await delta.send("Go")).output == "[card]"
        rows = await delta._runtime.run_query(lambda s: s.tx.fetch_all("SELECT data FROM journal"))
    assert CARD not in repr(rows)


@pytest.mark.parametrize(
    ("verdict", "expected"), [("safe", ("[card]", None)), ("unsafe", (None, "guardrail_tripped"))]
)
async def test_an_answer_to_a_question_passes_on_goal(audited, verdict, expected):
    classifier = ScriptedModel(["safe", verdict])
    agent = make_agent(make_asking_guardrail("on_goal", classifier), ask_user=True)
    model = make_model(call("ask_user", question="Card?"), echo_last_message)
    async with audited([agent], model) as delta:
        waiting = await delta.send("Pay")
        async with audited() as client:
            with pytest.raises(ConfigurationError, match="work=False"):
                await client.answer(waiting, CARD)
        result = await delta.wait(await delta.answer(waiting, CARD))
        assert CARD not in repr(await list_events(delta))
        assert len(await list_events(delta, "hook_model_settled")) == 2
    assert (result.output, result.code) == expected


def make_asking_guardrail(point, classifier=None):
    async def ask_classifier(ctx, text):
        assert await ctx.ask_model(text, model=classifier) == "safe"
        return redact_cards(ctx, text)

    return Guardrail(**{point: ask_classifier})


@pytest.mark.parametrize("point", POINTS)
async def test_a_guardrails_request_is_charged_to_the_task_and_its_account(audited, point):
    classifier = ScriptedModel([ModelError("busy", billed=False), "safe"], name="classifier")
    agent = make_agent(make_asking_guardrail(point, classifier))
    account = Account("team", Budget(tokens=100_000), period="day")
    async with audited([agent], make_leaking_model(), accounts=[account]) as delta:
        result = await delta.send("Go", account="team")
        tokens = {line.name: line.tokens for line in await delta.spend(by="model")}
    assert result.status == "completed"
    assert tokens["classifier"] > 0
    assert result.spent.tokens == sum(tokens.values())


@pytest.mark.parametrize("point", POINTS)
async def test_a_guardrails_request_that_does_not_fit_is_not_sent(audited, point):
    classifier = ScriptedModel(["safe"])

    def ask_too_much(ctx, text):
        return ctx.ask_model("word " * 5000, model=classifier)

    async with audited(
        [make_agent(Guardrail(**{point: ask_too_much}))], make_leaking_model()
    ) as delta:
        result = await delta.send("Go")
    assert (result.code, classifier.request_count) == ("budget_exhausted", 0)


async def test_on_output_can_ask_the_model_whose_request_held_the_whole_budget(audited):
    model = make_model("Hello.", "safe", max_concurrency=1)
    async with audited(
        [Agent("a", guardrails=[make_asking_guardrail("on_output")])], model
    ) as delta:
        assert (await delta.send("Go", budget=Budget(tokens=700))).output == "Hello."


async def test_a_repeated_submission_does_not_run_the_guardrail_again(audited):
    model = make_model("safe", "Done.")
    async with audited([make_agent(make_asking_guardrail("on_goal"))], model) as delta:
        results = [await delta.send(CARD, idempotency_key="once") for _ in range(2)]
    assert [each.output for each in results] == ["Done.", "Done."]


@pytest.mark.parametrize("if_busy", ["queue", "merge"])
async def test_goals_for_a_busy_agent_are_guarded_and_charged(audited, if_busy):
    classifier = ScriptedModel(["safe", "unsafe", "safe"], name="classifier")
    agent = make_agent(make_asking_guardrail("on_goal", classifier))
    async with audited([agent], work=False) as client:
        submitted = [await client.submit(f"{n} {CARD}", if_busy=if_busy) for n in range(3)]
    model = ScriptedModel(lambda request: "Done.")
    async with audited([agent], model) as delta:
        results = [await delta.wait(each) for each in submitted]
        charges = await list_events(delta, "hook_model_settled")
    assert [each.code for each in results] == [None, "guardrail_tripped", None]
    assert (len(charges), CARD in repr(model.requests)) == (3, False)


def test_a_sync_guardrail_can_ask_a_model_through_sync_delta(store):
    agent = Agent("a", guardrails=[Guardrail(on_goal=lambda ctx, text: ctx.ask_model(text))])
    with SyncDelta([agent], make_model("Rewritten", echo_last_message), store) as delta:
        assert delta.send(CARD).output == "Rewritten"


async def test_goals_over_http_are_guarded(store):
    def check_goal(ctx, text):
        return refuse_text(ctx, text) if "essay" in text else redact_cards(ctx, text)

    token, ready = "t" * 32, asyncio.get_running_loop().create_future()
    agent = Agent("a", guardrails=[Guardrail(on_goal=check_goal)])
    async with Delta([agent], make_model(echo_last_message), store) as delta:
        server = asyncio.create_task(serve(delta, port=0, token=token, on_ready=ready.set_result))
        headers = {"Authorization": f"Bearer {token}"}
        async with httpx.AsyncClient(
            base_url=await ready, headers=headers, trust_env=False
        ) as client:
            accepted, refused = [
                (await client.post("/v1/tasks?wait_ms=600000", json={"goal": goal})).json()
                for goal in (CARD, "An essay")
            ]
        server.cancel()
        await asyncio.wait([server])
    assert (accepted["output"], refused["code"]) == ("[card]", "guardrail_tripped")


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (Guardrail, "at least one of on_goal"),
        (lambda: Guardrail(on_goal=lambda text: text), r"\(ctx, text\)"),
        (lambda: Agent("a", guardrails=[redact_cards]), "list of Guardrail"),
        (lambda: Delta(hooks=[redact_cards]), "list of Hooks"),
        (lambda: action(approval=lambda arguments, ctx: True)(get_customer.function), "ctx first"),
    ],
)
def test_a_wrong_declaration_names_the_expected_form(declare, message):
    with pytest.raises(ConfigurationError, match=message):
        declare()
