"""What passes between the engine and a model, in no provider's format."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, overload

from delta_agents.governance.providers.rate_limits import RateLimits


@dataclass(frozen=True, slots=True, eq=False)
class ToolSpec:
    """A function that the model may call. Equal only to itself, so it is a cheap cache key."""

    name: str
    description: str
    parameters: dict[str, Any]
    """A JSON Schema for an object."""


@dataclass(slots=True)
class ToolCall:
    name: str
    arguments: str = "{}"
    """JSON as the model wrote it, which may be malformed. In a request it is always an object."""
    id: str = ""
    """May be blank or repeated in a reply. In a request it is well-formed and unique."""


@dataclass(frozen=True, slots=True)
class Media:
    """An image or PDF in a message. Text attachments arrive as part of the message's text."""

    name: str
    media_type: str
    data: bytes = field(repr=False)


@dataclass(slots=True)
class Message:
    role: Literal["user", "assistant", "tool"]
    text: str = ""
    calls: Sequence[ToolCall] = ()
    """An assistant's calls. A `tool` message for each follows at once, in the same order."""
    call: ToolCall | None = None
    """The call that a `tool` message answers."""
    is_error: bool = False
    media: Sequence[Media] = ()
    echo: Any = None
    """The `Reply.echo` of an assistant message. It may come from another model."""


class Transcript(Sequence[Message]):
    """The messages so far, without a copy: the list behind it only ever grows."""

    __slots__ = ("_length", "_messages", "folds")

    def __init__(self, messages: list[Message], folds: dict[object, Any]) -> None:
        self.folds = folds
        """Shared by the list's transcripts, so that an adapter encodes each message once."""
        self._messages = messages
        self._length = len(messages)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Message]:
        return islice(self._messages, self._length)

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> list[Message]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if len(self._messages) == self._length:
            return self._messages[index]
        return self._messages[: self._length][index]

    def __repr__(self) -> str:
        return repr(list(self))


class DynamicInstructions(str):
    """A system prompt of which only the first `static_length` characters are common to tasks."""

    static_length = 0


def join_instructions(static_text: str, dynamic_text: str) -> str:
    """Return the system prompt, marked so that an adapter can cache `static_text` on its own."""
    joined = DynamicInstructions("\n\n".join(filter(None, (static_text, dynamic_text))))
    joined.static_length = len(static_text)
    return joined


@dataclass(slots=True)
class Request:
    """One model call. Messages never change once sent, and the first is from the user."""

    instructions: str
    messages: Sequence[Message]
    tools: tuple[ToolSpec, ...]
    max_output_tokens: int
    """The cap that the budget was held for, reasoning included. Nothing may lift it."""
    agent: str = ""
    on_text: Callable[[str], None] | None = None
    """When set, stream the reply and pass each piece of its text here."""
    idle_timeout_ms: int | None = None
    """How long a streamed reply may send nothing before the request fails."""
    on_arguments: Callable[[str, str], None] | None = None
    """Set with `on_text`. A model may pass it a call's name and each piece of its arguments."""


@dataclass(slots=True)
class Usage:
    """Billed tokens. The cache counts are part of `input_tokens`, and reasoning of the output."""

    input_tokens: int
    output_tokens: int
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    regional: bool = False
    """The provider ran it in one region, which may cost more."""
    reasoning_tokens: int = field(default=0, compare=False)
    """The part of `output_tokens` that the host reports as reasoning. It changes no charge."""


@dataclass(slots=True)
class Reply:
    text: str = ""
    calls: Sequence[ToolCall] = ()
    usage: Usage | None = None
    """None when the provider reported none: the call is then charged its whole hold."""
    stop: Literal["end", "cut", "refusal"] = "end"
    """`cut` means that the output cap ended the reply."""
    echo: Any = None
    """JSON that must go back with this reply, such as reasoning blocks. It is stored."""
    invalid: str | None = None
    """Why the reply is unusable. None of its calls run, and the model gets this text."""
    rate_limits: RateLimits | None = field(default=None, compare=False)
    """What the response's headers reported."""
