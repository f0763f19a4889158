"""Assertions on the calls, the output and the cost of a replay."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from pydantic_core import to_json
from pydantic_evals.evaluators import EvaluationReason, Evaluator, EvaluatorContext

from delta_agents.engine.replay.recording import Recording
from delta_agents.engine.replay.results import CallSummary, ReplayResult, format_cost, format_status
from delta_agents.governance.cost import Money
from delta_agents.runtime.builtins.catalog import BUILTIN_TOOLS
from delta_agents.text import load_json

type Context = EvaluatorContext[Recording, ReplayResult, Any]

_FREE_TEXT_TOOLS = {tool.name for tool in BUILTIN_TOOLS} - {"hand_off"}


_ReplayEvaluator = Evaluator[Recording, ReplayResult, Any]


def _build_verdict(is_passed: bool, failure_reason: str) -> EvaluationReason:
    return EvaluationReason(is_passed, None if is_passed else failure_reason)


@dataclass(repr=False)
class SameStatus(_ReplayEvaluator):
    """The replay ends with the recorded status and code."""

    def evaluate(self, ctx: Context) -> EvaluationReason:
        old, new = format_status(ctx.output.recorded), format_status(ctx.output)
        return _build_verdict(old == new, f"{old} -> {new}. {ctx.output.reason or ''}".strip())


@dataclass(repr=False)
class SameCalls(_ReplayEvaluator):
    """The replay makes the recorded calls of actions, tools and handoffs, in the same order.

    The engine's other tools are ignored, since a model words their arguments anew in each run.
    """

    def evaluate(self, ctx: Context) -> EvaluationReason:
        changes = [
            str(call)
            for call in ctx.output.calls
            if call.change != "same"
            and (summary := call.replayed or call.recorded)
            and summary.action not in _FREE_TEXT_TOOLS
        ]
        return _build_verdict(not changes, "; ".join(changes))


@dataclass(repr=False)
class Called(_ReplayEvaluator):
    """The replay calls `action` with at least these `arguments`: `times` times, or at all."""

    action: str
    arguments: dict[str, Any] | None = None
    times: int | None = None

    def get_default_evaluation_name(self) -> str:
        return f"Called({self.action})"

    def evaluate(self, ctx: Context) -> EvaluationReason:
        count = sum(self._is_match(call.replayed) for call in ctx.output.calls if call.replayed)
        is_passed = count > 0 if self.times is None else count == self.times
        expected = "at least 1" if self.times is None else self.times
        return _build_verdict(is_passed, f"{count} matching calls, expected {expected}")

    def _is_match(self, call: CallSummary) -> bool:
        if self.action not in (call.action, f"{call.agent}.{call.action}"):
            return False
        expected = load_json(to_json(self.arguments or {}).decode())
        try:
            return bool(expected.items() <= load_json(call.arguments).items())
        except ValueError, AttributeError:  # A model's arguments may not be a JSON object.
            return not expected


@dataclass(repr=False)
class SameOutput(_ReplayEvaluator):
    """The answer equals the recorded one."""

    def evaluate(self, ctx: Context) -> EvaluationReason:
        result = ctx.output
        return _build_verdict(not result.is_output_changed, "".join(result.differences[-1:]))


@dataclass(repr=False)
class OutputContains(_ReplayEvaluator):
    """The answer, or its JSON, has `text` in any case."""

    text: str

    def evaluate(self, ctx: Context) -> EvaluationReason:
        output = ctx.output.output
        answer = output if isinstance(output, str | None) else to_json(output).decode()
        is_passed = answer is not None and self.text.casefold() in answer.casefold()
        return _build_verdict(is_passed, f"the answer lacks {self.text!r}")


@dataclass(repr=False)
class MaxCost(_ReplayEvaluator):
    """The replay spends at most `tokens`, `money`, and `ratio` times the recorded tokens."""

    tokens: int | None = None
    money: Money | None = None
    ratio: float | None = None

    def evaluate(self, ctx: Context) -> EvaluationReason:
        spent, recorded = ctx.output.spent, ctx.output.recorded.spent
        amounts = {m.currency: m.value for m in (spent.money, *spent.other_money) if m}
        if self.money and spent.tokens and self.money.currency not in amounts:
            return EvaluationReason(False, f"the replay has no price in {self.money.currency}")
        is_passed = (
            (self.tokens is None or spent.tokens <= self.tokens)
            and (self.ratio is None or spent.tokens <= self.ratio * recorded.tokens)
            and (not self.money or amounts.get(self.money.currency, Decimal()) <= self.money.value)
        )
        reason = f"spent {format_cost(spent)}; the recorded task spent {format_cost(recorded)}"
        return _build_verdict(is_passed, reason)


EVALUATOR_TYPES = (Called, MaxCost, OutputContains, SameCalls, SameOutput, SameStatus)
