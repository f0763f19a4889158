"""Executes commands between transactions: model requests, calls and waits."""

import asyncio
import contextvars
from functools import partial
from typing import Any

from delta_agents.errors import ActionError, BudgetError, RemoteToolError
from delta_agents.models.base import ModelError
from delta_agents.models.reasoning_blocks import ReasoningFilter
from delta_agents.runtime.calls.pipeline import Pipeline
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.results import ResultEncoder
from delta_agents.runtime.transaction.commands import (
    AcquirePermit,
    Command,
    CountTokens,
    InvokeAction,
    RequestModel,
    RunCallback,
    Sleep,
)
from delta_agents.runtime.worker.action_context import ActionContext
from delta_agents.runtime.worker.uncertainty import is_outcome_uncertain
from delta_agents.runtime.worker.worker_context import RunnerHandle
from delta_agents.text import replace_surrogates, truncate_text

_NOT_OUTCOMES = (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt)


async def execute_command(runner: RunnerHandle, command: Command, job: asyncio.Task[None]) -> None:
    """Set the outcome on `command`, unless it is cancelled. Never raises."""
    if command.abandoned:
        return
    stalls = runner.worker.stalls
    command.job = job
    command.started = started = stalls.read_clock()
    try:
        if isinstance(command, RequestModel):
            await runner.pipeline.request_model(runner, command)
        elif isinstance(command, InvokeAction):
            await runner.pipeline.invoke_action(runner, command)
        else:
            await _execute_wait(runner, command)
    except asyncio.CancelledError:
        pass
    if not command.timed_out:
        command.elapsed_ms = round((stalls.read_clock() + command.stall_seconds - started) * 1000)


async def _execute_wait(runner: RunnerHandle, command: Command) -> None:
    if isinstance(command, Sleep):
        await asyncio.sleep(command.seconds)
    elif isinstance(command, AcquirePermit):
        await runner.worker.model_semaphores[command.model].acquire()
        runner.commands.hold_permit(command.model)
    elif isinstance(command, RunCallback):
        command.value = await command.function(runner, command)
    elif isinstance(command, CountTokens):
        try:
            command.tokens = await command.model.count_tokens(command.request)
        except Exception as error:  # The byte bound is still valid.
            runner.worker.services.errors.report_error(
                error, f"the token counter of {command.model.name}"
            )
        command.request.messages = ()  # The count is kept for as long as the task runs.


async def _request_model(runner: RunnerHandle, command: RequestModel) -> None:
    live_replies, live_reply, text_filter = runner.worker.live_replies, None, None
    if command.may_stream and not command.purpose:
        live_reply = live_replies.open_reply(runner.task, command.seq, command.may_store_text)
    if live_reply:
        text_filter = ReasoningFilter(live_reply.add_text)
        command.request.on_text = text_filter.add_text
        command.request.on_arguments = live_reply.add_arguments
    try:
        command.reply = await command.model.request(command.request)
        if text_filter:
            text_filter.flush_buffer()
    except ModelError as error:
        command.error = error
    except _NOT_OUTCOMES:
        raise
    except BaseException as error:
        runner.worker.services.errors.report_error(error, f"model {command.model.name}")
        command.error = ModelError(f"the model raised {type(error).__name__}", fault="permanent")
    finally:
        if live_reply:
            live_replies.close_reply(live_reply)


async def _invoke_action(runner: RunnerHandle, command: InvokeAction) -> None:
    action, arguments, raised = command.action, command.arguments, None
    if action.context_parameter:
        arguments = {**arguments, action.context_parameter: ActionContext(runner, command)}
    encoder = ResultEncoder(
        runner.worker.services.settings.max_attachment_bytes,
        runner.worker.services.agents[runner.task.agent].models,
    )
    try:
        if action.is_async:
            value = await runner.await_action(command, action.invoke(arguments))
        else:
            command.in_thread = True
            call = partial(
                contextvars.copy_context().run, _call_in_thread, action, arguments, encoder
            )
            value, raised = await asyncio.get_running_loop().run_in_executor(
                runner.worker.threads, call
            )
            command.in_thread = False
            if raised:
                raise raised
        command.outcome = encoder.encode_scalar(value) or await runner.await_action(
            command, encoder.finish_encoding(value)
        )
    except ActionError as error:
        command.raised_action_error = True
        command.outcome = entries.CallResult(
            text=f"Error: {truncate_text(replace_surrogates(str(error)), 10_000)}", is_error=True
        )
        command.is_inconclusive = is_outcome_uncertain(error)
        command.guards_repeat = not action.idempotent and isinstance(error, RemoteToolError)
    except BaseException as error:
        if isinstance(error, asyncio.CancelledError if error is raised else _NOT_OUTCOMES):
            raise
        runner.worker.services.errors.report_error(error, f"action {action.name}")
        command.outcome = entries.CallResult(text=f"Error: {type(error).__name__}", is_error=True)
        if isinstance(error, BudgetError) and command.was_first_reservation_refused:
            command.guards_repeat = not action.idempotent
        else:
            command.is_inconclusive = True


def _call_in_thread(
    action: Any, arguments: dict[str, Any], encoder: ResultEncoder
) -> tuple[Any, BaseException | None]:
    # Returned rather than raised: a future cannot carry StopIteration.
    try:
        return encoder.encode_in_thread(action.invoke(arguments)), None
    except BaseException as error:
        return None, error


BASE_PIPELINE = Pipeline[RunnerHandle](
    lambda submission: submission.store(submission), _request_model, _invoke_action
)
"""The handlers with no interceptors."""
