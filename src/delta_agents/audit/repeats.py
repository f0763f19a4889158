"""Calls that started without approval although an earlier call may have had the same effect."""

from collections.abc import Iterator
from typing import Any

from delta_agents.audit.problem import Problem
from delta_agents.audit.reading import DECODE_ERRORS, iter_rows
from delta_agents.store.driver import Tx
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks.task import Task
from delta_agents.text import canonicalize_json, load_json

_MAX_ENTRY_ID = 2**63 - 1
_STARTS = (
    "SELECT j.id, t.id, j.seq, j.data FROM journal j JOIN tasks t ON t.n = j.task"
    " JOIN tasks root ON root.id = t.root_id"
)
_WHILE_UNRESOLVED = (
    "t.key = ? AND (t.agent = ? AND t.conversation IS NULL"
    " OR coalesce(root.conversation, root.agent) = ?)"
    " AND j.kind = 'call_started' AND j.id > ? AND j.id < ?"
)


class DuplicateCheck:
    """Of a reply's identical calls of an action that is not idempotent, one starts unapproved."""

    def __init__(self) -> None:
        self._call_count = 0
        self._reply: dict[int, list[str]] = {}
        self._started: set[tuple[str, str]] = set()
        self._exempt_calls: set[int] = set()
        """The calls that were approved, or have started before."""

    def is_violation(self, kind: str, data: dict[str, Any]) -> bool:
        """Takes each entry of a chain of retries, in order."""
        if kind == "model_reply":
            self._reply = dict(enumerate(data.get("calls", ()), self._call_count))
            self._call_count += len(self._reply)
            self._started, self._exempt_calls = set(), set()
        elif kind in ("step_started", "compensation_called"):
            self._call_count += 1
        elif kind == "approval_decided":
            self._exempt_calls.add(data["call"])
        elif kind == "call_started" and "reply_size" in data:
            _, name, arguments = self._reply[data["call"]]
            identity = (name, canonicalize_json(arguments))
            is_repeat = identity in self._started and data["call"] not in self._exempt_calls
            self._started.add(identity)
            self._exempt_calls.add(data["call"])
            return is_repeat
        return False


def check_unresolved_repeats(tx: Tx) -> Iterator[Problem]:
    """Between an action's exception and its resolution, each new call of it needs approval."""
    select = "SELECT n, id, agent, action, call, details FROM unknown_outcomes"
    for _, unknown_id, agent, action, call, details in iter_rows(tx, select, {"n": 0}):
        try:
            session = TaskSession(tx, 0)
            if task := session.find_task(load_json(details)["charged_to"]):
                yield from _check_unknown(session, task, unknown_id, agent, action, call)
        except DECODE_ERRORS as error:
            detail = f"Its records cannot be read ({type(error).__name__})."
            yield Problem("unreadable", unknown_id, detail)


def _check_unknown(
    session: TaskSession, task: Task, unknown_id: str, agent: str, action: str, call: int
) -> Iterator[Problem]:
    """`agent` made the call. A later handoff may have changed `task.agent`."""
    raised_at, resolved_at = None, _MAX_ENTRY_ID
    for entry_id, kind, data in _read_call_entries(session, task, call):
        if kind == "call_lost" and data.get("unknown") == unknown_id and "exception" in data:
            raised_at = entry_id
        elif kind == "call_resolved" and raised_at:
            resolved_at = min(resolved_at, entry_id)
    if raised_at is None:
        return
    first_agent = session.get_task(task.root_id).conversation_agent
    scope = (task.key, agent, first_agent, raised_at, resolved_at)
    for start_id, task_id, seq, text in iter_rows(
        session.tx, _STARTS, {"j.id": 0}, _WHILE_UNRESOLVED, *scope
    ):
        start = load_json(text)
        if action in (start["action"], *start.get("aliases", ())) and not any(
            entry_id < start_id and (kind == "call_started" or data.get("state") == "approved")
            for entry_id, kind, data in _read_call_entries(
                session, session.get_task(task_id), start["call"]
            )
        ):
            detail = f"Entry {seq} starts {action} unapproved while {unknown_id} is unresolved."
            yield Problem("repeat", task_id, detail)


def _read_call_entries(
    session: TaskSession, task: Task, call: int
) -> Iterator[tuple[int, str, dict[str, Any]]]:
    """The id, kind and data of the entries about `call`, in the whole chain of retries."""
    chain = {task.id: task}
    for link in ("retry_of", "successor"):
        current = task
        while (
            linked := session.find_task(getattr(current, link) or "")
        ) and linked.id not in chain:
            current = chain[linked.id] = linked
    select = "SELECT seq, id, kind, data FROM journal"
    where = (
        "task = ? AND kind IN ('call_started', 'call_lost', 'call_resolved', 'approval_decided')"
    )
    for chain_task in sorted(chain.values(), key=lambda chain_task: chain_task.n):
        for _, entry_id, kind, text in iter_rows(
            session.tx, select, {"seq": 0}, where, chain_task.n
        ):
            if (data := load_json(text))["call"] == call:
                yield entry_id, kind, data
