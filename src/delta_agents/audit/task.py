"""One task's row against its journal, its parent, its subtasks and what it waits for."""

from collections.abc import Iterator

from delta_agents import limits
from delta_agents.audit.accounts import check_allocations
from delta_agents.audit.problem import Problem
from delta_agents.audit.reading import AxisTotals, iter_rows
from delta_agents.audit.replay import Finding, JournalReplay, find_overrun, find_repeated_calls
from delta_agents.audit.totals import Totals
from delta_agents.governance import funding
from delta_agents.governance.amount import Amount
from delta_agents.governance.ledger import decode_budget
from delta_agents.governance.status import Status
from delta_agents.runtime.lifecycle.settlement import format_subtask_hold
from delta_agents.store.driver import Tx
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks import delegations, journal, task_rows
from delta_agents.store.tasks.decision_rows import approvals, unknowns
from delta_agents.store.tasks.task import Task
from delta_agents.store.teams import mail
from delta_agents.text import load_json

_DECISION_TABLES = {"approval_needed": approvals, "outcome_unknown": unknowns}


def check_task(tx: Tx, task: Task, totals: Totals) -> Iterator[Problem]:
    replay = JournalReplay(tx, task)
    totals.add_task(task, replay.own)
    yield from check_allocations(task, replay.own)
    below = "root_id = ? AND parent_id IS NOT NULL AND parent_id = ?"
    subtask_rows = iter_rows(tx, task_rows.SELECT, {"n": 0}, below, task.root_id, task.id)
    children = [task_rows.from_row(row) for row in subtask_rows]
    live = [child for child in children if not child.status.ended]
    for findings in (
        replay.findings,
        _check_against_journal(task, replay),
        _check_spend(task, replay, [child for child in children if child.status.ended]),
        _check_ended_task(task, live) if task.status.ended else _check_active_task(tx, task, live),
        _check_inheritance(tx, task, replay) if task.parent_id else (),
        () if task.successor else find_repeated_calls(tx, task),
    ):
        for check, detail in findings:
            yield Problem(check, task.id, detail)


def _check_against_journal(task: Task, replay: JournalReplay) -> Iterator[Finding]:
    if replay.length != task.seq:
        yield "journal", f"Its journal has {replay.length} entries, and should have {task.seq}."
    if replay.status is not task.status:
        yield "status", f"It is {task.status}, but its journal says {replay.status}."
    holds = {
        name: AxisTotals(h.amount) for name, h in task.ledger.holds.items() if h.kind != "subtask"
    }
    for name in sorted({*holds, *replay.holds}):
        if (
            name not in holds
            or name not in replay.holds
            or holds[name].differs_from(replay.holds[name])
        ):
            stored, replayed = holds.get(name, "no hold"), replay.holds.get(name, "no hold")
            yield "holds", f"For {name} its ledger has {stored}, and its journal {replayed}."


def _check_spend(task: Task, replay: JournalReplay, ended: list[Task]) -> Iterator[Finding]:
    spent = AxisTotals(task.ledger.spent)
    expected = replay.own + AxisTotals(*(child.ledger.spent for child in ended))
    if spent.differs_from(expected):
        yield "ledger", f"It has spent {spent}, but its calls and subtasks come to {expected}."
    overrun = replay.overrun
    for child in ended:
        overrun += find_overrun(AxisTotals(child.ledger.spent), child.ledger.budget)
    excess = find_overrun(AxisTotals(task.ledger.get_committed()), task.ledger.budget)
    if unexplained := excess.get_excess_over(overrun):
        yield "budget", f"It is over its budget by {unexplained}, with no overrun recorded."


def _check_ended_task(task: Task, live: list[Task]) -> Iterator[Finding]:
    if task.ledger.holds:
        yield "holds", f"It has ended, but still holds for {', '.join(task.ledger.holds)}."
    if task.clock_users or task.clock_running:
        yield "clock", "It has ended, but its clock still runs."
    for child in live:
        yield "tree", f"It has ended, but its subtask {child.id} is {child.status}."


def _check_active_task(tx: Tx, task: Task, live: list[Task]) -> Iterator[Finding]:
    funded = delegations.list_delegations(tx, task, True, limits.PAGE_SIZE)
    if len(funded) > limits.SUBTASK_SLOTS or len(live) > limits.SUBTASK_SLOTS:
        yield "slots", f"It has more than {limits.SUBTASK_SLOTS} active subtasks."
    yield from _check_subtask_holds(tx, task, live, funded)
    if task.clock_users != task.clock_running + sum(child.clock_users for child in live):
        yield "clock", "Its clock disagrees with the tasks that are executing in its subtree."
    waits = delegations.list_wait_edges(tx, task.key) if funded else []
    if any(funding.is_reachable(waits, record.agent, task.agent) for record in funded):
        yield "stuck", "It waits for an agent that waits for it."
    if task.owner or task.runnable:
        return
    if task.ledger.has_call_in_flight:
        yield "holds", "It holds for a call, but no engine runs it."
    if task.wait and (kind := _DECISION_TABLES.get(task.wait.reason)):
        if all(record.task_id != task.id for record in kind.list_open_in_tree(tx, task.root_id)):
            yield "stuck", f"It is blocked as {task.wait.reason}, but there is nothing to decide."
    elif not (task.wait or funded or task.status is Status.PAUSED):
        yield "stuck", "No engine will take it up, and it waits for nothing."


def _check_subtask_holds(
    tx: Tx, task: Task, live: list[Task], funded: list[delegations.Delegation]
) -> Iterator[Finding]:
    budgets = {format_subtask_hold(child.ref or ""): child.ledger.budget for child in live}
    for subtask in funded:
        message_row = mail.find_message(tx, subtask.message_id) if subtask.message_id else None
        if message_row and message_row.task_spec:
            budgets[format_subtask_hold(subtask.ref)] = decode_budget(
                load_json(message_row.task_spec)["budget"]
            )
    holds = {name: h.amount for name, h in task.ledger.holds.items() if h.kind == "subtask"}
    listed = {format_subtask_hold(subtask.ref) for subtask in funded}
    for name in sorted({*budgets, *holds, *listed}):
        if not (name in budgets and name in holds and name in listed):
            yield "funding", f"Its {name} lacks a hold, a delegation, or a task or queued goal."
        elif (held := AxisTotals(holds[name])).differs_from(
            allocated := AxisTotals(Amount.from_cost(budgets[name]))
        ):
            yield "funding", f"It holds {held} for {name}, whose budget is {allocated}."


def _check_inheritance(tx: Tx, task: Task, replay: JournalReplay) -> Iterator[Finding]:
    parent = TaskSession(tx, 0).find_task(task.parent_id or "")
    if parent is None:
        yield "tree", f"Its parent {task.parent_id} is missing."
        return
    if task.key != parent.key:
        yield "key", "Its key is not its parent's."
    if (task.root_id, task.depth) != (parent.root_id, parent.depth + 1):
        yield "tree", "Its root or depth does not follow from its parent's."
    inherited = journal.read_entry(tx, parent, 1)
    for agent, names in replay.task_spec["scope"].items():
        for name in sorted(set(names) - set(inherited["scope"].get(agent, ()))):
            yield "scope", f"It may use {agent}.{name}, which its parent may not."
    if replay.task_spec.get("deps") != inherited.get("deps"):
        yield "scope", "Its deps are not its parent's."
