"""Carry reasoning from a reply into the next request, in its place among the text and calls.

An echo keeps reasoning whole, but only marks where text and calls stood: those are stored once,
and the engine may have repaired them since.
"""

from collections.abc import Callable
from typing import Any

from delta_agents.models.messages import Message, Reply, ToolCall
from delta_agents.text import replace_surrogates

type Json = dict[str, Any]


class ReplyBuilder:
    """Collects a reply's parts in order. `extra` is what must go back with a part."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._calls: list[ToolCall] = []
        self._layout: list[Json] = []
        self._needs_echo = False

    def add_reasoning(self, block: Json) -> None:
        self._layout.append({"reasoning": block})
        self._needs_echo = True

    def add_text(self, text: str, extra: Json | None = None, *, needed: bool = False) -> None:
        text = replace_surrogates(text)
        self._texts.append(text)
        self._layout.append({"text": len(text), "extra": extra or {}})
        self._needs_echo |= needed

    def add_call(self, call: ToolCall, extra: Json | None = None, *, needed: bool = False) -> None:
        self._calls.append(
            ToolCall(
                replace_surrogates(call.name),
                replace_surrogates(call.arguments),
                replace_surrogates(call.id),
            )
        )
        self._layout.append({"extra": extra or {}})
        self._needs_echo |= needed

    def build_reply(self, author: str) -> Reply:
        echo = {"by": author, "layout": self._layout} if self._needs_echo else None
        return Reply("".join(self._texts), self._calls, echo=echo)


def replay_parts[T](
    message: Message,
    author: str,
    reasoning: Callable[[Json], T],
    text: Callable[[str, Json], T],
    call: Callable[[ToolCall, Json], T],
) -> list[T]:
    """An assistant message's parts. Reasoning by anyone but `author` is left out."""
    echo = message.echo
    layout = echo["layout"] if isinstance(echo, dict) and echo.get("by") == author else []
    thoughts = [entry for entry in layout if "reasoning" in entry]
    lengths = [entry["text"] for entry in layout if "text" in entry]
    call_count = len(layout) - len(thoughts) - len(lengths)
    if sum(lengths) != len(message.text) or call_count != len(message.calls):
        text_entry = {"text": len(message.text), "extra": {}}
        layout = [*thoughts, text_entry, *[{"extra": {}}] * len(message.calls)]
    parts = []
    remaining_text, calls = message.text, iter(message.calls)
    for entry in layout:
        if "reasoning" in entry:
            parts.append(reasoning(entry["reasoning"]))
        elif "text" not in entry:
            parts.append(call(next(calls), entry["extra"]))
        elif length := entry["text"]:
            parts.append(text(remaining_text[:length], entry["extra"]))
            remaining_text = remaining_text[length:]
    return parts
