"""Plans one step: settle the completed commands, then start the next ones."""

from collections.abc import Mapping
from dataclasses import dataclass

from delta_agents.governance.status import Status
from delta_agents.governance.waits import WaitReason, should_return
from delta_agents.models.base import Model
from delta_agents.runtime.calls import delegation
from delta_agents.runtime.calls.admission import advance_calls, settle_call
from delta_agents.runtime.calls.delegation import DelegationRequest
from delta_agents.runtime.lifecycle.compensation import block_compensation
from delta_agents.runtime.lifecycle.repeat_guards import guard_skipped_calls
from delta_agents.runtime.lifecycle.settlement import interrupt_calls
from delta_agents.runtime.lifecycle.terminate import end_task, fail_task
from delta_agents.runtime.planner import compensation, turns
from delta_agents.runtime.planner.deferred_calls import advance_deferred_call
from delta_agents.runtime.planner.replies import explain_missing_usage
from delta_agents.runtime.transaction.commands import (
    Command,
    InvokeAction,
    RequestModel,
    WaitCommand,
)
from delta_agents.runtime.transaction.step import (
    StepContext,
    TaskEnded,
    TaskReleased,
    build_failure,
    format_exhaustion,
)
from delta_agents.runtime.transaction.task_clock import stop_clock
from delta_agents.store.tasks.task import Task
lazy from delta_agents.runtime.planner import workflows


@dataclass(slots=True)
class StepInput:
    """A runner's input since its last commit."""

    completed_commands: list[Command]
    late_commands: list[Command]
    finished_wait: WaitCommand | None
    """The wait command that is still in progress, if any."""
    permit: Model | None
    delegation_requests: Mapping[str, DelegationRequest]
    """The subtasks that a running action is waiting for."""
    deadline_passed: bool
    draining: bool
    abandoning: bool
    fault: str | None
    """The type of an exception that the previous attempt at this step raised."""


def advance_task(step: StepContext, step_input: StepInput) -> None:
    unit_of_work, task = step.unit_of_work, step.task
    if step_input.fault:
        fail_task(
            unit_of_work,
            task,
            "internal_error",
            f"The engine raised {step_input.fault}; see its log.",
        )
        return
    for command in step_input.completed_commands:
        if isinstance(command, RequestModel):
            turns.settle_turn(step, command)
        elif isinstance(command, InvokeAction):
            settle_call(step, command)
    if step_input.deadline_passed or step.remaining_ms <= 0:
        _fail_for_time(step)
        return
    if task.wait and task.wait.reason.policy.status is Status.WAITING:
        unit_of_work.clear_wait(task)  # The step starts it again if its condition still holds.
    try:
        if not task.is_compensating:
            _check_overrun(step)
        for command in step_input.completed_commands:
            if command.failure:
                raise build_failure(*command.failure)
        if task.status is not Status.PAUSED:
            (_choose_and_review if step.gates else _choose_next_step)(step, step_input)
    except TaskReleased:
        return
    except TaskEnded as ended:
        if task.is_compensating:
            block_compensation(unit_of_work, task, ended.outcome.reason)
        else:
            end_task(unit_of_work, task, ended.status, explain_missing_usage(step, ended.outcome))
    if task.owner is None:
        return
    if not step.commands or isinstance(step.commands[0], WaitCommand):
        _wait_or_release(step, step_input)


def _choose_and_review(step: StepContext, step_input: StepInput) -> None:
    while not step.commands:
        try:
            _choose_next_step(step, step_input)
            return
        except TaskEnded as end:
            reviewed: TaskEnded | None = end
        for gate in step.gates:
            if reviewed and reviewed.status is Status.COMPLETED:
                reviewed = gate.review_completion(step, reviewed)
        if reviewed:
            raise reviewed


