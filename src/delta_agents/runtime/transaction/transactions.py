"""The engine's only interface for reading and writing its store."""

from collections.abc import Awaitable, Callable
from typing import Any

from delta_agents.runtime.transaction.services import Scheduler, Services
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.driver import Tx
from delta_agents.store.session import TaskSession


class Transactions:
    scheduler: Scheduler
    """Set after construction, since the scheduler depends on this object."""

    def __init__(self, services: Services) -> None:
        self.commit_listeners: list[Callable[[UnitOfWork], None]] = []
        """Called on the event loop after each commit. They must not raise."""
        self._services = services

    async def run_transaction[T](self, key: str, work: Callable[[UnitOfWork], T]) -> T:
        """Run `work` under the lock of `key`, and return its value once that has committed.

        `work` may run more than once, so any effect outside the store goes in `after_commit`.
        """
        driver, transact = self._services.driver, self._bind_work(key, work)
        unit_of_work = await driver.run_transaction(key, transact, self._notify_commit)
        value: T = unit_of_work.value
        return value

    def run_step_transaction(
        self, key: str, work: Callable[[UnitOfWork], Any], urgent: bool
    ) -> Awaitable[UnitOfWork]:
        transact = self._bind_work(key, work)
        return self._services.driver.write_step(key, transact, self._notify_commit, urgent)

    async def run_query[T](self, work: Callable[[TaskSession], T], *, slow: bool = False) -> T:
        """Run `work` on one snapshot. `slow` work is kept off the event loop."""
        driver, clock = self._services.driver, self._services.clock
        return await driver.run_query(lambda tx: work(TaskSession(tx, clock.now())), slow=slow)

    def _bind_work(self, key: str, work: Callable[[UnitOfWork], Any]) -> Callable[[Tx], UnitOfWork]:
        def run_work(tx: Tx) -> UnitOfWork:
            unit_of_work = UnitOfWork(self._services, self.scheduler, tx, key)
            unit_of_work.value = work(unit_of_work)
            unit_of_work.prepare_commit()
            return unit_of_work

        return run_work

    def _notify_commit(self, unit_of_work: UnitOfWork) -> None:
        for callback in unit_of_work.callbacks:
            callback()
        for listener in self.commit_listeners:
            listener(unit_of_work)
