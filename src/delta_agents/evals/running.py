"""Running a dataset on one or two versions of an application."""

from typing import Any, Unpack

from pydantic_evals import increment_eval_metric
from pydantic_evals.reporting import EvaluationReport

from delta_agents.engine import Delta
from delta_agents.engine.replay.options import ReplayOptions, check_options
from delta_agents.engine.replay.recording import Recording
from delta_agents.engine.replay.results import ReplayResult
from delta_agents.engine.replay.seeding import resolve_budget
from delta_agents.errors import InvalidArgumentError
from delta_agents.evals.ceiling import Ceiling
from delta_agents.evals.datasets import ReplayDataset
from delta_agents.evals.reports import Evaluation
from delta_agents.governance.cost import Budget
from delta_agents.sync import SyncDelta

DEFAULT_CEILING = Budget(tokens=200_000)
_VERSION_OPTIONS = ("model", "instructions")


async def evaluate_dataset(
    app: Delta | SyncDelta,
    dataset: ReplayDataset,
    *,
    baseline: Delta | SyncDelta | None = None,
    ceiling: Budget = DEFAULT_CEILING,
    repeat: int = 1,
    concurrency: int = 4,
    **options: Unpack[ReplayOptions],
) -> Evaluation:
    """Replay every case of `dataset`, and apply its evaluators.

    Args:
        app: The version to evaluate. It need not be open. Its store gets only the spend.
        dataset: From `build_dataset` or `load_dataset`.
        baseline: A version to compare with. It runs without `model` and `instructions`.
        ceiling: The tokens or money that all replays of both versions may be billed together.
        repeat: How many times each case runs.
        concurrency: How many cases run at once.
        **options: The keyword arguments of `Delta.replay`, for every case.

    Returns:
        The reports, with their table and an exit code.

    Raises:
        InvalidArgumentError: An option is invalid, or `dataset` has no case.
        NotFoundError: `app` or `baseline` lacks the agent of a case.
    """
    for name, count in (("repeat", repeat), ("concurrency", concurrency)):
        if type(count) is not int or count < 1:
            raise InvalidArgumentError(f"{name} must be a whole number, 1 or more; got {count!r}")
    if not dataset.cases:
        raise InvalidArgumentError("the dataset has no case; build it from at least one task")
    shared_ceiling = Ceiling(ceiling)
    baseline_options: Any = {k: v for k, v in options.items() if k not in _VERSION_OPTIONS}

    async def evaluate_version(
        name: str, version: Delta | SyncDelta, version_options: ReplayOptions
    ) -> EvaluationReport[Recording, Any, Any]:
        engine = version.replace_with_async() if isinstance(version, SyncDelta) else version
        for case in dataset.cases:
            check_options(version_options, case.inputs, engine.agents)

        async def replay_case(recording: Recording) -> ReplayResult:
            if version_options.get("offline"):
                result = await engine.replay(recording, **version_options)
            else:
                budget, _ = resolve_budget(engine, recording, version_options.get("budget"))
                result = await shared_ceiling.run_replay(
                    budget,
                    lambda granted: engine.replay(
                        recording, **version_options | {"budget": granted}
                    ),
                )
            increment_eval_metric("tokens", result.spent.tokens)
            return result

        return await dataset.evaluate(
            replay_case, name=name, max_concurrency=concurrency, progress=False, repeat=repeat
        )

    report = await evaluate_version("candidate", app, options)
    baseline_report = (
        await evaluate_version("baseline", baseline, baseline_options) if baseline else None
    )
    return Evaluation(report, baseline_report, shared_ceiling.billed.as_cost(0))
