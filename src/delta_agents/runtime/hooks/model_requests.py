"""The `before_model` and `after_model` hooks, and the `on_output` guardrails."""

from collections.abc import Sequence
from dataclasses import replace

from delta_agents.definitions.hooks.values import ModelRequest, Skip
from delta_agents.errors import ConfigurationError
from delta_agents.models.base import Model, ModelError
from delta_agents.models.bounds import compute_message_bound
from delta_agents.models.messages import Message, Reply, Request, ToolCall, ToolSpec
from delta_agents.runtime.calls.pipeline import Handler
from delta_agents.runtime.hooks.caller import AgentCallbacks, CallbackFailure, Caller
from delta_agents.runtime.hooks.direct_requests import DirectRequest, EndpointUnavailableError
from delta_agents.runtime.hooks.funding import TaskFunds
from delta_agents.runtime.hooks.message_copies import MessageCopies, copy_message
from delta_agents.runtime.lifecycle import questions
from delta_agents.runtime.transaction.commands import RequestModel
from delta_agents.runtime.worker.worker_context import RunnerHandle
from delta_agents.text import canonicalize_json, count_bytes, dump_json, load_json

_WITHHELD_REPLY = "a hook or guardrail withheld the reply."


async def intercept_request(
    callbacks: AgentCallbacks,
    proceed: Handler[RunnerHandle, RequestModel],
    runner: RunnerHandle,
    command: RequestModel,
) -> None:
    funds = TaskFunds(runner, command)
    caller = callbacks.create_caller(runner, funds)
    is_guarded = callbacks.has_any("on_output") and not command.purpose
    command.may_stream = not is_guarded
    command.may_store_text = not callbacks["after_model"]  # Such a hook may redact the reply.
    admitted_model = command.model
    try:
        reply = (
            await _run_before_hooks(caller, funds, command) if callbacks["before_model"] else None
        )
        if reply is None:
            if command.model is not admitted_model and not await _admit_rerouted(runner, command):
                return
            async with callbacks.models.limit_concurrency(command.model, runner):
                await proceed(runner, command)
            if is_guarded and command.error and command.error.fault == "invalid":
                command.reply = Reply(invalid=str(command.error))  # It can quote the output.
            if (reply := command.reply) is None:
                return
        if command.timer:  # It limits the request. The task's deadline limits the hooks.
            command.timer.cancel()
        # This is what is settled if a callback fails or is cancelled.
        usage = None if command.is_skipped else reply.usage
        command.reply = Reply(usage=usage, invalid=_WITHHELD_REPLY)
        command.is_skipped |= bool(command.error and not command.error.billed)
        command.error = None
        if not command.is_skipped:
            reply = await _run_after_hooks(caller, command, _copy_reply(reply))
        if is_guarded:
            reply = await _guard_reply(caller, reply)
        command.reply = replace(reply, usage=usage)
    except CallbackFailure as failure:
        command.failure = failure.failure


async def _admit_rerouted(runner: RunnerHandle, command: RequestModel) -> bool:
    """Wait for the endpoint of the model that a hook chose. False if the task must fail."""
    task = runner.task
    direct = DirectRequest(runner.worker, task.key, task.id, task.provider_wait_ms)
    command.error = ModelError("the request was not sent", fault="permanent", billed=False)
    try:
        await direct.wait_for_admission(command, is_turn=True)
    except EndpointUnavailableError as error:
        command.failure = "provider_unavailable", f"The {error}"
        return False
    command.error = None
    return True


async def _run_before_hooks(
    caller: Caller, funds: TaskFunds, command: RequestModel
) -> Reply | None:
    """Return the reply that a hook supplied, or else leave `command` ready to be sent."""
    command.error = ModelError("a hook stopped the request", fault="permanent", billed=False)
    initial_hold, request = command.held, _describe_request(command)
    for callback in caller.callbacks["before_model"]:
        value = await caller.call_hook(callback, request, result_type=ModelRequest | Skip | None)
        if isinstance(value, Skip):
            reply = _to_reply(callback.name, Reply(), value.value)
            command.is_skipped = True
            return reply
        request = value or request
    try:
        input_bound = initial_hold.tokens - command.request.max_output_tokens
        await _apply_request(caller, funds, command, request, input_bound)
    except Exception as error:
        raise caller.describe_exception("the before_model hook", error) from None
    command.error = None
    return None


