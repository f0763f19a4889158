"""The `tasks` table: encoding, conditional writes and queries."""

from collections.abc import Sequence
from itertools import compress
from operator import ne
from typing import Any

from delta_agents.governance.allocations import Allocation
from delta_agents.governance.amount import Amount
from delta_agents.governance.ledger import Ledger, decode_budget
from delta_agents.governance.status import ACTIVE_STATUSES, Status
from delta_agents.governance.waits import Wait, should_return
from delta_agents.store.driver import Row, Tx, format_placeholders
from delta_agents.store.stored_keys import StoredKeys
from delta_agents.store.tasks.task import FACT_FIELDS, Task
from delta_agents.text import dump_json, load_json

FACT_KEYS = StoredKeys(
    Task.__annotations__,
    {
        "budget": "budget",
        "defaulted": "defaulted",
        "depth": "depth",
        "ref": "ref",
        "tree": "tree",
        "code": "code",
        "reason": "reason",
        "waiting_until": "waiting_until",
        "wait": "block",
        "paused": "paused",
        "phase": "phase",
        "is_compensating": "compensating",
        "claims": "claims",
        "has_decisions": "asked",
        "guarded": "guarded",
        "has_mail": "has_mail",
        "merging": "merging",
        "clock_running": "ticking",
        "clock_users": "clock_users",
        "clock_since": "clock_since",
        "duration_ms": "duration_ms",
        "account": "account",
        "period": "period",
        "is_funded_per_call": "per_call",
        "account_currency": "currency",
        "awaits_funds": "awaits_funds",
        "batch_index": "batch_index",
        "retry_of": "retry_of",
        "retried_by": "retried_by",
        "successor": "successor",
        "end_seq": "end_seq",
        "attached": "attached",
        "trace": "trace",
        "stream": "stream",
        "is_interactive": "interactive",
        "provider_wait_ms": "provider_wait_ms",
        "unconfirmed": "unconfirmed",
        "unconfirmed_charges": "unconfirmed_charges",
        "queued_at": "queued_at",
        "unavailable_since": "unavailable_since",
        "conversation": "conversation",
        "slot": "slot",
        "deferred_ids": "deferred",
        "earlier_agents": "earlier_agents",
    },
)
_FACT_DEFAULTS = [fact.default for fact in FACT_FIELDS]
_FACT_NAMES = [FACT_KEYS.keys_by_field[fact.name] for fact in FACT_FIELDS]
_FIELDS = (
    "id, key, agent, root_id, parent_id, created_at, goal, version,"
    " status, ended_at, owner, runnable, recoveries, facts, ledger"
)
SELECT = f"SELECT n, {_FIELDS} FROM tasks"
ACTIVE_IN_KEY = "key = ? AND agent >= '' AND ended_at IS NULL"
"""Naming the agent makes SQLite use the index of active tasks, not that of all the key's."""
UPDATE_LEDGER = "UPDATE tasks SET ledger = ?, version = version + 1 WHERE n = ? AND version = ?"
FACTS_IF_WAITING = "CASE WHEN status = 'waiting' THEN facts END"
_IS_ACTIVE = "status IN ('running', 'waiting', 'blocked', 'paused')"
_INSERTED = f"{_FIELDS}, conversation, slot"
_INSERT = (
    f"INSERT INTO tasks ({_INSERTED}) VALUES ({format_placeholders(_INSERTED.split())}) RETURNING n"
)


def from_row(row: Row) -> Task:
    facts = FACT_KEYS.decode_fields(load_json(row[14]))
    if "wait" in facts:
        facts["wait"] = Wait.from_stored(facts["wait"])
    seq, active_at, ledger, day, unbooked, *allocations = load_json(row[15])
    task = Task(
        n=row[0], id=row[1], key=row[2], agent=row[3], root_id=row[4], parent_id=row[5],
        created_at=row[6], goal=load_json(row[7]), version=row[8], status=Status(row[9]),
        ended_at=row[10], owner=row[11], runnable=bool(row[12]), recoveries=row[13],
        ledger=Ledger.from_stored(decode_budget(facts["budget"]), ledger),
        seq=seq, saved_seq=seq, active_at=active_at, unbooked_day=day,
        unbooked={model: _decode_unbooked(*totals) for model, *totals in unbooked},
        allocations=list(map(Allocation.from_stored, allocations)),
        **facts,
    )  # fmt: skip
    task.saved_state = _get_state(task)
    return task


