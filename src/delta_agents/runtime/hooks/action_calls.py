"""The `before_call` and `after_call` hooks, `on_result` guardrails and contextual approvals."""

from dataclasses import dataclass, replace
from typing import Any

from delta_agents.definitions.action import Action, CallTarget
from delta_agents.definitions.hooks.values import CallRequest, CallResponse, Refusal, Skip
from delta_agents.definitions.schemas.signature import to_json_text
from delta_agents.definitions.trust import ROOT
from delta_agents.errors import InvalidArgumentError
from delta_agents.runtime.calls.pipeline import Handler
from delta_agents.runtime.hooks.caller import (
    AgentCallbacks,
    CallbackFailure,
    Caller,
    format_message,
)
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.results import ResultEncoder
from delta_agents.runtime.registry.agents import ResolvedTools
from delta_agents.runtime.transaction.commands import InvokeAction
from delta_agents.runtime.worker.worker_context import RunnerHandle
from delta_agents.text import load_exact_json, replace_surrogates

_WITHHELD_RESULT = "The call ran, but a hook or guardrail withheld its result."


@dataclass(frozen=True, slots=True)
class PendingCall:
    """A copy of a call's state, which callbacks can read outside the transaction."""

    index: int
    target: CallTarget
    raw_arguments: str
    tools: ResolvedTools


async def prepare_call(call: PendingCall, caller: Caller) -> entries.Entry:
    """Return the entry that records what the hooks and the approval predicate decided."""
    name, raw_arguments = call.target.name, call.raw_arguments
    request = CallRequest(name, _parse_arguments(call.target, raw_arguments))
    initial_values = {key: to_json_text(value) for key, value in request.arguments.items()}
    for callback in caller.callbacks["before_call"]:
        try:
            value = await caller.call_hook(callback, request, result_type=CallRequest | Skip | None)
        except CallbackFailure as failure:
            if not isinstance(failure.__cause__, Refusal):
                raise
            text = f"Refused: {format_message(failure.__cause__)}"
            return entries.CallRefused(
                call_index=call.index, action=name, check="refused", text=text
            )
        if isinstance(value, Skip):
            result = await _guard_result(caller, _encode_result(caller, value.value))
            return entries.CallFinished(call_index=call.index, action=name, result=result)
        request = value or request
    changed_arguments = _encode_changes(call, request, initial_values)
    reason = None
    if (target := call.tools.targets.get(request.name)) and target.approval_callback:
        reason = await _evaluate_approval(caller, target, changed_arguments or raw_arguments)
    return entries.CallPrepared(
        call_index=call.index,
        action=replace_surrogates(request.name),
        arguments=changed_arguments,
        approval_reason=reason,
    )


def _parse_arguments(target: CallTarget, raw_arguments: str) -> dict[str, Any]:
    parse = target.parse if isinstance(target, Action) else load_exact_json
    return dict(parse(raw_arguments or "{}"))


def _encode_changes(
    call: PendingCall, request: CallRequest, initial_values: dict[str, str]
) -> str | None:
    """Return the JSON arguments of a changed call. Unchanged ones stay as the model wrote them."""
    if not (isinstance(request.name, str) and isinstance(request.arguments, dict)):
        reason = "The before_call hook must return a call with a str name and dict arguments."
        raise CallbackFailure("hook_failed", reason)
    try:
        values = {key: to_json_text(value) for key, value in request.arguments.items()}
    except ValueError:
        reason = "The before_call hook returned arguments that cannot be encoded as JSON."
        raise CallbackFailure("hook_failed", reason) from None
    if (request.name, values) == (call.target.name, initial_values):
        return None
    written = load_exact_json(call.raw_arguments or "{}")
    arguments = {
        key: written[key]
        if key in written and text == initial_values.get(key)
        else request.arguments[key]
        for key, text in values.items()
    }
    return to_json_text(arguments)


async def _evaluate_approval(caller: Caller, target: CallTarget, raw_arguments: str) -> str | None:
    """Return why approval is required, or "" if it is not. A predicate that fails requires it."""
    assert target.approval_callback
    try:
        verdict = await caller.call_hook(target.approval_callback, target.parse(raw_arguments))
        return target.describe_approval_verdict(verdict) or ""
    except InvalidArgumentError:  # The gateway refuses these arguments.
        return None
    except CallbackFailure as failure:
        return f"the approval= of {target.name} raised {type(failure.__cause__).__name__}"


async def intercept_call(
    callbacks: AgentCallbacks,
    proceed: Handler[RunnerHandle, InvokeAction],
    runner: RunnerHandle,
    command: InvokeAction,
) -> None:
    await proceed(runner, command)
    if (result := command.outcome) is None:
        return
    if command.timer:  # It limits the action. The task's deadline limits the hooks.
        command.timer.cancel()
    # This is what is settled if a callback fails or is cancelled.
    command.outcome = _build_placeholder(_WITHHELD_RESULT, result)
    caller = callbacks.create_caller(runner)
    try:
        replaced = await _run_after_hooks(caller, command, result)
        guarded = await _guard_result(caller, replaced)
        # Trust labels name fields and quote relayed text, so these changes invalidate them.
        has_marks = result.untrusted_names or command.action.field_marks.untrusted_names
        has_relayed_text = (
            result.attachment_texts or replaced.attachment_texts or command.relayed_texts
        )
        if (has_marks and replaced is not result) or (has_relayed_text and guarded is not result):
            guarded = replace(guarded, untrusted_names=frozenset({ROOT}))
        command.outcome = guarded
    except CallbackFailure as failure:
        command.failure = failure.failure


async def _run_after_hooks(
    caller: Caller, command: InvokeAction, result: entries.CallResult
) -> entries.CallResult:
    request = CallRequest(command.action.name, dict(command.arguments))
    for callback in caller.callbacks["after_call"]:
        response = CallResponse(result.text, result.is_error, result.is_json)
        try:
            value = await caller.call_hook(callback, request, response)
        except CallbackFailure as failure:
            if not isinstance(failure.__cause__, Refusal):
                raise
            reason = format_message(failure.__cause__)
            return _build_placeholder(f"{_WITHHELD_RESULT} Reason: {reason}", result)
        if value is None or value is response:
            continue
        if isinstance(value, CallResponse):
            result = replace(_replace_text(result, str(value.text)), is_error=bool(value.is_error))
        else:
            result = replace(_encode_result(caller, value), is_error=result.is_error)
    return result


def _build_placeholder(text: str, result: entries.CallResult) -> entries.CallResult:
    return entries.CallResult(text=text, is_error=result.is_error, placeholder="unstorable")


def _encode_result(caller: Caller, value: object) -> entries.CallResult:
    callbacks = caller.callbacks
    max_bytes = callbacks.worker.services.settings.max_attachment_bytes
    return ResultEncoder(max_bytes, callbacks.agent.models).encode_result(value)


async def _guard_result(caller: Caller, result: entries.CallResult) -> entries.CallResult:
    return _replace_text(result, await caller.guard_text("on_result", result.text))


def _replace_text(result: entries.CallResult, text: str) -> entries.CallResult:
    """A JSON result becomes a text result if `text` does not parse."""
    if text == result.text:
        return result
    text = replace_surrogates(text)
    return replace(result, text=text, is_json=result.is_json and is_valid_json(text))


def is_valid_json(text: str) -> bool:
    try:
        load_exact_json(text)
    except ValueError:
        return False
    return True
