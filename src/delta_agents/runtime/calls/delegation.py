"""Subtasks: accepting a delegation, and funding it when it gets a slot."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from delta_agents import limits
from delta_agents.definitions.attachment import TEXT
from delta_agents.errors import (
    BudgetError,
    ConflictError,
    DeltaError,
    InvalidArgumentError,
    LimitError,
    format_unknown_name,
)
from delta_agents.governance import funding, scope
from delta_agents.governance.amount import ZERO, Amount
from delta_agents.governance.cost import Budget
from delta_agents.governance.ledger import Hold, Ledger, decode_budget, encode_budget
from delta_agents.governance.sizing import MIN_OUTPUT, PREFERRED_OUTPUT, compute_worst_case
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.task_spec import TaskSpec
from delta_agents.runtime.lifecycle.finalize import finish_subtask
from delta_agents.runtime.lifecycle.settlement import format_subtask_hold
from delta_agents.runtime.lifecycle.start import start_or_queue_goal
from delta_agents.runtime.prompts.context_access import get_view
from delta_agents.runtime.prompts.input_bounds import SentInput
from delta_agents.runtime.prompts.request_builder import MIN_RESULT_TOKENS, get_rates
from delta_agents.runtime.transaction.step import StepContext
from delta_agents.runtime.validation import check_size
from delta_agents.store.tasks import delegations
from delta_agents.store.tasks.delegations import Delegation
from delta_agents.store.teams import mail
from delta_agents.text import dump_json, load_json, replace_surrogates

_MEDIA_TOKENS = 5000
"""An estimate that only decides whether subtasks run concurrently. Each bounds its own input."""


@dataclass(frozen=True, slots=True)
class DelegationRequest:
    """The arguments of a delegation by a model, a workflow or an action."""

    call: int
    agent: str
    goal: str
    budget: Budget
    allow: Sequence[str] | None
    attachments: Sequence[str]
    sibling_refs: Collection[str] = ()
    """The references of all delegations made by this execution of an action."""
    is_guarded: bool = False
    """Whether `goal` has passed the agent's `on_goal` guardrails."""
    refusal: entries.TaskOutcome | None = None
    """Set if those refused it, so that no subtask starts."""


def accept_delegation(step: StepContext, ref: str, request: DelegationRequest) -> None:
    if request.refusal:
        _fail_delegation(step, ref, request.refusal, request.call, None)
        return
    try:
        task_spec = _build_task_spec(step, ref, request)
    except DeltaError as error:
        refuse_delegation(step, ref, error, request.call)
        return
    delegations.add_delegation(
        step.unit_of_work.tx, step.task, ref, request.agent, dump_json(task_spec)
    )
    step.append_entry(entries.Delegated(ref=ref, call_index=request.call, agent=request.agent))


def refuse_delegation(
    step: StepContext, ref: str, error: DeltaError, call_index: int | None = None
) -> None:
    outcome = entries.TaskOutcome(code="refused", reason=replace_surrogates(str(error)))
    _fail_delegation(step, ref, outcome, call_index, type(error).__name__)


def _fail_delegation(
    step: StepContext,
    ref: str,
    outcome: entries.TaskOutcome,
    call_index: int | None,
    error_class: str | None,
) -> None:
    entry = entries.SubtaskFinished(
        ref=ref,
        status="failed",
        outcome=outcome,
        call_index=call_index,
        error_class=error_class,
        cost=ZERO,
    )
    finish_subtask(step.unit_of_work, step.task, entry)


def _build_task_spec(step: StepContext, ref: str, request: DelegationRequest) -> TaskSpec:
    unit_of_work, task, own = step.unit_of_work, step.task, step.projection.task_spec
    settings = unit_of_work.services.settings
    unit_of_work.directory.get_delegate(task.agent, request.agent)
    if task.depth >= settings.max_depth:
        raise LimitError(
            f"this task is at the depth limit ({settings.max_depth}), so it cannot delegate."
        )
    if task.slot:
        raise ConflictError(
            "a deferred call cannot delegate; remove defer_approval from its action."
        )
    if not request.goal.strip():
        raise InvalidArgumentError("the goal is empty.")
    check_size(request.goal, "the goal", settings.max_payload_bytes)
    if funding.is_reachable(
        delegations.list_wait_edges(unit_of_work.tx, task.key), request.agent, task.agent
    ):
        raise ConflictError(
            f"{request.agent!r} is waiting for {task.agent!r}, so delegating to it would be a wait "
            "cycle. Do the work yourself, or answer with what you have."
        )
    task_spec = TaskSpec(
        agent=request.agent,
        goal=replace_surrogates(request.goal),
        budget=encode_budget(request.budget),
        scope=(
            own["scope"]
            if request.allow is None
            else scope.select_scope(own["scope"], request.allow, request.agent)
        ),
        parent_id=task.id,
        ref=ref,
    )
    if request.is_guarded and not request.attachments:  # The subtask guards its attachments.
        task_spec["guarded_for"] = request.agent
    if "deps" in own:
        task_spec["deps"], task_spec["deps_type"] = own["deps"], own["deps_type"]
    if request.attachments:
        held = own.get("attachments", [])
        names = {hold["name"] for hold in held}
        if missing := set(request.attachments) - names:
            raise InvalidArgumentError(format_unknown_name("attachment", min(missing), names))
        task_spec["attachments"] = [hold for hold in held if hold["name"] in request.attachments]
    if (interrupted := step.projection.subtasks.get(ref)) and interrupted.task_id:
        task_spec["retry_of"] = interrupted.task_id
    return task_spec


