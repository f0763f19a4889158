"""Steps are undone once, newest first, and no stopped workflow leaves one without a decision."""

from collections.abc import Iterator
from typing import Any


class CompensationCheck:
    """Takes each entry of a chain of retries, in order."""

    def __init__(self) -> None:
        self._call_count = 0
        self._steps: dict[int, int | None] = {}
        """By each step's call, the undone call that it repeats, if any."""
        self._held: set[int] = set()
        self._pending: list[int] = []
        """The finished steps that can be undone, oldest first."""
        self._originals: dict[int, int] = {}
        """By compensating call, the call that it undoes."""
        self._undone: set[int] = set()
        """The calls that were undone, and whose steps have not finished again."""
        self._unknown: set[int] = set()
        self._running: set[int] = set()
        self._is_stuck = False

    def find_violations(self, kind: str, data: dict[str, Any]) -> Iterator[str]:
        match kind:
            case "model_reply":
                self._call_count += len(data.get("calls", ()))
            case "step_started":
                self._steps[self._call_count] = data.get("repeats")
                self._call_count += 1
                if self._undone and "repeats" not in data:
                    yield "continues the workflow past a step that was undone"
            case "compensation_held":
                self._held.add(data["call"])
            case "compensation_called":
                if self._pending[-1:] != [data["compensates"]]:
                    yield "undoes a step that is not the newest finished one"
                if self._unknown:
                    yield "undoes a step while the outcome of a later one is unknown"
                self._originals[self._call_count] = data["compensates"]
                self._call_count += 1
            case "call_started":
                self._running.add(data["call"])
            case "call_lost":
                self._running.discard(data["call"])
                if "unknown" in data and data["call"] in self._steps:
                    self._unknown.add(data["call"])
            case "call_resolved" if data["call"] in self._running:
                pass  # The late outcome of an earlier attempt. The running attempt decides.
            case "call_finished" | "call_resolved":
                self._running.discard(data["call"])
                self._unknown.discard(data["call"])
                if data.get("happened", True) and "error" not in data:
                    self._record_success(data["call"])
            case "approval_decided" if data["state"] == "rejected":
                self._remove_pending(self._originals.get(data["call"]))
            case "blocked":
                self._is_stuck = data.get("code") in ("compensation_failed", "no_worker")
            case "failed" | "aborted" | "workflow_finished":
                has_failed = kind != "workflow_finished" or "error" in data
                if has_failed and self._pending and not self._is_stuck:
                    yield "ends the workflow with a finished step that was not undone"
                self._pending, self._held, self._unknown = [], set(), set()
                if kind == "workflow_finished":
                    self._undone.clear()

    def _record_success(self, call: int) -> None:
        if call in self._held:
            self._held.remove(call)
            self._pending.append(call)
        self._undone -= {self._steps.get(call)}
        if (original := self._originals.pop(call, None)) is not None:
            self._remove_pending(original)
            self._undone.add(original)

    def _remove_pending(self, call: int | None) -> None:
        self._pending = [pending_call for pending_call in self._pending if pending_call != call]
