"""Defers a task's planning until its instructions, toolsets and resources are ready."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial

from delta_agents.errors import ConfigurationError, LimitError
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.handlers.setup import describe_tool_choice
from delta_agents.runtime.prompts.context_access import get_view
from delta_agents.runtime.setup.evaluation import SetupEvaluator, TaskSetup
from delta_agents.runtime.transaction.commands import RunCallback
from delta_agents.runtime.transaction.step import StepContext, StepGate, TaskEnded
from delta_agents.runtime.worker.worker_context import RunnerHandle
from delta_agents.text import replace_surrogates, truncate_text

_MIN_CACHED_TOKENS = 1024
"""Providers cache no shorter prefix."""
_MIN_HISTORY_TO_TEXT_RATIO = 10
"""A notice repeats in each turn, so it must be much cheaper than the cache write that it saves."""
_CHARACTERS_PER_TOKEN = 4


class SetupGate(StepGate):
    def defer_planning(self, step: StepContext) -> bool:
        if step.agent.is_task_copy:
            return False
        projection, conditions = step.projection, step.tools.conditions
        function = partial(_open_setup, conditions.scope, projection.configuration)
        if (finished := step.get_callback(("setup",), function)) is None:
            return True
        setup: TaskSetup = finished.value
        if projection.configuration is None:
            retained = _find_retained_instructions(step, setup.configuration)
            step.append_entry(replace(setup.configuration, retained_instructions=retained))
        prompt = projection.log.dynamic_prompt
        step.agent = setup.agent
        step.tools = setup.agent.resolve_task_tools(
            conditions, setup.configuration.excluded_actions, prompt.system_text if prompt else ""
        )
        return False

    def review_completion(self, step: StepContext, completion: TaskEnded) -> TaskEnded | None:
        # After a recovery, the callbacks of later gates need the task's resources too.
        return None if len(step.gates) > 1 and self.defer_planning(step) else completion


def _find_retained_instructions(step: StepContext, entry: entries.TaskConfigured) -> str | None:
    """Return the previous turn's system text, if keeping it preserves a long cached history."""
    if not entry.instructions or step.agent.agent.history is not True or step.projection.steps:
        return None
    view = get_view(step)
    previous = view.turns[-2].dynamic_prompt if len(view.turns) > 1 else None
    if (
        not (previous and previous.system_text)
        or previous.tool_choice != describe_tool_choice(entry)
        or (previous.system_text == entry.instructions and not previous.has_notice)
    ):
        return None
    text_tokens = len(entry.instructions) // _CHARACTERS_PER_TOKEN
    threshold = max(_MIN_CACHED_TOKENS, _MIN_HISTORY_TO_TEXT_RATIO * text_tokens)
    return previous.system_text if view.get_estimated_tokens() > threshold else None


async def _open_setup(
    scope: Sequence[str],
    recorded: entries.TaskConfigured | None,
    runner: RunnerHandle,
    command: RunCallback,
) -> TaskSetup | None:
    """Evaluate the setup in a job of its own, since a context must exit in the task it entered."""
    opened: asyncio.Future[TaskSetup | None] = asyncio.get_running_loop().create_future()
    report_error = runner.worker.services.errors.report_error

    async def evaluate_and_wait(stack: AsyncExitStack) -> None:
        evaluator, setup, job = SetupEvaluator(runner, stack), None, asyncio.current_task()
        assert job is not None
        opened.add_done_callback(lambda _: opened.cancelled() and job.cancel())
        try:
            setup = await evaluator.evaluate_setup(scope, recorded)
        except Exception as error:
            report_error(error, evaluator.subject)
            command.failure = ("setup_failed", _describe_failure(evaluator.subject, error))
        if not opened.done():
            opened.set_result(setup)
        if setup:
            await runner.wait_until_stopped()

    async def hold_open() -> None:
        stack = AsyncExitStack()
        try:
            await evaluate_and_wait(stack)
        finally:
            if not opened.done():
                command.failure = ("setup_failed", "The task's setup was cancelled.")
                opened.set_result(None)
            try:
                await stack.aclose()
            except Exception as error:
                report_error(error, f"closing the resources of task {runner.task.id}")

    runner.spawn_job(hold_open())
    return await opened


def _describe_failure(subject: str, error: Exception) -> str:
    """Only the engine's own messages are stored, since another exception's may hold a secret."""
    if isinstance(error, ConfigurationError | LimitError):
        return replace_surrogates(f"Setup failed in {subject}: {truncate_text(str(error), 1000)}")
    return f"Setup failed in {subject}: it raised {type(error).__name__}; see the engine's log."
