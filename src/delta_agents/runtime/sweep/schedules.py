"""Recurring goals. One transaction starts an occurrence and sets the timer of the next."""

from dataclasses import asdict

from delta_agents.definitions.schedule import Schedule
from delta_agents.errors import LimitError, NotFoundError
from delta_agents.governance.waits import Wait, WaitReason
from delta_agents.records import ScheduleState, to_datetime, to_optional_datetime
from delta_agents.runtime.journal.task_spec import TaskSpec
from delta_agents.runtime.lifecycle.start import start_or_queue_goal
from delta_agents.runtime.queries import views
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.billing import account_keys
from delta_agents.store.tasks import schedule_rows, wait_rows
from delta_agents.store.tasks.schedule_rows import ScheduleRow
from delta_agents.text import dump_json, load_json

_MISSED_AFTER_MS = 60_000


def store_schedule(
    unit_of_work: UnitOfWork, name: str, schedule: Schedule, task_spec: TaskSpec
) -> ScheduleRow:
    """Unchanged times keep the next occurrence, so that a restart cannot hide a missed one."""
    key, timing, spec = unit_of_work.key, dump_json(asdict(schedule)), dump_json(task_spec)
    if account := task_spec.get("account"):
        account_keys.record_use(unit_of_work.tx, account, key)
    row = schedule_rows.find_by_name(unit_of_work.tx, key, name)
    if row is None:
        schedule_id = unit_of_work.services.clock.new_id(schedule_rows.ID_PREFIX)
        next_at = _compute_next_at(schedule, unit_of_work.now)
        return _save_with_timer(
            unit_of_work, ScheduleRow(0, schedule_id, key, name, timing, spec, next_at)
        )
    previous, row = _decode_schedule(row), row._replace(timing=timing, task_spec=spec)
    if (previous.cron, previous.timezone) == (schedule.cron, schedule.timezone):
        schedule_rows.save_schedule(unit_of_work.tx, row)
        return row
    next_at = _compute_next_at(schedule, max(unit_of_work.now, row.last_at or 0))
    return _save_with_timer(unit_of_work, row._replace(next_at=next_at))


def start_occurrence(unit_of_work: UnitOfWork, schedule_id: str) -> None:
    """Start or skip the due occurrence of the schedule."""
    row = schedule_rows.find_by_id(unit_of_work.tx, schedule_id)
    if row is None:
        return
    # The clock may have moved backwards since the timer found the row due.
    schedule, now = _decode_schedule(row), max(unit_of_work.now, row.next_at)
    skip_reason = None
    if schedule.if_missed == "skip" and _compute_next_at(schedule, now - _MISSED_AFTER_MS) > now:
        skip_reason = "missed"
    elif schedule.if_overlapping == "skip" and _is_last_goal_active(unit_of_work, row):
        skip_reason = "overlapping"
    else:
        try:
            goal = start_or_queue_goal(unit_of_work, load_json(row.task_spec))
            row = row._replace(last_at=now, last_goal_id=goal.id)
        except LimitError:
            skip_reason = "queue_full"
    if skip_reason:
        row = row._replace(skip_count=row.skip_count + 1, skip_reason=skip_reason)
    _save_with_timer(unit_of_work, row._replace(next_at=_compute_next_at(schedule, now)))


def build_schedule_state(row: ScheduleRow) -> ScheduleState:
    spec: TaskSpec = load_json(row.task_spec)
    return ScheduleState(
        name=row.name,
        key=row.key or None,
        agent=spec["agent"],
        goal=spec["goal"],
        **load_json(row.timing),
        next_at=to_datetime(row.next_at),
        last_at=to_optional_datetime(row.last_at),
        last_goal_id=row.last_goal_id,
        skip_count=row.skip_count,
        skip_reason=row.skip_reason,
    )


def _decode_schedule(row: ScheduleRow) -> Schedule:
    return Schedule(**load_json(row.timing))


def _compute_next_at(schedule: Schedule, after_ms: int) -> int:
    return round(schedule.compute_next_time(to_datetime(after_ms)).timestamp() * 1000)


def _is_last_goal_active(unit_of_work: UnitOfWork, row: ScheduleRow) -> bool:
    if row.last_goal_id is None:
        return False
    try:
        return not views.read_latest_result(unit_of_work, row.last_goal_id, {}).status.ended
    except NotFoundError:  # It has ended, and was pruned.
        return False


def _save_with_timer(unit_of_work: UnitOfWork, row: ScheduleRow) -> ScheduleRow:
    schedule_rows.save_schedule(unit_of_work.tx, row)
    wait_rows.delete_wait(unit_of_work.tx, row.id)
    wait = Wait(WaitReason.TIMER, "", due_at=row.next_at)
    wait_rows.insert_wait(unit_of_work.tx, row.key, row.id, wait)
    unit_of_work.schedule_timer(row.next_at)
    unit_of_work.tx.announce_commit()
    return row
