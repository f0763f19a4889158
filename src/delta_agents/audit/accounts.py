"""Account trees, and their queues against the tasks that wait in them."""

from collections.abc import Iterator

from delta_agents.audit.problem import Problem
from delta_agents.audit.reading import AxisTotals, iter_rows
from delta_agents.governance.accounts import select_account_axes
from delta_agents.governance.waits import WaitReason
from delta_agents.store.billing import accounts, ceilings
from delta_agents.store.driver import Tx
from delta_agents.store.tasks.task import Task

_ORPHANED_REQUESTS = (
    "SELECT task_id FROM fund_requests r WHERE NOT EXISTS"
    " (SELECT 1 FROM tasks t WHERE t.id = r.task_id AND t.ended_at IS NULL) LIMIT 100"
)
_ORPHANED_MEMBERS = (
    "SELECT name FROM accounts a WHERE family IS NOT NULL AND NOT EXISTS"
    " (SELECT 1 FROM accounts f WHERE f.name = a.family AND f.is_family = 1) LIMIT 100"
)


def check_allocations(task: Task, own_spend: AxisTotals) -> Iterator[Problem]:
    """What a task has posted to its accounts equals its ledger."""
    if not task.is_funded_per_call:
        return
    holds = [hold.amount for hold in task.ledger.holds.values() if hold.kind != "subtask"]
    posted_holds = [
        amount for allocation in task.allocations for amount in allocation.holds.values()
    ]
    for what, posted, expected in (
        ("holds", AxisTotals(*posted_holds), AxisTotals(*map(select_account_axes, holds))),
        (
            "spend",
            AxisTotals(*(allocation.spent for allocation in task.allocations)),
            own_spend.exclude_axes("latency_ms", "memory"),
        ),
    ):
        if posted.differs_from(expected):
            detail = f"Its accounts have {posted} of its {what}, and its ledger has {expected}."
            yield Problem("account", task.id, detail)


def check_fund_request(tx: Tx, task: Task) -> Iterator[Problem]:
    if task.wait and task.wait.reason is WaitReason.FUNDS:
        sql = "SELECT 1 FROM fund_requests WHERE task_id = ? AND is_blocked = 1"
        if not tx.fetch_one(sql, (task.id,)):
            yield Problem("account", task.id, "It waits for funds, but is in no account's queue.")


def check_account_trees(tx: Tx) -> Iterator[Problem]:
    for name, engine_id in ceilings.find_exceeded_declarations(tx):
        yield Problem("account", name, f"Its ceiling is above what {engine_id} declares.")
    for (name,) in tx.fetch_all(_ORPHANED_MEMBERS):
        yield Problem("account", name, "Its family is missing.")
    for (name,) in iter_rows(tx, "SELECT name FROM accounts", {"name": 0}, "parent IS NOT NULL"):
        if error := accounts.find_tree_error(tx, name):
            yield Problem("account", name, f"Its tree is invalid: {error}.")
    for (task_id,) in tx.fetch_all(_ORPHANED_REQUESTS):
        yield Problem("account", task_id, "It is in an account's queue, but is not active.")
