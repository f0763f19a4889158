"""The examples run as scripts: with no key, and on a model that is reached over HTTP."""

import re
import runpy
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.provider import API_KEY, Provider

from delta_agents.testing import ScriptedModel, call

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(params=["scripted", "over_http"])
def run(request, monkeypatch, capsys, tmp_path):
    """Runs an example as a script, and returns the lines that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MODEL", raising=False)

    def scripted(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        assert list(tmp_path.iterdir()) == []
        return capsys.readouterr().out.splitlines()

    def over_http(name):
        example = runpy.run_path(str(EXAMPLES / name))
        agents = {agent.instructions: agent.name for agent in example["app"].agents}

        def play(seen):
            asked = SimpleNamespace(agent=agents[seen.instructions], messages=seen.messages)
            return example["choose_reply"](asked)

        with Provider(play, api_key=API_KEY) as provider:
            monkeypatch.setenv("MODEL", "openai:gpt-5-mini")
            monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
            monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
            lines = scripted(name)
        assert provider.billed
        return lines

    return scripted if request.param == "scripted" else over_http


def test_the_support_desk_refunds_each_customer_their_own_order(run):
    lines = [re.sub(r" \(.* tokens\)", "", line) for line in run("support_desk.py")]
    assert [line for line in lines if line.startswith("cus_1")] == [
        "cus_1 asks: ORD-42 arrived damaged. Please refund it.",
        "cus_1 waits for approval of refund {'order_id': 'ORD-42', 'amount': 120}",
        "cus_1 hears: Refunded 120.00 USD for ORD-42.",
        "cus_1 returns: Expect the espresso machine back.",
    ]
    assert [line for line in lines if line.startswith("cus_2")] == [
        "cus_2 asks: Refund ORD-42 to me.",
        "cus_2 hears: Error: This customer has no order ORD-42.",
        "cus_2 asks: Sorry, I meant ORD-43.",
        "cus_2 hears: Refunded 18.50 USD for ORD-43.",
        "cus_2 returns: Expect the milk jug back.",
    ]


def test_airline_desk_hands_off_redacts_the_card_and_refunds_after_approval(run):
    assert run("airline_desk.py") == [
        "passenger: I'm Okafor, booking QX7P2M. Can I have seat 12A?",
        "seats: Error: Seat 12A is taken.",
        "passenger: Then 14C.",
        "seats: Your seat is now 14C.",
        "passenger: Plans changed. Refund my 420 USD to 4111 1111 1111 1111.",
        "refunds: A supervisor is reviewing your refund.",
        "stored goal: Plans changed. Refund my 420 USD to [card].",
        "state: Passenger(verified_booking='QX7P2M')",
        "approved refund_fare: Refunded 420 USD.",
    ]


def test_airline_desk_changes_no_booking_that_the_key_has_not_verified(make_sync_delta):
    example = runpy.run_path(str(EXAMPLES / "airline_desk.py"))
    model = ScriptedModel(
        [
            call("verify_passenger", reference="QX7P2M", surname="Okafor"),
            call("hand_off", agent="refunds"),
            call("refund_fare", reference="LM4T9C", amount_usd=90),
            "I cannot refund it.",
        ]
    )
    make_sync_delta(example["app"], model).send("Refund LM4T9C", agent="triage", key="chat-1")
    assert "LM4T9C is not verified" in model.requests[-1].messages[-1].text
    assert example["BOOKINGS"]["LM4T9C"].refundable_usd == 90


def test_the_research_lead_gets_four_answers_through_two_slots(run):
    lines = run("research_lead.py")
    steps = re.findall(r"^(?!lead)(\w+) (starts|completed)", "\n".join(lines), re.MULTILINE)
    started = [agent for agent, verb in steps if verb == "starts"]
    assert sorted(started[:2]) + started[2:] == ["demand", "rivals", "costs", "permits"]
    assert max(accumulate(1 if verb == "starts" else -1 for _, verb in steps)) == 2
    findings = runpy.run_path(str(EXAMPLES / "research_lead.py"))["FILES"]
    assert set(findings.values()) <= set(lines)


def test_order_fulfilment_ships_paid_order_and_undoes_the_others(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / "order_fulfilment.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert [line for line in lines if line.startswith("ORD-2")][1:] == [
        "ORD-2: waiting for the payment",
        "ORD-2: captured charge-a2",
        "ORD-2: refunded charge-a2",
        "ORD-2: released the kettle",
        "ORD-2: failed, undone: ['capture_payment', 'reserve_stock']",
    ]
    assert "ORD-1: completed, undone: []" in lines
    assert lines[-2:] == ["ORD-3: aborted, undone: ['reserve_stock']", "stock: {'kettle': 2}"]
    assert list(tmp_path.iterdir()) == []


def test_multi_tenant_erases_one_customer_and_keeps_the_total_of_the_company(run):
    lines = run("multi_tenant.py")
    index = lines.index("acme is erased, with 3 tasks; 2 remain")
    assert "acme: The app crashes. -> technical" in lines
    assert lines[index - 3].startswith("customer:acme has spent")
    assert lines[index + 1 :] == lines[index - 2 : index]
