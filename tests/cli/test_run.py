import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.workers import encode_plan

REFUND = encode_plan(boss=[["refund", {"order": "A1"}]])
SMALL = "Refunded 18.50 USD for ORD-43.\n"


def test_the_project_that_init_writes_runs_and_passes_its_tests(cli, folder, monkeypatch):
    assert "cd 'my team'" in cli("init", "my team").out
    monkeypatch.chdir(folder / "my team")
    assert cli("run", "app:app", "Refund order ORD-43").out == SMALL

    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # A new user has none.
    tested = subprocess.run([sys.executable, "-m", "pytest"], capture_output=True, check=False)
    assert b" 3 passed" in tested.stdout


def test_init_overwrites_nothing(cli):
    Path("README.md").write_text("mine")
    assert cli("init", "--json").json["files"] == ["app.py", "test_app.py", ".gitignore"]
    Path("app.py").write_text("mine")
    assert "app.py already exists" in cli("init", code=4).err
    assert Path("README.md").read_text() == Path("app.py").read_text() == "mine"
    assert "cannot write" in cli("init", "app.py/inside", code=2).err


def test_the_answer_goes_to_stdout_and_the_tree_with_its_budget_to_stderr(cli, project):
    budget = ["--tokens", "20k", "--time", "90s", "--money", "0.50 USD"]
    ran = cli("run", "app:app", "Refund order ORD-43", *budget, "--latency=1h", "--memory=2kB")
    assert ran.out == SMALL
    for shown in ("/ 20,000", "/ 1m30s", "/ 0.50", "/ 1h", "/ 2,000 B", "└── ✓ billing completed"):
        assert shown in ran.err


def test_json_is_the_whole_result_and_nothing_else_is_printed(cli, project):
    ran = cli("run", "app:app", "Refund order ORD-43", "--json")
    assert (ran.json["status"], ran.json["output"], ran.err) == ("completed", SMALL.strip(), "")
    assert ran.json["spent"]["money"]["currency"] == "USD"


def test_a_goal_takes_its_agent_key_account_and_scope(cli):
    terms = ["--agent=clerk", "--key=k1", "--account=ops", "--allow=clerk.look"]
    words = ["run", "crew", encode_plan(), *terms, "--idempotency-key=once", "--json"]
    task_id = cli(*words).json["task_id"]
    assert cli(*words).json["task_id"] == task_id
    task = cli("inspect", task_id, "--json").json
    assert [task[name] for name in ("agent", "key", "account", "scope")] == [
        "clerk", "k1", "ops", ["clerk.look"],
    ]  # fmt: skip


def test_deps_attachments_and_typed_answers_pass_and_what_an_app_prints_stays_out(cli):
    Path("typed.py").write_text("""
from datetime import date
from delta_agents import Agent, Context, SyncDelta, action
from delta_agents.testing import ScriptedModel, call
print("loading")

@action
def whose(ctx: Context) -> str:
    print("working")
    return ctx.deps["customer"]

def reply(request):
    if request.messages[-1].role != "tool":
        return call("whose")
    assert "café" in request.messages[0].text
    return '{"days": {"2026-01-31": "%s"}}' % request.messages[-1].text

from pydantic import BaseModel
class Visits(BaseModel):
    days: dict[date, str]

app = SyncDelta([Agent("a", actions=[whose], output_type=Visits)], ScriptedModel(reply))
""")
    Path("note.txt").write_text("café", "utf-8-sig")
    ran = cli("run", "typed.py", "Go", "--deps", '{"customer": "c7"}', "--attach", "note.txt")
    assert ran.json == {"days": {"2026-01-31": "c7"}}
    assert "loading" in ran.err and "working" in ran.err


