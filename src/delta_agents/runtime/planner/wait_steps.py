"""Running `Sleep` and `WaitForSignal` steps. Each wake-up checks the step's condition again."""

from delta_agents.definitions.workflows.wait_steps import WaitForSignal, WaitStep
from delta_agents.definitions.workflows.workflow import Workflow
from delta_agents.errors import InvalidArgumentError
from delta_agents.governance.gateway import RequireApproval
from delta_agents.governance.waits import Wait, WaitReason
from delta_agents.runtime.calls.admission import request_approval
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.call_state import Call, CallStatus, WorkflowState
from delta_agents.runtime.transaction.step import StepContext
from delta_agents.store.tasks import signal_rows
from delta_agents.text import load_json

_NO_RESULT = entries.CallResult(text="Done.", placeholder="none")


def advance_wait_step(step: StepContext, workflow_state: WorkflowState, call: Call) -> bool:
    """Start, continue or finish `call`. Returns False if the gateway must handle it instead."""
    workflow = step.agent.workflows.get(workflow_state.name)
    source = workflow.steps.get(workflow_state.step) if workflow else None
    if call.wait:
        _continue_wait(step, call, call.wait, source if isinstance(source, WaitForSignal) else None)
    elif workflow and isinstance(source, WaitStep) and call.state is CallStatus.NEW:
        _start_wait(step, workflow_state, call, workflow, source)
    else:
        return False
    return True


def _start_wait(
    step: StepContext,
    workflow_state: WorkflowState,
    call: Call,
    workflow: Workflow,
    source: WaitStep,
) -> None:
    now = step.unit_of_work.now
    if workflow_state.escalated and call.approved is None:
        request_approval(step, call, RequireApproval(workflow, {}, workflow_state.escalated))
    elif isinstance(source, WaitForSignal):
        due_at = None if source.timeout_ms is None else now + source.timeout_ms
        step.append_entry(
            entries.WaitStarted(call_index=call.n, signal=source.signal_name, due_at=due_at)
        )
    else:
        arguments = load_json(call.arguments)
        due_at = arguments["until"] if "until" in arguments else now + arguments["duration_ms"]
        step.append_entry(entries.WaitStarted(call_index=call.n, due_at=due_at))


def _continue_wait(
    step: StepContext, call: Call, started: entries.WaitStarted, source: WaitForSignal | None
) -> None:
    name, due_at = started.signal, started.due_at
    if name and (payload := _consume_signal(step, name, due_at, source)) is not None:
        result = entries.CallResult(text=payload, is_json=True)
    elif due_at is None or due_at > step.unit_of_work.now:
        wait = Wait(WaitReason.TIMER, "Sleeps.", due_at=due_at)
        if name:
            message = f"Waits for the signal {name!r}."
            wait = Wait(WaitReason.SIGNAL, message, due_at=due_at, subject=name)
        step.unit_of_work.start_wait(step.task, wait)
        return
    elif name and not (source and source.on_timeout == "continue"):
        result = entries.CallResult(
            text=f"The signal {name!r} did not arrive before its timeout.", is_error=True
        )
    else:
        result = _NO_RESULT
    step.task.recoveries = 0
    trust = None if result.is_error else entries.FROM_CALLER
    step.append_entry(
        entries.CallFinished(call_index=call.n, action=call.name, result=result, trust=trust)
    )


def _consume_signal(
    step: StepContext, name: str, due_at: int | None, source: WaitForSignal | None
) -> str | None:
    """The payload of the oldest valid signal that was sent by `due_at`."""
    tx, lineage = step.unit_of_work.tx, step.unit_of_work.get_lineage(step.task)
    task_ids = [task_id for task in lineage for task_id in (task.id, task.retry_of) if task_id]
    while signal := signal_rows.find_oldest(tx, step.task.tree, name, task_ids):
        if due_at is not None and signal.created_at > due_at:
            break
        signal_rows.mark_consumed(tx, signal)
        try:
            if source and source.signal_name == name:
                source.validate_payload(signal.payload)
        except InvalidArgumentError as error:
            step.append_entry(entries.SignalDiscarded(signal=name, reason=str(error)))
        else:
            return signal.payload
    return None
