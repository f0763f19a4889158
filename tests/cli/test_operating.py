"""What a person without the agents' code does to a store."""

import asyncio
import csv
import io
import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from support.workers import encode_plan

from delta_agents import Agent, SyncDelta, action
from delta_agents.testing import ScriptedModel, call

HELD = encode_plan(boss=[["delegate", {"agent": "clerk"}]], clerk=[["look", {"until": "go"}]])
REFUND = encode_plan(boss=[["delegate", {"agent": "clerk"}]], clerk=[["refund", {"order": "A1"}]])


def shorten_id(full_id):
    return full_id.partition("_")[2][:8]


def get_items(ran, field):
    return [each[field] for each in ran.json["items"]]


def test_tasks_are_listed_filtered_and_paged(cli, live):
    done = live.send(encode_plan(), agent="runner", key="k1")
    blocked = live.send(REFUND, agent="boss")
    rows = cli("tasks").out.splitlines()[2:]
    assert [row.split()[0] for row in rows[1:]] == [
        shorten_id(blocked.task_id),
        shorten_id(done.task_id),
    ]
    assert "↳ clerk" in rows[0] and f" {done.spent.tokens:,} " in rows[2]
    assert get_items(cli("tasks", "--status=blocked", "--roots", "--json"), "id") == [
        blocked.task_id
    ]
    assert get_items(cli("tasks", "--key=k1", "--json"), "id") == [done.task_id]
    assert get_items(cli("tasks", "--agent=clerk", "--json"), "parent_id") == [blocked.task_id]

    more = cli("tasks", "--limit=2").err.split()[-2:]
    assert get_items(cli("tasks", *more, "--json"), "id") == [done.task_id]
    assert "did you mean 'failed'" in cli("tasks", "--status=faild", code=2).err
    assert "--after must be" in cli("tasks", "--after=x", code=2).err


def test_an_id_may_be_any_start_that_is_unique(cli, live):
    ids = [live.send(encode_plan(), agent="boss").task_id for _ in range(17)]
    for typed in (ids[0], shorten_id(ids[0]), shorten_id(ids[0]).upper(), ids[0][:14]):
        assert cli("inspect", typed, "--json").json["id"] == ids[0]
    firsts = [shorten_id(each)[0] for each in ids]
    assert "ambiguous" in cli("abort", max(firsts, key=firsts.count), code=2).err
    for typed in ("", "zzz", "%", "task_"):
        assert "no task has the id" in cli("abort", typed, code=3).err


def test_inspect_shows_the_tree_what_it_waits_for_and_then_the_answer(cli, live):
    blocked = live.send(REFUND, agent="boss")
    shown = cli("inspect", blocked.task_id).out
    assert "└── ◆ clerk blocked" in shown and 'refund(order="A1") approval needed' in shown
    assert f"Approval {shorten_id(blocked.pending_approvals[0].id)}" in shown
    assert f"{blocked.spent.tokens:,} / 10,000" in shown and " held" in shown

    live.approve(blocked.pending_approvals[0].id)
    live.wait(blocked)
    shown = cli("inspect", blocked.task_id, "--full").out
    assert "→ refunded" in shown and "model turns" in shown and "\nAnswer\n" in shown


def test_events_are_printed_from_a_cursor(cli, live):
    task = live.send(encode_plan(boss=[["look", {}]]), agent="boss").task_id
    events = [json.loads(line) for line in cli("events", task, "--json").out.splitlines()]
    assert (events[0]["kind"], events[-1]["kind"]) == ("created", "completed")
    [last] = cli("events", "--after", events[-2]["id"]).out.splitlines()
    assert f"{shorten_id(task)} boss completed" in last


def test_following_shows_events_as_they_happen_and_ends_with_the_task(live, terminal, diary):
    session = terminal("events", live.submit(HELD, agent="boss").task_id, "--follow")
    session.expect("clerk call_started")
    diary.open_gate("go")
    session.expect("(?s)clerk completed.*boss completed")
    assert session.finish() == 0


def test_abort_ends_a_tree_and_says_when_it_is_too_late(cli, live, diary, until):
    task = live.submit(HELD, agent="boss").task_id
    until(lambda: diary.get_logged_calls("look"))
    assert "was aborted. Runaway" in cli("abort", shorten_id(task), "--reason", "Runaway").out
    assert get_items(cli("tasks", "--json"), "status") == ["aborted", "aborted"]
    assert "Runaway" in cli("wait", task, code=1).err

    done = live.send(encode_plan(), agent="boss").task_id
    assert "Too late" in cli("abort", done, code=4).out


