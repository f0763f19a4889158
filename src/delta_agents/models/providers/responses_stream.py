"""Assembly of a Responses stream, whose hosts differ in which events carry the output."""

from collections.abc import Callable
from dataclasses import dataclass, field

from delta_agents.models.client.errors import build_stream_error
from delta_agents.models.client.http import StreamAssembler
from delta_agents.models.client.reasoning import Json

_STATUS_BY_FINAL_EVENT = {
    "response.completed": "completed",
    "response.done": "completed",
    "response.incomplete": "incomplete",
    "response.failed": "failed",
}
_STREAMED_FIELDS = {"message": "content", "function_call": "arguments"}


@dataclass(slots=True)
class _StreamedItem:
    item: Json
    fragments: list[str] = field(default_factory=list)
    is_done: bool = False

    def join_fragments(self) -> Json:
        """Return the item. Its own final value is preferred to what was streamed."""
        key = _STREAMED_FIELDS.get(self.item["type"])
        if key is None or (self.is_done and self.item.get(key)) or not self.fragments:
            return self.item
        return self.item | {key: "".join(self.fragments)}


class ResponsesAssembler(StreamAssembler):
    def __init__(self, on_text: Callable[[str], None] | None) -> None:
        super().__init__(on_text)
        self._items: list[_StreamedItem] = []
        self._items_by_key: dict[tuple[str, object], _StreamedItem] = {}
        self._response: Json | None = None

    def add_event(self, event: Json) -> None:
        match event.get("type"):
            case "response.output_text.delta":
                self._get_item("message", event).fragments.append(event["delta"] or "")
                self.emit_text(event["delta"])
            case "response.function_call_arguments.delta":
                call = self._get_item("function_call", event)
                call.fragments.append(event["delta"] or "")
                self.emit_arguments(call.item.get("name"), event["delta"])
            case "response.function_call_arguments.done" if event.get("arguments"):
                self._get_item("function_call", event).fragments = [event["arguments"]]
            case "response.output_item.added":
                # Its status is provisional, and some hosts never send the final one.
                self._get_item(event["item"]["type"], event).item |= event["item"] | {
                    "status": None
                }
            case "response.output_item.done":
                streamed = self._get_item(event["item"]["type"], event)
                streamed.item, streamed.is_done = event["item"], True
            case kind if kind in _STATUS_BY_FINAL_EVENT:
                status = event["response"].get("status") or _STATUS_BY_FINAL_EVENT[kind]
                self._response = event["response"] | {"status": status}

    def _get_item(self, item_type: str, event: Json) -> _StreamedItem:
        """Return the item that `event` belongs to, which is new if no event has named it."""
        keys = [(item_type, identifier) for identifier in _list_identifiers(event)]
        known = self._items_by_key
        streamed = next((known[key] for key in keys or [(item_type, None)] if key in known), None)
        # Some hosts give every item the same index, or none.
        if (
            streamed is None
            or ("item" in event and event["item"].get("call_id") != streamed.item.get("call_id"))
            or (streamed.is_done and event["type"].endswith(".added"))
        ):
            streamed = _StreamedItem({"type": item_type})
            self._items.append(streamed)
            known |= dict.fromkeys([*keys, (item_type, None)], streamed)
        return streamed

    def build_body(self) -> Json:
        if self._response is None:
            raise build_stream_error()
        # Some hosts leave all or part of the output out of the final event.
        output = self._response.get("output") or []
        streamed = [item.join_fragments() for item in self._items]
        if not output or _count_values(streamed) > _count_values(output):
            output = streamed
        return self._response | {"output": output}


def _list_identifiers(event: Json) -> list[object]:
    """llama.cpp sends no index: a delta has an `item_id`, and the item has it as one of its ids."""
    if "output_index" in event:
        return [event["output_index"]]
    item = event.get("item") or {}
    return list(filter(None, (event.get("item_id"), item.get("call_id"), item.get("id"))))


def _count_values(items: list[Json]) -> int:
    """Count the messages that have content, and the calls that have a name and arguments."""
    return sum(
        bool(
            item.get(_STREAMED_FIELDS[item["type"]]) and item.get("name", item["type"] == "message")
        )
        for item in items
        if item["type"] in _STREAMED_FIELDS
    )
