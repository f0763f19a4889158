"""The state of a task's calls, subtasks and workflow, and the usage totals of its tools."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum, auto
from typing import Any, Literal

import orjson

from delta_agents import limits
from delta_agents.definitions.action import VALID_NAME
from delta_agents.definitions.schemas.signature import to_json_text
from delta_agents.governance.amount import ZERO, Amount
from delta_agents.models.messages import Media, Message, ToolCall
from delta_agents.runtime.journal import entries, model_text
from delta_agents.runtime.journal.entries import WaitStarted
from delta_agents.runtime.journal.turn_log import LoggedMessage
from delta_agents.text import canonicalize_json, load_exact_json, nests_too_deep

_VALID_ID = re.compile("[A-Za-z0-9_-]{1,40}")


class CallStatus(Enum):
    NEW = auto()
    AWAITING_APPROVAL = auto()
    RUNNING = auto()
    LOST = auto()
    """Its outcome was lost, and it may run again."""
    UNKNOWN = auto()
    """Its outcome was lost, and an operator must resolve it."""
    DELEGATED = auto()
    IN_WORKFLOW = auto()
    DONE = auto()


@dataclass(slots=True, eq=False)
class Call:
    n: int
    name: str
    arguments: str
    tool_call: ToolCall | None = None
    """The call as the model is shown it. None for a workflow's step."""
    proposed_arguments: str | None = None
    """The model's arguments for `name`, before an approval pinned or edited them."""
    state: CallStatus = CallStatus.NEW
    verdict: str | None = None
    approved: str | None = None
    """A digest of the action's schema at the time of approval."""
    edited: bool = False
    is_prepared: bool = False
    """Whether the `before_call` hooks have run."""
    approval_reason: str | None = None
    """As in `entries.CallPrepared`."""
    admitted: bool = False
    """It has passed the gateway once, so running it again needs no new approval."""
    non_idempotent: bool = False
    read_only: bool = False
    attempt: int = 0
    """The journal position of its latest start."""
    idempotency_key: str = ""
    rerun: bool = False
    """Whether an earlier execution used its idempotency key."""
    ok: bool = False
    result: str = ""
    form: Literal["text", "json", "none", "unstorable"] = "text"
    """The result's type for a workflow. With the last two, `result` is a placeholder sentence."""
    media: Sequence[Media] = ()
    """The images and PDFs that `result` refers to."""
    cost: Amount = ZERO
    duration_ms: int = 0
    parsed: dict[str, Any] | None = None
    exception: str | None = None
    """The error text of a call whose exception left its outcome unknown."""
    happened: bool | None = None
    """The resolution of such a call, if it came after the model was given `result`."""
    retry_at: int | None = None
    """When the backoff after this failed workflow step ends, in epoch milliseconds."""
    wait: WaitStarted | None = None
    """Set for a `Sleep` or `WaitForSignal` step."""
    compensation: str | None = None
    """The action that would undo this workflow step. None once no compensation is pending."""
    undo_call: Call | None = None
    """The latest call that was made to undo this one."""
    compensates: Call | None = None
    repeats: Call | None = None
    """The undone call that this one replaces, in a retry of the task."""
    is_inconclusive: bool = False
    """It is idempotent, and it or an earlier try ended without ruling out its side effect."""
    comparison_key: tuple[str, object] | None = None
    """Caches the canonical JSON and the parsed value of the arguments that the model wrote."""

    @property
    def done(self) -> bool:
        return self.state is CallStatus.DONE

    @property
    def is_undone(self) -> bool:
        return self.undo_call is not None and self.undo_call.ok

    @property
    def may_have_happened(self) -> bool:
        """Whether a step that has not succeeded may still have had its side effect."""
        is_open = self.state in (CallStatus.RUNNING, CallStatus.UNKNOWN)
        return not self.read_only and (is_open or self.is_inconclusive)

    @property
    def outcome(self) -> Literal["finished", "failed", "unknown", "undone"]:
        """The known outcome of a started call."""
        if self.is_undone:
            return "undone"
        if not self.done or (self.exception and self.happened is None):
            return "unknown"
        return "finished" if self.ok or self.happened else "failed"

    @property
    def model_result(self) -> str:
        """The result, as the model sees it."""
        text = self.result or "(empty)"
        return (
            model_text.format_edited(self.arguments, text, self.admitted) if self.edited else text
        )

    @property
    def identity(self) -> tuple[str, str]:
        """Equal for calls that differ only in their JSON formatting."""
        written = self.arguments if self.edited else self.proposed_arguments or self.arguments
        return self.name, canonicalize_json(written)

    def log_result(self) -> LoggedMessage:
        message = Message("tool", self.model_result, (), self.tool_call, not self.ok, self.media)
        return LoggedMessage(message, str(self.n))


