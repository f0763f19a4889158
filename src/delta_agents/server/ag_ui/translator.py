"""Translates the stream of one turn into AG-UI events. Subtasks appear only as their calls."""

from collections.abc import Iterable, Iterator

from ag_ui import core

from delta_agents.models.reasoning_blocks import strip_reasoning
from delta_agents.records import Event, Execution, PartialOutput, TextDelta
from delta_agents.server.ag_ui.messages import ID_PREFIX, build_tool_call

_RESULT_FIELDS = {"call_finished": "result", "call_refused": "text", "call_deferred": "text"}


class TurnTranslator:
    """Keeps `messages` equal to what a client has after it applies the yielded events."""

    def __init__(self, task_id: str, history: list[core.Message]) -> None:
        self.task_id = task_id
        self.messages = history
        self.open_calls: set[int] = set()
        """The indexes of the calls that have no result yet."""
        self.approval_call_ids: dict[str, str] = {}
        """Tool call ids by approval id."""
        self._prefix = f"{ID_PREFIX}{task_id}:"
        self._message_id = self._reply_text = ""
        self._streamed_chunks: list[str] = []
        self._call_count = 0

    def build_snapshot(self) -> core.MessagesSnapshotEvent:
        return core.MessagesSnapshotEvent(messages=list(self.messages))

    def translate_item(self, item: TextDelta | PartialOutput | Event) -> Iterator[core.BaseEvent]:
        if item.task_id != self.task_id:
            return
        if isinstance(item, TextDelta):
            yield from self._add_text(item.text, item.agent)
        elif isinstance(item, PartialOutput):
            yield core.CustomEvent(name="partial_output", value=item.data)
        else:
            yield from self._translate_event(item)

    def add_results(self, executions: Iterable[Execution]) -> Iterator[core.BaseEvent]:
        """Close the calls whose result is in no single event, such as delegations."""
        for execution in executions:
            if execution.result is not None:
                yield from self._add_result(execution.call, execution.result)

    def end_text(self, stored_text: str = "") -> Iterator[core.BaseEvent]:
        """End the open message. A snapshot corrects it if it differs from `stored_text`."""
        streamed_text, self._streamed_chunks = "".join(self._streamed_chunks), []
        if streamed_text:
            yield core.TextMessageEndEvent(message_id=self._message_id)
        if streamed_text != stored_text:
            yield self.build_snapshot()

    def add_answer(self, text: str) -> Iterator[core.BaseEvent]:
        """Add an answer that is not the model's last reply, such as a hook's."""
        if text.strip() != self._reply_text.strip():
            self._message_id = f"{self._prefix}answer"
            self.messages.append(core.AssistantMessage(id=self._message_id, content=text))
            yield from self._add_text(text, None)
            yield from self.end_text(text)

    def _translate_event(self, event: Event) -> Iterator[core.BaseEvent]:
        data = event.data
        match event.kind:
            case "created":
                self.messages.append(
                    core.UserMessage(id=f"{self._prefix}goal", content=data["goal"])
                )
            case "model_call":
                self._message_id = "" if "purpose" in data else f"{self._prefix}{event.seq}"
            case "model_reply" if self._message_id:
                yield from self._add_reply(event)
            case "model_error":
                yield from self.end_text()
            case "approval_requested" if data["call"] in self.open_calls:
                self.approval_call_ids[data["id"]] = self._format_call_id(data["call"])
            case "handed_off":
                yield core.CustomEvent(name="handed_off", value=data)
            case kind if kind in _RESULT_FIELDS:
                yield from self._add_result(data["call"], data[_RESULT_FIELDS[kind]])

    def _add_text(self, text: str, agent: str | None) -> Iterator[core.BaseEvent]:
        if not self._streamed_chunks:
            yield core.TextMessageStartEvent(
                message_id=self._message_id, role="assistant", name=agent
            )
        self._streamed_chunks.append(text)
        yield core.TextMessageContentEvent(message_id=self._message_id, delta=text)

    def _add_reply(self, event: Event) -> Iterator[core.BaseEvent]:
        text = self._reply_text = strip_reasoning(event.data.get("text", ""))
        message = core.AssistantMessage(id=self._message_id, content=text or None, name=event.agent)
        if text or event.data.get("calls"):
            self.messages.append(message)
        yield from self.end_text(text)
        for _, name, arguments in event.data.get("calls", ()):
            call_id = self._format_call_id(self._call_count)
            self.open_calls.add(self._call_count)
            self._call_count += 1
            call = build_tool_call(call_id, name, arguments)
            message.tool_calls = [*(message.tool_calls or ()), call]
            yield core.ToolCallStartEvent(
                tool_call_id=call_id, tool_call_name=name, parent_message_id=message.id
            )
            yield core.ToolCallArgsEvent(tool_call_id=call_id, delta=arguments)
            yield core.ToolCallEndEvent(tool_call_id=call_id)

    def _add_result(self, call_index: int, text: str) -> Iterator[core.BaseEvent]:
        if call_index in self.open_calls:
            self.open_calls.remove(call_index)
            call_id = self._format_call_id(call_index)
            message = core.ToolMessage(id=f"{call_id}:result", content=text, tool_call_id=call_id)
            self.messages.append(message)
            yield core.ToolCallResultEvent(
                message_id=message.id, tool_call_id=call_id, content=text, role="tool"
            )

    def _format_call_id(self, call_index: int) -> str:
        return f"{self._prefix}call{call_index}"
