"""A tree's events as lines to read and as lanes of bars."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import accumulate, pairwise
from typing import Any

from delta_agents.governance.amount import Amount
from delta_agents.records import Event
from delta_agents.runtime.queries.compaction_text import describe_compaction
from delta_agents.server.console import formats
from delta_agents.server.console.plain_words import describe_code

_MAX_GAP_MS = 3000
"""A wait of days for a person would otherwise leave the work no width."""
_MIN_GAP_MS = 2
_START_KINDS = {
    "model_call": "model",
    "call_started": "action",
    "approval_requested": "person",
    "delegated": "subtask",
}
_END_KINDS = {
    "model_reply": "model",
    "model_error": "model",
    "call_finished": "action",
    "call_lost": "action",
    "approval_decided": "person",
    "subtask_finished": "subtask",
}
_TERMINAL_KINDS = ("completed", "failed", "aborted")


@dataclass(frozen=True, slots=True)
class Line:
    event: Event
    tone: str
    title: str
    subject: str
    detail: str
    cost: str


@dataclass(slots=True)
class Bar:
    kind: str
    start: float
    end: float

    @property
    def width(self) -> float:
        return self.end - self.start


@dataclass(slots=True)
class Lane:
    agent: str
    bars: list[Bar] = field(default_factory=list)


def build_lines(events: Sequence[Event]) -> list[Line]:
    lines = []
    for event in events:
        if words := _describe_event(event.kind, event.data):
            spent = Amount.from_stored(event.data.get("cost")).as_cost(
                event.data.get("duration_ms", 0)
            )
            lines.append(Line(event, *words, formats.format_cost(spent)))
    return lines


def build_lanes(events: Sequence[Event], now: datetime) -> list[Lane]:
    """One lane per task. Positions are percentages, and a bar that is still open ends at 100."""
    if not events:
        return []
    ended = events[-1].kind in _TERMINAL_KINDS and events[-1].task_id == events[0].task_id
    timestamps = [event.at for event in events] + ([] if ended else [now])
    gaps = [
        min(max((next_time - previous_time).total_seconds() * 1000, _MIN_GAP_MS), _MAX_GAP_MS)
        for previous_time, next_time in pairwise(timestamps)
    ]
    scale = 100 / (sum(gaps) or 1)
    by_task: dict[str, Lane] = {}
    unfinished: dict[str, dict[tuple[str, Any], Bar]] = {}
    for event, offset in zip(events, accumulate(gaps, initial=0), strict=False):
        positions = offset * scale
        lane = by_task.setdefault(event.task_id, Lane(event.agent))
        open_bars = unfinished.setdefault(event.task_id, {})
        call_ref = event.data.get("ref", event.data.get("call"))
        if kind := _START_KINDS.get(event.kind):
            open_bars[kind, call_ref] = Bar(kind, positions, 100)
            lane.bars.append(open_bars[kind, call_ref])
        elif bar := open_bars.pop((_END_KINDS.get(event.kind, ""), call_ref), None):
            bar.end = positions
        elif event.kind in _TERMINAL_KINDS:
            for bar in open_bars.values():
                bar.end = positions
    return list(by_task.values())


def _describe_event(kind: str, data: dict[str, Any]) -> tuple[str, str, str, str] | None:
    """Return an event's tone, title, subject and detail, or None if it is redundant."""
    action, by = data.get("action", ""), f" by {data['by']}" if data.get("by") else ""
    if description := describe_compaction(kind, data):
        return "quiet", description[0], "", description[1]
    match kind:
        case "model_call" if data.get("purpose") == "summary":
            return "model", "Summary requested", "", "The next model turn summarises old messages."
        case "model_call" if data.get("estimated"):
            detail = f"The worst case did not fit, so {data['bound']:,} input tokens were held."
            return "quiet", "Input size estimated", "", detail
        case "subtask_finished" if "task_id" not in data and "code" in data:
            # It never became a task, so no other event reports it.
            return "bad", "Subtask did not start", data["code"], data.get("reason", "")
        case "model_call" | "subtask_started" | "subtask_finished":
            return None
        case "created":
            return "quiet", "Started", "", data.get("goal", "")
        case "model_reply":
            calls = [f"{name} {arguments}" for _, name, arguments in data.get("calls", ())]
            reply_parts = [data.get("text", ""), data.get("invalid", ""), *calls]
            title = "Model reply, cut off" if data.get("stop") == "cut" else "Model reply"
            return "model", title, "", "\n".join(filter(None, reply_parts))
        case "model_error":
            return "bad", "Model error", "", data.get("error") or ""
        case "call_started":
            return "action", "Allowed", action, ""
        case "call_finished":
            tone, title = ("bad", "Failed") if "error" in data else ("action", "Finished")
            return tone, title, action, data.get("result", "")
        case "call_refused":
            return (
                "bad",
                f"Refused: {describe_code(data['check'])}",
                f"{action} ({data['check']})",
                data["text"],
            )
        case "call_lost":
            return "person", "Outcome unknown" if "unknown" in data else "Lost", action, data["why"]
        case "call_renamed" | "step_renamed":
            return "action", "Renamed", data.get("step") or data["action"], f"Was {data['alias']}."
        case "call_resolved":
            title = "Happened" if data.get("happened", True) else "Did not happen"
            return "person", title + (f", resolved{by}" if by else ""), "", data.get("result", "")
        case "approval_requested":
            return "person", "Needs approval", action, data["why"]
        case "approval_decided":
            edits = data.get("edited") and f"Edited to {data['arguments']}"
            tone = "good" if data["state"] == "approved" else "bad"
            return tone, data["state"].capitalize() + by, action, edits or data.get("reason") or ""
        case "delegated":
            return "subtask", "Delegated to", data["agent"], ""
        case "completed":
            return "good", "Completed", "", data.get("output") or ""
        case "failed" | "aborted":
            code = data.get("code", kind)
            return (
                "bad",
                f"{kind.capitalize()}: {describe_code(code)}",
                code,
                data.get("reason", ""),
            )
    subject = data.get("step") or data.get("phase") or data.get("workflow") or ""
    return "quiet", describe_code(kind), subject or data.get("code") or "", data.get("reason") or ""
