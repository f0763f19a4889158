"""Evaluations of stored tasks on pydantic-evals. Every case is a replay, so no action runs."""

from delta_agents.errors import ConfigurationError

try:
    import pydantic_evals  # noqa: F401
except ModuleNotFoundError as error:
    raise ConfigurationError(
        "evaluations need the evals extra; run: pip install 'delta-agents[evals]'"
    ) from error

from delta_agents.evals.datasets import ReplayDataset, build_dataset, load_dataset, save_dataset
from delta_agents.evals.evaluators import (
    Called,
    MaxCost,
    OutputContains,
    SameCalls,
    SameOutput,
    SameStatus,
)
from delta_agents.evals.reports import Evaluation
from delta_agents.evals.running import evaluate_dataset

__all__ = [
    "Called",
    "Evaluation",
    "MaxCost",
    "OutputContains",
    "ReplayDataset",
    "SameCalls",
    "SameOutput",
    "SameStatus",
    "build_dataset",
    "evaluate_dataset",
    "load_dataset",
    "save_dataset",
]
