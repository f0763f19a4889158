"""Simulated users who send goals and mail, and who decide, abort, pause and retry at random."""

import random
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from delta_agents import Agent, Budget, Delta, DeltaError, Money, Unresolved
from proving.environment import KEYS, format_key_marker
from proving.team import ACCOUNT_CHAINS

RETRY_BUDGET = Budget(tokens=20_000, duration_ms=30_000)
_REPEAT_WARNING = re.compile(
    "may have happened|did happen|identical call|was rejected|already have"
)


@dataclass
class Goal:
    text: str
    options: dict[str, Any]
    target: str | None = None
    """The task or queued goal, once an engine has confirmed that it is stored."""
    is_recurring: bool = False
    """A schedule starts it, any number of times."""


@dataclass
class SimulatedUsers:
    random: random.Random
    team: Sequence[Agent]
    happened: Callable[[Unresolved], Awaitable[bool | None]]
    """What a look at the outside world says of a call. None if it may still be running."""
    keys: Sequence[str | None] = KEYS
    goals: dict[str, Goal] = field(default_factory=dict)
    approved: set[tuple[str, int]] = field(default_factory=set)
    """The reference and amount of each call that somebody tried to approve."""
    approved_repeats: dict[str, str] = field(default_factory=dict)
    """By approval id, the reference of each call that was approved despite a repeat warning."""
    sent_mail: dict[str, str] = field(default_factory=dict)
    """The text of each confirmed message, by id."""
    unsent: set[str] = field(default_factory=set)
    retried_goals: set[str] = field(default_factory=set)

    def new_goal(self) -> Goal:
        rng, tag = self.random, f"goal-{len(self.goals)}"
        agent, key = rng.choice(self.team), rng.choice(self.keys)
        budget = Budget(
            tokens=rng.choice((3_000, 6_000, 10_000, 30_000, 60_000)),
            duration_ms=rng.choice((400, 2_000, 30_000, 30_000, 30_000)),
            latency_ms=rng.choice((None,) * 7 + (500,)),
            money=rng.choice((None, None, Money("0.008", "USD"), Money("0.05", "USD"))),
        )
        options = {
            "agent": agent.name,
            **({} if key is None else {"key": key}),
            "budget": budget,
            "deps": {"key": str(key)},
            "idempotency_key": tag,
            "account": rng.choice((None, None, None, *ACCOUNT_CHAINS)),
            "if_busy": rng.choice(("queue",) * 5 + ("merge",)),
        }
        if rng.random() < 0.3:
            names = [f"{a.name}.{each.name}" for a in self.team for each in (*a.actions, *a.tools)]
            options["allow"] = [name for name in names if rng.random() < 0.6]
        if agent.workflows and rng.random() < 0.25:
            ref, amount = f"r{rng.getrandbits(48):x}", rng.choice((10, 90))
            options |= {"workflow": "settle", "input": {"ref": ref, "amount": amount}}
        goal = self.goals[tag] = Goal(f"{tag} {format_key_marker(key)}", options)
        return goal

    async def submit_goal(self, delta: Delta, goal: Goal) -> None:
        """Safe to repeat, as a client does when it gets no answer."""
        with suppress(DeltaError):
            result = await delta.submit(goal.text, **goal.options)
            goal.target = result.message_id or result.task_id

    async def perform_random_operation(self, delta: Delta) -> None:
        """Do one thing. It may be refused, since the task may have moved on."""
        observations = (
            self._send_mail,
            self._unsend_mail,
            self._abort_task,
            self._pause_task,
            self._resume_task,
            self._retry_task,
        )
        with suppress(DeltaError):
            await self.random.choices(observations, (4, 2, 1, 2, 2, 3))[0](delta)

    async def decide_approvals(self, delta: Delta) -> None:
        with suppress(DeltaError):
            for approval in await delta.approvals():
                verdict = self.random.choice(("yes", "yes", "yes", "edit", "no", "later"))
                arguments = dict(approval.arguments)
                if verdict == "no":
                    await delta.reject(approval.id, by="somebody")
                elif verdict != "later":
                    if verdict == "edit" and "amount" in arguments:
                        arguments["amount"] = 70
                    if "ref" in arguments:  # An escalated wait for a signal has none.
                        self.approved.add((arguments["ref"], arguments.get("amount", 0)))
                        if _REPEAT_WARNING.search(approval.why):
                            self.approved_repeats[approval.id] = arguments["ref"]
                    await delta.approve(approval.id, by="somebody", arguments=arguments)

    async def resolve_calls(self, delta: Delta) -> None:
        for call in await delta.unresolved():
            if (happened := await self.happened(call)) is not None:
                with suppress(DeltaError):
                    await delta.resolve(call.id, happened=happened, by="somebody")

    async def unblock_tasks(self, delta: Delta) -> bool:
        """Answer whatever waits for a person. True once no task is active."""
        await self.decide_approvals(delta)
        await self.resolve_calls(delta)
        stuck = [t for t in await delta.tasks(status="blocked") if t.code == "compensation_failed"]
        for task in (*await delta.tasks(status="paused"), *stuck):
            with suppress(DeltaError):
                await delta.resume(task.id)
        await self._retry_undone_tasks(delta)
        health = await delta.health()
        return not any(health.tasks.values()) and not health.unresolved

    async def _retry_undone_tasks(self, delta: Delta) -> None:
        """Retries each goal once, so that the run ends."""
        for task in await delta.tasks(status="failed", roots_only=True):
            if "Undone:" in (task.reason or "") and task.goal not in self.retried_goals:
                self.retried_goals.add(task.goal)
                with suppress(DeltaError):
                    await delta.retry(task.id, budget=RETRY_BUDGET)

    async def _send_mail(self, delta: Delta) -> None:
        rng = self.random
        key, text = rng.choice(self.keys), f"letter-{rng.getrandbits(48):x}"
        sent = await delta.message(
            f"{format_key_marker(key)} {text}", to=rng.choice(self.team).name, key=key
        )
        self.sent_mail[sent.id] = text

    async def _unsend_mail(self, delta: Delta) -> None:
        agent, key = self.random.choice(self.team).name, self.random.choice(self.keys)
        if inbox := await delta.inbox(agent, key=key, limit=3):
            self.unsent.add((await delta.unsend(self.random.choice(inbox).id)).id)

    async def _abort_task(self, delta: Delta) -> None:
        if task_id := await self._pick_task_id(delta, "running", "waiting", "blocked", "paused"):
            await delta.abort(task_id)

    async def _pause_task(self, delta: Delta) -> None:
        if task_id := await self._pick_task_id(delta, "running", "waiting", "blocked"):
            await delta.pause(task_id)

    async def _resume_task(self, delta: Delta) -> None:
        if task_id := await self._pick_task_id(delta, "paused"):
            await delta.resume(task_id)

    async def _retry_task(self, delta: Delta) -> None:
        if failed := await delta.tasks(status="failed", roots_only=True, limit=3):
            await delta.retry(self.random.choice(failed).id, budget=RETRY_BUDGET)

    async def _pick_task_id(self, delta: Delta, *statuses: str) -> str | None:
        found = [task.id for each in statuses for task in await delta.tasks(status=each, limit=5)]
        return self.random.choice(found) if found else None
