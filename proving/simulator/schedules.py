"""A user who sets and removes one schedule, and the checks of its occurrences."""

import random
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress

from delta_agents import Delta, DeltaError, Schedule
from delta_agents.store.driver import Tx
from proving.users import SimulatedUsers

_NAME = "recurring"
# A workflow's input would pay one reference at each occurrence.
_OMITTED_OPTIONS = ("idempotency_key", "if_busy", "start_at", "workflow", "input")
# A trigger commits and rolls back with the engine's transaction, and outlasts the schedule's row.
_RECORD_OCCURRENCES = """
    CREATE TEMP TABLE occurrences (schedule_id, due_at, latest_time, goal_id);
    CREATE TEMP TRIGGER record_occurrence AFTER UPDATE ON schedules
    WHEN new.last_goal_id IS NOT old.last_goal_id BEGIN
        INSERT INTO occurrences VALUES (old.id, old.next_at, read_latest_time(), new.last_goal_id);
    END
"""


class ScheduleUser:
    """Its goal is a goal of `users`, so every check of a goal applies to each occurrence.

    Args:
        rng: The run's source of randomness.
        users: The other users.
        connection: The simulated store's connection.
        read_latest_time: Returns an upper bound on every time that the wall clock has shown.
    """

    def __init__(
        self,
        rng: random.Random,
        users: SimulatedUsers,
        connection: sqlite3.Connection,
        read_latest_time: Callable[[], int],
    ) -> None:
        self._random, self._goal = rng, users.new_goal()
        self._goal.is_recurring = True
        for name in _OMITTED_OPTIONS:
            self._goal.options.pop(name, None)
        connection.create_function("read_latest_time", 0, read_latest_time)
        connection.executescript(_RECORD_OCCURRENCES)

    async def set_schedule(self, delta: Delta) -> None:
        """Any process may set it again, with other times or policies."""
        schedule = Schedule(
            self._random.choice(("* * * * *", "* * * * *", "0 * * * *")),
            if_missed=self._random.choice(("run_once", "skip")),
            if_overlapping=self._random.choice(("skip", "queue", "queue")),
        )
        with suppress(DeltaError):
            await delta.set_schedule(_NAME, schedule, self._goal.text, **self._goal.options)

    async def remove_schedule(self, delta: Delta) -> None:
        with suppress(DeltaError):
            await delta.remove_schedule(_NAME, key=self._goal.options.get("key"))

    def count_occurrences(self, tx: Tx) -> int:
        return tx.fetch_all("SELECT count(*) FROM occurrences")[0][0]

    def find_violations(self, tx: Tx) -> Iterator[str]:
        """Each occurrence starts at most one task, not before it is due, and loses none."""
        rows = tx.fetch_all("SELECT due_at, latest_time, goal_id FROM occurrences")
        # A schedule that is removed and set again is a new one, and the clock may have gone back.
        started = Counter(tx.fetch_all("SELECT schedule_id, due_at FROM occurrences"))
        for (_, due_at), count in started.items():
            if count > 1:
                yield f"schedule: the occurrence at {due_at} started {count} goals"
        unsent = tx.fetch_all("SELECT id FROM messages WHERE unsent_at IS NOT NULL")
        expected_count = 0
        for due_at, latest_time, goal_id in rows:
            expected_count += (goal_id,) not in unsent
            if latest_time < due_at:
                yield f"schedule: {goal_id} started {due_at - latest_time} ms before it was due"
        [(task_count,)] = tx.fetch_all(
            "SELECT count(*) FROM tasks WHERE goal ->> '$' = ? AND facts ->> 'retry_of' IS NULL",
            (self._goal.text,),
        )
        if task_count != expected_count:
            yield f"schedule: {expected_count} occurrences started {task_count} tasks"
