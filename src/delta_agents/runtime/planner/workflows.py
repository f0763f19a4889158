"""Running a workflow, which replaces the model as the source of a task's next call."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

import pydantic

from delta_agents.definitions.result_values import ResultConverter
from delta_agents.definitions.schemas.function_signature import FunctionSignature
from delta_agents.definitions.schemas.signature import as_json, to_json_text
from delta_agents.definitions.workflows import workflow as declared
from delta_agents.definitions.workflows.wait_steps import WaitForSignal, WaitStep
from delta_agents.definitions.workflows.workflow import END, Delegate, Phase, Retry, Run, Workflow
from delta_agents.errors import DeltaError, InvalidArgumentError, format_unknown_name
from delta_agents.governance.ledger import Shortfall
from delta_agents.governance.status import Status
from delta_agents.governance.waits import Wait, WaitReason
from delta_agents.runtime.calls.admission import advance_calls, refuse_for_budget, start_workflow
from delta_agents.runtime.calls.check_context import StepCheckContext
from delta_agents.runtime.calls.compensation_holds import settle_failed_try
from delta_agents.runtime.calls.renaming import resolve_step_names
from delta_agents.runtime.journal import entries, model_text
from delta_agents.runtime.journal.call_state import Call, WorkflowState
from delta_agents.runtime.lifecycle import finalize, repeat_guards
from delta_agents.runtime.lifecycle.compensation import begin_compensation, has_steps_to_undo
from delta_agents.runtime.lifecycle.settlement import release_compensations
from delta_agents.runtime.planner.compensation import report_workflow_failure
from delta_agents.runtime.planner.wait_steps import advance_wait_step
from delta_agents.runtime.transaction.commands import Sleep
from delta_agents.runtime.transaction.step import (
    StepContext,
    TaskEnded,
    build_budget_failure,
    build_failure,
)
from delta_agents.text import dump_json, load_exact_json, replace_surrogates, truncate_text

T = TypeVar("T")
_RAN = ("allowed", "approved")


class _WorkflowError(Exception):
    """The workflow cannot continue."""


def begin_workflow(step: StepContext) -> None:
    """Start the workflow that the task was sent with."""
    task_spec, workflows = step.projection.task_spec, step.agent.workflows
    name = task_spec["workflow"]
    if name not in workflows:
        step.unit_of_work.start_wait(
            step.task,
            Wait(WaitReason.CODE_CHANGED, format_unknown_name("workflow", name, workflows)),
        )
        return
    workflow = workflows[name]
    if name not in step.tools.targets:
        missing = ", ".join(sorted(workflow.actions - step.tools.targets.keys()))
        raise build_failure(
            "out_of_scope", f"Workflow {name} needs actions out of scope: {missing}."
        )
    try:
        workflow.input.load_value(task_spec["input"], "input")
    except InvalidArgumentError as error:
        raise build_failure("invalid_input", f"Workflow {name} cannot start: {error}") from None
    need = StepCheckContext(step, Call(0, name, "")).compute_hold(workflow)
    if isinstance(need, Shortfall):
        raise refuse_for_budget(step, workflow, need)
    start_workflow(step, workflow, task_spec["input"], None)


def advance_workflow(step: StepContext, workflow_state: WorkflowState) -> None:
    if workflow_state.call and not workflow_state.call.done:
        if not advance_wait_step(step, workflow_state, workflow_state.call):
            advance_calls(step, (workflow_state.call,))
        return
    workflow = step.agent.workflows.get(workflow_state.name)
    changed = (
        _describe_definition_change(step, workflow_state, workflow)
        if workflow
        else "it is no longer defined"
    )
    if changed or workflow is None:
        reason = (
            f"Workflow {workflow_state.name} cannot go on: {changed}. "
            "Restore it and resume the task, or abort the task."
        )
        step.unit_of_work.start_wait(step.task, Wait(WaitReason.CODE_CHANGED, reason))
        return
    try:
        _start_next_step(step, workflow_state, workflow)
    except _WorkflowError as error:
        where = f"in phase {workflow_state.phase}" if workflow_state.phase else "to start"
        reason = replace_surrogates(f"Workflow {workflow_state.name} failed {where}: {error}")
        if workflow_state.caller is None:
            raise build_failure("workflow_failed", reason) from None
        if has_steps_to_undo(step.unit_of_work, step.task):
            outcome = entries.TaskOutcome(code="workflow_failed", reason=reason)
            begin_compensation(step.unit_of_work, step.task, None, outcome)
        else:
            report_workflow_failure(step, workflow_state, reason)


def _describe_definition_change(
    step: StepContext, workflow_state: WorkflowState, workflow: Workflow
) -> str | None:
    """Describe a deploy's change that would invalidate the position or rerun a finished step."""
    if workflow_state.phase and workflow_state.phase not in workflow.phases:
        return f"its phase {workflow_state.phase} is no longer defined"
    if workflow_state.checked_against is not workflow:
        resolve_step_names(step, workflow_state, workflow)
        yet_to_run = {
            other_step.action
            for other_step in workflow.steps.values()
            if other_step.name not in workflow_state.ran_in
        }
        for name, phase in workflow_state.ran_in.items():
            if name not in workflow.steps:
                called = workflow_state.results[name].name
                action = step.agent.actions.get(called) or step.agent.aliases.get(called)
                # A removed action may be any remaining step, under a new name.
                is_gone = not action and called != "delegate" and phase == workflow_state.phase
                if (action.name if action else called) in yet_to_run or (is_gone and yet_to_run):
                    return f"its finished step {name} seems to have been renamed"
            if workflow.phase_of.get(name, phase) != phase:
                return f"its finished step {name} has moved to another phase"
        reached = (
            {workflow_state.phase, *workflow_state.ran_in.values()}
            & workflow.phases.keys()
            & {*workflow_state.order}
        )
        then, now = (
            [phase_name for phase_name in order if phase_name in reached]
            for order in (workflow_state.order, workflow.phases)
        )
        if then != now:
            return "phases that it has been through have changed places"
        # A retried step may still finish under a former name.
        workflow_state.checked_against = None if workflow_state.call else workflow
    return None


