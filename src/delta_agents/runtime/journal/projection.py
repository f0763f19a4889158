"""A task's projection: the state that results from applying its journal entries in order.

It depends on no definition, so any process can rebuild it. `handlers` has the update functions.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.call_state import (
    Call,
    SubtaskState,
    ToolUsage,
    WorkflowState,
)
from delta_agents.runtime.journal.compaction_state import (
    NO_COMPACTION,
    PLAIN_LAYOUT,
    Compaction,
    Position,
    ViewLayout,
)
from delta_agents.runtime.journal.context_view import ContextView
from delta_agents.runtime.journal.task_spec import TaskSpec
from delta_agents.runtime.journal.turn_log import LoggedMessage, Measurement, TurnLog

STALE_TURNS_TO_WARN = 2
REPEATS_TO_STOP = 5
_handlers_by_class: dict[type[entries.Entry], list[Callable[[TaskProjection, Any], None]]] = {}


@dataclass(slots=True, eq=False, repr=False)
class TaskProjection:
    origin_id: str
    """The first task in the chain of retries."""
    goal_files: Sequence[bytes]
    log: TurnLog
    task_spec: TaskSpec = field(init=False)
    request: entries.ModelCall = field(init=False)
    """The latest model request. Unset before the first."""
    error: entries.ModelFailure = field(init=False)
    """The latest failure. Valid only while `failures` or `overflowed` is set."""
    end_entry: entries.EndEntry = field(init=False)
    """Unset until the task has ended."""
    seq: int = 0
    view: ContextView | None = None
    """Set by the first step that needs it, since earlier turns are not in this journal."""
    compaction: Compaction = NO_COMPACTION
    prompt_digest: str | None = None
    layout: ViewLayout = PLAIN_LAYOUT
    """With `prompt_digest`, as of the latest request."""
    summarize_from: Position | None = None
    """The position of the first removed message that has not been summarized."""
    has_read_mail: bool = False
    has_state_snapshot: bool = False
    measurements_before_mail: dict[int, Measurement] = field(init=False)
    """The log's measurements before the latest request that added mail."""
    configuration: entries.TaskConfigured | None = None
    is_prepared: bool = False
    """Whether the `before_task` hooks have run."""
    calls: list[Call] = field(default_factory=list)
    turn: list[Call] = field(default_factory=list)
    """The calls of the last reply, until their results are sent to the model."""
    unfinished: int = 0
    answer: str | None = None
    declined: bool = False
    correction: str | None = None
    workflow_state: WorkflowState | None = None
    compensation: entries.CompensationStarted | None = None
    subtasks: dict[str, SubtaskState] = field(default_factory=dict)
    """By delegation reference."""
    open_subtasks: set[str] = field(default_factory=set)
    successes: dict[str, list[Call]] = field(default_factory=dict)
    roster: dict[str, str] = field(default_factory=dict)
    last_usage: int = 0
    last_output: int = 0
    failed_keys: dict[tuple[str, str], str] = field(default_factory=dict)
    """The idempotency keys of failed idempotent calls, for reuse by an equal call."""
    tool_call_ids: set[str] = field(default_factory=set)
    call_hashes: set[int] = field(default_factory=set)
    """A hash of each distinct call and result, to detect repetition."""
    turn_results: list[LoggedMessage] | None = None

    # `reset_counters` sets the rest.
    steps: int = field(init=False)
    handoff_count: int = field(init=False)
    invalid_turns: int = field(init=False)
    validation_failures: int = field(init=False)
    stale_turns: int = field(init=False)
    """The number of consecutive turns with no new pair of call and result."""
    repeat_counts: Counter[int] = field(init=False)
    """Repetitions of each call in those turns. A cycle of calls counts once per pass."""
    failures: int = field(init=False)
    outage_failures: int = field(init=False)
    """The number of `failures` that do not count against `model_retries`."""
    failed_model_index: int = field(init=False)
    truncated_reply: tuple[int, str] | None = field(init=False)
    """The cap and the text of the last reply, if the cap ended it."""
    context_overflow_count: int = field(init=False)
    overflowed: bool = field(init=False)
    """The provider refused the last request's size, and nothing has been removed since."""
    is_starting: bool = field(init=False)
    """Nothing has been sent or compacted on this budget yet."""
    low_budget_axis: str = field(init=False)
    """The nearly exhausted budget axis, once the model has been warned."""
    tool_usage: dict[str, ToolUsage] = field(init=False)

    def __post_init__(self) -> None:
        self.reset_counters()

    def reset_counters(self) -> None:
        self.steps = self.handoff_count = self.invalid_turns = self.validation_failures = 0
        self.stale_turns, self.repeat_counts = 0, Counter()
        self.failures = self.outage_failures = self.failed_model_index = 0
        self.truncated_reply, self.context_overflow_count, self.overflowed = None, 0, False
        self.is_starting, self.low_budget_axis, self.tool_usage = True, "", {}

    def apply_entry(self, entry: entries.Entry) -> None:
        self.seq += 1
        for handler in _handlers_by_class.get(type(entry), ()):
            handler(self, entry)

    def is_subtask_finished(self, ref: str) -> bool:
        return ref in self.subtasks and self.subtasks[ref].end_entry is not None

    def get_turn_results(self) -> list[LoggedMessage]:
        """Return the untruncated results of the last reply's calls."""
        if self.turn_results is None:
            self.turn_results = [call.log_result() for call in self.turn]
        return self.turn_results


def register_handlers(*modules: ModuleType) -> None:
    """Register each `apply_*` function for the entry classes that its `entry` annotation covers.

    Raises:
        TypeError: An annotation covers no entry kind, so its function would never run.
    """
    for module in modules:
        for name, function in vars(module).items():
            if not name.startswith("apply_") or function.__module__ != module.__name__:
                continue
            annotation = function.__annotations__["entry"]
            classes = [
                entry for entry in entries.ENTRY_CLASSES.values() if issubclass(entry, annotation)
            ]
            if not classes:
                raise TypeError(f"{module.__name__}.{name} handles no entry kind")
            for other_class in classes:
                _handlers_by_class.setdefault(other_class, []).append(function)
