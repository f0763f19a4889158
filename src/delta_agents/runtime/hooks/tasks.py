"""The `before_task` and `after_task` hooks, and output validators."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from delta_agents.definitions.attachment import TEXT
from delta_agents.definitions.hooks.values import ModelRetry, Skip, TaskEnd
from delta_agents.definitions.schemas.signature import to_json_text
from delta_agents.errors import InvalidArgumentError
from delta_agents.governance.status import Status
from delta_agents.runtime.hooks.action_calls import is_valid_json
from delta_agents.runtime.hooks.caller import CallbackFailure, Caller, format_message
from delta_agents.runtime.hooks.goals import guard_goal_text
from delta_agents.runtime.journal import entries
from delta_agents.text import load_exact_json, replace_surrogates


async def prepare_task(goal_files: Sequence[bytes], caller: Caller) -> entries.TaskPrepared:
    spec = caller.task_spec
    goal, answer, file_texts = spec["goal"], None, {}
    if caller.callbacks.must_guard_goal(spec):
        goal = await guard_goal_text(caller, goal)
        for reference, data in zip(spec.get("attachments", ()), goal_files, strict=True):
            if reference["media_type"] == TEXT:
                text = await caller.guard_text("on_goal", original := data.decode())
                if text != original:
                    file_texts[reference["digest"]] = text
    for callback in caller.callbacks["before_task"]:
        value = await caller.call_hook(callback, goal, result_type=str | Skip | None)
        if isinstance(value, Skip):
            outcome = _encode_output(caller, callback.name, entries.TaskOutcome(), value.value)
            answer = await caller.guard_text("on_output", outcome.output or "")
            break
        goal = replace_surrogates(value or goal)
    return entries.TaskPrepared(
        goal=None if goal == spec["goal"] else goal, answer=answer, file_texts=file_texts or None
    )


async def review_output(
    outcome: entries.TaskOutcome, caller: Caller
) -> entries.TaskOutcome | entries.ValidationFailed:
    """Return the task's final outcome, or the reason that its model must answer again."""
    # A model's answer has passed `on_output` as a reply.
    guarded_output = None if outcome.workflow else outcome.output
    for validator in () if outcome.workflow else caller.callbacks.agent.agent.output_validators:
        try:
            value = await caller.call_hook(
                validator, _decode_output(caller, outcome), allows_retry=True
            )
        except ModelRetry as retry:
            text = f"Your answer was rejected: {format_message(retry)}\nAnswer again."
            return entries.ValidationFailed(text=text)
        if value is not None:
            outcome = _encode_output(caller, validator.name, outcome, value)
    for callback in caller.callbacks["after_task"]:
        value = await caller.call_hook(
            callback, TaskEnd(Status.COMPLETED, _decode_output(caller, outcome))
        )
        if (value := value.output if isinstance(value, TaskEnd) else value) is not None:
            outcome = _encode_output(caller, callback.name, outcome, value)
    if outcome.output == guarded_output:
        return outcome
    text = await caller.guard_text("on_output", outcome.output or "")
    if outcome.workflow:
        return replace(outcome, output=text, is_json=outcome.is_json and is_valid_json(text))
    _check_output_type(caller, "the on_output guardrail", "guardrail_tripped", text)
    return replace(outcome, output=text)


def _decode_output(caller: Caller, outcome: entries.TaskOutcome) -> Any:
    text, output_type = outcome.output or "", caller.callbacks.agent.agent.output
    if not outcome.is_json:
        return text
    return (
        output_type.load_value(text)
        if output_type and not outcome.workflow
        else load_exact_json(text)
    )


def _encode_output(
    caller: Caller, origin: str, outcome: entries.TaskOutcome, value: object
) -> entries.TaskOutcome:
    is_typed = not outcome.workflow and caller.callbacks.agent.agent.output is not None
    if isinstance(value, str) and not is_typed:
        return replace(outcome, output=replace_surrogates(value), is_json=False)
    if not (is_typed or outcome.workflow):
        reason = f"{origin} gave a {type(value).__name__} as the output, which must be a str."
        raise CallbackFailure("hook_failed", reason)
    if outcome.output is not None and value == _decode_output(caller, outcome):
        return outcome
    try:
        text = to_json_text(value)
    except ValueError:
        raise CallbackFailure("hook_failed", f"{origin} gave an output that is not JSON.") from None
    if is_typed:
        _check_output_type(caller, origin, "hook_failed", text)
    return replace(outcome, output=text, is_json=True)


def _check_output_type(caller: Caller, origin: str, code: str, text: str) -> None:
    if output_type := caller.callbacks.agent.agent.output:
        try:
            output_type.load_value(text)
        except InvalidArgumentError:
            reason = f"{origin} gave an output that is not of the agent's output_type."
            raise CallbackFailure(code, reason) from None
