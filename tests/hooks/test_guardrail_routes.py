"""Guardrails apply through handoffs, schedules, questions, mail, delegation and imports."""

import pytest
from support.hook_agents import CARD, echo_last_message, make_model, redact_cards

from delta_agents import (
    Agent,
    Attachment,
    Budget,
    ConfigurationError,
    Context,
    Guardrail,
    InvalidArgumentError,
    Refusal,
    Schedule,
    action,
    tool,
)
from delta_agents.testing import call

REDACTION = Guardrail(on_goal=redact_cards, on_result=redact_cards, on_output=redact_cards)
HAND_OFF = call("hand_off", agent="seats")


@tool
def get_card() -> str:
    return CARD


def is_card_stored(directory):
    return any(CARD.encode() in path.read_bytes() for path in directory.iterdir() if path.is_file())


async def test_the_first_agents_guardrails_apply_after_a_handoff(audited, tmp_path):
    goals = []

    def record_goal(ctx, text):
        goals.append(text)
        return text

    seats = Agent("seats", tools=[get_card], ask_user=True)
    desk = Agent("desk", handoffs=[seats], guardrails=[REDACTION, Guardrail(on_goal=record_goal)])
    question = call("ask_user", question="Which card?")
    model = make_model(HAND_OFF, call("get_card"), CARD, question, "Done.", CARD)
    async with audited([desk, seats], model) as delta:
        assert (await delta.send("Hello", agent=desk, key="k")).output == "[card]"
        asked = await delta.send(f"Use {CARD}", agent=desk, key="k")
        assert (await delta.wait(await delta.answer(asked, CARD))).output == "Done."
        assert not is_card_stored(tmp_path)
        assert (await delta.send("Hello", agent=seats, key="other")).output == CARD
    assert goals == ["Hello", "Use [card]", "[card]"]


@pytest.mark.parametrize("desk_guardrails", [[], [Guardrail(on_goal=lambda ctx, text: text + "!")]])
@pytest.mark.parametrize("is_batch", [False, True])
async def test_the_specialists_on_goal_runs_before_a_routed_goal_is_stored(
    audited, tmp_path, desk_guardrails, is_batch
):
    seats = Agent("seats", guardrails=[REDACTION])
    desk = Agent("desk", handoffs=[seats], guardrails=desk_guardrails)
    model = make_model(HAND_OFF, "Hello.", "Done.")
    async with audited([desk, seats], model) as delta:
        await delta.send("Hello", agent=desk, key="k")
        if is_batch:
            await (await delta.submit_batch([CARD], agent=desk, key="k")).wait()
        else:
            await delta.send(CARD, agent=desk, key="k")
        assert not is_card_stored(tmp_path)
    expected = "[card]" + "!" * len(desk_guardrails)
    assert expected in [message.text for message in model.requests[-1].messages]


async def test_a_handoff_is_refused_if_the_specialists_engine_lacks_the_guardrails(engine):
    desk = Agent("desk", handoffs=["seats"], guardrails=[REDACTION])
    model = make_model(HAND_OFF, "Done.")
    async with engine([Agent("seats")], make_model()):
        pass
    async with engine([desk], model) as delta:
        assert (await delta.send("Hello", agent=desk, key="k")).output == "Done."
    assert "lacks the guardrails" in model.requests[-1].messages[-1].text


async def test_a_question_for_the_user_passes_on_output(audited, tmp_path):
    agent = Agent("a", ask_user=True, guardrails=[REDACTION])
    async with audited([agent], make_model(call("ask_user", question=f"Use {CARD}?"))) as delta:
        assert [each.text for each in (await delta.send("Pay")).questions] == ["Use [card]?"]
        assert not is_card_stored(tmp_path)


async def test_a_schedule_stores_only_a_goal_that_has_passed_on_goal(audited, tmp_path):
    agent = Agent("a", guardrails=[REDACTION, Guardrail(on_goal=refuse_essays)])
    async with audited([agent], make_model()) as delta:
        await delta.set_schedule("charge", Schedule("0 9 1 1 *"), f"Charge {CARD}")
        with pytest.raises(InvalidArgumentError, match="off topic"):
            await delta.set_schedule("write", Schedule("0 9 1 1 *"), "Write an essay")
        assert [each.goal for each in await delta.list_schedules()] == ["Charge [card]"]
        assert not is_card_stored(tmp_path)


def refuse_essays(ctx, text):
    if "essay" in text:
        raise Refusal("off topic")
    return text


def make_reader(model):
    guardrails = [REDACTION, Guardrail(on_goal=refuse_essays)]
    return Agent("reader", guardrails=guardrails, model=model, history=True)


def get_sent_text(model):
    return "\n".join(message.text for request in model.requests for message in request.messages)


BUDGET = Budget(tokens=100_000)