def _choose_next_step(step: StepContext, step_input: StepInput) -> None:
    task, projection = step.task, step.projection
    if step_input.delegation_requests:
        _accept_delegations(step, step_input.delegation_requests)
    while True:
        seq = task.seq
        is_busy = bool(
            projection.open_subtasks or task.ledger.has_pending_work or step_input.finished_wait
        )
        if projection.compensation:
            if not (step_input.draining or step_input.finished_wait):
                compensation.advance_compensation(step, projection.compensation)
        elif projection.answer is not None and not (projection.unfinished or is_busy):
            turns.complete_with_answer(step, projection.answer)
        elif step_input.draining or step_input.finished_wait:
            return
        elif step.gates and any(gate.defer_planning(step) for gate in step.gates):
            pass
        elif workflow_state := projection.workflow_state:
            if not is_busy or (workflow_state.call and not workflow_state.call.done):
                workflows.advance_workflow(step, workflow_state)
        elif task.slot:
            advance_deferred_call(step)
        elif projection.unfinished:
            advance_calls(step, projection.turn)
        elif "workflow" in projection.task_spec:
            workflows.begin_workflow(step)
        elif not is_busy:
            turns.take_turn(step)
        if task.owner is None:
            return
        if projection.open_subtasks:
            delegation.fill_slots(step)
        if task.seq == seq or step.commands:
            return


def _accept_delegations(step: StepContext, requests: Mapping[str, DelegationRequest]) -> None:
    projection = step.projection
    for ref, request in requests.items():
        if ref not in projection.open_subtasks and not projection.is_subtask_finished(ref):
            call = projection.calls[request.call]
            if not call.rerun or guard_skipped_calls(
                step.unit_of_work, step.task, call, request.sibling_refs
            ):
                delegation.accept_delegation(step, ref, request)


def _wait_or_release(step: StepContext, step_input: StepInput) -> None:
    """With nothing new to start, wait for what is in flight, or else release the task."""
    unit_of_work, task = step.unit_of_work, step.task
    in_flight = task.ledger.has_call_in_flight
    is_halted = step_input.draining or task.status is Status.PAUSED
    # An action that waits for its own subtasks is idempotent, and will rejoin them.
    awaits_subtasks = any(
        is_halted or not step.projection.is_subtask_finished(ref)
        for ref in step_input.delegation_requests
    )
    if in_flight and (step_input.abandoning or (step_input.draining and awaits_subtasks)):
        interrupt_calls(unit_of_work, task, "its engine closed", task.owner)
        in_flight = False
    elif in_flight and awaits_subtasks and _may_wait_for_days(task):
        interrupt_calls(unit_of_work, task, "its subtask is waiting", task.owner)
        in_flight = False
    command = step.commands[0] if step.commands else step_input.finished_wait
    if in_flight and not awaits_subtasks and not command:
        return
    reason = task.wait.reason if task.wait else WaitReason.SUBTASKS
    if awaits_subtasks and (in_flight or (command and not is_halted)):
        reason = WaitReason.ACTION_SUBTASKS
    elif isinstance(command, WaitCommand) and (in_flight or not is_halted):
        reason = command.reason
    if reason.policy.keeps_runner:
        if not reason.policy.clock_runs:
            stop_clock(unit_of_work, task, unit_of_work.task_time_ms)
        return
    unit_of_work.release_task(task)
    if step_input.draining and not task.wait:
        unit_of_work.offer_task(task)


def _may_wait_for_days(task: Task) -> bool:
    return task.status is Status.WAITING and should_return(task.status, task.code)


def _check_overrun(step: StepContext) -> None:
    task = step.task
    if shortfall := task.ledger.find_shortfall():
        if shortfall.mixes_currencies:
            reason = (
                f"Wrong currency: a call reported {shortfall.spent}, but the budget is "
                f"{shortfall.limit}, and currencies never mix or convert."
            )
            raise build_failure("currency_mismatch", reason)
        sentence = f"a call cost more than was held for it. {shortfall.format_overrun()}"
        raise build_failure("budget_exhausted", format_exhaustion(task, shortfall.axis, sentence))


def _fail_for_time(step: StepContext) -> None:
    limiter = step.unit_of_work.get_task(step.task_clock.limiter)
    limit = limiter.ledger.budget.duration_ms
    sentence = f"the task ran for all of its {limit:,} ms on the duration_ms axis."
    fail_task(
        step.unit_of_work,
        limiter,
        "budget_exhausted",
        format_exhaustion(limiter, "duration_ms", sentence),
    )
