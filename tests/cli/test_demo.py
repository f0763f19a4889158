import re
from pathlib import Path

import httpx2
from support.provider import API_KEY, Provider, Turn, call


def normalize_whitespace(text):
    return " ".join(text.replace("│", " ").split())


def test_without_a_terminal_the_demo_asks_nothing_and_shows_the_whole_tour(cli, folder):
    shown = normalize_whitespace(cli("demo").out)
    tour = [
        "The model is scripted",
        r"triage blocked .* └── ◆ billing blocked .* approval needed",
        "the new goal is queued",
        "triage support blocked 1 1 overloaded",
        "triage billing unread",
        "no terminal to ask",
        "Answer: Refunded 120.00 USD for ORD-42.",
        "triage billing read",
        "Answer: ORD-57",
        "Concierge: The first order that you asked about was ORD-57",
        r"researcher failed \w+ · budget_exhausted",
    ]
    assert re.search(".*".join(tour), shown) and "Approve?" not in shown
    spent = re.search(r"Stopped after \d+ model calls, with ([\d,]+) of 8,000 tokens", shown)[1]
    assert 4000 < int(spent.replace(",", "")) <= 8000
    assert list(folder.iterdir()) == [folder / "crew.py"]


def test_a_run_can_be_kept_but_never_in_a_store_that_is_in_use(cli):
    assert f"tasks --store {Path('kept.db').resolve()}" in cli("demo", "--store=kept.db").out
    assert len(cli("tasks", "--store=kept.db", "--roots", "--json").json["items"]) == 6
    cli("store", "check", "--store=kept.db")
    assert "in use" in cli("demo", "--store=kept.db", code=4).err


def test_in_a_terminal_the_demo_asks_and_a_no_is_kept(terminal):
    session = terminal("demo", "--fast", columns=60)
    session.answer(r"Approve\? .*: ", "n")
    session.answer("Reason.*: ", "")
    assert session.finish() == 0
    assert "No refund was made" in session.text and "Refunded 120" not in session.text


def test_a_real_model_is_named_and_stays_within_the_budgets(cli, monkeypatch):
    def reply(seen):
        return (
            call("read_reviews", page=len(seen.messages)) if "read_reviews" in seen.tools else "Hi"
        )

    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    with Provider(reply) as provider:
        shown = normalize_whitespace(
            cli("demo", "--model=openai:small", "--base-url", provider.url).out
        )
    assert "The model is openai:small" in shown and "scripted" not in shown
    assert "asked for nothing that needs approval" in shown and "Stopped after" in shown
    bill = re.findall(
        r"(?:researcher|triage|concierge) ([\d,]+) \d+", shown.partition("The bill")[2]
    )
    assert sum(int(tokens.replace(",", "")) for tokens in bill) == provider.billed


def test_a_model_that_cannot_be_used_ends_the_demo_with_the_cause(cli, monkeypatch):
    assert "--model" in cli("demo", "--base-url=http://127.0.0.1:1", code=2).err
    assert "openai" in cli("demo", "--model=opnai:gpt-5-mini", code=2).err
    assert "OPENAI_API_KEY" in cli("demo", "--model=openai:gpt-5-mini", code=2).err
    with Provider([Turn(status=401)]) as provider:
        shown = cli("demo", "--model=small", "--base-url", provider.url, code=1).out
    assert "401" in shown and "2. Meanwhile" not in shown


def test_the_console_opens_on_the_demo_with_approvals_waiting(terminal, until, monkeypatch):
    # Stands in for the browser.
    monkeypatch.setenv("BROWSER", "echo opened %s")
    session = terminal("demo", "--console", "--port=0", "--fast")
    session.expect("The model is scripted")
    address, token = session.expect(r"opened (http://127\.0\.0\.1:\d+)/#token=(\w+)\n").groups()
    headers = {"Authorization": f"Bearer {token}"}
    with httpx2.Client(base_url=address, headers=headers, trust_env=False, timeout=90) as client:
        until(lambda: len(client.get("/v1/approvals").json()["items"]) == 2)
    session.type("\x03")
    assert session.finish() == 0
