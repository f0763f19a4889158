"""`Recording`: everything that a replay needs of a stored task, as JSON data."""

from typing import Any, Literal

import pydantic

from delta_agents.governance.amount import Amount
from delta_agents.governance.cost import Cost
from delta_agents.governance.status import Status

type Json = dict[str, Any]
type CallOutcome = Literal["succeeded", "failed", "refused", "unfinished"]


class _Record(pydantic.BaseModel, extra="forbid", defer_build=True):
    pass


class RecordedDecision(_Record):
    """What a person decided about a call."""

    is_approved: bool
    reason: str | None = None


class RecordedCall(_Record):
    """A call of an action, a tool or a workflow, or a workflow's wait."""

    id: str
    agent: str
    action: str
    arguments: str
    """JSON, as the model or the workflow proposed it."""
    final_arguments: str | None = None
    """Set if a hook or an approver changed `arguments`."""
    outcome: CallOutcome = "unfinished"
    has_started: bool = False
    """Whether an action's function was called."""
    needed_approval: bool = False
    decisions: list[RecordedDecision] = []
    signal: str | None = None
    result: Json | None = None
    """A stored `CallResult`."""
    is_inconclusive: bool = False
    untrusted_names: list[str] = []
    relayed_texts: list[str] = []
    cost: Json = {}
    state_changes: Json = {}


class RecordedReply(_Record):
    """A model's reply."""

    agent: str
    turn: int
    """The turn of the recorded task that has this reply, or that started its subtask."""
    text: str = ""
    calls: list[list[str]] = []
    stop: Literal["end", "cut", "refusal"] = "end"
    invalid: str | None = None
    usage: list[int] | None = None
    echo: Any = None


class RecordedMail(_Record):
    """A message or a merged goal that the task read and did not send."""

    recipient: str
    sender: str | None = None
    payload: str
    is_goal: bool = False
    reply_count: int
    """How many replies the recipient's model had given by then."""


class RecordedSource(_Record):
    """A text of an earlier turn that decides which values are trusted."""

    label: str = ""
    text: str
    trust: str | None = None
    """None for the arguments of an action."""
    inputs: str = ""


class Recording(_Record):
    """An ended task with its subtasks. It holds the customer's data, and needs no store."""

    version: Literal[1] = 1
    task_id: str
    key: str = ""
    spec: Json
    """The goal with its budget, scope, deps and attachments."""
    status: Status
    code: str | None = None
    output: str | None = None
    is_output_json: bool = False
    cost: Json = {}
    duration_ms: int = 0
    turn_count: int = 0
    calls: list[RecordedCall] = []
    replies: list[RecordedReply] = []
    mail: list[RecordedMail] = []
    state: Json = {}
    memories: dict[str, list[str]] = {}
    history: list[list[Json]] = []
    compaction: list[Any] | None = None
    sources: list[RecordedSource] = []
    files: dict[str, str] = {}
    """Base64, by digest."""

    @property
    def goal(self) -> str:
        return str(self.spec["goal"])

    @property
    def spent(self) -> Cost:
        return Amount.from_stored(self.cost).as_cost(self.duration_ms)