def fill_slots(step: StepContext) -> None:
    """Fund waiting delegations, oldest first, while there are slots and budget for them."""
    task = step.task
    while True:
        active = sum(hold.kind == "subtask" for hold in task.ledger.holds.values())
        open_slots = limits.SUBTASK_SLOTS - active
        if not open_slots or len(step.projection.open_subtasks) == active:
            return
        first, *others = delegations.list_delegations(step.unit_of_work.tx, task, False, open_slots)
        task_spec: TaskSpec = load_json(first.task_spec)
        try:
            budget = _grant_budget(step, task_spec, others, refunds_due=active > 0)
            if budget is None:
                return
            task_spec["budget"] = encode_budget(budget)
            placed = start_or_queue_goal(step.unit_of_work, task_spec, sender=task.agent)
        except DeltaError as error:
            refuse_delegation(step, first.ref, error)
            continue
        task.ledger.add_hold(
            format_subtask_hold(first.ref), Hold("subtask", first.agent, Amount.from_cost(budget))
        )
        message_id = placed.id if isinstance(placed, mail.MessageRow) else None
        delegations.mark_funded(step.unit_of_work.tx, task, first.ref, message_id)
        if message_id:
            step.append_entry(entries.SubtaskQueued(ref=first.ref, message_id=message_id))


def _grant_budget(
    step: StepContext, task_spec: TaskSpec, others: list[Delegation], refunds_due: bool
) -> Budget | None:
    """Return the subtask's budget, or None if it must wait for a sibling's refund."""
    ledger, profile = step.task.ledger, step.unit_of_work.directory.get_profile(task_spec["agent"])
    requested, reserve = decode_budget(task_spec["budget"]), _compute_parent_reserve(step)
    free = ledger.get_available(reserved=reserve)
    sibling_ids = [decode_budget(load_json(other.task_spec)["budget"]) for other in others]
    first_call = profile.first_call_tokens + len(task_spec["goal"].encode())
    for file in task_spec.get("attachments", ()):
        first_call += file["size"] if file["media_type"] == TEXT else _MEDIA_TOKENS

    budget = funding.allocate_budget(free, requested, sibling_ids)
    if not funding.covers_first_call(budget, requested, first_call, reserve):
        if refunds_due:
            return None
        budget = funding.allocate_budget(free, requested)
    budget = funding.cap_budget(budget, profile.own_budget)
    if shortfall := Ledger(free).find_shortfall(Amount.from_cost(budget)):
        if shortfall.mixes_currencies:
            raise BudgetError(shortfall.format_refusal("the subtask"))
        if refunds_due:
            return None
        raise BudgetError(
            f"the subtask asks for {shortfall.required} on the {shortfall.axis} axis, but only "
            f"{shortfall.limit} can be spared. Ask for less, or name no budget."
        )
    time_left = max(step.remaining_ms, 0)
    if budget.duration_ms is None or budget.duration_ms > time_left:
        return replace(budget, duration_ms=time_left)
    return budget


def _compute_parent_reserve(step: StepContext) -> Amount:
    """Return the budget that the parent reserves for its answer, regardless of subtask spend."""
    projection = step.projection
    if not projection.turn:  # A workflow that was sent directly has no model to answer.
        return Amount()
    model = step.agent.models[0] if step.agent.models else None
    tokens = projection.last_usage + PREFERRED_OUTPUT
    if model is None:
        return Amount(tokens)
    sent = SentInput(step, get_view(step), model, 0).bound_tokens
    results = sum(
        min(call.log_result().bound_tokens, MIN_RESULT_TOKENS) if call.done else MIN_RESULT_TOKENS
        for call in projection.turn
    )
    tokens = max(tokens, sent + results + MIN_OUTPUT)
    reserve = compute_worst_case(
        tokens - PREFERRED_OUTPUT, PREFERRED_OUTPUT, get_rates(model, tokens)
    )
    ledger = step.task.ledger
    latency_left = max((ledger.budget.latency_ms or 0) - ledger.spent.latency_ms, 0)
    return reserve.replace_latency(latency_left // 4)