def _start_next_step(step: StepContext, workflow_state: WorkflowState, workflow: Workflow) -> None:
    if workflow_state.phase is None:
        try:
            for teammate in sorted(workflow.teammates):
                step.unit_of_work.directory.get_delegate(step.task.agent, teammate)
        except DeltaError as error:
            raise _WorkflowError(str(error)) from None
        _enter_phase(step, workflow_state, next(iter(workflow.phases)))
        return
    phase = workflow.phases[workflow_state.phase]
    if workflow_state.call:
        if workflow_state.call.repeats:
            phase = workflow.phases[
                workflow.phase_of.get(workflow_state.step, workflow_state.phase)
            ]
        _handle_failure(step, workflow_state, phase, workflow_state.call)
        return
    if (undone_index := workflow_state.find_undone_index()) is not None:
        _repeat_undone_step(step, workflow_state, workflow, undone_index)
        return
    run = _call_user_function(
        step, "its input", lambda: _build_run_view(step, workflow_state, workflow)
    )
    for other_step in phase.steps:
        if other_step.name not in workflow_state.finished:
            subject = f"the arguments of step {other_step.name}"
            arguments = _call_user_function(
                step, subject, partial(_build_arguments, step, other_step, run)
            )
            step.append_entry(
                entries.StepStarted(
                    step=other_step.name, action=other_step.action, arguments=arguments
                )
            )
            return
    following = _call_user_function(step, "its branch", lambda: workflow.after(phase, run))
    if following == END:
        _finish_workflow(step, workflow_state, workflow, run)
    else:
        _enter_phase(step, workflow_state, following)


def _repeat_undone_step(
    step: StepContext, workflow_state: WorkflowState, workflow: Workflow, index: int
) -> None:
    """Its arguments are computed from the results before it, some of which are new."""
    name, undone = workflow_state.history[index]
    if (source := workflow.steps.get(name)) is None:
        raise _WorkflowError(f"step {name} was undone, and is no longer defined.")
    earlier = replace(workflow_state, results=dict(workflow_state.history[:index]))
    run = _call_user_function(step, "its input", lambda: _build_run_view(step, earlier, workflow))
    subject = f"the arguments of step {name}"
    arguments = _call_user_function(step, subject, partial(_build_arguments, step, source, run))
    step.append_entry(
        entries.StepStarted(step=name, action=source.action, arguments=arguments, repeats=undone.n)
    )


