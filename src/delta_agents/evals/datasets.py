"""Datasets whose cases are recordings of stored tasks."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import yaml
from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import Evaluator

from delta_agents.engine import Delta
from delta_agents.engine.replay.recording import Recording
from delta_agents.errors import ConflictError, DeltaError, InvalidArgumentError, NotFoundError
from delta_agents.evals.evaluators import EVALUATOR_TYPES, SameCalls, SameStatus
from delta_agents.records import Result, TaskSummary
from delta_agents.sync import SyncDelta
from delta_agents.text import truncate_text

ReplayDataset = Dataset[Recording, Any, Any]
log = logging.getLogger("delta_agents")


async def build_dataset(
    delta: Delta | SyncDelta,
    tasks: Iterable[TaskSummary | Result | str],
    *,
    name: str = "tasks",
    evaluators: Sequence[Evaluator[Recording, Any, Any]] | None = None,
    on_skipped: Callable[[str, DeltaError], object] | None = None,
) -> ReplayDataset:
    """Make a dataset with one case per ended task, named by the task's id.

    A task that has not ended, or that was pruned or lost its history, is skipped.

    Args:
        delta: An open engine on the store that has the tasks.
        tasks: The items of `delta.tasks()`, results or ids.
        name: The dataset's name.
        evaluators: For every case. By default, `SameStatus()` and `SameCalls()`.
        on_skipped: Gets the id and the error of each skipped task. By default they are logged.

    Returns:
        A pydantic-evals `Dataset`.

    Raises:
        NotFoundError: Every task was skipped, and the first does not exist or lacks its history.
        ConflictError: Every task was skipped, and the first has not ended.
    """
    cases: dict[str, Case[Recording, Any, Any]] = {}
    errors: dict[str, DeltaError] = {}
    for task in tasks:
        task_id = task if isinstance(task, str) else task.id
        try:
            recording = await (
                asyncio.to_thread(delta.get_recording, task_id)
                if isinstance(delta, SyncDelta)
                else delta.get_recording(task_id)
            )
        except (NotFoundError, ConflictError) as error:
            errors[task_id] = error
        else:
            cases[recording.task_id] = Case(name=recording.task_id, inputs=recording)
    if errors and not cases:
        raise next(iter(errors.values()))
    for task_id, cause in errors.items():
        (on_skipped or _log_skipped_task)(task_id, cause)
    if evaluators is None:
        evaluators = [SameStatus(), SameCalls()]
    return ReplayDataset(name=name, cases=list(cases.values()), evaluators=evaluators)


def _log_skipped_task(task_id: str, error: DeltaError) -> None:
    log.warning("the dataset omits task %r: %s", task_id, error)


def save_dataset(dataset: ReplayDataset, path: str | os.PathLike[str]) -> None:
    """Write a dataset with its evaluators.

    Args:
        dataset: The dataset.
        path: A `.json` or `.yaml` file.

    Raises:
        InvalidArgumentError: `path` has another suffix, or cannot be written.
    """
    try:
        dataset.to_file(os.fspath(path), schema_path=None)
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"cannot write the dataset {path}: {error}") from None


def load_dataset(
    path: str | os.PathLike[str], evaluator_types: Sequence[type[Evaluator[Any, Any, Any]]] = ()
) -> ReplayDataset:
    """Read a dataset that `save_dataset` wrote.

    Args:
        path: A `.json` or `.yaml` file.
        evaluator_types: The classes of your own evaluators that the file names.

    Returns:
        The dataset.

    Raises:
        InvalidArgumentError: The file is missing or invalid.
    """
    types: list[Any] = [*EVALUATOR_TYPES, *evaluator_types]
    try:
        return ReplayDataset.from_file(os.fspath(path), custom_evaluator_types=types)
    except (OSError, ValueError, yaml.YAMLError, ExceptionGroup) as error:
        cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
        problem = truncate_text(str(cause), 1000)
        raise InvalidArgumentError(f"cannot read the dataset {path}: {problem}") from None