def test_a_paused_task_goes_on_when_resumed(cli, live, diary, until):
    task = live.submit(HELD, agent="boss").task_id
    until(lambda: diary.get_logged_calls("look"))
    assert "is paused" in cli("pause", shorten_id(task)).out
    diary.open_gate("go")
    assert cli("wait", task, "--timeout=50ms", "--json", code=6).json["status"] == "paused"
    assert cli("resume", task, "--json").json["status"] != "paused"
    assert "seen" in cli("wait", task).out
    assert "cannot be paused" in cli("pause", task, code=4).err


def test_retry_continues_a_failed_task_once_on_a_new_budget(cli, live):
    failed = cli("run", "crew", encode_plan(), "--tokens=100", "--json", code=1).json["task_id"]
    again = cli("retry", shorten_id(failed), "--tokens=20k").out.split()[-1].rstrip(".")
    assert cli("wait", again).out == "done\n"
    assert "/ 20,000" in cli("inspect", again).out
    assert "already retried" in cli("retry", failed, code=4).err


def test_a_queued_goals_id_works_before_and_after_it_has_a_task(cli, live, diary):
    first = live.submit(HELD, agent="boss").task_id
    kept, dropped = (cli("run", "crew", encode_plan(), "--detach").out.strip() for _ in range(2))
    # These must not act on the task that the goal waits behind.
    for command in ("pause", "inspect", "events", "retry"):
        assert f"queued behind task {shorten_id(first)}" in cli(command, kept, code=4).err
    assert f"Goal {shorten_id(kept)} is queued" in cli("wait", kept, "--timeout=0s", code=6).err
    assert f"Goal {shorten_id(dropped)} was aborted" in cli("abort", shorten_id(dropped)).out
    assert "withdrawn" in cli("inspect", dropped, code=4).err

    diary.open_gate("go")
    assert cli("wait", shorten_id(kept)).out == "done\n"
    assert cli("inspect", kept, "--json").json["goal"] == encode_plan()
    assert cli("wait", first, "--json").json["status"] == "completed"


