"""What the engine returns. Each is a snapshot, and times are in UTC."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, Self, cast

from delta_agents.errors import TaskNotCompletedError
from delta_agents.governance.cost import Budget, Cost, Money
from delta_agents.governance.status import Status


def to_datetime(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)


def to_optional_datetime(milliseconds: int | None) -> datetime | None:
    return None if milliseconds is None else to_datetime(milliseconds)


class Page[Item](list[Item]):
    """A list that may continue: pass `next` as `after=` to get the rest."""

    next: str | None = None


@dataclass(frozen=True, slots=True)
class Approval:
    """One call, with its exact arguments, that waits for a person."""

    id: str
    task_id: str
    root_id: str
    agent: str
    key: str | None
    action: str
    arguments: dict[str, Any]
    why: str
    state: Literal["pending", "approved", "rejected", "expired", "void"]
    created_at: datetime
    expires_at: datetime
    decided_by: str | None
    decided_at: datetime | None


@dataclass(frozen=True, slots=True)
class Unresolved:
    """A call that raised, or whose outcome was lost. It may or may not have happened."""

    id: str
    task_id: str
    root_id: str
    agent: str
    key: str | None
    action: str
    arguments: dict[str, Any]
    idempotency_key: str
    why: str
    state: Literal["unknown", "happened", "not_happened"]
    created_at: datetime
    resolved_by: str | None
    resolved_at: datetime | None


@dataclass(frozen=True, slots=True)
class Question:
    """A question that a model asked with `ask_user`. `Delta.answer` answers it."""

    id: str
    task_id: str
    agent: str
    text: str


@dataclass(frozen=True, slots=True)
class ScheduleState:
    """A recurring goal, with the fields of its `Schedule`."""

    name: str
    key: str | None
    agent: str
    goal: str
    cron: str
    timezone: str
    if_missed: str
    if_overlapping: str
    next_at: datetime
    last_at: datetime | None
    """When it last started or queued a goal."""
    last_goal_id: str | None
    """The id of that goal, which `wait` accepts."""
    skip_count: int
    skip_reason: str | None
    """Of the latest skipped occurrence: `missed`, `overlapping` or `queue_full`."""


@dataclass(frozen=True, slots=True)
class Effect:
    """An action started in a task that failed, was aborted, or has a call of unknown outcome."""

    action: str
    arguments: str
    outcome: Literal["finished", "failed", "unknown", "undone"]


@dataclass(frozen=True, slots=True)
class Result[Output = Any]:
    """The current state of a goal."""

    task_id: str
    """The goal's task. While the goal is queued, the task that it waits behind."""
    status: Status
    output: Output = cast(Any, None)  # noqa: RUF009 - cast returns its argument
    """The answer, of the agent's `output_type` if it has one. None unless completed."""
    spent: Cost = Cost()  # noqa: RUF009 - frozen
    reason: str | None = None
    code: str | None = None
    """A stable word for the reason, such as `budget_exhausted`."""
    partial_output: str | None = None
    message_id: str | None = None
    """Set if the goal was queued for a busy agent or merged into its task."""
    effects: tuple[Effect, ...] = ()
    pending_approvals: tuple[Approval, ...] = ()
    unresolved: tuple[Unresolved, ...] = ()
    waiting_until: datetime | None = None
    """While the status is `waiting`: when the wait ends at the latest, if it has a limit."""
    questions: tuple[Question, ...] = ()
    """The open questions of the task and its descendants."""
    unconfirmed: Cost | None = field(default=None, kw_only=True)
    """The part of `spent` charged for requests whose usage the provider never reported."""

    @property
    def id(self) -> str:
        """The id to pass to `wait` or `abort`. It identifies this goal even while it is queued."""
        return self.message_id or self.task_id

    @property
    def undone(self) -> tuple[Effect, ...]:
        """The workflow steps that compensating actions undid, newest first."""
        return tuple(effect for effect in reversed(self.effects) if effect.outcome == "undone")

    def raise_for_status(self) -> Self:
        """Check that the task completed.

        Returns:
            This result.

        Raises:
            TaskNotCompletedError: `status` is not `completed`.
        """
        if self.status is not Status.COMPLETED:
            reason_suffix = f": {self.reason}" if self.reason else ""
            raise TaskNotCompletedError(f"task {self.task_id} is {self.status}{reason_suffix}")
        return self


