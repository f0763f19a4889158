"""`Hooks` and `Guardrail`."""

from collections.abc import Awaitable, Callable
from typing import Any

from delta_agents.definitions.callback import Callback
from delta_agents.definitions.task_context import HookContext
from delta_agents.errors import ConfigurationError
from delta_agents.models.messages import Reply
lazy from delta_agents.definitions.hooks.values import (
    CallRequest,
    CallResponse,
    ModelRequest,
    Skip,
    TaskEnd,
)

type MaybeAwaitable[T] = T | Awaitable[T]
type TextGuard = Callable[[HookContext, str], MaybeAwaitable[str]]
type OutputValidator = Callable[[HookContext, Any], object]


class Hooks:
    """Functions that run around each task, model request and call, outside any transaction.

    Each may be sync or async. It returns None to change nothing, or raises `Refusal`.

    Args:
        before_task: `(ctx, goal)`. Returns another goal, or `Skip(output)`.
        after_task: `(ctx, end)`. Returns another output. For a task that did not complete, it runs
            after the commit and can only observe.
        before_model: `(ctx, request)`. Returns `request.replace(...)`, or `Skip(reply)`.
        after_model: `(ctx, request, reply)`. Returns another `Reply`, or its text.
        before_call: `(ctx, call)`. Returns `call.replace(...)`, or `Skip(result)`.
        after_call: `(ctx, call, response)`. Returns another result.

    Raises:
        ConfigurationError: A function does not take those parameters.
    """

    def __init__(
        self,
        *,
        before_task: Callable[[HookContext, str], MaybeAwaitable[str | Skip | None]] | None = None,
        after_task: Callable[[HookContext, TaskEnd], object] | None = None,
        before_model: Callable[
            [HookContext, ModelRequest], MaybeAwaitable[ModelRequest | Skip | None]
        ]
        | None = None,
        after_model: Callable[
            [HookContext, ModelRequest, Reply], MaybeAwaitable[Reply | str | None]
        ]
        | None = None,
        before_call: Callable[[HookContext, CallRequest], MaybeAwaitable[CallRequest | Skip | None]]
        | None = None,
        after_call: Callable[[HookContext, CallRequest, CallResponse], object] | None = None,
    ) -> None:
        self.callbacks = _build_callbacks(
            "hook",
            before_task=(before_task, "goal"),
            after_task=(after_task, "end"),
            before_model=(before_model, "request"),
            after_model=(after_model, "request", "reply"),
            before_call=(before_call, "call"),
            after_call=(after_call, "call", "response"),
        )


class Guardrail:
    """Functions that check or redact text before it is stored, sent to a model or shown.

    Each is `(ctx, text) -> str`, sync or async, and returns the text to use. Any exception fails
    the task as `guardrail_tripped`.

    Args:
        on_goal: Gets the goal, each text attachment, a workflow's input and answers to `ask_user`.
        on_result: Gets the result of each action and tool.
        on_output: Gets each model reply, each `ask_user` question, and the task's output.
        name: Identifies the guardrail in a failed task's reason.

    Raises:
        ConfigurationError: No function is given, or one does not take `(ctx, text)`.
    """

    def __init__(
        self,
        *,
        on_goal: TextGuard | None = None,
        on_result: TextGuard | None = None,
        on_output: TextGuard | None = None,
        name: str = "",
    ) -> None:
        self.callbacks = _build_callbacks(
            f"guardrail {name!r}" if name else "guardrail",
            on_goal=(on_goal, "text"),
            on_result=(on_result, "text"),
            on_output=(on_output, "text"),
        )


def _build_callbacks(noun: str, **declared: tuple[Any, ...]) -> dict[str, Callback]:
    callbacks = {
        point: Callback(f"the {point} {noun}", *declaration)
        for point, declaration in declared.items()
        if declaration[0] is not None
    }
    if not callbacks:
        raise ConfigurationError(f"a {noun} needs at least one of {', '.join(declared)}")
    return callbacks
