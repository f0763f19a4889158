"""The task state that the gateway's checks read."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from delta_agents.definitions.action import Action, CallTarget
from delta_agents.definitions.workflows.workflow import Workflow
from delta_agents.errors import InvalidArgumentError
from delta_agents.governance.amount import ZERO, Amount
from delta_agents.governance.cost import Budget
from delta_agents.governance.gateway import Arguments, Refuse
from delta_agents.governance.ledger import COUNTED_AXES, Ledger, Shortfall
from delta_agents.runtime.calls.builtin_calls import BuiltinTarget
from delta_agents.runtime.calls.compensation_holds import (
    estimate_compensation,
    find_reserved_amount,
)
from delta_agents.runtime.journal import deps
from delta_agents.runtime.journal.call_state import Call, ToolUsage
from delta_agents.runtime.journal.projection import TaskProjection
from delta_agents.runtime.lifecycle import repeat_guards
from delta_agents.runtime.provenance.argument_check import explain_untrusted_arguments
from delta_agents.runtime.transaction.step import StepContext
from delta_agents.store.tasks.task import Task


class StepCheckContext:
    __slots__ = ("call", "step")

    def __init__(self, step: StepContext, call: Call) -> None:
        self.step = step
        self.call = call

    @property
    def in_scope(self) -> Mapping[str, CallTarget]:
        tools = self.step.tools
        return tools.hidden if self.call.name in tools.hidden else tools.targets

    def iter_successful_calls(self, name: str) -> Iterator[Arguments]:
        action = self.step.agent.actions[name]
        successes = self.step.projection.successes
        for call in chain.from_iterable(
            reversed(successes.get(other_name, ())) for other_name in action.names
        ):
            if call.parsed is None:
                with suppress(InvalidArgumentError):  # Its schema has changed since.
                    call.parsed = action.parse(call.arguments)
            if call.parsed is not None:
                yield call.parsed

    def find_missing_deps(self, target: CallTarget) -> str | None:
        deps_type = getattr(target.signature, "deps_type", None)
        if deps_type is None or deps.matches_annotation(
            self.step.projection.task_spec.get("deps", "null"), deps_type
        ):
            return None
        return f"deps of type {getattr(deps_type, '__name__', deps_type)}, from send(deps=)"

    def get_approval_reason(self, target: CallTarget, arguments: Arguments) -> str | None:
        if target.approval_callback and self.call.approval_reason is not None:
            return self.call.approval_reason
        return target.why_approval(arguments)

    def get_excess_risk(self, target: CallTarget) -> str | None:
        if not isinstance(target, Action) or target.read_only:
            return None
        services = self.step.unit_of_work.services
        risk = self.step.estimator.get_risk(self.step.unit_of_work.tx, target)
        if risk < services.settings.risk_threshold:
            return None
        cause = "" if risk == target.risk else ", because its recent calls keep failing"
        return f"{target.name} has risk {risk}{cause}"

    def compute_hold(self, target: CallTarget) -> Amount | Shortfall | Refuse:
        if isinstance(target, BuiltinTarget):
            return ZERO
        if (reserved := find_reserved_amount(self.step, self.call)) is not None:
            return reserved
        step, ledger = self.step, self.step.task.ledger
        required_cost, required_ms = step.estimator.estimate_hold(
            step.unit_of_work.tx, target, step.task.currency
        )
        if isinstance(target, Action) and (limit := self._check_tool_limit(target, required_cost)):
            text = f"{target.name} has used up its {limit} for this task. Go on without it."
            return Refuse("tool_budget", text)
        if required_ms > step.remaining_ms:
            return step.get_time_shortfall(math.ceil(required_ms))
        compensation = estimate_compensation(step, self.call, target)
        total = required_cost.plus(compensation.amount) if compensation else required_cost
        return (total is not ZERO and ledger.find_shortfall(total)) or required_cost

    def explain_untrusted_arguments(self, target: CallTarget, arguments: Arguments) -> str | None:
        if isinstance(target, Action) and (target.trusted_arguments or target.trusted_links):
            return explain_untrusted_arguments(self.step, self.call, target, arguments)
        return None

    def get_repeat_reason(self, target: CallTarget, arguments: Arguments) -> str | None:
        step, workflow_state = self.step, self.step.projection.workflow_state
        if workflow_state and workflow_state.call is self.call and workflow_state.escalated:
            return workflow_state.escalated
        if step.task.guarded and (
            reason := repeat_guards.check_unresolved(step.unit_of_work, step.task, target)
            or repeat_guards.get_approval_reason(step.unit_of_work, step.task, target, arguments)
        ):
            return reason
        is_deferrable = isinstance(target, Action) and target.defer_approval
        if is_deferrable and (
            reason := repeat_guards.check_deferred(step.unit_of_work, step.task, self.call, target)
        ):
            return reason
        if (
            len(step.projection.turn) > 1
            and self.call.tool_call
            and not self._is_repeatable(target)
        ):
            return repeat_guards.check_duplicate(step.projection.turn, self.call, target)
        return None

    def _is_repeatable(self, target: CallTarget) -> bool:
        if isinstance(target, Workflow):
            actions = self.step.agent.actions
            return not target.teammates and all(actions[name].idempotent for name in target.actions)
        return not isinstance(target, Action) or target.idempotent

    def _check_tool_limit(self, tool: Action, required_cost: Amount) -> str | None:
        budget = tool.budget
        if budget is None and tool.max_calls is None:
            return None
        usage = self.step.projection.tool_usage.get(tool.name) or ToolUsage()
        if tool.max_calls is not None and usage.calls >= tool.max_calls and not self.call.admitted:
            return "allowance of calls"
        if budget is None:
            return None
        remaining = Ledger(budget, usage.cost).get_remaining(usage.duration_ms)
        is_exhausted = any(getattr(remaining, axis) == 0 for axis in (*COUNTED_AXES, "duration_ms"))
        if is_exhausted or (remaining.money and not remaining.money.value):
            return "budget"
        tool_ledger = build_tool_ledger(self.step.task, self.step.projection, tool.name, budget)
        return "budget" if tool_ledger.find_shortfall(required_cost) else None


def build_tool_ledger(task: Task, projection: TaskProjection, name: str, budget: Budget) -> Ledger:
    """The ledger of a tool's own budget in a task. Timeouts enforce its latency."""
    running = {ref: hold for ref, hold in task.ledger.holds.items() if hold.name == name}
    usage = projection.tool_usage.get(name) or ToolUsage()
    return Ledger(replace(budget, latency_ms=None), usage.cost, running)
