"""Establishing whether a call with an unknown outcome happened, without relying on a timeout."""

import json

from delta_agents import Unresolved
from delta_agents.store.driver import Driver
from delta_agents.store.tasks.decision_rows import unknowns
from proving.soak.worker_pool import WorkerPool


async def check_happened(driver: Driver, pool: WorkerPool, call: Unresolved) -> bool | None:
    """None while a live process may still be running the call, or be about to start it."""
    if _has_effect(pool, call):
        return True
    row = await driver.run_query(lambda tx: unknowns.find_decision(tx, call.id))
    # `call.task_id` is the latest retry of the task that made the call.
    if await pool.may_be_running(json.loads(row.details)["charged_to"]):
        return None
    return _has_effect(pool, call)  # The call has ended, so this answer cannot change.


def _has_effect(pool: WorkerPool, call: Unresolved) -> bool:
    pool.collect_observations()
    return call.idempotency_key in pool.happened
