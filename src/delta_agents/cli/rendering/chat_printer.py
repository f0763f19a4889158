"""Printing a turn's stream: the agent's text to stdout, and its activity to stderr."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TextIO

from rich.console import Console

from delta_agents import Event, PartialOutput, Result, TextDelta
from delta_agents.cli.rendering.output import escape_unprintable, format_one_line
from delta_agents.runtime.queries.compaction_text import describe_compaction

_MAX_ACTIVITY_LENGTH = 200


class TurnPrinter:
    """Prints the text of the stream's own task, which is that of `task_id` or the first item."""

    def __init__(
        self, stdout: TextIO, console: Console, *, streams_text: bool, task_id: str | None = None
    ) -> None:
        self._stdout, self._screen, self._streams_text = stdout, console, streams_text
        self._root_id = task_id
        self._is_line_open = False
        self._reply = ""
        self.cursor: str | None = None
        """Of the last item, to resume the stream from."""

    async def print_stream(
        self, items: AsyncGenerator[TextDelta | PartialOutput | Event | Result]
    ) -> Result:
        async with aclosing(items):
            while not isinstance(item := await anext(items), Result):
                self.print_item(item)
        return item

    def print_item(self, item: TextDelta | PartialOutput | Event) -> None:
        self.cursor = item.cursor
        if isinstance(item, Event):
            self._print_event(item)
        elif isinstance(item, TextDelta) and self._streams_text and item.task_id == self._root_id:
            self._reply += item.text
            self._write_text(item.text)

    def print_answer(self, answer: str) -> None:
        """Does nothing if `answer` is the reply that was just streamed."""
        if answer.strip() != self._reply.strip():
            self._write_text(answer)
        self.end_line()

    def end_line(self) -> None:
        if self._is_line_open:
            self._write_text("\n")

    def _write_text(self, text: str) -> None:
        if text:
            print(escape_unprintable(text), end="", file=self._stdout, flush=True)
            self._is_line_open = not text.endswith("\n")

    def _print_event(self, event: Event) -> None:
        self._root_id = self._root_id or event.task_id
        if event.kind == "model_call" and event.task_id == self._root_id:
            self._reply = ""
        if event.task_id == self._root_id and event.kind in ("model_reply", "model_error"):
            self.end_line()
        if activity := _describe_activity(event):
            self.end_line()
            line = format_one_line(f"  · {event.agent}: {activity}", _MAX_ACTIVITY_LENGTH)
            self._screen.print(line, style="dim", soft_wrap=True)


def _describe_activity(event: Event) -> str | None:
    match event.kind:
        case "call_started":
            return f"calls {event.data.get('action', 'an action')}"
        case "call_refused":
            return f"a call was refused. {event.data['text']}"
        case "handed_off":
            return f"hands off to {event.data['to']}"
        case "call_deferred":
            return f"asks for approval of {event.data['action']}"
        case "delegated":
            return f"delegates to {event.data['agent']}"
        case "model_error":
            return f"the model request failed. {event.data.get('error') or ''}"
    description = describe_compaction(event.kind, event.data)
    return ". ".join(description) if description else None