def _enter_phase(step: StepContext, workflow_state: WorkflowState, phase: str) -> None:
    most = step.unit_of_work.services.settings.max_steps
    if workflow_state.visits.get(phase, 0) >= most:
        reason = (
            f"Workflow {workflow_state.name} entered phase {phase} "
            f"{most:,} times, which is max_steps."
        )
        raise build_failure("step_limit", reason)
    step.task.phase = phase
    step.append_entry(entries.PhaseStarted(phase=phase))


def _handle_failure(
    step: StepContext, workflow_state: WorkflowState, phase: Phase, failed: Call
) -> None:
    policy, problem = (
        phase.on_failure,
        f"step {workflow_state.step}: {truncate_text(failed.result, 500)}",
    )
    escalation_reason = None
    if failed.verdict not in _RAN:  # The same call would be refused again.
        raise _WorkflowError(problem)
    if workflow_state.failures <= policy.times:
        if _wait_for_backoff(step, workflow_state, policy, failed):
            return
    elif policy.then == "escalate":
        escalation_reason = (
            f"Workflow {workflow_state.name} failed at {problem} Approve to try it again."
        )
    else:
        raise _WorkflowError(problem)
    step.append_entry(
        entries.StepStarted(
            step=workflow_state.step,
            action=failed.name,
            arguments=failed.arguments,
            escalation_reason=escalation_reason,
            repeats=failed.repeats.n if failed.repeats else None,
        )
    )
    settle_failed_try(step, failed, step.projection.calls[-1])


def _wait_for_backoff(
    step: StepContext, workflow_state: WorkflowState, policy: Retry, failed: Call
) -> bool:
    """Returns False once the backoff is over. Its end is journaled, so a restart continues it."""
    attempt_key, now = ("step", failed.n), step.unit_of_work.now
    delay_ms = policy.backoff_ms * 2 ** min(workflow_state.failures - 1, 30)
    if failed.retry_at is not None:
        delay_ms = min(delay_ms, failed.retry_at - now)  # The wall clock may have moved backwards.
    if delay_ms <= 0 or attempt_key in step.finished_waits:
        return False
    if delay_ms >= step.remaining_ms:
        subject = (
            f"waiting to retry step {workflow_state.step} ({truncate_text(failed.result, 500)})"
        )
        raise build_budget_failure(step.task, step.get_time_shortfall(delay_ms), subject)
    if failed.retry_at is None:
        step.append_entry(entries.BackoffStarted(call_index=failed.n, retry_at=now + delay_ms))
    step.commands.append(Sleep(attempt_key, delay_ms / 1000))
    return True


def _finish_workflow(
    step: StepContext, workflow_state: WorkflowState, workflow: Workflow, run: Run
) -> None:
    last = next(reversed(workflow_state.results.values()), None)
    text, is_json = "null", True
    if last and last.form in ("text", "json"):
        text, is_json = last.result, last.form == "json"
    if output := workflow.output:
        value = _call_user_function(step, "its output", lambda: output(run))
        is_json = not isinstance(value, str)
        text = (
            _call_user_function(step, "its output", lambda: _encode_output(value))
            if is_json
            else replace_surrogates(value)
        )
    task = step.task
    cost = task.ledger.spent.minus(workflow_state.spent_before) if not task.retry_of else None
    duration = max(
        task.elapsed_ms(step.unit_of_work.task_time_ms) - workflow_state.elapsed_before, 0
    )
    step.cost_samples.append(
        step.estimator.describe_call(workflow, duration, cost, raised=False, failed=False)
    )
    if workflow_state.caller is None:
        raise TaskEnded(
            Status.COMPLETED,
            entries.TaskOutcome(output=text, workflow=workflow_state.name, is_json=is_json),
        )
    task.phase = None
    release_compensations(step.unit_of_work, task)
    if task.guarded:  # A subtask may have completed with a call unresolved.
        effects = repeat_guards.iter_started_calls(
            step.unit_of_work, task, workflow_state.first_call
        )
        text += model_text.format_effects(
            finalize.describe_effects([c for c in effects if c.outcome == "unknown"])
        )
    step.append_entry(
        entries.WorkflowFinished(
            workflow=workflow_state.name, result=entries.CallResult(text=text, is_json=is_json)
        )
    )


