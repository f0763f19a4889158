"""`delta-agents account`."""

from support.workers import encode_plan


def test_an_account_is_created_changed_and_closed_with_who_did_it(cli):
    cli("run", "crew", encode_plan(), "--agent=clerk")
    terms = ["--money=5 USD", "--period=none", "--parent=ops", "--threshold=80", "--by=ann"]
    created = cli("account", "create", "customer:[b]", *terms, "--json").json
    assert (created["period"], created["parent"], created["thresholds"]) == (None, "ops", [80])
    cli("account", "set-limit", "customer:[b]", "--money=7 USD", "--by=bo")
    assert "9.50" in cli("account", "top-up", "customer:[b]", "--money=2.50 USD", "--by=cy").out
    assert "customer:[b] no period, in ops, closed" in cli("account", "close", "customer:[b]").out
    changes = cli("account", "changes", "customer:[b]", "--json").json["items"]
    assert [change["changed_by"] for change in changes[:3]] == ["ann", "bo", "cy"]
    assert "2.50 USD" in cli("account", "changes", "customer:[b]").out
    page = cli("accounts", "--limit=1", "--json").json
    assert [item["name"] for item in page["items"]] == ["customer:[b]"]
    assert "ops" in cli("accounts", f"--after={page['next']}").out