@pytest.fixture
def paying():
    """A live engine with one approval pending, and the payments that it has made."""
    paid = []

    @action(approval=True)
    def pay(order: str, amount: Decimal, note: str | None = None) -> str:
        paid.append((order, amount, note))
        return "paid"

    def reply(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else call("pay", order="0042", amount=120)

    with SyncDelta([Agent("billing", actions=[pay])], ScriptedModel(reply)) as delta:
        blocked = delta.send("Pay")
        yield shorten_id(blocked.pending_approvals[0].id), blocked.task_id, paid


def test_an_approval_counts_once_with_its_edits_and_who_gave_it(cli, paying):
    approval, task, paid = paying
    assert f"Approval {approval}" in cli("approvals", "--task", task).out
    edits = ["--set", "order=0043", "--set", "amount=40.10", "--arguments", '{"note": "part"}']
    assert cli("approve", approval, *edits, "--by=ana", "--json").json["decided_by"] == "ana"
    cli("wait", task)
    assert paid == [("0043", Decimal("40.10"), "part")]
    for command in (["approve"], ["approve", "--set=amount=1"], ["reject"]):
        assert "already decided by 'ana'" in cli(*command, approval, code=4).err
    assert cli("approvals", "--json").json == {"items": [], "next": None}


@pytest.mark.parametrize("option", ["--set=amount=#", '--arguments={"amount": #}'])
def test_an_edited_amount_keeps_digits_that_a_float_would_round(cli, paying, option):
    approval, task, paid = paying
    cli("approve", approval, option.replace("#", "120.00000000000000000001"))
    cli("wait", task)
    assert paid == [("0042", Decimal("120.00000000000000000001"), None)]


def test_a_mistyped_edit_leaves_the_approval_pending(cli, paying):
    approval, task, paid = paying
    for edit, error in {
        "--set=amont=4": "did you mean 'amount'",
        "--set=amount": "NAME=VALUE",
        "--set=amount=40,10": "must be JSON",
        "--arguments=[4]": "must be an object",
    }.items():
        assert error in cli("approve", approval, edit, code=2).err
    assert "twice" in cli("approve", approval, "--set=amount=1", "--set=amount=2", code=2).err

    assert "Rejected pay" in cli("reject", approval, "--reason", "Too much").out
    assert "Too much" in cli("wait", task).out and paid == []


@pytest.mark.parametrize(
    ("verdict", "runs", "answer"),
    [
        (["--happened", "--result", "receipt 881"], 1, "receipt 881"),
        (["--happened", "--data", "--result", '{"receipt": 881}'], 1, '{"receipt":881}'),
        (["--not-happened"], 2, "paid"),
    ],
)
def test_a_person_settles_a_lost_outcome(cli, verdict, runs, answer):
    calls = []

    @action(timeout_ms=500)
    async def pay() -> str:
        calls.append("pay")
        if len(calls) == 1:
            await asyncio.Event().wait()
        return "paid"

    model = ScriptedModel(lambda r: r.messages[-1].text if calls else call("pay"))
    with SyncDelta([Agent("billing", actions=[pay])], model) as delta:
        task = delta.send("Pay").task_id
        [lost] = map(shorten_id, get_items(cli("unresolved", "--json"), "id"))
        assert f"Unknown outcome {lost}" in cli("unresolved").out
        assert f"resolve {lost} --happened" in cli("wait", task, code=6).err
        cli("approve", lost, code=3)
        for unclear in ([], ["--happened", "--not-happened"], ["--not-happened", "--result=x"]):
            cli("resolve", lost, *unclear, code=2)
        cli("resolve", lost, *verdict)
        assert answer in cli("wait", task).out and len(calls) == runs


def test_mail_shows_its_receipt_on_both_sides_and_can_be_unsent_until_read(cli, live):
    kept = cli("message", "clerk", '{"n": 1}', "--data", "--sender=boss", "--json").json["id"]
    dropped = cli("message", "clerk", "oops", "--sender=boss").out.split()[1].rstrip(".")
    assert cli("inbox", "clerk").out.count("unread") == 2
    assert "will not see it" in cli("unsend", dropped).out
    assert "empty" in cli("inbox", "clerk", "--key=other").err

    live.send(encode_plan(), agent="clerk")
    assert get_items(cli("inbox", "clerk", "--json"), "payload") == [{"n": 1}]
    unsent, read = cli("outbox", "boss").out.splitlines()[2:]
    assert "unsent" in unsent and " read " in read
    assert "was read" in cli("unsend", shorten_id(kept), code=4).err
    assert "did you mean 'clerk'" in cli("message", "clark", "hi", code=3).err
    assert "Leave --sender out" in cli("message", "clerk", "hi", "--sender=me", code=3).err


def test_the_roster_shows_each_agents_load(cli, live):
    live.send(REFUND, agent="boss")
    live.submit(encode_plan(), agent="boss")
    boss, clerk, runner = (row.split() for row in cli("roster").out.splitlines()[2:])
    assert boss[:5] == ["boss", "blocked", "1", "1", "overloaded"]
    assert (clerk[1], runner[1]) == ("blocked", "idle")
    assert get_items(cli("roster", "--key=other", "--json"), "status") == ["idle"] * 3


def test_spend_is_the_same_as_a_table_json_and_csv(cli):
    spent = cli("run", "crew", encode_plan(), "--key=k1", "--account=ops", "--json").json["spent"]
    tokens, dollars = spent["tokens"], spent["money"]["value"]
    assert cli("spend").out.splitlines()[2].split()[:3] == ["boss", f"{tokens:,}", "1"]
    assert get_items(cli("spend", "--by=account", "--json"), "tokens") == [tokens]
    heading, row = csv.reader(io.StringIO(cli("spend", "--by=key", "--csv").out))
    assert heading == [
        "key",
        "tokens",
        "model_calls",
        "USD",
        "unconfirmed_tokens",
        "unconfirmed_USD",
        "unpriced_tokens",
    ]
    assert row[:3] == ["k1", str(tokens), "1"] and Decimal(row[3]) == Decimal(dollars)
    assert f"{tokens:,} / 50,000" in cli("accounts").out

    later = datetime.now(UTC).date() + timedelta(days=2)
    assert "Nothing was spent" in cli("spend", "--since", later).err
    assert "swap" in cli("spend", "--since", later, "--until=2020-01-01", code=2).err
    cli("spend", "--csv", "--json", code=2)


def test_with_no_live_engine_each_command_that_leaves_work_waiting_says_so(cli):
    blocked = cli("run", "crew", REFUND, "--json", code=6).json
    task = blocked["task_id"]
    told = [cli("approve", blocked["pending_approvals"][0]["id"]), cli("tasks"), cli("roster")]
    told += [cli("inspect", task), cli("wait", task, "--timeout=0s", code=6), cli("health", code=1)]
    cli("pause", task)
    for ran in [*told, cli("resume", task)]:
        assert "No live engine" in ran.err and "delta-agents worker module:app" in ran.err


def test_health_passes_while_an_engine_runs_the_agents_asked_for(cli, live):
    assert "boss, clerk, runner" in cli("health", "--agent=boss").out
    assert cli("health", "--agent=absent", "--json", code=1).json["ok"] is False
