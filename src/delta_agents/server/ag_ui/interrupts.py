"""Approvals, questions and other waits as AG-UI interrupts, and the entries that resume them."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ag_ui import core
from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError
from pydantic_core import to_jsonable_python

from delta_agents.errors import ConflictError, InvalidArgumentError
from delta_agents.records import Approval, Result
from delta_agents.server.access.caller import Caller

type Operation = Callable[[], Awaitable[object]]


class Decision(BaseModel):
    model_config = ConfigDict(extra="forbid")

    approved: StrictBool
    reason: str | None = None
    edited_arguments: dict[str, Any] | None = Field(None, alias="editedArgs")


_DECISION_SCHEMA = Decision.model_json_schema()


def build_approval_interrupt(approval: Approval, tool_call_id: str | None) -> core.Interrupt:
    return core.Interrupt(
        id=approval.id,
        reason="tool_call" if tool_call_id else "confirmation",
        message=approval.why,
        tool_call_id=tool_call_id,
        response_schema=_DECISION_SCHEMA,
        expires_at=approval.expires_at.isoformat(),
        metadata={
            "agent": approval.agent,
            "action": approval.action,
            "arguments": to_jsonable_python(approval.arguments),
        },
    )


def list_interrupts(result: Result, approval_call_ids: Mapping[str, str]) -> list[core.Interrupt]:
    """The interrupts of a turn that has stopped without ending. There is at least one."""
    interrupts = [
        build_approval_interrupt(approval, approval_call_ids.get(approval.id))
        for approval in result.pending_approvals
    ]
    interrupts += [
        core.Interrupt(
            id=question.id,
            reason="input_required",
            message=question.text,
            response_schema={"type": "string"},
        )
        for question in result.questions
    ]
    return interrupts or [
        core.Interrupt(id=result.task_id, reason=f"delta:{result.code}", message=result.reason)
    ]


async def apply_resume_entries(
    caller: Caller, key: str, turn_id: str | None, entries: Sequence[core.ResumeEntry]
) -> None:
    """Validate and authorize every entry, then apply them.

    An entry has no effect unless its interrupt is open under `key`, so a run can be repeated.
    """
    delta, operations = caller.delta, list[Operation]()
    approvals = {approval.id: approval for approval in await delta.approvals(key=key)}
    open_questions = (await delta.wait(turn_id, timeout_ms=0)).questions if turn_id else ()
    questions = {question.id: question for question in open_questions}
    for entry in entries:
        approval, question = approvals.get(entry.interrupt_id), questions.get(entry.interrupt_id)
        if entry.status == "cancelled":
            # A deferred call's approval belongs to a task of its own, not to the turn.
            root_id = approval.root_id if approval else turn_id
            if root_id and (approval or question or entry.interrupt_id == turn_id):
                caller.require_permission("abort")
                operations.append(partial(caller.abort_goal, root_id))
        elif approval and entry.payload is not None:
            caller.require_permission("decide")
            operations.append(_prepare_decision(caller, approval.id, entry.payload))
        elif question:
            if not (isinstance(entry.payload, str) and entry.payload.strip()):
                raise InvalidArgumentError(
                    f"the payload for question {question.id} must be a string that is not empty"
                )
            operations.append(partial(delta.answer, question, entry.payload))
    for operation in operations:
        with suppress(ConflictError):  # Someone else decided first, and the run shows the outcome.
            await operation()


def _prepare_decision(caller: Caller, approval_id: str, payload: object) -> Operation:
    try:
        decision = Decision.model_validate(payload)
    except ValidationError:
        raise InvalidArgumentError(
            f"the payload for {approval_id} must be an object with a boolean `approved`, and "
            "optionally a string `reason` or an object `editedArgs`"
        ) from None
    if decision.approved:
        return partial(caller.approve_call, approval_id, decision.edited_arguments)
    return partial(caller.reject_call, approval_id, decision.reason)
