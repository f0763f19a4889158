"""The result of a replay, and how its calls differ from the recorded ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any, Literal

from delta_agents.engine.replay.recording import CallOutcome, RecordedCall
from delta_agents.governance.cost import Cost
from delta_agents.records import Result
from delta_agents.text import canonicalize_json, truncate_text

DIVERGED = "replay_diverged"
_QUOTED_LENGTH = 300


@dataclass(frozen=True, slots=True)
class CallSummary:
    """One call of a recorded run or of a replay."""

    agent: str
    action: str
    arguments: str
    outcome: CallOutcome
    needed_approval: bool
    result: str | None

    def __str__(self) -> str:
        approval = ", needed approval" if self.needed_approval else ""
        arguments = truncate_text(self.arguments, _QUOTED_LENGTH)
        return f"{self.agent}.{self.action}({arguments}) [{self.outcome}{approval}]"


@dataclass(frozen=True, slots=True)
class CallComparison:
    """A recorded call and its counterpart in the replay. One of them may be missing."""

    change: Literal["same", "changed", "added", "removed"]
    recorded: CallSummary | None
    replayed: CallSummary | None

    def __str__(self) -> str:
        if self.change == "changed":
            return f"changed: {self.recorded} -> {self.replayed}"
        return f"{self.change}: {self.replayed or self.recorded}"


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplayResult[Output = Any](Result[Output]):
    """A `Result` whose `task_id` is that of the recorded task.

    `spent` includes the cost of the recorded calls and replies that were reused, so that it is
    comparable with `recorded.spent`.
    """

    recorded: Result
    calls: tuple[CallComparison, ...]
    billed: Cost
    """What the replay's own model requests cost. Spend reports have it, and no account does."""
    is_output_changed: bool
    differences: tuple[str, ...]
    """One line per difference in status, calls and answer. Empty if there is none."""

    @property
    def has_diverged(self) -> bool:
        return self.code == DIVERGED


def compare_calls(
    recorded: Sequence[RecordedCall],
    replayed: Sequence[RecordedCall],
    matches: Mapping[str, RecordedCall],
) -> tuple[CallComparison, ...]:
    """`matches` has the recorded call whose result a replayed call got, by the latter's id."""
    old_keys = list(map(_get_identity, recorded))
    new_keys = [_get_identity(matches.get(call.id, call)) for call in replayed]
    comparisons = []
    opcodes = SequenceMatcher(None, old_keys, new_keys, autojunk=False).get_opcodes()
    for tag, old_start, old_end, new_start, new_end in opcodes:
        unpaired = list(map(_summarize_call, replayed[new_start:new_end]))
        for old in map(_summarize_call, recorded[old_start:old_end]):
            if unpaired and (
                tag == "equal" or (unpaired[0].agent, unpaired[0].action) == (old.agent, old.action)
            ):
                new = unpaired.pop(0)
                is_same = tag == "equal" and (
                    (old.outcome, old.needed_approval) == (new.outcome, new.needed_approval)
                )
                comparisons.append(CallComparison("same" if is_same else "changed", old, new))
            else:
                comparisons.append(CallComparison("removed", old, None))
        comparisons += [CallComparison("added", None, new) for new in unpaired]
    return tuple(comparisons)


def list_differences(
    recorded: Result, replayed: Result, calls: Sequence[CallComparison], is_output_changed: bool
) -> tuple[str, ...]:
    lines = []
    if (recorded.status, recorded.code) != (replayed.status, replayed.code):
        reason = f": {replayed.reason}" if replayed.reason else ""
        lines.append(f"status: {format_status(recorded)} -> {format_status(replayed)}{reason}")
    lines += [str(call) for call in calls if call.change != "same"]
    if is_output_changed:
        old, new = (truncate_text(repr(r.output), _QUOTED_LENGTH) for r in (recorded, replayed))
        lines.append(f"answer: {old} -> {new}")
    return tuple(lines)


def format_status(result: Result) -> str:
    return f"{result.status} ({result.code})" if result.code else str(result.status)


def format_cost(cost: Cost) -> str:
    amounts = [str(money) for money in (cost.money, *cost.other_money) if money]
    return ", ".join([f"{cost.tokens:,} tokens", *amounts])


def _get_identity(call: RecordedCall) -> tuple[str, str, str]:
    return call.agent, call.action, canonicalize_json(call.arguments)


def _summarize_call(call: RecordedCall) -> CallSummary:
    text = call.result["result"] if call.result else None
    return CallSummary(
        call.agent, call.action, call.arguments, call.outcome, call.needed_approval, text
    )
