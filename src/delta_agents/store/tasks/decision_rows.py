"""Rows of pending decisions: approvals and unknown outcomes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from delta_agents.records import Approval, Unresolved, to_datetime, to_optional_datetime
from delta_agents.store.driver import Tx, format_placeholders
from delta_agents.store.tasks.task import Task
from delta_agents.text import dump_json, loads_for_display


class DecisionRow(NamedTuple):
    n: int
    id: str
    key: str
    task_id: str
    root_id: str
    agent: str
    call: int
    action: str
    details: str
    state: Any
    created_at: int
    decided_by: str | None
    decided_at: int | None
    extra: Any
    """When an approval expires, or the engine on which an unknown call may still be running."""

    def to_approval(self) -> Approval:
        details = loads_for_display(self.details)
        return Approval(
            *self._get_subject_fields(), details["arguments"], details["why"], self.state,
            to_datetime(self.created_at), to_datetime(self.extra), *self._get_decision_fields(),
        )  # fmt: skip

    def to_unresolved(self) -> Unresolved:
        details = loads_for_display(self.details)
        return Unresolved(
            *self._get_subject_fields(),
            details["arguments"],
            details["idempotency_key"],
            details["why"],
            self.state,
            to_datetime(self.created_at),
            *self._get_decision_fields(),
        )

    def _get_subject_fields(self) -> tuple[str, str, str, str, str | None, str]:
        return self.id, self.task_id, self.root_id, self.agent, self.key or None, self.action

    def _get_decision_fields(self) -> tuple[str | None, Any]:
        return self.decided_by, to_optional_datetime(self.decided_at)


_COLUMNS = (
    "id, key, task_id, root_id, agent, call, action, details, state, created_at, decided_by, "
    "decided_at"
)
"""In the order of the fields of `DecisionRow`, between `n` and `extra`."""


@dataclass(frozen=True)
class DecisionTable:
    table: str
    open_state: str
    extra_column: str

    def add_decision(
        self,
        tx: Tx,
        question_id: str,
        task: Task,
        call: int,
        action: str,
        details: dict[str, Any],
        now: int,
        extra: Any,
    ) -> None:
        row = (
            question_id,
            task.key,
            task.id,
            task.root_id,
            task.agent,
            call,
            action,
            dump_json(details),
            self.open_state,
            now,
            None,
            None,
            extra,
        )
        tx.execute(
            f"INSERT INTO {self.table} ({self._columns}) VALUES ({format_placeholders(row)})", row
        )

    def find_decision(self, tx: Tx, question_id: str) -> DecisionRow | None:
        return next(iter(self._select_decisions(tx, "id = ?", question_id)), None)

    def list_open(self, tx: Tx, key: str | None, after: int, limit: int) -> list[DecisionRow]:
        """Return the open decisions, oldest first."""
        where = f"state = '{self.open_state}' AND n > ?"
        if key is None:
            return self._select_decisions(tx, f"{where} ORDER BY n LIMIT ?", after, limit)
        return self._select_decisions(
            tx, f"{where} AND key = ? ORDER BY n LIMIT ?", after, key, limit
        )

    def list_open_in_tree(self, tx: Tx, root_id: str) -> list[DecisionRow]:
        decisions = self._select_decisions(tx, "root_id = ?", root_id)
        return sorted(decision for decision in decisions if decision.state == self.open_state)

    def count_open(self, tx: Tx) -> int:
        sql = f"SELECT count(*) FROM {self.table} WHERE state = '{self.open_state}'"
        return int(tx.fetch_all(sql)[0][0])

    def close_decision(
        self, tx: Tx, decision: DecisionRow, state: str, by: str | None, now: int
    ) -> DecisionRow:
        tx.change_one(
            f"UPDATE {self.table} SET state = ?, decided_by = ?, decided_at = ?, details = ?"
            " WHERE n = ? AND state = ?",
            (state, by, now, decision.details, decision.n, decision.state),
        )
        return decision._replace(state=state, decided_by=by, decided_at=now)

    @property
    def _columns(self) -> str:
        return f"{_COLUMNS}, {self.extra_column}"

    def _select_decisions(self, tx: Tx, where: str, *parameters: Any) -> list[DecisionRow]:
        sql = f"SELECT n, {self._columns} FROM {self.table} WHERE {where}"
        return [DecisionRow(*row) for row in tx.fetch_all(sql, parameters)]


approvals = DecisionTable("approvals", "pending", "expires_at")
unknowns = DecisionTable("unknown_outcomes", "unknown", "running_on")


def expired_approvals(tx: Tx, now: int) -> list[tuple[str, str]]:
    """Return the id and key of each expired approval."""
    sql = "SELECT id, key FROM approvals WHERE state = 'pending' AND expires_at <= ? LIMIT 1000"
    return [(approval_id, key) for approval_id, key in tx.fetch_all(sql, (now,))]


def find_blocking_unknown(
    tx: Tx, task: Task, root_agent: str, action_names: Sequence[str]
) -> str | None:
    """The id of an unresolved call of the action by `task`'s agent or in a tree of `root_agent`."""
    row = tx.fetch_one(
        "SELECT u.id FROM unknown_outcomes u JOIN tasks root ON root.id = u.root_id"
        " WHERE u.key = ? AND u.state = 'unknown' AND u.action "
        f"IN ({format_placeholders(action_names)})"
        " AND (u.agent = ? OR ? IN (root.agent, root.conversation)) LIMIT 1",
        (task.key, *action_names, task.agent, root_agent),
    )
    return row[0] if row else None


def mark_stopped(tx: Tx, unknown_id: str) -> None:
    tx.execute("UPDATE unknown_outcomes SET running_on = NULL WHERE id = ?", (unknown_id,))


def transfer_unknowns(tx: Tx, old: Task, new: Task) -> None:
    """Reassign a task's unknown outcomes to the task that retries it."""
    tx.execute(
        "UPDATE unknown_outcomes SET root_id = ?,"
        " task_id = CASE WHEN task_id = ? THEN ? ELSE task_id END"
        " WHERE root_id IN (?, ?) AND state = 'unknown'",
        (new.root_id, old.id, new.id, old.root_id, new.root_id),
    )