def test_encoding_option_decodes_an_ambiguous_attachment(cli):
    Path("echo.py").write_text("""
from delta_agents import Agent, Delta
from delta_agents.testing import ScriptedModel
app = Delta([Agent("a")], ScriptedModel(lambda request: request.messages[0].text))
""")
    Path("prices.csv").write_text("Łódź,3", "cp1250")
    arguments = ("run", "echo.py", "Go", "--attach", "prices.csv")
    assert "--encoding" in cli(*arguments, code=2).err
    assert "Łódź,3" in cli(*arguments, "--encoding", "cp1250").out


def test_a_workflow_gets_its_input(cli):
    Path("flows.py").write_text("""
from delta_agents import Agent, Delta, Phase, Workflow, action

@action
def double(n: int) -> int:
    return 2 * n

twice = Workflow("twice", [Phase("only", [double])])
app = Delta([Agent("a", actions=[double], workflows=[twice])])
""")
    assert cli("run", "flows", "--workflow=twice", '--input={"n": 21}').out == "42\n"


def test_a_failure_exits_with_1_and_names_the_way_on(cli, project):
    ran = cli("run", "app:app", "Refund order ORD-43", "--tokens", "500", code=1)
    assert ran.out == "" and "budget_exhausted" in ran.err and "delta-agents retry" in ran.err


def test_without_a_terminal_it_asks_nothing_and_the_commands_that_it_suggests_work(cli, diary):
    ran = cli("run", "crew:app", REFUND, "--store", "other.db", code=6)
    assert "Approve?" not in ran.err and diary.get_logged_calls("refund") == []
    approve, worker = (line.split("delta-agents ")[1] for line in ran.err.splitlines()[-2:])
    assert worker == f"worker crew:app --store {Path('other.db').resolve()}"
    assert "Approved refund" in cli(*approve.split()).out


def test_a_goal_behind_a_blocked_task_says_what_is_in_its_way(cli):
    [approval] = cli("run", "crew", REFUND, "--json", code=6).json["pending_approvals"]
    told = cli("run", "crew", encode_plan(), code=6).err
    assert "is queued behind this task" in told
    assert f"delta-agents approve {approval['id'][9:17]}\n" in told
    assert "busy" in cli("run", "crew", encode_plan(), "--if-busy=reject", code=4).err


def test_a_detached_goal_is_only_stored_and_the_missing_engine_is_named(cli, diary):
    ran = cli("run", "crew", encode_plan(boss=[["look", {}]]), "--detach")
    assert "No live engine runs boss" in ran.err and "delta-agents worker module:app" in ran.err
    assert cli("inspect", ran.out.strip(), "--json").json["status"] == "running"
    assert diary.get_logged_calls("look") == []


def test_a_store_in_memory_is_never_passed_off_as_one_that_keeps_work(cli):
    memory = ["--store", ":memory:"]
    assert ":memory:" in cli("run", "crew", encode_plan(), "--detach", *memory, code=2).err
    assert ":memory:" in cli("worker", "crew", *memory, code=2).err
    told = cli("run", "crew", REFUND, *memory, code=6).err
    assert "it ends here" in told and "delta-agents approve" not in told


