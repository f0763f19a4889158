"""Signals, timers, questions and start times: the users who cause them, and their checks."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from delta_agents import Delta, DeltaError, Question
from delta_agents.store.driver import Tx
from proving.team import SIGNAL_NAME
from proving.users import Goal, SimulatedUsers


@dataclass(kw_only=True)
class WaitAwareUsers(SimulatedUsers):
    read_time_ms: Callable[[], int]
    signal_count: int = 0
    last_questions: dict[str, Question] = field(default_factory=dict)
    """By task id."""

    def new_goal(self) -> Goal:
        goal = super().new_goal()
        if goal.options["if_busy"] == "queue" and self.random.random() < 0.15:
            start_ms = self.read_time_ms() + self.random.choice((-100, 200, 2000))
            goal.options["start_at"] = datetime.fromtimestamp(start_ms / 1000, UTC)
        return goal

    async def perform_random_operation(self, delta: Delta) -> None:
        await super().perform_random_operation(delta)
        with suppress(DeltaError):
            if task_id := await self._pick_task_id(delta, "running", "waiting", "paused"):
                await self._send_input(delta, task_id)

    async def unblock_tasks(self, delta: Delta) -> bool:
        for task in await delta.tasks(status="waiting"):
            if task.waiting_until is None:
                await self._send_input(delta, task.id)
        return await super().unblock_tasks(delta)

    async def _send_input(self, delta: Delta, task_id: str) -> None:
        """Requests are repeated, as by a client that got no response."""
        self.signal_count += 1
        payload = f"signal-{self.signal_count}"
        with suppress(DeltaError):
            questions = (await delta.wait(task_id, timeout_ms=0)).questions
            for question in questions:
                previous = self.last_questions.get(question.task_id, question)
                self.last_questions[question.task_id] = question
                for target in (previous, question):
                    with suppress(DeltaError):
                        await delta.answer(target, f"answer to {target.id}")
            for _ in range(0 if questions else 2):
                await delta.send_signal(task_id, SIGNAL_NAME, payload, idempotency_key=payload)


def check_waits(tx: Tx, clock_reversals: Sequence[tuple[int, int]]) -> Iterator[str]:
    """`clock_reversals` has the last journal id and the wall time before each backward jump."""
    due_times: dict[tuple[str, int], int] = {}
    payloads = Counter[str]()
    for entry_id, task_id, at, kind, text in tx.fetch_all(
        "SELECT j.id, t.id, j.at, j.kind, j.data FROM journal j JOIN tasks t ON t.n = j.task"
        " WHERE j.kind IN ('created', 'wait_started', 'call_finished') ORDER BY j.id"
    ):
        data = json.loads(text)
        if kind == "created" and "retry_of" not in data and at < data.get("start_at", 0):
            # A goal that was due stays in its agent's queue when the clock is set back.
            reached = [time_ms for last_id, time_ms in clock_reversals if last_id < entry_id]
            if max(reached, default=0) < data["start_at"]:
                yield f"timer: {task_id} started {data['start_at'] - at} ms before its start_at"
        elif kind == "wait_started" and "until" in data:
            due_times[task_id, data["call"]] = data["until"]
        elif kind != "call_finished":
            continue
        elif data["action"] == "ask_user":
            if data["result"] != f"answer to {task_id}_{data['call']}":
                yield f"answer: {task_id} got {data['result']}, but asked another question"
        elif data["action"] == "WaitForSignal" and "json" in data:
            payloads[data["result"]] += 1
        elif at < (due_at := due_times.get((task_id, data["call"]), 0)):
            yield f"timer: a step of {task_id} ended {due_at - at} ms early"
    for payload, count in payloads.items():
        if count > 1:
            yield f"signal: {payload} was consumed {count} times"