@pytest.mark.parametrize(
    ("payload", "expected"), [(f"Use {CARD}", "Use [card]"), ({"card": CARD}, {"card": "[card]"})]
)
async def test_a_callers_mail_passes_on_goal_once_before_it_is_stored(
    audited, tmp_path, payload, expected
):
    model, texts = make_model("Done."), []
    counter = Guardrail(on_goal=lambda ctx, text: texts.append(text) or text)
    agent = Agent("reader", guardrails=[REDACTION, Guardrail(on_goal=refuse_essays), counter])
    async with audited([agent], model) as delta:
        assert (await delta.message(payload, to="reader")).payload == expected
        with pytest.raises(InvalidArgumentError, match=r"not sent.*off topic"):
            await delta.message("Write an essay", to="reader")
        async with audited() as client:
            with pytest.raises(ConfigurationError, match="lacks its code"):
                await client.message(payload, to="reader")
        await delta.send("Go")
        assert not is_card_stored(tmp_path)
    assert "[card]" in get_sent_text(model) and len(texts) == 2


async def test_an_actions_mail_and_goal_pass_on_goal_before_they_are_stored(audited, tmp_path):
    @action(idempotent=True)
    async def forward(ctx: Context) -> list:
        await ctx.send_message(f"Mail {CARD}", to="reader")
        with pytest.raises(InvalidArgumentError, match="off topic"):
            await ctx.send_message(f"An essay on {CARD}", to="reader")
        goals = (f"Goal {CARD}", f"An essay on {CARD}")
        return [(await ctx.delegate(goal, agent="reader")).code for goal in goals]

    model = make_model("Done.")
    sender = Agent(
        "sender", actions=[forward], model=make_model(call("forward"), echo_last_message)
    )
    async with audited([sender, make_reader(model)]) as delta:
        result = await delta.send("Go", agent="sender", budget=BUDGET)
        assert result.output == '[null,"guardrail_tripped"]'
        assert not is_card_stored(tmp_path)
    assert "Goal [card]" in get_sent_text(model) and "Mail [card]" in get_sent_text(model)


async def test_a_models_mail_and_delegated_files_pass_on_goal_before_a_request(audited):
    replies = [call("send_message", to="reader", payload=text) for text in (CARD, "An essay")]
    replies += [call("delegate", agent="reader", goal="Read", attachments=["a.txt"]), "Done."]
    model, file = make_model("Done."), Attachment(f"File {CARD}".encode(), "a.txt")
    async with audited([Agent("sender", model=make_model(*replies)), make_reader(model)]) as delta:
        result = await delta.send(CARD, agent="sender", attachments=[file], budget=BUDGET)
        [subtask] = await delta.tasks(agent="reader")
        assert (result.output, subtask.status) == ("Done.", "completed")
        rebuilt = await delta.get_request(subtask.id)
        assert rebuilt.messages[0].text == model.requests[0].messages[0].text
    text = get_sent_text(model)
    assert CARD not in text and "An essay" not in text
    assert text.count("[card]") == 2 and "withheld this message" in text


async def test_a_guardrail_on_mail_asks_a_model_on_the_budget_of_a_task(audited):
    classifier = make_model(*["yes"] * 4, name="classifier")

    async def classify(ctx, text):
        await ctx.ask_model(text, model=classifier)
        return text

    @action
    async def notify(ctx: Context) -> None:
        await ctx.send_message("First", to="reader")

    replies = call("notify"), call("send_message", to="reader", payload="Second"), "Done."
    sender = Agent("sender", actions=[notify], model=make_model(*replies))
    reader = Agent("reader", guardrails=[Guardrail(on_goal=classify)], model=make_model("Done."))
    async with audited([sender, reader]) as delta:
        results = [await delta.send("Go", agent=agent, budget=BUDGET) for agent in (sender, reader)]
        total = sum(line.tokens for line in await delta.spend())
    assert sum(result.spent.tokens for result in results) == total
    assert [request.messages[0].text for request in classifier.requests] == [
        "First",
        "Go",
        "Second",
    ]


async def test_imported_history_passes_the_guardrails_before_it_is_stored(audited, tmp_path):
    tool_call = {"id": "a", "function": {"name": "get_card"}}
    messages = [
        {"role": "user", "content": CARD},
        {"role": "assistant", "content": CARD, "tool_calls": [tool_call]},
        {"role": "tool", "content": CARD, "tool_call_id": "a"},
    ]
    async with audited([make_reader(make_model())]) as delta:
        await delta.set_history("reader", messages, key="k")
        with pytest.raises(InvalidArgumentError, match="off topic"):
            await delta.set_history("reader", [{"role": "user", "content": "An essay"}], key="k")
        assert [message.text for message in await delta.get_history(key="k")] == ["[card]"] * 3
        assert not is_card_stored(tmp_path)
