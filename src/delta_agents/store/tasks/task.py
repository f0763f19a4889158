"""A task's summary: all state that can be changed without reading its journal."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Protocol

from delta_agents.governance.allocations import Allocation
from delta_agents.governance.amount import Amount
from delta_agents.governance.ledger import Ledger
from delta_agents.governance.status import Status
from delta_agents.governance.waits import Wait


class Projection(Protocol):
    """State derived from a task's journal, updated as entries are appended."""

    def apply_entry(self, entry: Any) -> None: ...


@dataclass(slots=True, kw_only=True)
class _Columns:
    n: int = 0
    id: str
    key: str
    agent: str
    root_id: str
    parent_id: str | None
    created_at: int
    goal: str
    status: Status = Status.RUNNING
    ended_at: int | None = None
    owner: str | None = None
    runnable: bool = False
    recoveries: int = 0
    version: int = 0

    # These change only along with a journal entry.
    ledger: Ledger
    seq: int = 0
    active_at: int = 0
    unbooked: dict[str, tuple[int, Amount, Amount]] = field(default_factory=dict)
    """Calls, spend and its unconfirmed part, by model, that the spend tables do not have yet."""
    unbooked_day: int = 0
    allocations: list[Allocation] = field(default_factory=list)

    projection: Projection | None = None
    saved_state: Sequence[Any] = ()
    saved_seq: int = 0


@dataclass(kw_only=True)
class Task(_Columns):
    """Adds the fields of the `facts` column, which change rarely and are not indexed.

    Only these are in `vars(task)`, so detecting a change is cheap. Replace a list; never mutate it.
    """

    budget: list[Any]
    defaulted: list[str] | None = None
    """The budget axes that have default limits."""
    depth: int = 0
    ref: str | None = None
    """The parent's delegation reference for this subtask."""
    tree: str = ""
    """The first root in the chain of retries."""
    code: str | None = None
    reason: str | None = None
    waiting_until: int | None = None
    """Derived with `code` and `reason`, so it may be the `due_at` of a descendant's wait."""
    wait: Wait | None = None
    """The task's own wait. Change it and `paused` only through `UnitOfWork`."""
    paused: bool = False
    """Separate from `wait`, since a task can have both."""
    phase: str | None = None
    is_compensating: bool = False
    """It only undoes its workflow's steps, or waits for subtasks that undo theirs."""
    claims: int = 0
    """With `owner`, the ownership token: it distinguishes successive runners on one engine."""
    has_decisions: bool = False
    guarded: bool = False
    has_mail: bool = False
    merging: list[str] | None = None
    clock_running: bool = False
    clock_users: int = 0
    """The number of executing tasks in this subtree."""
    clock_since: int = 0
    duration_ms: int = 0
    account: str | None = None
    period: str | None = None
    """For a format-1 root, the period in which its account holds its budget until it ends."""
    is_funded_per_call: bool = False
    account_currency: str | None = None
    awaits_funds: bool = False
    """Whether it has rows in `fund_requests`."""
    batch_index: int | None = None
    """Set for the root task of a batch item. `account` is the batch's id."""
    retry_of: str | None = None
    retried_by: str | None = None
    successor: str | None = None
    end_seq: int = 0
    attached: dict[str, Any] | None = None
    trace: str | None = None
    stream: str | None = None
    is_interactive: bool = False
    provider_wait_ms: int | None = None
    unconfirmed: dict[str, Any] | None = None
    """The part of its subtree's spend that no reported usage confirms."""
    unconfirmed_charges: list[Any] | None = None
    """The model and amount of each of its own requests in `unconfirmed`."""
    queued_at: int | None = None
    """When it entered the queue of a model endpoint."""
    unavailable_since: int | None = None
    """When its `provider_wait_ms` began."""
    conversation: str | None = None
    """The first agent of its conversation, if there has been a handoff. It is a column too."""
    slot: str = ""
    """Its own id if it makes a deferred call, which leaves its agent free. It is a column too."""
    deferred_ids: list[str] | None = None
    """The tasks of the calls that it deferred."""
    earlier_agents: list[list[Any]] | None = None
    """For each of its handoffs, the last journal position of the agent before it, and its name."""

    @property
    def conversation_agent(self) -> str:
        """The agent that its goal was sent to."""
        return self.conversation or self.agent

    @property
    def currency(self) -> str | None:
        """The currency of its budget or its accounts, in which every call must be priced."""
        return self.ledger.currency or self.account_currency

    def elapsed_ms(self, now: int) -> int:
        return self.duration_ms + (max(now - self.clock_since, 0) if self.clock_users else 0)


FACT_FIELDS = fields(Task)[len(fields(_Columns)) :]
"""In the order of `vars(task)`."""