@dataclass(frozen=True, slots=True)
class TaskSummary:
    id: str
    agent: str
    key: str | None
    goal: str
    """The start of the goal. `inspect` has all of it."""
    status: Status
    reason: str | None
    code: str | None
    root_id: str
    parent_id: str | None
    budget: Budget
    spent: Cost
    """Live descendants included."""
    created_at: datetime
    ended_at: datetime | None
    unconfirmed: Cost | None = field(default=None, kw_only=True)
    """The part of `spent` charged for requests whose usage the provider never reported."""
    waiting_until: datetime | None = field(default=None, kw_only=True)
    is_deferred_call: bool = field(default=False, kw_only=True)
    """Whether it only makes a call that a turn deferred until its approval."""


@dataclass(frozen=True, slots=True)
class Execution:
    """One call that reached the gateway, and its outcome."""

    call: int
    action: str
    arguments: str
    status: Literal["waiting", "running", "succeeded", "failed", "refused", "unknown", "deferred"]
    verdict: str | None
    """`allowed`, `approved`, `approval_needed`, or the check that refused the call."""
    result: str | None
    cost: Cost


@dataclass(frozen=True, slots=True)
class Turn:
    """One request to a model."""

    model: str
    at: datetime
    held: Cost
    max_output_tokens: int
    cost: Cost | None = None
    """None while the request is in flight."""
    text: str = ""
    calls: tuple[str, ...] = ()
    error: str | None = None
    unconfirmed: bool = False
    """The provider reported no usage, so the whole hold was charged."""
    estimated: bool = False
    """Its input was held at an estimate, since no strict bound left it room."""
    purpose: str | None = None
    """`summary` for a request that summarised removed messages."""


@dataclass(frozen=True, slots=True)
class TaskState(TaskSummary):
    """A task in full, with its subtasks."""

    held: Cost
    remaining: Budget
    output: Any
    partial_output: str | None
    phase: str | None
    account: str | None
    scope: tuple[str, ...]
    retry_of: str | None
    retried_by: str | None
    """The id of the retry's task, or of its goal while that is queued."""
    executions: tuple[Execution, ...]
    turns: tuple[Turn, ...]
    children: tuple[TaskState, ...]
    pending_approvals: tuple[Approval, ...]
    """Those of descendants included."""
    unresolved: tuple[Unresolved, ...]
    questions: tuple[Question, ...] = field(default=(), kw_only=True)


@dataclass(frozen=True, slots=True)
class Event:
    """One journal entry."""

    id: int
    """Pass this as `after=` to continue from here."""
    task_id: str
    seq: int
    """Its place in the task's own journal, from 1."""
    root_id: str
    agent: str
    key: str | None
    kind: str
    at: datetime
    data: dict[str, Any]
    cursor: str | None = field(default=None, compare=False, repr=False, kw_only=True)
    """Set in a stream: pass it to `attach_stream` as `after=` to continue from here."""


@dataclass(frozen=True, slots=True)
class TextDelta:
    """A piece of a model's reply. It is provisional: a failed request starts its text again."""

    task_id: str
    agent: str
    text: str
    cursor: str = field(default="", compare=False, repr=False, kw_only=True)
    """Pass it to `attach_stream` as `after=` to continue from here."""


@dataclass(frozen=True, slots=True)
class PartialOutput:
    """A typed answer so far. It is provisional, and replaces the task's previous one."""

    task_id: str
    agent: str
    data: Any
    """The JSON data so far, not validated. Its last string or number may be incomplete."""
    value: Any = None
    """`data` as the agent's `output_type`, or None while it fails partial validation."""
    cursor: str = field(default="", compare=False, repr=False, kw_only=True)
    """Pass it to `attach_stream` as `after=` to continue from here."""


@dataclass(frozen=True, slots=True)
class Message:
    id: str
    task_id: str | None
    sender: str | None
    """None for a message from outside the team."""
    recipient: str
    key: str | None
    kind: Literal["mail", "goal"]
    payload: Any
    created_at: datetime
    read_at: datetime | None
    unsent_at: datetime | None
    start_at: datetime | None = None
    """Set while a goal waits for its start time."""


