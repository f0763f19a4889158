"""Replay of a task's ledger and calls from its journal, independent of the runtime."""

from collections.abc import Iterator
from typing import Any

from delta_agents.audit.compensation import CompensationCheck
from delta_agents.audit.reading import AxisTotals, iter_entries
from delta_agents.audit.repeats import DuplicateCheck
from delta_agents.governance.amount import Amount
from delta_agents.governance.cost import Budget
from delta_agents.governance.ledger import COUNTED_AXES
from delta_agents.governance.status import Status
from delta_agents.runtime.lifecycle.settlement import (
    MODEL_HOLD,
    format_call_hold,
    format_compensation_hold,
)
from delta_agents.store.driver import Tx
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks.task import Task

type Finding = tuple[str, str]
"""The check, and what is wrong."""
type Data = dict[str, Any]
_STATUSES = {status.value for status in Status}


def find_overrun(amount: AxisTotals, budget: Budget) -> AxisTotals:
    """Return the excess of an amount over each axis that a budget declares."""
    excess = amount.get_excess_over(AxisTotals(Amount.from_cost(budget)))
    unlimited = [axis for axis in COUNTED_AXES if getattr(budget, axis) is None]
    if budget.money is None:
        unlimited += [axis for axis in excess.axes if axis not in COUNTED_AXES]
    return excess.exclude_axes(*unlimited)


class JournalReplay:
    def __init__(self, tx: Tx, task: Task) -> None:
        self.findings: list[Finding] = []
        self.task_spec: Data = {}
        self.own = AxisTotals()
        """What the task's own calls cost."""
        self.overrun = AxisTotals()
        self.holds: dict[str, AxisTotals] = {}
        self.status = Status.RUNNING
        self.length = 0
        self._task, self._agent = task, task.agent
        self._subtask_spend = AxisTotals()
        self._unapproved: set[int] = set()
        self._compensable: set[int] = set()
        self._configuration = _find_inherited_configuration(tx, task)
        self._has_deferred_hold = False
        self._later_deferred = {
            seq: AxisTotals.decode(data.get("budget"))
            for seq, kind, data in (iter_entries(tx, task) if task.deferred_ids else ())
            if kind == "call_deferred"
        }
        """By journal position, the parts of its budget that it has not given away yet."""
        for seq, kind, data in iter_entries(tx, task):
            self.length += 1
            self._apply_entry(seq, kind, data)

    def _apply_entry(self, seq: int, kind: str, data: Data) -> None:
        match kind:
            case "created":
                self.task_spec, self._agent = data, data["agent"]
                if deferred := data.get("deferred_call"):
                    self._add_hold(seq, format_call_hold(0), deferred["hold"])
                    self._unapproved.add(0)
                    self._has_deferred_hold = True
            case "call_deferred":
                self._later_deferred.pop(seq, None)
            case "handed_off":
                self._agent, self._configuration = data["to"], None
            case "configured":
                if self._configuration is not None:
                    self._add_finding("scope", f"Entry {seq} chooses its toolsets a second time.")
                self._configuration = data
            case "model_call":
                held = {"tokens": data["bound"] + data["cap"], "money": data.get("money", {})}
                self._start_call(seq, MODEL_HOLD, held)
            case "compensation_held":
                self._compensable.add(data["call"])
                self._add_hold(seq, format_compensation_hold(data["call"]), data.get("hold"))
            case "compensation_released":
                self._settle_hold(format_compensation_hold(data["call"]), data)
            case "call_started" if format_compensation_hold(data.get("compensates")) in self.holds:
                self._check_authority(seq, data)
                reserved = self.holds.pop(format_compensation_hold(data["compensates"]))
                self._start_call(seq, format_call_hold(data["call"]), reserved)
            case "call_started":
                self._release_deferred_hold()
                self._check_authority(seq, data)
                self._start_call(seq, format_call_hold(data["call"]), data.get("hold"))
            case "reserved":
                self._add_hold(seq, format_call_hold(data["call"]), data["hold"])
            case "model_reply" | "model_error":
                self._settle_hold(MODEL_HOLD, data)
            case "call_finished" | "call_lost":
                self._settle_hold(format_call_hold(data["call"]), data)
            case "model_hold_changed":
                self.holds.pop(MODEL_HOLD, None)
                self._add_hold(seq, MODEL_HOLD, data["hold"])
            case "hook_model_call":
                self._add_hold(seq, data["ref"], data["hold"])
            case "hook_model_settled":
                self._settle_hold(data.get("ref", ""), data)
            case "memory_used":
                self.own += AxisTotals.decode(data["cost"])
            case "subtask_finished":
                self._subtask_spend += AxisTotals.decode(data["cost"])
            case "cost_corrected":
                self._adjust_cost(AxisTotals.decode(data["by"]), data["task_id"] == self._task.id)
            case "approval_requested":
                self._unapproved.add(data["call"])
            case "approval_decided" if data["state"] == "approved":
                self._unapproved.discard(data["call"])
            case _ if kind in _STATUSES:
                if self.status.ended:
                    self._add_finding(
                        "status", f"Entry {seq} makes it {kind} after it had {self.status}."
                    )
                self.status = Status(kind)
                if self.status.ended:
                    self._release_deferred_hold()

    def _release_deferred_hold(self) -> None:
        if self._has_deferred_hold:
            self._has_deferred_hold = False
            del self.holds[format_call_hold(0)]

    def _check_authority(self, seq: int, data: Data) -> None:
        names = {data["action"], *data.get("aliases", ())}
        scope, choice = (
            set(self.task_spec["scope"].get(self._agent, ())),
            self._configuration or {},
        )
        for toolset in scope & choice.get("toolsets", {}).keys():
            scope.update(choice["toolsets"][toolset])
        is_allowed = not names.isdisjoint(scope) and names.isdisjoint(choice.get("excluded", ()))
        if not is_allowed and data.get("compensates") not in self._compensable:
            self._add_finding(
                "scope", f"Entry {seq} starts {data['action']}, which is out of its scope."
            )
        if data["call"] in self._unapproved:
            self._add_finding(
                "approval", f"Entry {seq} starts {data['action']}, which nobody approved."
            )

    def _start_call(self, seq: int, name: str, amount: Data | AxisTotals | None) -> None:
        if self.status.ended or self.status is Status.PAUSED:
            self._add_finding(
                "status", f"Entry {seq} starts a call while the task is {self.status}."
            )
        if name in self.holds:
            self._add_finding("holds", f"Entry {seq} starts {name} again before it has settled.")
        if isinstance(amount, AxisTotals):  # It was checked against the budget when it was held.
            self.holds[name] = amount
        else:
            self._add_hold(seq, name, amount)

    def _add_hold(self, seq: int, name: str, amount: Data | None) -> None:
        self.holds[name] = self.holds.get(name, AxisTotals()) + AxisTotals.decode(amount)
        committed = sum(self.holds.values(), self.own + self._subtask_spend)
        committed = committed.get_excess_over(sum(self._later_deferred.values(), AxisTotals()))
        # A free compensating action may run after an overrun.
        if amount and (excess := find_overrun(committed, self._task.ledger.budget)):
            self._add_finding("budget", f"Entry {seq} holds {excess} more than was left.")

    def _settle_hold(self, name: str, data: Data) -> None:
        cost = AxisTotals.decode(data.get("cost"))
        self.own += cost
        self.overrun += cost.get_excess_over(self.holds.pop(name, AxisTotals()))

    def _adjust_cost(self, difference: AxisTotals, is_own_call: bool) -> None:
        self.overrun += difference.get_excess_over(AxisTotals())
        if is_own_call:
            self.own += difference
        else:
            self._subtask_spend += difference

    def _add_finding(self, check: str, detail: str) -> None:
        self.findings.append((check, detail))


