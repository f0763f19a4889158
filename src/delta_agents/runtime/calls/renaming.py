"""Calls and workflow steps that were recorded under a name that a deploy has since changed."""

from delta_agents.definitions.workflows.workflow import Workflow
from delta_agents.governance.waits import Wait, WaitReason
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.call_state import Call, WorkflowState
from delta_agents.runtime.transaction.step import StepContext


def resolve_call_name(step: StepContext, call: Call) -> bool:
    """Follow an alias. Returns False, and blocks the task, if an accepted call has no action."""
    tools = step.tools
    if call.name in tools.targets or call.name in tools.hidden:
        return True
    action = step.agent.aliases.get(call.name)
    if action and action.name in tools.targets:
        step.append_entry(
            entries.CallRenamed(call_index=call.n, action=action.name, alias=call.name)
        )
        return True
    if call.approved is None and not call.admitted and call.tool_call is not None:
        return True  # The gateway returns a refusal to the model.
    reason = (
        f"A call of {call.name} cannot run, because agent {step.task.agent} no longer has it. "
        f"Restore it, or give the renamed action aliases=[{call.name!r}], and resume the task; "
        "or abort the task."
    )
    step.unit_of_work.start_wait(step.task, Wait(WaitReason.CODE_CHANGED, reason))
    return False


def resolve_step_names(
    step: StepContext, workflow_state: WorkflowState, workflow: Workflow
) -> None:
    """A step is named after its action by default, so renaming the action renames the step."""
    for name in [
        step_name for step_name in workflow_state.ran_in if step_name not in workflow.steps
    ]:
        action = step.agent.aliases.get(name)
        if action and action.name in workflow.steps and action.name not in workflow_state.ran_in:
            step.append_entry(entries.StepRenamed(step=action.name, alias=name))
