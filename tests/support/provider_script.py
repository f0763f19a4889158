"""What a test tells the loopback provider to do, and what the provider saw."""

import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

from delta_agents.models import Message, ToolCall

_TOKEN = re.compile(rb" ?[A-Za-z]{1,6}|.", re.DOTALL)


def count_tokens(text):
    """About four bytes a token for prose, and a token a byte for everything else."""
    return len(_TOKEN.findall(text.encode("utf-8", "surrogatepass")))


@dataclass
class Turn:
    """One scripted answer. Plain text, a `call(...)` or a list of those will do for most."""

    text: str = ""
    calls: Sequence[ToolCall] = ()
    output_tokens: int | None = None
    """What the model wants to write, apart from reasoning. By default, what it does write."""
    reasoning_tokens: int = 0
    """Billed as output, sent as a reasoning block, and billed as input when echoed."""
    raw_ids: bool = False
    """Send the calls' ids as they are, even blank. Otherwise a blank id gets a fresh one."""
    refusal: bool = False
    delay: float = 0
    """Seconds between billing and answering."""
    wait: threading.Event | None = None
    """Answer only once this is set."""
    status: int = 200
    """An error status is not billed, except for 408 and 504, whose fate is unknown."""
    error: str | dict = "scripted failure"
    """The message, or the whole error object."""
    retry_after: float | str | None = None
    drop: bool = False
    """Bill, then hang up without a word."""
    broken: bool = False
    """Bill, then hang up halfway through the body or the stream."""
    usage: bool = True
    """False leaves the usage out of the reply."""
    honours_cap: bool = True
    raw: bytes | None = None
    """Bill, then send this body in place of the reply."""
    endless: bytes | None = None
    """Bill, then send these bytes over and over."""


@dataclass
class ParsedRequest:
    """A request as the provider read it, the same for every wire format."""

    wire: str
    body: dict
    headers: dict
    instructions: str = ""
    messages: list[Message] = field(default_factory=list)
    tools: dict[str, dict] = field(default_factory=dict)
    """Each tool's schema, by name."""
    descriptions: dict[str, str] = field(default_factory=dict)
    cap: int | None = None
    input_tokens: int = 0

    @property
    def goal(self):
        return self.messages[0].text

    @property
    def last(self):
        return self.messages[-1].text

    @property
    def results(self):
        return [message.text for message in self.messages if message.role == "tool"]


@dataclass
class Bill:
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    requests: int = 0

    @property
    def tokens(self):
        return self.input_tokens + self.output_tokens


@dataclass
class Answer:
    """A turn after the cap was applied to it."""

    text: str
    calls: list[ToolCall]
    stop: str
    reasoning: dict | None
    reasoning_tokens: int
    usage: Bill | None


class BadRequestError(Exception):
    """A request that a real provider would answer with 400."""