@dataclass(frozen=True, slots=True)
class RosterEntry:
    agent: str
    team: str | None
    description: str
    status: Literal["idle", "running", "waiting", "blocked", "paused"]
    task_id: str | None
    goal: str | None
    phase: str | None
    active_subtasks: int
    queued: int
    overloaded: bool
    code: str | None = None
    reason: str | None = None
    """Why the task is waiting, blocked or paused."""
    waiting_until: datetime | None = None


@dataclass(frozen=True, slots=True)
class Overload:
    """An agent that has more work under one key than it can start."""

    agent: str
    key: str | None
    queued: int
    active_subtasks: int
    awaits_worker: bool
    """Its task is ready to run, and no worker has a free slot for it yet."""


@dataclass(frozen=True, slots=True)
class Spend:
    """One line of a spend report."""

    name: str | None
    """The agent, model, key, account, day or month. None if the spend has no such value."""
    tokens: int
    model_calls: int
    money: tuple[Money, ...]
    """One amount per currency."""
    unconfirmed_tokens: int = 0
    """The part of `tokens` charged for requests whose usage the provider never reported."""
    unconfirmed_money: tuple[Money, ...] = ()
    """The part of `money` charged for those requests. The provider may have billed less."""
    unpriced_tokens: int = 0
    """The part of `tokens` used by models with no known price, whose cost `money` omits."""


@dataclass(frozen=True, slots=True)
class AccountState:
    """An account in its current period."""

    name: str
    period: str | None
    """Such as `2027-01-04`, `2027-W01` or `2027-01`. None if the account never resets."""
    budget: Budget
    """The limit, including this period's top-ups."""
    spent: Cost
    held: Cost
    """For calls that have not settled. Like `spent`, it includes the descendants'."""
    remaining: Budget
    parent: str | None = None
    family: str | None = None
    time_zone: str = "UTC"
    thresholds: tuple[int, ...] = ()
    closed_at: datetime | None = None
    unconfirmed: Cost | None = None
    """The part of `spent` for model requests whose usage the provider never reported."""


@dataclass(frozen=True, slots=True)
class AccountChange:
    """A run-time change to an account."""

    account: str
    kind: Literal["created", "limit_changed", "topped_up", "closed", "reopened"]
    budget: Budget | None
    """The limit, or the amount of a top-up."""
    changed_by: str | None
    changed_at: datetime


@dataclass(frozen=True, slots=True)
class Estimate:
    name: str
    declared: Cost
    learned: Cost
    observations: int
    risk: int


@dataclass(frozen=True, slots=True)
class Memory:
    id: str
    agent: str
    key: str | None
    text: str
    created_at: datetime


@dataclass(frozen=True, slots=True)
class Health:
    store: str
    """Where the store is, without any password."""
    ok: bool
    """Whether this engine is keeping up with the store and holds its lease."""
    served_agents: tuple[str, ...]
    """The agents that some live engine runs."""
    running_here: int
    tasks: dict[str, int]
    """Active tasks by status."""
    pending_approvals: int
    unresolved: int


@dataclass(frozen=True, slots=True)
class BatchProgress:
    """The current state of a batch. The five counts of item states add up to `total`."""

    id: str
    """Also the name of the account that is its ceiling."""
    name: str
    agent: str
    key: str | None
    account: str | None
    created_by: str | None
    created_at: datetime
    status: Status
    """`completed` if every item did, and `failed` if all have ended and some did not."""
    code: str | None
    reason: str | None
    concurrency: int
    total: int
    queued: int
    running: int
    completed: int
    failed: int
    aborted: int
    blocked: int
    """The part of `running` that waits for a person or a signal."""
    budget: Budget
    spent: Cost
    projected: Cost | None
    """The expected final spend, from the mean of the completed items. None until there is one."""


@dataclass(frozen=True, slots=True)
class BatchResult:
    """The current state of one item of a batch."""

    index: int
    """Its position in the batch, from 0."""
    label: str | None
    key: str
    goal: str | None
    """None if the item was aborted before it started, or its task was pruned."""
    status: Status
    task_id: str | None = None
    output: Any = None
    spent: Cost = Cost()  # noqa: RUF009 - frozen
    """Of its latest task."""
    code: str | None = None
    reason: str | None = None
