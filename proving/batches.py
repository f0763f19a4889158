"""A user who submits and controls one batch, and the checks of that batch."""

import random
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from delta_agents import Budget, Delta, DeltaError
from delta_agents.store.driver import Tx
from delta_agents.store.tasks import batch_rows
from delta_agents.text import load_json
from proving.environment import format_key_marker
from proving.users import RETRY_BUDGET, Goal, SimulatedUsers

CONCURRENCY = 2
_CEILINGS = (Budget(tokens=6_000), Budget(tokens=200_000))


@dataclass
class BatchUser:
    """Its items are goals of `users`, so every check of a goal applies to them."""

    random: random.Random
    users: SimulatedUsers

    def __post_init__(self) -> None:
        self._goals: list[Goal] = [self.users.new_goal() for _ in range(6)]
        self._shared = {
            name: self._goals[0].options[name] for name in ("agent", "account", "budget")
        }
        self._ceiling = self.random.choice(_CEILINGS)
        for index, goal in enumerate(self._goals):
            key = (index % 2 and goal.options.get("key")) or f"item{index}"
            goal.text = f"{goal.text.split()[0]} {format_key_marker(key)}"
            goal.options = self._shared | {"key": key, "deps": {"key": key}}

    async def perform_random_operation(self, delta: Delta) -> None:
        """Every operation starts by submitting the batch again."""
        items = [
            {"goal": goal.text, "deps": goal.options["deps"], "key": goal.options["key"]}
            for goal in self._goals
        ]
        with suppress(DeltaError):
            batch = await delta.submit_batch(
                items, agent=self._shared["agent"], account=self._shared["account"],
                budget=self._ceiling, item_budget=self._shared["budget"], concurrency=CONCURRENCY,
            )  # fmt: skip
            match self.random.choices(("pause", "resume", "retry", "abort"), (2, 8, 4, 1))[0]:
                case "pause":
                    await batch.pause()
                case "resume":
                    await batch.resume()
                case "retry":
                    await batch.retry_failed(item_budget=RETRY_BUDGET)
                case "abort":
                    await batch.abort()


async def resume_batches(delta: Delta) -> bool:
    """True once no batch has a queued or running item."""
    unfinished = [each for each in await delta.batches() if each.queued + each.running]
    for progress in unfinished:
        with suppress(DeltaError):
            await (await delta.get_batch(progress.id)).resume()
    return not unfinished


def check_batch_concurrency(tx: Tx) -> Iterator[str]:
    """Replay the starts and ends of items. A retry of one task by hand ignores the limit."""
    running_counts = Counter[str]()
    for facts_json, kind in tx.fetch_all(
        "SELECT t.facts, j.kind FROM journal j JOIN tasks t ON t.n = j.task"
        " WHERE j.kind IN ('created', 'completed', 'failed', 'aborted') ORDER BY j.id"
    ):
        facts = load_json(facts_json)
        if "batch_index" in facts and "retry_of" not in facts:
            running_counts[batch_id := facts["account"]] += 1 if kind == "created" else -1
            if running_counts[batch_id] > CONCURRENCY:
                yield f"batch: {batch_id} ran {running_counts[batch_id]} items at once"
    for batch in batch_rows.list_unfinished(tx):
        yield f"stuck: {batch.id} has unfinished items"
