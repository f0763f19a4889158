"""`replay`, `export` and `eval`."""

import ast
import runpy
import sys
from pathlib import Path

import pytest

APP = '''
from delta_agents import Agent, Delta, action
from delta_agents.testing import ScriptedModel, call

@action
def refund(order: str) -> str:
    """Refund an order."""
    open("refunds", "a").write("x")
    return order

def choose_reply(request):
    last = request.messages[-1]
    return last.text if last.role == "tool" else call("refund", order=last.text)

app = Delta([Agent("billing", actions=[refund])], ScriptedModel(choose_reply))
'''
GOAL = "\"\"\"'''\nraise SystemExit # {module} \\ \x1b[31m é"


@pytest.fixture
def task_id(cli):
    Path("refunding.py").write_text(APP)
    return cli("run", "refunding:app", GOAL, "--json").json["task_id"]


def test_exported_test_passes_until_the_behaviour_changes(cli, task_id):
    path = cli("export", task_id, "--pytest", "--app", "refunding:app").out.strip()
    nodes = ast.parse(Path(path).read_text()).body
    [data] = [ast.literal_eval(node.value) for node in nodes if isinstance(node, ast.Assign)]
    assert data["spec"]["goal"] == GOAL
    test_name = f"test_replay_matches_{task_id[:13]}"
    runpy.run_path(path)[test_name]()
    Path("refunding.py").write_text(APP.replace("@action", "@action(approval=True)"))
    del sys.modules["refunding"]
    with pytest.raises(AssertionError, match="needed approval"):
        runpy.run_path(path)[test_name]()
    assert Path("refunds").read_text() == "x"


def test_replay_and_eval_report_and_set_the_exit_code(cli, task_id):
    shown = cli("replay", "refunding:app", task_id[:12]).out
    assert "0 differences" in shown and "\x1b" not in shown
    replayed = cli("replay", "refunding:app", task_id, "--result", 'refund="No."', "--json").json
    assert replayed["output"] == "No."
    assert "Skipped task_000000" in cli("export", "task_000000", task_id[:9], "--dataset").err
    table = cli("eval", "refunding:app", "dataset.json", "--baseline", "refunding:app").out
    assert table.count("1 of 1 passed") == 2
    cli("eval", "refunding:app", "dataset.json", "--tokens", "5", "--json", code=1)
    assert Path("refunds").read_text() == "x"
