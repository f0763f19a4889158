"""The values and exceptions that callbacks exchange with the engine."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from delta_agents.governance.status import Status
from delta_agents.models.base import Model
from delta_agents.models.messages import Message, ToolSpec
from delta_agents.text import load_exact_json


class Refusal(Exception):
    """Raise this in a hook or guardrail to refuse. Its message is stored, so omit the input."""


class ModelRetry(Exception):
    """Raise this in an output validator to send the model back, with the message as the reason."""


@dataclass(frozen=True, slots=True)
class Skip:
    """Return this from a `before_` hook to use `value` as the result, without running anything."""

    value: Any


class _Replaceable:
    __slots__ = ()

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the given fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelRequest(_Replaceable):
    """A request that is about to be sent. Changes apply to this request only."""

    model: Model | str
    instructions: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec]
    max_output_tokens: int
    purpose: str | None = None
    """None for a turn of the conversation, or `"summary"`."""


@dataclass(frozen=True, slots=True)
class CallRequest(_Replaceable):
    """A call whose name and arguments are valid."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class CallResponse(_Replaceable):
    """What an action or tool returned or raised, as the model would read it."""

    text: str
    is_error: bool = False
    is_json: bool = False

    @property
    def value(self) -> Any:
        """`text`, decoded if it is JSON."""
        return load_exact_json(self.text) if self.is_json else self.text


@dataclass(frozen=True, slots=True)
class TaskEnd(_Replaceable):
    """How a task ends. Only a completed task has an `output`, and only others have a `code`."""

    status: Status
    output: Any = None
    code: str | None = None
    reason: str | None = None