def _encode_output(value: Any) -> str:
    """The steps have had their effects, so a value of an unknown type must not fail the task."""
    converter = ResultConverter(lambda file: f"[Attachment {file.name} is not shown.]")
    data = converter.convert_value(value)
    if converter.is_truncated:
        raise _WorkflowError("its output has an iterator with more items than a result may have.")
    return dump_json(data)


def _call_user_function[T](step: StepContext, subject: str, function: Callable[[], T]) -> T:
    """Run a user's function. As with actions, only the type of its exception is stored."""
    try:
        return function()
    except _WorkflowError:
        raise
    except Exception as error:
        step.unit_of_work.services.errors.report_error(
            error, f"{subject} in a workflow of {step.task.agent}", step.unit_of_work.after_commit
        )
        raise _WorkflowError(f"working out {subject} raised {type(error).__name__}.") from None


def _build_run_view(step: StepContext, workflow_state: WorkflowState, workflow: Workflow) -> Run:
    def get_step_result(name: str) -> Any:
        call = workflow_state.results[name]
        if call.form == "unstorable":
            raise _WorkflowError(
                f"the result of step {name} is not JSON, or is too large to store."
            )
        if call.form != "json":
            return call.result if call.form == "text" else None
        adapter = _get_result_type(step, workflow.steps.get(name))
        if adapter:
            with suppress(pydantic.ValidationError):  # The value may not match the annotation.
                return adapter.validate_json(call.result)
        return load_exact_json(call.result)

    return Run(
        workflow.input.load_value(workflow_state.input, "input"),
        workflow_state.results.keys(),
        get_step_result,
    )


def _get_result_type(step: StepContext, source: declared.Step | Delegate | WaitStep | None) -> Any:
    if isinstance(source, WaitStep):
        return source.payload.validator if isinstance(source, WaitForSignal) else None
    if isinstance(source, Delegate):
        member = step.unit_of_work.services.agents.get(source.agent)
        return member and member.agent.output and member.agent.output.validator
    action = step.agent.actions.get(source.action) if source else None
    if action and isinstance(action.signature, FunctionSignature):
        return _get_return_adapter(action.signature)
    return None


@cache
def _get_return_adapter(signature: FunctionSignature) -> pydantic.TypeAdapter[Any] | None:
    with suppress(pydantic.PydanticUserError):
        return pydantic.TypeAdapter(signature.returns or Any)
    return None


def _build_arguments(
    step: StepContext, source: declared.Step | Delegate | WaitStep, run: Run
) -> str:
    if isinstance(source, WaitStep):
        try:
            return dump_json(source.build_arguments(run))
        except InvalidArgumentError as error:
            raise _WorkflowError(f"{error}.") from None
    if isinstance(source, Delegate):
        files = step.projection.task_spec.get("attachments", ()) if source.attachments else ()
        return to_json_text(
            {
                "agent": source.agent,
                "goal": source.goal(run) if callable(source.goal) else source.goal,
                "budget": source.budget,
                "allow": source.allow,
                "attachments": [file["name"] for file in files],
            }
        )
    if source.arguments is not None:
        return to_json_text(
            source.arguments(run) if callable(source.arguments) else source.arguments
        )
    given, action = as_json(run.input), step.agent.actions[source.action]
    expected = action.spec.parameters.get("properties", ())
    fields = dict(given) if isinstance(given, Mapping) else {}
    if isinstance(run.input, pydantic.BaseModel):  # A parameter may use a field's name or alias.
        fields |= dict(run.input)
    return to_json_text({name: fields[name] for name in expected if name in fields})