def normalize_tool_call(
    n: int, call_id: str, name: str, arguments: str, used: set[str]
) -> ToolCall:
    """Return a model's call in a form that every provider accepts in a later request."""
    if call_id in used or not _VALID_ID.fullmatch(call_id):
        call_id = f"call_{n}"
        while call_id in used:
            call_id += "_"
    used.add(call_id)
    try:
        usable = len(arguments) <= limits.ARGUMENT_BYTES and type(orjson.loads(arguments)) is dict
    except orjson.JSONDecodeError:
        usable = False
    usable = usable and not nests_too_deep(arguments)
    return ToolCall(
        name if VALID_NAME.fullmatch(name) else "invalid_name",
        arguments if usable else "{}",
        call_id,
    )


@dataclass(slots=True)
class WorkflowState:
    """The progress of a workflow. Steps are identified by name, so a deploy may reorder them."""

    name: str
    input: str
    caller: Call | None
    """The model's call that started it. None if the task was sent with it."""
    spent_before: Amount
    elapsed_before: int
    first_call: int
    order: list[str]
    """The phases as they were defined when it started."""
    phase: str | None = None
    ran_in: dict[str, str | None] = field(default_factory=dict)
    """The phase of each step that has succeeded."""
    visits: dict[str, int] = field(default_factory=dict)
    finished: set[str] = field(default_factory=set)
    """The steps that have succeeded in this visit to the phase."""
    results: dict[str, Call] = field(default_factory=dict)
    history: list[tuple[str, Call]] = field(default_factory=list)
    """The name and call of each step that succeeded, in order, with every visit to a phase."""
    step: str = ""
    call: Call | None = None
    failed: Call | None = None
    """The step's call that failed the task before this one."""
    checked_against: object = None
    has_undone_steps: bool = False
    """Whether any step was ever undone. It saves other workflows a search of `history`."""
    failures: int = 0
    escalated: str | None = None
    """The reason that the current attempt of the step requires approval."""

    def record_success(self, call: Call) -> None:
        if call.repeats:
            self.history = [
                (name, call if other_call is call.repeats else other_call)
                for name, other_call in self.history
            ]
            self.results = {
                name: call if result is call.repeats else result
                for name, result in self.results.items()
            }
        else:
            self.finished.add(self.step)
            self.ran_in[self.step] = self.phase
            self.results.pop(self.step, None)  # Keeps `results` in order of completion.
            self.results[self.step] = call
            self.history.append((self.step, call))
        self.call = None

    def find_call_to_undo(self) -> Call | None:
        return next((call for _, call in reversed(self.history) if call.compensation), None)

    def find_undone_index(self) -> int | None:
        """The index in `history` of the oldest step that must run again."""
        if not self.has_undone_steps:
            return None
        return next((n for n, (_, call) in enumerate(self.history) if call.is_undone), None)

    def rename_step(self, old_name: str, new_name: str) -> None:
        self.history = [(new_name if name == old_name else name, c) for name, c in self.history]
        self.ran_in[new_name] = self.ran_in.pop(old_name)
        self.results = {
            new_name if name == old_name else name: call for name, call in self.results.items()
        }
        self.finished = {new_name if name == old_name else name for name in self.finished}

    def propagate_edit(self, before: str, after: str) -> None:
        """An edit to an argument that came from the input changes the input, for later steps."""
        given, old, new = map(load_exact_json, (self.input, before, after))
        if isinstance(given, dict):
            for name in given.keys() & old.keys() & new.keys():
                if _is_same_value(given[name], old[name]) and not _is_same_value(
                    old[name], new[name]
                ):
                    given[name] = new[name]
            self.input = to_json_text(given)


def _is_same_value(one: Any, other: Any) -> bool:
    """A decimal may be written as a number or as text."""
    with suppress(ArithmeticError):
        return one == other or Decimal(str(one)) == Decimal(str(other))
    return False


@dataclass(slots=True)
class ToolUsage:
    calls: int = 0
    cost: Amount = ZERO
    duration_ms: int = 0


@dataclass(slots=True)
class SubtaskState:
    call_index: int
    """The call that made the delegation."""
    task_id: str | None = None
    end_entry: entries.SubtaskFinished | None = None