def _decode_unbooked(
    calls: int, cost: dict[str, Any], unconfirmed: dict[str, Any] | None = None
) -> tuple[int, Amount, Amount]:
    return calls, Amount.from_stored(cost), Amount.from_stored(unconfirmed)


def _get_state(task: Task) -> list[Any]:
    """The values of the mutable columns, except `ledger`."""
    return [task.status, task.owner, task.runnable, task.recoveries, *task.__dict__.values()]


def _encode_ledger(task: Task) -> str:
    unbooked = []
    for model, (calls, cost, unconfirmed) in task.unbooked.items():
        unbooked.append((model, calls, cost.to_stored(), unconfirmed.to_stored()))
    totals = (task.seq, task.active_at, task.ledger.to_stored(), task.unbooked_day, unbooked)
    if task.allocations:
        return dump_json((*totals, *map(Allocation.to_stored, task.allocations)))
    return dump_json(totals)


def _encode_mutable_columns(task: Task) -> tuple[Any, ...]:
    values = task.__dict__.values()
    is_stored = map(ne, values, _FACT_DEFAULTS, strict=True)
    facts = dict(compress(zip(_FACT_NAMES, values, strict=True), is_stored))
    if task.wait:
        facts[FACT_KEYS.keys_by_field["wait"]] = task.wait.to_stored()
    return (
        task.status.value, task.ended_at, task.owner, int(task.runnable), task.recoveries,
        dump_json(facts), _encode_ledger(task),
    )  # fmt: skip


def save_task(tx: Tx, task: Task) -> bool:
    """Write changed columns if the version matches. True if more than the ledger changed."""
    state = _get_state(task)
    restated = state != task.saved_state
    if not task.n:
        fixed = (task.id, task.key, task.agent, task.root_id, task.parent_id, task.created_at)
        task.n = tx.fetch_all(
            _INSERT,
            (
                *fixed,
                dump_json(task.goal),
                0,
                *_encode_mutable_columns(task),
                task.conversation,
                task.slot,
            ),
        )[0][0]
    elif restated:
        tx.change_one(
            "UPDATE tasks SET status = ?, ended_at = ?, owner = ?, runnable = ?, recoveries = ?,"
            " facts = ?, ledger = ?, version = version + 1 WHERE n = ? AND version = ?",
            (*_encode_mutable_columns(task), task.n, task.version),
        )
        task.version += 1
    elif task.seq != task.saved_seq:
        # Updating no indexed column minimizes the pages that a typical commit writes.
        tx.change_one(
            UPDATE_LEDGER,
            (_encode_ledger(task), task.n, task.version),
        )
        task.version += 1
    if restated:
        task.saved_state = state
    task.saved_seq = task.seq
    return restated


def save_assignment(tx: Tx, task: Task) -> None:
    sql = "UPDATE tasks SET agent = ?, conversation = ? WHERE n = ?"
    tx.change_one(sql, (task.agent, task.conversation, task.n))


def list_subtasks(tx: Tx, root_id: str) -> list[Task]:
    sql = f"{SELECT} WHERE root_id = ? AND parent_id IS NOT NULL ORDER BY n"
    return [from_row(row) for row in tx.fetch_all(sql, (root_id,))]


def list_by_key(tx: Tx, key: str, first_n: int) -> list[Task]:
    rows = tx.fetch_all(f"{SELECT} WHERE key = ? AND n >= ? ORDER BY n", (key, first_n))
    return [from_row(row) for row in rows]


def find_first_number(tx: Tx, key: str, after_n: int) -> int | None:
    row = tx.fetch_one(
        "SELECT n FROM tasks WHERE key = ? AND n > ? ORDER BY n LIMIT 1", (key, after_n)
    )
    return row[0] if row else None


def list_newest(
    tx: Tx,
    filters: dict[str, Any],
    roots: bool,
    before: int,
    limit: int,
    conditions: Sequence[tuple[str, Any]] = (),
) -> list[Task]:
    """Tasks whose columns equal the filters and that meet `conditions`, newest first."""
    rows = select_newest(tx, SELECT, filters, roots, before, limit, conditions)
    return [from_row(row) for row in rows]


