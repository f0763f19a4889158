"""The I/O that a runner does between commits. Each command stores its outcome for the next."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from delta_agents.definitions.action import Action
from delta_agents.governance.amount import ZERO, Amount
from delta_agents.governance.ledger import COUNTED_AXES
from delta_agents.governance.waits import WaitReason
from delta_agents.models.base import Model, ModelError
from delta_agents.models.messages import Reply, Request
from delta_agents.runtime.journal import entries
from delta_agents.runtime.transaction.state_copy import StateCopy


@dataclass(slots=True, eq=False)
class Command:
    timeout_ms: float | None = field(default=None, init=False)
    job: asyncio.Task[None] | None = field(default=None, init=False)
    in_thread: bool = field(default=False, init=False)
    timer: asyncio.TimerHandle | None = field(default=None, init=False)
    started: float | None = field(default=None, init=False)
    elapsed_ms: int = field(default=0, init=False)
    stall_seconds: float = field(default=0, init=False)
    """How long its own code has blocked the event loop."""
    timed_out: bool = field(default=False, init=False)
    abandoned: bool = field(default=False, init=False)
    """Its task no longer waits for it, so any outcome is handled as a late outcome."""
    failure: tuple[str, str] | None = field(default=None, init=False)
    """The code and reason with which its task fails once this command is settled."""

    def get_latency_ms(self) -> int:
        """Return the time that its task waited for it, which ends at its timeout."""
        return min(self.elapsed_ms, int(self.timeout_ms)) if self.timeout_ms else self.elapsed_ms


@dataclass(slots=True, eq=False)
class RequestModel(Command):
    """One request to a model."""

    model: Model
    request: Request
    held: Amount
    seq: int
    purpose: str | None = None
    """Set if its reply is not part of the conversation."""
    admitted_at: int | None = None
    """When it was counted against its endpoint's limits, if it was."""
    reply: Reply | None = None
    error: ModelError | None = None
    may_stream: bool = True
    may_store_text: bool = True
    """Whether its streamed text may pass through the store to readers in other processes."""
    is_changed: bool = False
    """An interceptor replaced the request, so its usage does not measure the conversation."""
    is_skipped: bool = False
    """An interceptor supplied the reply, so nothing was billed."""


@dataclass(slots=True, eq=False)
class InvokeAction(Command):
    """One call of an action or tool."""

    action: Action
    arguments: dict[str, Any]
    arguments_json: str
    """The text that `arguments` was parsed from."""
    held: Amount
    call: int
    attempt: int
    idempotency_key: str
    state: StateCopy | None
    reserved: Amount = ZERO
    reported: Amount | None = None
    outcome: entries.CallResult | None = None
    """Set once the function has returned or raised."""
    raised_action_error: bool = False
    """An `ActionError` is an expected outcome, so it does not increase the action's risk."""
    is_inconclusive: bool = False
    """It raised an exception that does not rule out its side effect, idempotent or not."""
    guards_repeat: bool = False
    """It probably had no effect, but a call with equal arguments needs approval."""
    relayed_texts: list[str] = field(default_factory=list)
    """Texts it read that a model may have written. Its result makes no value in these trusted."""
    unaffordable: bool = False
    """A reservation was refused, which is no evidence of the action's reliability."""

    @property
    def is_uncertain(self) -> bool:
        """Whether its outcome is unknown, and it cannot safely be rerun."""
        return self.is_inconclusive and not self.action.idempotent

    @property
    def was_first_reservation_refused(self) -> bool:
        """An action reserves before it spends, so this one stopped before its side effect."""
        return self.unaffordable and self.reserved is ZERO and self.reported is None

    def compute_cost(self) -> Amount:
        """Return the reported cost, or else the declared and reserved amount."""
        declared, cost = self.action.declared.plus(self.reserved), self.reported
        if cost is None:
            if declared is ZERO:
                return ZERO
            # The hold is below the declared cost if observed costs have been lower.
            held = self.held
            return replace(
                declared,
                **{
                    axis: min(getattr(declared, axis), getattr(held, axis)) for axis in COUNTED_AXES
                },
            )
        # A report that omits money does not make a paid call free.
        return cost if cost.money else replace(cost, money=declared.money)


@dataclass(slots=True, eq=False)
class WaitCommand(Command):
    """A wait that has no hold and no journal entry, so it can be cancelled at any time."""

    reason: ClassVar[WaitReason]
    attempt_key: tuple[Any, ...]
    """Identifies it in `StepContext.finished_waits`."""


@dataclass(slots=True, eq=False)
class Sleep(WaitCommand):
    reason = WaitReason.BACKOFF
    seconds: float


@dataclass(slots=True, eq=False)
class RunCallback(WaitCommand):
    """Runs user code between transactions. It runs again if its `value` is lost in a crash."""

    reason = WaitReason.CALLBACK
    function: Callable[[Any, RunCallback], Awaitable[Any]]
    """Takes the runner and this command. It sets `failure` instead of raising."""
    value: Any = None


@dataclass(slots=True, eq=False)
class CountTokens(WaitCommand):
    reason = WaitReason.TOKEN_COUNT
    model: Model
    request: Request
    tokens: int | None = None


@dataclass(slots=True, eq=False)
class AcquirePermit(WaitCommand):
    """A wait for a permit of the model's `max_concurrency` semaphore."""

    reason = WaitReason.MODEL_PERMIT
    model: Model
