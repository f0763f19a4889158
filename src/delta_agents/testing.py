"""Models for tests: one that follows a script, and a switch that forbids the real ones."""

import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from inspect import isawaitable
from typing import Any

from pydantic_core import to_json

from delta_agents.definitions.schemas.callables import check_callback
from delta_agents.errors import InvalidArgumentError
from delta_agents.models.base import Model, ModelError, Pricing
from delta_agents.models.client.fold_cache import IncrementalFold
from delta_agents.models.guard import forbid_real_models
from delta_agents.models.messages import Media, Message, Reply, Request, ToolCall, ToolSpec, Usage
from delta_agents.text import count_bytes, dump_json, truncate_text

__all__ = ["ScriptedModel", "call", "forbid_real_models"]

type Scripted = str | ToolCall | Sequence[str | ToolCall] | Reply | BaseException
type Script = Iterable[Scripted] | Callable[[Request], Scripted | Awaitable[Scripted]]

_BYTES_PER_TOKEN = 4
_TOKENS_PER_MESSAGE = 3
_TOKENS_PER_MEDIA = 500
_WORD = re.compile(r"\s*\S+|\s+")


def call(name: str, /, **arguments: Any) -> ToolCall:
    """Build a scripted call of an action or tool.

    Args:
        name: The name of the action or tool.
        **arguments: Its arguments. Decimals, dates and pydantic models are converted to JSON.

    Returns:
        A call for the script of a `ScriptedModel`.
    """
    return ToolCall(name, to_json(arguments).decode())


class ScriptedModel(Model):
    """A model that gives the replies it was told to, and uses about a token per four bytes.

    Args:
        script: The replies in order, or a function (sync or async) from a request to its reply.
            A reply is text, a `call(...)`, a list of those, a `Reply`, or an exception to raise.
        honours_cap: False plays a provider that writes past its output cap.
        keep_requests: How many of the latest requests `requests` keeps.
    """

    provider = "scripted"
    hidden_prompt_tokens = 0

    def __init__(
        self,
        script: Script,
        *,
        name: str = "scripted",
        price: Pricing | None = None,
        max_output_tokens: int = 4096,
        context_window: int | None = None,
        max_concurrency: int | None = None,
        requests_per_minute: int | None = None,
        tokens_per_minute: int | None = None,
        honours_cap: bool = True,
        keep_requests: int = 1000,
    ) -> None:
        if isinstance(script, str) or not (callable(script) or isinstance(script, Iterable)):
            raise InvalidArgumentError(
                "a script is a list of replies, such as ['Hello'], or a function from a request "
                f"to its reply; got a {type(script).__name__}"
            )
        if callable(script):
            check_callback("script", script, "request", allows_async=True)
        self.name = name
        self.max_output_tokens = max_output_tokens
        self.context_window = context_window
        self.max_concurrency = max_concurrency
        self.requests_per_minute = requests_per_minute
        self.tokens_per_minute = tokens_per_minute
        self.requests: list[Request] = []
        """The latest requests, oldest first, each as it was when it was made."""
        self.request_count = 0
        self._replies = iter(()) if callable(script) else iter(script)
        self._get_reply = script if callable(script) else self._get_next_reply
        self._price = price
        self._honours_cap = honours_cap
        self._keep_requests = keep_requests

    def pricing(self) -> Pricing | None:
        return self._price

    def media_tokens(self, media: Media) -> int:
        return _TOKENS_PER_MEDIA

    async def request(self, request: Request) -> Reply:
        self.request_count += 1
        if self._keep_requests:
            self._record_request(request)
        scripted = self._get_reply(request)
        if not isinstance(scripted, (ToolCall, str)) and isawaitable(scripted):
            scripted = await scripted
        reply = _as_reply(scripted, len(request.messages))
        usage = reply.usage = reply.usage or Usage(
            _count_input_tokens(request),
            _count_tokens(reply.text, reply.calls) // _BYTES_PER_TOKEN + 1,
        )
        cap = request.max_output_tokens
        if usage.output_tokens > cap and self._honours_cap:
            reply.text = reply.text[: len(reply.text) * cap // usage.output_tokens]
            reply.usage = Usage(
                usage.input_tokens, cap, usage.cached_tokens, usage.cache_write_tokens
            )
            reply.stop = "cut"
        if request.on_text:
            for word in _WORD.findall(reply.text):
                request.on_text(word)
        if request.on_arguments:
            for tool_call in reply.calls:
                for word in _WORD.findall(tool_call.arguments):
                    request.on_arguments(tool_call.name, word)
        return reply

    def _record_request(self, request: Request) -> None:
        # A list may grow after the call. The engine's own sequences never change.
        if isinstance(request.messages, list):
            request = replace(request, messages=list(request.messages))
        self.requests.append(request)
        if len(self.requests) > self._keep_requests:
            del self.requests[0]

    def _get_next_reply(self, request: Request) -> Scripted:
        for reply in self._replies:
            return reply
        last = request.messages[-1]
        raise _build_script_error(
            f"nobody scripted a reply to request {self.request_count} of model {self.name!r}: "
            f"agent {request.agent!r} sent the {last.role} message "
            f"{truncate_text(last.text, 200)!r}; "
            "add a reply to the script"
        )


def _build_script_error(message: str) -> ModelError:
    return ModelError(message, fault="permanent", billed=False)


def _as_reply(scripted: object, turn: int) -> Reply:
    """Always a new reply with new calls, since a script may give the same one many times."""
    if isinstance(scripted, str):
        return Reply(scripted)
    if isinstance(scripted, BaseException):
        raise scripted
    if isinstance(scripted, Reply):
        copies = [
            ToolCall(tool_call.name, tool_call.arguments, tool_call.id)
            for tool_call in scripted.calls
        ]
        return replace(scripted, calls=copies)
    text = ""
    calls: list[ToolCall] = []
    for part in scripted if isinstance(scripted, (list, tuple)) else (scripted,):
        if isinstance(part, ToolCall):
            calls.append(ToolCall(part.name, part.arguments, part.id or f"c{turn}_{len(calls)}"))
        elif isinstance(part, str):
            text += part
        else:
            raise _build_script_error(
                "a scripted reply is text, call(...), a list of those, a Reply or an exception; "
                f"got {truncate_text(repr(part), 200)}"
            )
    return Reply(text, calls)


def _count_tokens(text: str, calls: Sequence[ToolCall]) -> int:
    size = count_bytes(text)
    for tool_call in calls:
        size += len(tool_call.name) + count_bytes(tool_call.arguments)
    return size


def _add_message(tokens: int, message: Message) -> int:
    written = _count_tokens(message.text, message.calls) // _BYTES_PER_TOKEN
    return tokens + _TOKENS_PER_MESSAGE + written + _TOKENS_PER_MEDIA * len(message.media)


_history_tokens = IncrementalFold(int, _add_message)


@lru_cache(maxsize=256)
def _count_preamble_tokens(instructions: str, tools: tuple[ToolSpec, ...]) -> int:
    listed = "".join(tool.name + tool.description + dump_json(tool.parameters) for tool in tools)
    return count_bytes(instructions + listed) // _BYTES_PER_TOKEN


def _count_input_tokens(request: Request) -> int:
    preamble = _count_preamble_tokens(request.instructions, request.tools)
    return preamble + _history_tokens.fold_messages(request.messages)