async def _apply_request(
    caller: Caller, funds: TaskFunds, command: RequestModel, request: ModelRequest, input_bound: int
) -> None:
    """`input_bound` is that of the unchanged request."""
    model, original = command.model, command.request
    if request == _describe_request(command):
        if command.held.tokens < input_bound:  # `ask_model` released the hold.
            cap = await funds.rebound_request(model, input_bound, original.max_output_tokens)
            original.max_output_tokens = cap
        return
    _check_request(request)
    if request.model is not model:
        model = await caller.callbacks.models.open_model(request.model)
    changed = Request(
        request.instructions, list(request.messages), tuple(request.tools), 0, original.agent
    )
    preamble_bound = model.preamble_tokens(changed.instructions, changed.tools)
    new_bound = preamble_bound + _compute_messages_bound(model, changed.messages)
    if model is command.model:
        # The first bound may rest on reported usage, so adding the changes to it can be tighter.
        if (changed.instructions, changed.tools) != (original.instructions, original.tools):
            input_bound += preamble_bound
        new_messages = _list_new_messages(original.messages, changed.messages)
        new_bound = min(new_bound, input_bound + _compute_messages_bound(model, new_messages))
    max_cap = min(request.max_output_tokens, model.max_output_tokens)
    changed.max_output_tokens = await funds.rebound_request(model, new_bound, max_cap)
    command.model, command.request, command.is_changed = model, changed, True


def _check_request(request: ModelRequest) -> None:
    if not (
        isinstance(request.instructions, str)
        and request.messages
        and all(isinstance(message, Message) for message in request.messages)
        and all(isinstance(tool, ToolSpec) for tool in request.tools)
        and isinstance(request.max_output_tokens, int)
        and request.max_output_tokens > 0
    ):
        raise ConfigurationError(
            "a request needs text instructions, at least one delta_agents.models.Message, "
            "ToolSpec tools and a positive max_output_tokens"
        )


def _list_new_messages(original: Sequence[Message], changed: Sequence[Message]) -> list[Message]:
    """Return the messages of `changed` that are not at the same index in `original`."""
    return [
        message
        for index, message in enumerate(changed)
        if index >= len(original) or message != copy_message(original[index])
    ]


def _compute_messages_bound(model: Model, messages: Sequence[Message]) -> int:
    return sum(
        compute_message_bound(message)
        + sum(map(model.media_tokens, message.media))
        + (0 if message.echo is None else count_bytes(dump_json(message.echo)))
        for message in messages
    )


def _describe_request(command: RequestModel) -> ModelRequest:
    request = command.request
    return ModelRequest(
        model=command.model,
        instructions=request.instructions,
        messages=MessageCopies(request.messages),
        tools=request.tools,
        max_output_tokens=request.max_output_tokens,
        purpose=command.purpose,
    )


def _copy_reply(reply: Reply) -> Reply:
    calls = [replace(call) for call in reply.calls]
    return replace(reply, calls=calls, usage=reply.usage and replace(reply.usage))


async def _run_after_hooks(caller: Caller, command: RequestModel, reply: Reply) -> Reply:
    if not caller.callbacks["after_model"]:
        return reply
    request, original = _describe_request(command), _copy_reply(reply)
    for callback in caller.callbacks["after_model"]:
        value = await caller.call_hook(callback, request, reply)
        reply = _to_reply(callback.name, reply, reply if value is None else value)
    return _drop_stale_echo(original, reply)


def _to_reply(origin: str, base: Reply, value: object) -> Reply:
    reply = replace(base, text=value) if isinstance(value, str) else value
    if not (
        isinstance(reply, Reply)
        and isinstance(reply.text, str)
        and all(
            isinstance(call, ToolCall) and isinstance(call.arguments, str) for call in reply.calls
        )
    ):
        problem = (
            f"gave a {type(value).__name__}; a reply is text, or a Reply of text and ToolCalls"
        )
        raise CallbackFailure("hook_failed", f"{origin} {problem}.")
    return reply


async def _guard_reply(caller: Caller, reply: Reply) -> Reply:
    text = await caller.guard_text("on_output", reply.text) if reply.text.strip() else reply.text
    calls = list(reply.calls)
    for index, call in enumerate(calls):
        if call.name == "final_answer":
            # Without the model's own escapes, which would hide text from a pattern.
            arguments = _normalize_escapes(call.arguments)
            if (guarded := await caller.guard_text("on_output", arguments)) != arguments:
                calls[index] = replace(call, arguments=guarded)
        elif call.name == questions.TOOL_NAME and caller.callbacks.agent.agent.ask_user:
            calls[index] = await _guard_question(caller, call)
    invalid = reply.invalid and await caller.guard_text("on_output", reply.invalid)
    return _drop_stale_echo(reply, replace(reply, text=text, calls=calls, invalid=invalid))


async def _guard_question(caller: Caller, call: ToolCall) -> ToolCall:
    """The user reads the question of `ask_user`. A malformed call shows none."""
    try:
        arguments = load_json(call.arguments)
    except ValueError, RecursionError:
        return call
    if not (isinstance(arguments, dict) and isinstance(text := arguments.get("question"), str)):
        return call
    guarded = await caller.guard_text("on_output", text)
    if guarded == text:
        return call
    return replace(call, arguments=dump_json(arguments | {"question": guarded}))


def _drop_stale_echo(original: Reply, reply: Reply) -> Reply:
    """A provider's echo can contain the text and calls that a callback has replaced."""
    is_same = (original.text, list(original.calls)) == (reply.text, list(reply.calls))
    return reply if is_same else replace(reply, echo=None)


def _normalize_escapes(json_text: str) -> str:
    return canonicalize_json(json_text) if "\\u" in json_text else json_text
