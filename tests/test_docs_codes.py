"""docs/codes.md lists exactly the codes, verdicts and exceptions that the source has."""

import ast
import re
from pathlib import Path

import pytest
from support.source_literals import find_field_values, find_strings, parse_nodes

import delta_agents
from delta_agents.governance.waits import WaitReason

PAGE = (Path(__file__).parents[1] / "docs" / "codes.md").read_text()
TASK_SECTIONS = (
    "Failed tasks",
    "Blocked and paused tasks",
    "Waiting tasks",
    "Aborted tasks",
    "Batches",
)
ENGINE_PACKAGES = ("runtime", "governance", "engine", "definitions")
# These are computed from a task status or an HTTP status, so no literal spells them.
COMPUTED_CODES = {"parent_aborted", "parent_failed", "method_not_allowed"}


def read_rows(*headings):
    """Return the cells of the tables under `headings`, by the name in the first column."""
    sections = [PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0] for heading in headings]
    rows = re.findall(r"^\| `(\w+)` \|(.*)\|$", "\n".join(sections), re.MULTILINE)
    return {name: [cell.strip() for cell in cells.split("|")] for name, cells in rows}


def test_every_task_code_in_the_source_is_documented():
    codes = find_field_values(parse_nodes(*ENGINE_PACKAGES), "code")
    assert {"budget_exhausted", "crash_loop", "unsent"} <= codes
    assert codes - read_rows(*TASK_SECTIONS).keys() == set()


def test_every_wait_reason_that_callers_see_is_documented():
    codes = {each for each in WaitReason if each.policy.status not in ("running", "queued")}
    assert codes - read_rows(*TASK_SECTIONS).keys() == set()


def test_every_verdict_in_the_source_is_documented():
    verdicts = find_field_values(parse_nodes(*ENGINE_PACKAGES), "verdict", "check")
    assert {"allowed", "budget", "scope", "tool_budget"} <= verdicts
    assert verdicts - read_rows("Call verdicts").keys() == set()


def test_every_http_code_in_the_source_is_documented_with_its_status():
    nodes = parse_nodes("server")
    statuses = {}
    for node in nodes:
        match node:
            case ast.Tuple(elts=[ast.Constant(int(status)), ast.Constant(str(code)), *_]) | (
                ast.Call(args=[ast.Constant(int(status)), ast.Constant(str(code)), *_])
            ) if 400 <= status < 600 and code.isidentifier():
                statuses[code] = str(status)
    documented = {code: cells[0] for code, cells in read_rows("HTTP errors").items()}
    assert find_field_values(nodes, "code") - documented.keys() == set()
    assert statuses == {code: documented[code] for code in documented.keys() - COMPUTED_CODES}


def test_every_documented_code_and_verdict_is_in_the_source():
    documented = read_rows(*TASK_SECTIONS, "Call verdicts").keys()
    assert documented - find_strings(parse_nodes(*ENGINE_PACKAGES)) - COMPUTED_CODES == set()


def test_every_public_exception_is_documented():
    exported = {name: getattr(delta_agents, name) for name in delta_agents.__all__}
    exceptions = {
        name
        for name, value in exported.items()
        if isinstance(value, type) and issubclass(value, delta_agents.DeltaError)
    }
    assert exceptions - {"DeltaError"} == read_rows("Exceptions").keys()


@pytest.mark.parametrize("heading", [*TASK_SECTIONS, "Call verdicts", "HTTP errors", "Exceptions"])
def test_every_row_has_a_cause_and_a_remedy(heading):
    assert [name for name, cells in read_rows(heading).items() if not all(cells[-2:])] == []


@pytest.mark.parametrize(
    "source",
    [
        "def stop(task, code): ...\nstop(task, 'new_code')",
        "class Wait:\n    code: str\nWait('new_code')",
        "class Wait:\n    code: ClassVar[str] = 'new_code'",
        "NEW = 'new_code'\noutcome = {'code': NEW}",
        "stop(code='new_code' if condition else None)",
    ],
)
def test_a_new_code_is_found_however_it_is_written(source):
    assert find_field_values(list(ast.walk(ast.parse(source))), "code") == {"new_code"}
