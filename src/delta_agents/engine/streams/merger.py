"""Merges a tree's events with its unfinished replies, so that each character is delivered once."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from delta_agents.definitions.output import TypedValue, parse_partial_json
from delta_agents.engine.streams.cursor import ReplyPosition, format_cursor, parse_cursor
from delta_agents.governance.status import Status
from delta_agents.models.reasoning_blocks import strip_reasoning
from delta_agents.records import Event, PartialOutput, TextDelta
from delta_agents.runtime.queries.views import AgentHolder
from delta_agents.runtime.worker.live_replies import ANSWER_TOOL_NAME, LiveReply

type StreamItem = TextDelta | PartialOutput | Event

_CLOSING_KINDS = {"model_call", "model_reply", "model_error"} | {
    status.value for status in Status if status.ended
}
_MIN_ANSWER_GROWTH = 1.02
"""Each partial value parses the whole answer so far. This keeps the total work linear."""


@dataclass(slots=True)
class OpenRequest:
    call: Event
    position: ReplyPosition
    output: TypedValue | None
    text: str = ""
    answer: str = ""
    text_chunk_count: int = 0
    answer_chunk_count: int = 0
    last_data: Any = field(default_factory=object)


class StreamMerger:
    """Consumes all events of the tree, and yields only the items after the cursor."""

    def __init__(self, after: str | int | None, agents: Mapping[str, AgentHolder]) -> None:
        self.requests: dict[str, OpenRequest] = {}
        """The model requests that have no outcome yet, by task id."""
        self.local_replies: dict[tuple[str, int], LiveReply] = {}
        """By task id and `seq`. A reply can arrive before its `model_call` event."""
        self._event_id, self._positions = parse_cursor(after)
        self._agents = agents
        self._is_replaying = self._event_id > 0
        """Until the cursor's event is added, `requests` can hold requests that have ended."""

    def add_event(self, event: Event) -> Iterator[StreamItem]:
        is_new = event.id > self._event_id
        if event.kind in _CLOSING_KINDS and (request := self.requests.get(event.task_id)):
            if is_new:
                yield from self._finish_request(request, event)
            del self.requests[event.task_id]
            self._positions.pop(request.call.id, None)
            self.local_replies.pop((event.task_id, request.call.seq), None)
        if event.kind == "model_call" and "purpose" not in event.data:
            position = self._positions.setdefault(event.id, ReplyPosition())
            holder = self._agents.get(event.agent)
            output = holder.agent.output if holder else None
            self.requests[event.task_id] = OpenRequest(event, position, output)
        if event.id >= self._event_id:
            self._is_replaying = False
        if is_new:
            self._event_id = event.id
            yield replace(event, cursor=self._format_cursor())

    def read_local_replies(self) -> Iterator[StreamItem]:
        for request in () if self._is_replaying else self.requests.values():
            yield from self._read_local_reply(request)

    def list_remote_requests(self) -> list[OpenRequest]:
        return [
            request
            for task_id, request in self.requests.items()
            if not self._is_replaying and (task_id, request.call.seq) not in self.local_replies
        ]

    def update_reply(
        self, request: OpenRequest, text: str, answer: str, is_complete: bool = False
    ) -> Iterator[StreamItem]:
        """`text` and `answer` are the whole reply so far."""
        request.text, request.answer = text, answer
        if undelivered := request.position.get_undelivered_text(text):
            yield self._deliver_text(request, undelivered)
        yield from self._deliver_answer(request, is_complete)

    def _finish_request(self, request: OpenRequest, event: Event) -> Iterator[StreamItem]:
        yield from self._read_local_reply(request)
        if event.kind == "model_reply":
            calls = event.data.get("calls", ())
            answer = next((text for _, name, text in calls if name == ANSWER_TOOL_NAME), "")
            text = strip_reasoning(event.data.get("text", ""))
            yield from self.update_reply(request, text, answer, is_complete=True)

    def _read_local_reply(self, request: OpenRequest) -> Iterator[StreamItem]:
        reply = self.local_replies.get((request.call.task_id, request.call.seq))
        # The lists can grow while this generator is suspended.
        while reply and request.text_chunk_count < len(reply.text_chunks):
            chunk = reply.text_chunks[request.text_chunk_count]
            delivered_length = request.position.text_length - len(request.text)
            request.text_chunk_count += 1
            request.text += chunk
            if undelivered := chunk[delivered_length:]:
                yield self._deliver_text(request, undelivered)
                if request.output:
                    yield from self._deliver_answer(request, False)
        while reply and request.answer_chunk_count < len(reply.answer_chunks):
            request.answer += reply.answer_chunks[request.answer_chunk_count]
            request.answer_chunk_count += 1
            yield from self._deliver_answer(request, False)

    def _deliver_text(self, request: OpenRequest, text: str) -> TextDelta:
        request.position.advance_text(text)
        call = request.call
        return TextDelta(call.task_id, call.agent, text, cursor=self._format_cursor())

    def _deliver_answer(self, request: OpenRequest, is_complete: bool) -> Iterator[PartialOutput]:
        call, position, output = request.call, request.position, request.output
        source = request.answer or (request.text if output else "")
        length = len(request.text) + len(request.answer)
        if not source or length == position.answer_length:
            return
        if not is_complete and length < position.answer_length * _MIN_ANSWER_GROWTH:
            return
        source = source.lstrip().removeprefix("```").removeprefix("json").lstrip()
        if not source.startswith(("{", "[")):
            return
        try:
            data = parse_partial_json(source)
        except ValueError:
            return
        value = None
        if output:
            data, value = output.load_partial(source, data)
        if data != request.last_data and data not in ({}, [], None):
            request.last_data, position.answer_length = data, length
            yield PartialOutput(call.task_id, call.agent, data, value, cursor=self._format_cursor())

    def _format_cursor(self) -> str:
        return format_cursor(self._event_id, self._positions)
