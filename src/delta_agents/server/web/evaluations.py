"""Running an evaluation, for the API and the console."""

from pkgutil import resolve_name
from typing import Any

from delta_agents.engine import Delta
from delta_agents.engine.replay.options import ReplayOptions
from delta_agents.governance.cost import Budget


async def run_evaluation(
    delta: Delta,
    task_ids: list[str],
    options: ReplayOptions,
    ceiling: Budget | None,
    *,
    compare: bool,
) -> dict[str, Any]:
    """Return the `Evaluation.summarize_cases()` of `task_ids`. It needs the `evals` extra.

    `skipped` has, by id, the reason for each task that cannot be replayed.
    """
    evals = resolve_name("delta_agents.evals:")
    arguments: dict[str, Any] = {**options, "baseline": delta if compare else None}
    if ceiling:
        arguments["ceiling"] = ceiling
    errors: dict[str, Exception] = {}
    dataset = await evals.build_dataset(delta, task_ids, on_skipped=errors.__setitem__)
    evaluation = await evals.evaluate_dataset(delta, dataset, **arguments)
    summary: dict[str, Any] = evaluation.summarize_cases()
    return summary | {"skipped": {task_id: str(error) for task_id, error in errors.items()}}