def _list_retry_chain(tx: Tx, last: Task) -> list[Task]:
    """Return the tasks that `last` retries, oldest first, and then `last`."""
    session, chain = TaskSession(tx, 0), {last.id: last}
    previous: Task | None = last
    while previous and previous.retry_of and previous.retry_of not in chain:
        if previous := session.find_task(previous.retry_of):
            chain[previous.id] = previous
    return list(reversed(chain.values()))


def _find_inherited_configuration(tx: Tx, task: Task) -> Data | None:
    configuration = None
    for retried in _list_retry_chain(tx, task)[:-1] if task.retry_of else ():
        for _, kind, data in iter_entries(tx, retried):
            if kind in ("configured", "handed_off"):
                configuration = data if kind == "configured" else None
    return configuration


def find_repeated_calls(tx: Tx, last: Task) -> Iterator[Finding]:
    """Calls that started again when they must not, in a task and those that it retries."""
    duplicates, compensations = DuplicateCheck(), CompensationCheck()
    finished: set[int] = set()
    may_have_happened: set[int] = set()
    for task in _list_retry_chain(tx, last):
        for seq, kind, data in iter_entries(tx, task):
            if duplicates.is_violation(kind, data):
                yield "repeat", f"Entry {seq} of {task.id} repeats a call of its reply unapproved."
            for violation in compensations.find_violations(kind, data):
                yield "compensation", f"Entry {seq} of {task.id} {violation}."
            if kind == "call_started":
                if data["call"] in finished or data["call"] in may_have_happened:
                    yield "once", f"Entry {seq} of {task.id} starts {data['action']} a second time."
                if "once" in data:
                    may_have_happened.add(data["call"])
            elif kind == "call_finished":
                finished.add(data["call"])
            elif kind == "call_resolved" and not data["happened"]:
                may_have_happened.discard(data["call"])
