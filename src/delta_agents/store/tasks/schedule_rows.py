"""Recurring goals. Each has one row in `waits`, for its next occurrence."""

from typing import NamedTuple

from delta_agents.store.driver import Tx, format_placeholders
from delta_agents.store.tasks import wait_rows

ID_PREFIX = "schedule"


class ScheduleRow(NamedTuple):
    n: int
    id: str
    key: str
    name: str
    timing: str
    """The fields of the `Schedule`, as JSON."""
    task_spec: str
    next_at: int
    last_at: int | None = None
    last_goal_id: str | None = None
    skip_count: int = 0
    skip_reason: str | None = None


_SELECT = f"SELECT {', '.join(ScheduleRow._fields)} FROM schedules"
_COLUMNS = ScheduleRow._fields[1:]
_UPSERT = (
    f"INSERT INTO schedules ({', '.join(_COLUMNS)}) VALUES ({format_placeholders(_COLUMNS)})"
    f" ON CONFLICT (id) DO UPDATE SET {', '.join(f'{c} = excluded.{c}' for c in _COLUMNS[3:])}"
)


def save_schedule(tx: Tx, row: ScheduleRow) -> None:
    tx.execute(_UPSERT, row[1:])


def find_by_id(tx: Tx, schedule_id: str) -> ScheduleRow | None:
    row = tx.fetch_one(f"{_SELECT} WHERE id = ?", (schedule_id,))
    return ScheduleRow(*row) if row else None


def find_by_name(tx: Tx, key: str, name: str) -> ScheduleRow | None:
    row = tx.fetch_one(f"{_SELECT} WHERE key = ? AND name = ?", (key, name))
    return ScheduleRow(*row) if row else None


def list_schedules(tx: Tx, key: str | None, after: int, limit: int) -> list[ScheduleRow]:
    condition, values = ("", ()) if key is None else (" AND key = ?", (key,))
    sql = f"{_SELECT} WHERE n > ?{condition} ORDER BY n LIMIT ?"
    return [ScheduleRow(*row) for row in tx.fetch_all(sql, (after, *values, limit))]


def delete_schedule(tx: Tx, schedule_id: str) -> None:
    wait_rows.delete_wait(tx, schedule_id)
    tx.execute("DELETE FROM schedules WHERE id = ?", (schedule_id,))