def select_newest(
    tx: Tx,
    select: str,
    filters: dict[str, Any],
    roots: bool,
    before: int,
    limit: int,
    conditions: Sequence[tuple[str, Any]],
) -> list[Row]:
    """Like `list_newest`, with the columns of the statement `select`."""
    # Only the narrowest filter gets its index: concatenation hides the others from the planner.
    status, indexed, where = filters.get("status"), list(filters)[:1], ""
    if status in ACTIVE_STATUSES:
        indexed = ["status"]
    elif status in ("failed", "aborted"):
        indexed, where = [*indexed, "status"], " AND status IN ('failed', 'aborted')"
    for column in filters:
        where += f" AND {column} = ?" if column in indexed else f" AND {column} || '' = ?"
    where += " AND parent_id IS NULL" if roots else ""
    where += "".join(f" AND {condition}" for condition, _ in conditions)
    parameters = (before, *filters.values(), *(value for _, value in conditions), limit)
    return tx.fetch_all(f"{select} WHERE n < ?{where} ORDER BY n DESC LIMIT ?", parameters)


def list_owned_by(tx: Tx, engine_id: str) -> list[Row]:
    """Return the id, key and version of each task that an engine owns."""
    return tx.fetch_all("SELECT id, key, version FROM tasks WHERE owner = ?", (engine_id,))


def list_owned(tx: Tx) -> list[Task]:
    return [from_row(row) for row in tx.fetch_all(f"{SELECT} WHERE owner IS NOT NULL")]


def list_owners(tx: Tx) -> set[str]:
    return {
        row[0] for row in tx.fetch_all("SELECT DISTINCT owner FROM tasks WHERE owner IS NOT NULL")
    }


def list_runnable(tx: Tx, agents: Sequence[str], limit: int) -> list[Row]:
    """Return the id and key of the oldest runnable tasks, except crash-looping ones."""
    if not tx.fetch_one("SELECT 1 FROM tasks WHERE runnable = 1 LIMIT 1"):
        return []
    sql = (
        "SELECT n, id, key FROM tasks WHERE runnable = 1 AND agent = ? AND recoveries < 2"
        " ORDER BY n LIMIT ?"
    )
    rows = sorted(row for agent in agents for row in tx.fetch_all(sql, (agent, limit)))
    return [row[1:] for row in rows[:limit]]


def list_crash_looping(tx: Tx, agents: Sequence[str], limit: int) -> list[Row]:
    """Return the id and key of the oldest runnable tasks whose engine has crashed twice."""
    return tx.fetch_all(
        "SELECT id, key FROM tasks WHERE runnable = 1 AND recoveries >= 2"
        f" AND agent || '' IN ({format_placeholders(agents)}) ORDER BY n LIMIT ?",
        (*agents, limit),
    )


def list_unclaimed(tx: Tx, agents: Sequence[str]) -> list[Row]:
    """The id and key of these agents' running tasks that wait for an engine."""
    return tx.fetch_all(
        "SELECT id, key FROM tasks WHERE runnable = 1 AND status || '' = 'running'"
        f" AND agent IN ({format_placeholders(agents)})",
        agents,
    )


def filter_stopped(tx: Tx, ids: Sequence[str]) -> list[str]:
    """Return the tasks for which `wait` returns, or raises because they were erased."""
    rows = tx.fetch_all(
        f"SELECT id, status, {FACTS_IF_WAITING} FROM tasks"
        f" WHERE id IN ({format_placeholders(ids)})",
        ids,
    )
    running_ids = {task_id for task_id, status, facts in rows if not is_stopped(status, facts)}
    return [task_id for task_id in ids if task_id not in running_ids]


def is_stopped(status: str, facts: str | None) -> bool:
    return should_return(Status(status), facts and load_json(facts).get("code"))


def has_live(tx: Tx, agent: str) -> bool:
    sql = f"SELECT 1 FROM tasks WHERE {_IS_ACTIVE} AND agent || '' = ? LIMIT 1"
    return tx.fetch_one(sql, (agent,)) is not None


def count_live(tx: Tx) -> dict[str, int]:
    counts = tx.fetch_all(f"SELECT status, count(*) FROM tasks WHERE {_IS_ACTIVE} GROUP BY status")
    return {status.value: 0 for status in ACTIVE_STATUSES} | dict(counts)
