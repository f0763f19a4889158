"""One write transaction on a key, and the engine's actions after its commit."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

from delta_agents.governance.status import Status
from delta_agents.governance.waits import Wait, WaitReason
from delta_agents.runtime.journal import entries
from delta_agents.runtime.registry.directory import Profile
from delta_agents.runtime.transaction.account_session import AccountSession
from delta_agents.runtime.transaction.derived_status import derive_statuses, get_stored_status
from delta_agents.runtime.transaction.services import Scheduler, Services
from delta_agents.runtime.transaction.task_clock import (
    TaskClock,
    get_clamped_time,
    start_clock,
    stop_clock,
)
from delta_agents.store.billing import fund_requests
from delta_agents.store.driver import Tx
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks import wait_rows
from delta_agents.store.tasks.task import Task
from delta_agents.store.teams import registry


class UnitOfWork(TaskSession):
    _accounts: AccountSession | None = None

    def __init__(self, services: Services, scheduler: Scheduler, tx: Tx, key: str) -> None:
        TaskSession.__init__(self, tx, services.clock.now())
        self.services = services
        self.directory = services.registry.directory
        self._scheduler = scheduler
        self.key = key
        self.task_time_ms = self.now
        self.task_time_root_id: str | None = None
        """A runner sets both from its `TaskClock`: the tree's task time, and the tree's root id."""
        self.value: Any = None
        self.callbacks: list[Callable[[], None]] = []
        self.needs_status_update = False
        """Set this when the wait-for graph may have changed."""
        self.claimed: dict[str, tuple[Task, TaskClock]] = {}
        self.step_requests: dict[str, None] = {}
        self.topics: list[Hashable] = []
        self.completed: list[tuple[Task, entries.TaskOutcome]] = []
        self.left_runnable = False
        self.next_due_at: int | None = None
        """The earliest time at which a wait that this transaction started or notified is due."""
        self._stored_waits: dict[str, tuple[Task, Wait | None]] = {}

    @cached_property
    def checkouts(self) -> dict[Hashable, object]:
        """The values that this transaction has taken from a `CheckoutCache`."""
        return {}

    @property
    def active(self) -> dict[str, Task]:
        return self.get_active_tasks(self.key)

    @property
    def accounts(self) -> AccountSession:
        self._accounts = self._accounts or AccountSession(self)
        return self._accounts

    def find_conversation_profile(self, task: Task) -> Profile | None:
        """Its first agent's profile. The directory omits it while no live engine serves it."""
        name = task.conversation_agent
        if profile := self.directory.profiles.get(name):
            return profile
        stored = registry.find_profile(self.tx, name)
        return Profile.from_stored(stored) if stored else None

    def after_commit(self, callback: Callable[[], None]) -> None:
        """Call `callback` on the event loop after the commit, even if the caller was cancelled."""
        self.callbacks.append(callback)

    def get_task_time(self, task: Task) -> int:
        """Return the current time on the clock of the task's tree, ignoring wall clock jumps."""
        if task.root_id == self.task_time_root_id:
            return self.task_time_ms
        root = self.get_task(task.root_id)
        self.now = self.services.clock.now()  # Loading may have waited for a lock.
        if root.clock_users:
            for member in self.active.values():
                is_running = member.root_id == task.root_id and member.clock_running
                if is_running and (now := self._scheduler.read_task_clock(member)) is not None:
                    return now
        return get_clamped_time(self, task)

    def schedule_task(self, task: Task) -> None:
        """End the task's wait, and schedule a runner step."""
        if task.wait:
            if task.wait.reason.policy.ended_only_by_resume:
                return
            self.clear_wait(task)
        if task.owner:
            self.step_requests[task.id] = None
        elif self._scheduler.can_claim(task):
            self.claim_task(task)
        else:
            self.offer_task(task)

    def offer_task(self, task: Task) -> None:
        task.runnable = self.left_runnable = True
        self.tx.hint_runnable(task.id, task.agent)

    def claim_task(self, task: Task) -> None:
        if task.wait:
            self.clear_wait(task)
        task.owner, task.runnable = self.services.engine_id, False
        task.claims += 1
        task_clock = start_clock(
            self, task, self.get_task_time(task), self._scheduler.read_monotonic_clock()
        )
        self.claimed[task.id] = (task, task_clock)

    def release_task(self, task: Task, at: int | None = None) -> None:
        stop_clock(self, task, self.get_task_time(task) if at is None else at)
        task.owner, task.runnable = None, False
        self.claimed.pop(task.id, None)

    def start_wait(self, task: Task, wait: Wait) -> None:
        """Replace the task's stored wait. A pause is added to it instead."""
        if wait.reason is WaitReason.PAUSED:
            task.paused, self.needs_status_update = True, True
        else:
            self._set_wait(task, wait)

    def end_wait(self, task: Task, reason: WaitReason) -> None:
        """If the task waits for `reason`, continue it."""
        if reason is WaitReason.PAUSED:
            task.paused, self.needs_status_update = False, True
        elif task.wait and task.wait.reason is reason:
            self.clear_wait(task)
            self.schedule_task(task)

    def clear_wait(self, task: Task) -> None:
        """Remove the task's wait without scheduling it."""
        self._set_wait(task, None)

    def notify_topic(self, topic: str, limit: int | None = None) -> None:
        """After the commit, end the first `limit` waits on `topic`, or all, under any key.

        A wait that is not committed yet is missed. So this transaction and the one that starts
        the wait must hold the same lock: their key's, or one from `tx.acquire_lock`.
        """
        self._save_waits()
        if wait_rows.insert_notifications(self.tx, topic, limit):
            self.next_due_at = 0
            self.tx.announce_commit()

    def schedule_timer(self, due_at: int) -> None:
        """Schedule due waits to be ended at `due_at`, even if this engine stops first."""
        if self.next_due_at is None or due_at < self.next_due_at:
            self.next_due_at = due_at
        self.tx.schedule_timer(max(due_at - self.now, 0))

    def prepare_commit(self) -> None:
        while self.needs_status_update:
            self.needs_status_update = False
            self._update_statuses()
        for task in self._tasks.values():
            if task.is_funded_per_call:
                self.accounts.release_unused_funds(task)
        if self._accounts:
            accounts, self._accounts = self._accounts, None  # It refers back to this object.
            for task_id in accounts.flush_changes():
                self.notify_topic(fund_requests.format_topic(task_id), 1)
        if self._stored_waits:
            self._save_waits()
        self.flush_changes()
        if self.changed_tasks or self.step_requests or self.topics:
            self.tx.announce_commit()

    def _set_wait(self, task: Task, wait: Wait | None) -> None:
        self._stored_waits.setdefault(task.id, (task, task.wait))
        task.wait, self.needs_status_update = wait, True

    def _save_waits(self) -> None:
        """A wait that was cleared and started again keeps its row, and so its position."""
        for task, stored in self._stored_waits.values():
            if task.wait == stored:
                continue
            if stored and wait_rows.is_indexed(stored):
                wait_rows.delete_wait(self.tx, task.id)
            if task.wait and wait_rows.is_indexed(task.wait):
                wait_rows.insert_wait(self.tx, task.key, task.id, task.wait)
                if task.wait.due_at is not None:
                    self.schedule_timer(task.wait.due_at)
        self._stored_waits.clear()

    def _update_statuses(self) -> None:
        for task, derived in derive_statuses(self, self.key):
            if derived == get_stored_status(task):
                continue
            status, code, reason, task.waiting_until = derived
            was_paused = task.status is Status.PAUSED
            self.set_status(task, status, code, reason)
            entry_type = entries.STATUS_ENTRIES[status]
            self.append_entry(task, entry_type(code=code, reason=reason, until=task.waiting_until))
            self.topics += [task.id, (task.key, task.agent)]
            if status is Status.PAUSED and task.wait and task.wait.topic:
                self.clear_wait(task)  # It must not consume a notification that it cannot use.
            if task.owner:
                self.step_requests[task.id] = None
            elif was_paused and status is not Status.PAUSED and not task.wait:
                self.schedule_task(task)