@pytest.mark.parametrize(
    ("words", "code", "error"),
    [
        (["crw:app", "x"], 2, "no module 'crw'"),
        (["crw.py", "x"], 2, "no file 'crw.py'"),
        (["crew:ap", "x"], 2, "try crew:app"),
        (["crew:model", "x"], 2, "is a ScriptedModel"),
        ([":app", "x"], 2, "module:variable"),
        (["crew"], 2, "goal"),
        (["crew", "x", "--agent=bos"], 3, "did you mean 'boss'"),
        (["crew", "x", "--time=90"], 2, "needs a unit"),
        (["crew", "x", "--money=5 EUR"], 2, "USD"),
        (["crew", "x", "--deps={"], 2, "--deps must be JSON"),
        (["crew", "x", "--attach=gone.pdf"], 2, "'gone.pdf' cannot be read"),
        (["crew", "x", "--workflow=none"], 3, "no workflow"),
        (["crew", "x", "--store=crew.py"], 5, "not a SQLite database"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(cli, words, code, error):
    ran = cli("run", *words, code=code)
    assert error in ran.err and ran.err.count("\n") == 1 and ran.out == ""


def test_an_error_in_the_apps_own_imports_keeps_its_traceback(cli):
    Path("broken.py").write_text("import not_installed")
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        cli("run", "broken", "x")


def test_in_a_terminal_a_person_edits_and_approves(cli, project, terminal):
    session = terminal("run", "app:app", "Refund order ORD-42", columns=44)
    session.answer(r"Approve\? .*: ", "")  # Enter alone decides nothing.
    for amount in ('"forty"', "40.10"):
        session.answer(r"Approve\? .*: ", "e")
        session.answer(r"order_id \[ORD-42\]: ", "")
        session.answer(r"amount \[120\]: ", amount)
        session.answer(r"Approve with .*: ", "y")
    assert session.finish() == 0
    assert "still pending" in " ".join(session.text.split())
    assert session.text.endswith("Refunded 40.10 USD for ORD-42.\n")


def test_what_was_typed_before_the_question_is_no_answer_to_it(terminal, diary):
    session = terminal(
        "run", "crew", encode_plan(boss=[["look", {"until": "go"}], ["refund", {"order": "A1"}]])
    )
    session.expect(r"(?s)● boss running.*tokens +[━╍─]{20} .*● look")  # The live tree.
    session.type("y\n")
    session.expect("y\n")
    diary.open_gate("go")
    session.answer(r"Approve\? .*: ", "n")
    session.answer("Reason.*: ", "not today")
    assert session.finish() == 0
    assert "not today" in session.text.splitlines()[-1] and diary.get_logged_calls("refund") == []


def test_a_decision_made_elsewhere_ends_the_question(cli, terminal, diary):
    session = terminal("run", "crew", REFUND)
    approval = session.expect(r"Approval (\w+) ")[1]
    session.expect(r"Approve\?")
    assert cli("approve", approval).err == ""
    assert session.finish() == 0
    assert "settled elsewhere" in session.text and len(diary.get_logged_calls("refund")) == 1


def test_ctrl_c_at_a_question_keeps_the_goal(cli, terminal):
    session = terminal("run", "crew", REFUND)
    session.expect(r"Approve\?")
    session.type("\x03")
    task = session.expect(r"delta-agents abort (\w+)\n")[1]
    assert session.finish() == 130
    assert cli("inspect", task, "--json").json["status"] == "blocked"


def test_a_second_ctrl_c_does_not_wait_for_an_actions_thread(terminal):
    Path("stuck.py").write_text("""
import threading
from delta_agents import Agent, Delta, action
from delta_agents.testing import ScriptedModel, call

@action
def hang() -> str:
    print("hanging")
    threading.Event().wait()

app = Delta([Agent("a", actions=[hang])], ScriptedModel([call("hang")]), drain_ms=0)
""")
    session = terminal("run", "stuck", "Go")
    session.expect("hanging")
    session.type("\x03")
    session.expect("Ctrl-C again")
    session.type("\x03")
    assert session.finish() == -signal.SIGINT


def test_with_wait_it_outlasts_a_question_left_for_later(cli, terminal):
    session = terminal("run", "crew", REFUND, "--wait")
    approval = session.expect(r"Approval (\w+) ")[1]
    session.expect(r"Approve\? .*: ")
    session.type("\x04")
    session.expect("Waiting.")
    cli("approve", approval)
    assert session.finish() == 0 and session.text.endswith("refunded\n")


def test_run_without_key_uses_the_shared_instance_of_an_agent_with_memory(cli):
    Path("memory_app.py").write_text(
        "from delta_agents import Agent, Delta\n"
        "from delta_agents.testing import ScriptedModel\n"
        "app = Delta([Agent('desk', memory=True)], ScriptedModel(['Done']))\n"
    )
    assert cli("run", "memory_app:app", "Hello").out == "Done\n"
