"""A batch on two workers against a rate limit and a five-minute outage, on the virtual clock."""

import asyncio
import random
from collections import deque
from dataclasses import dataclass

from delta_agents import Agent, Delta
from delta_agents.governance.providers.rate_limits import RateLimits
from delta_agents.models import ModelError
from delta_agents.models.messages import Reply
from delta_agents.testing import ScriptedModel
from proving.simulator.loops import Loop, Scheduler
from proving.simulator.process import Database, SimulatedClock, SimulatedDriver

_OUTAGE_START, _OUTAGE_END = 90, 390


@dataclass
class OutageReport:
    completed_count: int = 0
    request_count: int = 0
    rejected_count: int = 0
    """Requests that were answered 429."""
    limit_used: float = 0
    """The share of the limit that was used outside the outage."""
    max_probes_in_flight: int = 0
    chat_seconds: float = 0
    """How long one `send` took while the batch was queued."""


class LimitedModel(ScriptedModel):
    """Enforces `limit` requests in any 60 seconds, and reports it as headers do."""

    def __init__(self, scheduler: Scheduler, limit: int, is_declared: bool) -> None:
        declared = limit if is_declared else None
        super().__init__(lambda _: "Done", requests_per_minute=declared, max_concurrency=16)
        self.report = OutageReport()
        self._scheduler, self._limit = scheduler, limit
        self._accepted: deque[float] = deque()
        self._probe_count = 0

    async def request(self, request) -> Reply:
        now, report = self._scheduler.now, self.report
        report.request_count += 1
        if _OUTAGE_START <= now < _OUTAGE_END:
            self._probe_count += 1
            if now > _OUTAGE_START + 20:
                report.max_probes_in_flight = max(report.max_probes_in_flight, self._probe_count)
            await asyncio.sleep(0.5)
            self._probe_count -= 1
            raise ModelError("HTTP 503", fault="overloaded", billed=False)
        while self._accepted and self._accepted[0] <= now - 60:
            self._accepted.popleft()
        if len(self._accepted) >= self._limit:
            report.rejected_count += 1
            seconds = self._accepted[0] + 60 - now
            raise ModelError("HTTP 429", fault="overloaded", billed=False, retry_after=seconds)
        self._accepted.append(now)
        limits = RateLimits(self._limit, None, self._limit - len(self._accepted))
        await asyncio.sleep(0.5)
        reply = await super().request(request)
        reply.rate_limits = limits
        return reply


def simulate_outage(goal_count: int, limit: int, is_declared: bool) -> OutageReport:
    """The batch must be large enough to last beyond the start of the outage."""
    scheduler, errors = Scheduler(), []
    database, loop = Database(scheduler, random.Random(0)), Loop(scheduler, float, errors.append)
    model = LimitedModel(scheduler, limit, is_declared)

    async def run_batch() -> None:
        workers = []
        for _ in range(2):
            driver, clock = SimulatedDriver(database, loop, None), SimulatedClock(database)
            delta = Delta([Agent("desk")], model, driver, clock=clock, on_error=errors.append)
            workers.append(await delta.open())
        goals = [await workers[n % 2].submit("Go", key=str(n)) for n in range(goal_count)]
        await asyncio.sleep(20)
        started = scheduler.now
        await workers[0].send("Hello", key="chat")
        model.report.chat_seconds = scheduler.now - started
        for goal in goals:
            model.report.completed_count += (await workers[0].wait(goal)).status == "completed"
        minutes = (scheduler.now - (_OUTAGE_END - _OUTAGE_START)) / 60
        model.report.limit_used = (goal_count + 1) / (limit * minutes)

    main = loop.create_task(run_batch())
    try:
        scheduler.run(main)
    finally:
        database.connection.close()
    main.result()
    if errors:
        raise errors[0]
    return model.report
