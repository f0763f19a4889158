"""Interceptor chains around goals, model requests and calls. They run outside transactions."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from delta_agents.definitions.attachment import LoadedAttachment
from delta_agents.records import Result
from delta_agents.runtime.journal.task_spec import TaskSpec
from delta_agents.runtime.transaction.commands import InvokeAction, RequestModel
from delta_agents.runtime.transaction.step import StepGate


@dataclass(slots=True)
class Submission:
    """A goal that has been validated and is not yet stored."""

    key: str
    task_spec: TaskSpec | None
    """None for the retry of a stored goal."""
    store: Callable[[Submission], Awaitable[Result]]
    idempotency_key: str = ""
    files: dict[str, LoadedAttachment] = field(default_factory=dict)
    """The attachments to store, by digest."""
    trace: str | None = None
    """The caller's trace context, which every task of the tree stores."""


type GoalHandler = Callable[[Submission], Awaitable[Result]]
type GoalInterceptor = Callable[[GoalHandler, Submission], Awaitable[Result]]
type Handler[Runner, C] = Callable[[Runner, C], Awaitable[None]]
"""Executes a command, and sets its outcome on it."""
type Interceptor[Runner, C] = Callable[[Handler[Runner, C], Runner, C], Awaitable[None]]
"""Takes the next handler and its arguments.

It must not raise, except to propagate a cancellation.
"""


class TextRefusedError(Exception):
    """A guardrail refused, crashed or could not be funded."""

    def __init__(self, code: str, reason: str) -> None:
        self.code, self.reason = code, reason


class TextGuard[Runner](Protocol):
    """One agent's guardrails, for text that reaches it other than as a submitted goal.

    Each method returns the text to store, or raises `TextRefusedError`.
    """

    mail_marker: str
    """The `task_spec` of a message that has passed these guardrails."""

    async def guard_from_task(self, runner: Runner, text: str) -> str:
        """Run `on_goal` on the budget of the sending task."""

    async def guard_from_caller(
        self, key: str, spec: TaskSpec, texts: Sequence[tuple[str, str]]
    ) -> list[str]:
        """Run the guardrails on each pair of a point and a text, on the budget of `spec`."""


@dataclass(frozen=True, slots=True)
class Interceptors[Runner]:
    """The interceptors that one feature adds to the chains of one agent."""

    goal: GoalInterceptor | None = None
    model: Interceptor[Runner, RequestModel] | None = None
    call: Interceptor[Runner, InvokeAction] | None = None
    gate: StepGate | None = None
    guard: TextGuard[Runner] | None = None


@dataclass(frozen=True, slots=True)
class Pipeline[Runner]:
    submit_goal: GoalHandler
    request_model: Handler[Runner, RequestModel]
    invoke_action: Handler[Runner, InvokeAction]
    gates: tuple[StepGate, ...] = ()
    guard: TextGuard[Runner] | None = None

    def wrap_handlers(self, features: Sequence[Interceptors[Runner]]) -> Pipeline[Runner]:
        """Return this pipeline inside `features`, of which the first is the outermost."""
        return Pipeline(
            _compose_chain([feature.goal for feature in features], self.submit_goal),
            _compose_chain([feature.model for feature in features], self.request_model),
            _compose_chain([feature.call for feature in features], self.invoke_action),
            (*(feature.gate for feature in features if feature.gate), *self.gates),
            next((feature.guard for feature in features if feature.guard), self.guard),
        )


def _compose_chain(interceptors: Sequence[Callable[..., Any] | None], handler: Any) -> Any:
    for interceptor in filter(None, reversed(interceptors)):
        handler = partial(interceptor, handler)
    return handler
